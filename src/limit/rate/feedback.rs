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

/// An answer, and the rate limit that it is for.
pub(crate) struct RateFeedback<'a> {
    pub(crate) pace: &'a Pace,
    pub(crate) is_shared: bool,
    pub(crate) feedback: &'a LimitFeedback<'a>,
}

impl RateFeedback<'_> {
    /// Passes the answer on. `own` is the attempt's permit at the rate limit. `expected` is its
    /// permit at the bucket that it was expected to count under, if there was one.
    pub(crate) fn record(&self, own: TakenPermit<'_>, expected: Option<TakenPermit<'_>>) {
        let Self { pace, feedback, .. } = self;
        let Some(headers) = feedback.headers else { return };
        // A fixed rate ignores successes, but must still learn the names of policies from them.
        // Otherwise the first policy to run out would seem to cover every path.
        if feedback.signal().matters_to(pace) || headers::find(headers, &RATELIMIT).is_some() {
            self.record_in_full(own, expected);
        }
    }

    #[inline(never)]
    fn record_in_full(&self, own: TakenPermit<'_>, expected: Option<TakenPermit<'_>>) {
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
        // If the server names another bucket than expected, the attempt took no permit there.
        let untaken = RatePermit { number: 0, was_held_back: false, ..own.permit };
        let at_bucket = expected.filter(|taken| Arc::ptr_eq(taken.limiter, &bucket));
        let at_bucket = at_bucket.unwrap_or(TakenPermit { limiter: &bucket, permit: untaken });
        self.tell(at_bucket, &bucket_pace, for_bucket, Some(quota));
        own.limiter.lock().usage.meter.pacer().learned.start_from(quota);
        self.tell(own, self.pace, for_limit, None);
    }

    /// Notes that the request counts under the bucket that `quota` names, and gives that bucket.
    fn learn_bucket(&self, own: TakenPermit<'_>, quota: &Quota) -> Option<Arc<Limiter>> {
        let name = quota.bucket?;
        let sent = own.limiter.lock().usage.meter.pacer().permits_taken;
        let new = |is_first| {
            // If there are other buckets, what was sent meanwhile more likely counts under them.
            let taken = if is_first { sent.saturating_sub(own.permit.number) } else { 0 };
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
        if let Some(end) = self.feedback.other_endpoint_in().map(|time| now + time) {
            pacer.paused_until = pacer.paused_until.min(Some(end)).max(earlier_pause);
            pacer.learned.advertised.forget_if_it_outlasts(end);
        }
        usage.publish_pause(self.is_shared);
        queue.wake_head();
    }
}
