//! The units that an attempt has reserved, until its true cost is known.

use std::fmt;
use std::sync::Arc;

use tokio::time::Instant;

use super::Refill;
use crate::limit::LimitFeedback;
use crate::limit::limiter::{LimiterState, Stage};
use crate::limit::rate::{DEFAULT_PAUSE, Signal};
use crate::limit::usage::Usage;
use crate::report::Effect;
use crate::util::sync::Lock;

/// One call counts for this many periods' units at most. The true cost comes from the server, and a
/// wrong number must not block a partition for ever.
const MAX_PERIODS: u64 = 5;

/// What a response's call has reserved of its [`CostLimit`](crate::CostLimit).
///
/// Take it before you read the body, and settle it when you know the true cost. If you never do,
/// the estimate stands.
///
/// ```
/// use reqwest_resilience::{BoxError, CallOptions, Cost, RequestBuilderExt};
///
/// async fn complete(request: reqwest_middleware::RequestBuilder) -> Result<(), BoxError> {
///     let response = request.options(CallOptions::new().cost(2_000)).send().await?;
///     let cost = Cost::of(&response);
///     let answer: serde_json::Value = response.json().await?;
///     if let Some(tokens) = answer["usage"]["total_tokens"].as_u64() {
///         cost.settle(tokens);
///     }
///     Ok(())
/// }
/// # use reqwest_resilience::testing::{Answer, FakeServer};
/// # let client = FakeServer::script([Answer::status(200).body(r#"{"usage":{"total_tokens":700}}"#)]).client(Default::default());
/// # tokio::runtime::Runtime::new()?.block_on(complete(client.post("https://llm.example.com/v1/chat")))?;
/// # Ok::<(), BoxError>(())
/// ```
pub struct Cost(Option<Reserved>);

/// What a response's extensions hold. There is a reservation for each limit.
#[derive(Clone)]
pub(crate) struct Reserved(pub(crate) Arc<Lock<Vec<Reservation>>>);

impl Cost {
    /// The reservation of the call that gave `response`. If it made none, settling does nothing.
    pub fn of(response: &reqwest::Response) -> Self {
        Self(response.extensions().get().cloned())
    }

    /// Replaces the estimate with the true number of `units`. Only the first time counts.
    ///
    /// Units that were reserved but not used are free at once. Units beyond the estimate make later
    /// calls wait. One call counts for five periods' units at most.
    pub fn settle(self, units: u64) {
        let reservations = self.0.map(|reserved| std::mem::take(&mut *reserved.0.lock()));
        for reservation in reservations.into_iter().flatten() {
            let LimiterState { queue, usage } = &mut *reservation.stage.limiter.lock();
            let units = units.min(reservation.refill.max_cost.saturating_mul(MAX_PERIODS));
            reservation.replace_estimate(usage, units, Instant::now());
            usage.meter.units().record_settlement(reservation.estimate, units);
            queue.wake_head();
        }
    }
}

impl fmt::Debug for Cost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cost").finish_non_exhaustive()
    }
}

pub(crate) struct Reservation {
    pub(crate) stage: Stage,
    pub(crate) refill: Refill,
    pub(crate) estimate: u64,
}

impl Reservation {
    /// Records the attempt's result. Returns the reservation if the attempt may have acted, and
    /// otherwise refunds its units.
    pub(crate) fn record(self, feedback: &LimitFeedback<'_>) -> Option<Self> {
        if feedback.assessment.effect == Effect::Possible {
            return Some(self);
        }
        let Self { stage, refill, .. } = &self;
        let LimiterState { queue, usage } = &mut *stage.limiter.lock();
        self.replace_estimate(usage, 0, feedback.now);
        if let Signal::Throttled { retry_after } = feedback.signal() {
            usage.meter.units().pause(refill, retry_after.unwrap_or(DEFAULT_PAUSE), feedback.now);
            usage.publish_pause(stage.limit.is_shared);
        }
        queue.wake_head();
        None
    }

    fn replace_estimate(&self, usage: &mut Usage, units: u64, now: Instant) {
        usage.meter.units().correct(&self.refill, self.estimate, units, now);
        if let (true, Some(shared)) = (self.stage.limit.is_shared, &mut usage.shared) {
            shared.correct(units as f64 - self.estimate as f64, &usage.meter, now);
        }
    }
}
