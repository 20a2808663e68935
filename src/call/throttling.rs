//! What one endpoint's 429 or quota means for that endpoint, and for the API's limits.

use std::time::{Duration, SystemTime};

use http::HeaderMap;
use tokio::time::Instant;

use super::failover::Failover;
use crate::balance::Endpoint;
use crate::report::Assessment;
use crate::retry::Quota;

/// Starts or ends the cool-down of an endpoint that has responded. If the response is throttled or
/// reports a quota, it also sets [`Assessment::other_endpoint_in`].
#[inline(never)]
pub(crate) fn record(
    failover: &Failover<'_>,
    at: &Endpoint,
    sent: Instant,
    headers: &HeaderMap,
    assessment: &mut Assessment,
) {
    if let Some(cool_down) = failover.cool_down(at).filter(|_| assessment.is_answer()) {
        cool_down.lock().passed(sent);
    }
    let is_throttled = assessment.asks_to_slow_down();
    if !is_throttled && !Quota::may_be_in(headers) {
        return;
    }
    let (now, settings) = (Instant::now(), failover.plan.settings);
    let cool_down =
        || at.state.cool_downs.get_or_insert(failover.partition(), settings.max_partitions, now);
    let capped = |wait: Duration| wait.min(settings.max_retry_after);
    if is_throttled {
        cool_down().lock().throttled(sent, capped(assessment.retry_after.unwrap_or_default()), now);
    } else if let Some(quota) = Quota::parse(headers, false, SystemTime::now())
        && let Some(reset) = quota.exhausted_for()
    {
        cool_down().lock().extend(capped(reset), now);
    }
    let wait = failover.time_to_other_endpoint(at, now);
    assessment.other_endpoint_in =
        wait.and_then(|wait| u8::try_from(wait.as_millis().div_ceil(1000)).ok());
}
