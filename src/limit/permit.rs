//! What an attempt holds of its limits, and what it tells them when it ends.

use std::sync::Arc;
use std::time::Duration;

use http::HeaderMap;
use tokio::time::Instant;

use super::Rule;
use super::concurrency::Sample;
use super::cost::{Reservation, Reserved};
use super::limiter::{LimiterState, Stage};
use super::meter::Grant;
use super::rate::{RateFeedback, Resource, Signal, TakenPermit};
use crate::report::{Assessment, LimitKind};
use crate::transport::HeldByBody;
use crate::util::sync::Lock;

/// What came of an attempt, as the limits see it.
pub(crate) struct LimitFeedback<'a> {
    pub(crate) assessment: &'a Assessment,
    /// `None` if no response came.
    pub(crate) headers: Option<&'a HeaderMap>,
    pub(crate) resource: Resource<'a>,
    pub(crate) latency: Duration,
    /// The longest that the call's timeouts let an attempt take.
    pub(crate) time_allowed: Duration,
    pub(crate) now: Instant,
}

/// An attempt's permit from each of its limits.
#[derive(Debug)]
pub(crate) struct Permits(Vec<Permit>);

impl Permits {
    /// Takes a permit at each of the `stages`, or at none.
    #[inline]
    pub(crate) fn take_all<S>(
        stages: impl ExactSizeIterator<Item = S>,
        mut take: impl FnMut(S) -> Option<Permit>,
    ) -> Option<Self> {
        let mut permits = Vec::with_capacity(stages.len());
        for stage in stages {
            permits.push(take(stage)?);
        }
        Some(Self(permits))
    }

    pub(crate) fn mark_used(&mut self) {
        self.0.iter_mut().for_each(|permit| permit.is_used = true);
    }

    /// Sets when the slots expire, if ever. Gives `false` if one has expired already.
    pub(crate) fn set_expiry(&mut self, until: Option<Instant>) -> bool {
        let mut are_held = true;
        for Permit { stage, grant, .. } in &mut self.0 {
            let Grant::Slot(slot) = grant else { continue };
            let LimiterState { queue, usage } = &mut *stage.limiter.lock();
            if slot.expiry.is_none() {
                // The head must set its timer for the new expiry.
                queue.wake_head();
            }
            are_held &= usage.meter.slots().set_expiry(slot, until);
        }
        are_held
    }

    pub(crate) fn has_rate_limit(&self) -> bool {
        self.0.iter().any(|permit| permit.stage.limit.kind() == LimitKind::Rate)
    }

    /// Tells each limit about the attempt. Gives the units that the caller can settle, if any.
    pub(crate) fn record(&mut self, feedback: &LimitFeedback<'_>) -> Option<Reserved> {
        let (mut reservations, mut bucket) = (Vec::new(), None);
        for Permit { stage, grant, .. } in &mut self.0 {
            match (&stage.limit.rule, grant) {
                (Rule::Rate(pace), Grant::Rate(permit)) if pace.is_bucket => {
                    bucket = Some(TakenPermit { limiter: &stage.limiter, permit: *permit });
                }
                (Rule::Rate(pace), Grant::Rate(permit)) => {
                    let own = TakenPermit { limiter: &stage.limiter, permit: *permit };
                    let is_shared = stage.limit.is_shared;
                    RateFeedback { pace, is_shared, feedback }.record(own, bucket.take());
                }
                (Rule::Concurrency(_), Grant::Slot(slot)) => {
                    let LimiterState { queue, usage } = &mut *stage.limiter.lock();
                    usage.meter.slots().record(slot, feedback.sample(), feedback.now);
                    queue.wake_head();
                }
                (&Rule::Cost(refill), &mut Grant::Units(estimate)) => {
                    let reservation = Reservation { stage: stage.clone(), refill, estimate };
                    reservations.extend(reservation.record(feedback));
                }
                _ => unreachable!("a rule makes one kind of grant"),
            }
        }
        (!reservations.is_empty()).then(|| Reserved(Arc::new(Lock::new(reservations))))
    }

    /// Gives back everything but the slots that are held until the response's body ends.
    pub(crate) fn into_body_slots(mut self) -> Option<Box<dyn HeldByBody>> {
        self.0.retain(|permit| matches!(&permit.grant, Grant::Slot(slot) if !slot.is_cooling_down));
        if self.0.is_empty() { None } else { Some(Box::new(self)) }
    }
}

impl LimitFeedback<'_> {
    pub(crate) fn signal(&self) -> Signal {
        let assessment = self.assessment;
        if assessment.is_answer() {
            Signal::Passed
        } else if assessment.asks_to_slow_down() && !assessment.limits_only_its_endpoint() {
            let longest = self.other_endpoint_in().unwrap_or(Duration::MAX);
            Signal::Throttled { retry_after: assessment.retry_after.map(|wait| wait.min(longest)) }
        } else {
            Signal::Neutral
        }
    }

    /// The time until another endpoint is free. One endpoint's 429 pauses the API only that long.
    pub(crate) fn other_endpoint_in(&self) -> Option<Duration> {
        self.assessment.other_endpoint_in.map(|seconds| Duration::from_secs(seconds.into()))
    }

    fn sample(&self) -> Option<Sample> {
        let assessment = self.assessment;
        let can_move_on = assessment.asks_to_slow_down() && assessment.limits_only_its_endpoint();
        if assessment.is_overload && !can_move_on {
            return Some(Sample::Overload);
        }
        let served = Sample::Served { latency: self.latency, allowed: self.time_allowed };
        assessment.is_answer().then_some(served)
    }
}

/// A response holds its slots while its body is read.
impl HeldByBody for Permits {
    fn keep_until(&mut self, time: Instant) {
        self.set_expiry(Some(time));
    }
}

/// One limit's grant. Dropping it frees a slot. Other grants go back only if nothing was sent.
#[derive(Debug)]
pub(crate) struct Permit {
    stage: Stage,
    grant: Grant,
    is_used: bool,
}

impl Permit {
    pub(crate) fn new(stage: Stage, grant: Grant) -> Self {
        Self { stage, grant, is_used: false }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let LimiterState { queue, usage } = &mut *self.stage.limiter.lock();
        usage.give_back(&self.stage.limit, &self.grant, self.is_used);
        queue.wake_head();
    }
}
