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
use super::rate::{Resource, Signal, TakenPermit, record_answer};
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

    /// Sets when the slots expire, if ever. Tells whether they were all still held.
    pub(crate) fn set_expiry(&mut self, until: Option<Instant>) -> bool {
        self.0.iter_mut().all(|Permit { stage, grant, .. }| {
            let Grant::Slot(slot) = grant else { return true };
            let LimiterState { queue, usage } = &mut *stage.limiter.lock();
            // The head has a new time to look again.
            queue.wake_head();
            usage.meter.slots().set_expiry(slot, until)
        })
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
                    record_answer(pace, stage.limit.is_shared, own, bucket.take(), feedback);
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
    pub(crate) fn into_body_slots(self) -> Option<Box<dyn HeldByBody>> {
        let is_slot = |permit: &Permit| matches!(&permit.grant, Grant::Slot(slot) if slot.is_held_by_attempt());
        let has_slot = self.0.iter().any(is_slot);
        has_slot.then(|| Box::new(Self(self.0.into_iter().filter(is_slot).collect())) as _)
    }
}

impl LimitFeedback<'_> {
    pub(crate) fn signal(&self) -> Signal {
        let assessment = self.assessment;
        if assessment.is_answer() {
            Signal::Passed
        } else if assessment.asks_to_slow_down() && !assessment.limits_only_its_endpoint() {
            let longest = self.binds_for().unwrap_or(Duration::MAX);
            Signal::Throttled { retry_after: assessment.retry_after.map(|wait| wait.min(longest)) }
        } else {
            Signal::Neutral
        }
    }

    /// For how long the answer can speak for the whole API, if that has other endpoints.
    pub(crate) fn binds_for(&self) -> Option<Duration> {
        self.assessment.other_endpoint_in.map(|seconds| Duration::from_secs(seconds.into()))
    }

    fn sample(&self) -> Option<Sample> {
        let served = Sample::Served { latency: self.latency, allowed: self.time_allowed };
        let has_moved =
            self.assessment.asks_to_slow_down() && self.assessment.limits_only_its_endpoint();
        let overload = (self.assessment.is_overload && !has_moved).then_some(Sample::Overload);
        overload.or(self.assessment.is_answer().then_some(served))
    }
}

/// A response holds its slots while its body is read.
impl HeldByBody for Permits {
    fn keep_until(&mut self, time: Instant) {
        for Permit { stage, grant, .. } in &mut self.0 {
            if let Grant::Slot(slot) = grant {
                let (LimiterState { queue, usage }, is_new) =
                    (&mut *stage.limiter.lock(), slot.is_held_by_attempt());
                usage.meter.slots().hold_until(slot, time);
                if is_new {
                    // The head now has a time to look again.
                    queue.wake_head();
                }
            }
        }
    }
}

/// One limit's grant. Dropping it frees its slot, and all the rest too if nothing was sent.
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
