//! Passing an answer to a rate limit, and to the bucket that the server counts it under.

use std::sync::Arc;
use std::time::SystemTime;

use http::HeaderName;

use super::{Pace, Pacer, RatePermit, Signal};
use crate::limit::LimitFeedback;
use crate::limit::limiter::{Limiter, LimiterState};
use crate::limit::meter::Meter;
use crate::retry::Quota;
use crate::util::headers;

static RATELIMIT: HeaderName = HeaderName::from_static("ratelimit");

/// A permit that an attempt took, and the limiter at which it took it.
#[derive(Clone, Copy)]
pub(crate) struct TakenPermit<'a> {
    pub(crate) limiter: &'a Arc<Limiter>,
    pub(crate) permit: RatePermit,
}

/// Passes an answer on. `own` is the attempt's permit at the rate limit. `expected` is its permit
/// at the bucket that it was expected to count under, if there was one.
pub(crate) fn record_answer(
    pace: &Pace,
    is_shared: bool,
    own: TakenPermit<'_>,
    expected: Option<TakenPermit<'_>>,
    feedback: &LimitFeedback<'_>,
) {
    // A fixed rate ignores successes, but must still learn the names of policies from them.
    // Otherwise the first policy to run out would seem to cover every path.
    let names_policy =
        || feedback.headers.is_some_and(|all| headers::find(all, &RATELIMIT).is_some());
    if feedback.signal().matters_to(pace) || names_policy() {
        RateFeedback { pace, is_shared, feedback }.record(own, expected);
    }
}

struct RateFeedback<'a> {
    pace: &'a Pace,
    is_shared: bool,
    feedback: &'a LimitFeedback<'a>,
}

impl RateFeedback<'_> {
    #[inline(never)]
    fn record(&self, own: TakenPermit<'_>, expected: Option<TakenPermit<'_>>) {
        let Some(headers) = self.feedback.headers else { return };
        let signal = self.feedback.signal();
        let is_throttled = matches!(signal, Signal::Throttled { .. });
        let quota = Quota::parse(headers, is_throttled, SystemTime::now());
        let named = quota.as_ref().and_then(|quota| Some((quota, self.learn_bucket(own, quota)?)));
        if !signal.matters_to(self.pace) {
            return;
        }

        let bucket_pace = self.pace.for_bucket();
        let Some((quota, bucket)) = named else {
            // The quota has no name, so it applies to the whole limit.
            if let Some(expected) = expected.filter(|_| !is_throttled) {
                self.tell(expected, &bucket_pace, signal, None);
            }
            self.tell(own, self.pace, signal, quota.as_ref());
            return;
        };

        // A 429 pauses only the bucket if its quota explains it, and otherwise the whole limit.
        let (for_bucket, for_limit) = match signal {
            Signal::Throttled { .. } if quota.explains_throttling() => (signal, Signal::Neutral),
            Signal::Throttled { .. } => (Signal::Neutral, signal),
            Signal::Passed | Signal::Neutral => (signal, signal),
        };
        // The server may have named another bucket than the one that was expected.
        let at_bucket = expected
            .filter(|taken| Arc::ptr_eq(taken.limiter, &bucket))
            .unwrap_or(TakenPermit { limiter: &bucket, permit: own.permit.for_another_pacer() });
        self.tell(at_bucket, &bucket_pace, for_bucket, Some(quota));
        own.limiter.lock().usage.meter.pacer().learned.start_from(quota);
        self.tell(own, self.pace, for_limit, None);
    }

    /// Notes that the request counts under the bucket that `quota` names, and gives that bucket.
    fn learn_bucket(&self, own: TakenPermit<'_>, quota: &Quota) -> Option<Arc<Limiter>> {
        let name = quota.bucket?;
        let sent_since = own.limiter.lock().usage.meter.pacer().permits_since(&own.permit);
        let new = |is_first| {
            // If there are other buckets, what was sent meanwhile more likely counts under them.
            let taken = if is_first { sent_since } else { 0 };
            Limiter::with(Meter::Rate(Pacer::with_permits_taken(taken)))
        };
        let mut buckets = own.limiter.buckets.get_or_init(Default::default).lock();
        buckets.learn(self.feedback.resource, name, new)
    }

    fn tell(&self, at: TakenPermit<'_>, pace: &Pace, signal: Signal, quota: Option<&Quota>) {
        let LimiterState { queue, usage } = &mut *at.limiter.lock();
        let (pacer, now) = (usage.meter.pacer(), self.feedback.now);
        let earlier_pause = pacer.paused_until;
        pacer.record(pace, &at.permit, signal, quota, now);
        // One endpoint's quota still sets the pace, but stops no call once another can take it.
        if let Some(end) = self.feedback.binds_for().map(|time| now + time) {
            pacer.paused_until = pacer.paused_until.min(Some(end)).max(earlier_pause);
            pacer.learned.advertised.forget_if_it_outlasts(end);
        }
        usage.publish_pause(self.is_shared);
        queue.wake_head();
    }
}
