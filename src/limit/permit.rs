//! What an attempt holds of its limits, and what it tells them when it ends.

use std::time::Duration;

use http::HeaderMap;
use smallvec::SmallVec;
use tokio::time::Instant;

use super::concurrency::{Sample, Slot};
use super::cost::{Reservation, Reserved};
use super::limiter::{Gate, State};
use super::rate::{Resource, Signal, TakenTurn, Turn, record_answer};
use super::{LimitKind, Rule};

/// What came of an attempt, as the limits see it.
pub(crate) struct LimitFeedback<'a> {
    pub(crate) signal: Signal,
    /// `None` if no response came.
    pub(crate) headers: Option<&'a HeaderMap>,
    pub(crate) resource: Resource<'a>,
    /// The server timed out, or said that it has too much to do.
    pub(crate) is_overload: bool,
    /// The server did no work for it.
    pub(crate) is_rejected: bool,
    pub(crate) latency: Duration,
    /// The longest that the call's timeouts let an attempt take.
    pub(crate) time_allowed: Duration,
    pub(crate) now: Instant,
}

/// An attempt's permit from each of its limits.
#[derive(Debug)]
pub(crate) struct Permits(SmallVec<[Permit; 1]>);

impl FromIterator<Permit> for Permits {
    #[inline]
    fn from_iter<I: IntoIterator<Item = Permit>>(permits: I) -> Self {
        Self(permits.into_iter().collect())
    }
}

impl Permits {
    #[inline]
    pub(crate) fn mark_used(&mut self) {
        self.0.iter_mut().for_each(|permit| permit.is_used = true);
    }

    #[inline]
    pub(crate) fn has_rate_limit(&self) -> bool {
        self.0.iter().any(|permit| permit.gate.limit.kind() == LimitKind::Rate)
    }

    /// Tells each limit about the attempt. Gives the units that the caller can settle, if any.
    #[inline]
    pub(crate) fn record(&mut self, feedback: &LimitFeedback<'_>) -> Option<Reserved> {
        let (mut reservations, mut bucket) = (Vec::new(), None);
        for Permit { gate, grant, .. } in &mut self.0 {
            match (&gate.limit.rule, grant) {
                (Rule::Rate(pace), Grant::Turn(turn, _)) if pace.is_bucket => {
                    bucket = Some(TakenTurn { limiter: &gate.limiter, turn: *turn });
                }
                (Rule::Rate(pace), Grant::Turn(turn, _)) => {
                    let own = TakenTurn { limiter: &gate.limiter, turn: *turn };
                    record_answer(pace, gate.limit.is_shared, own, bucket.take(), feedback);
                }
                (Rule::Concurrency(_), Grant::Slot(slot)) => {
                    let State { queue, usage } = &mut *gate.limiter.lock();
                    usage.slots.record(slot, feedback.sample(), feedback.now);
                    queue.wake_head();
                }
                (&Rule::Cost(refill), &mut Grant::Units(units)) => {
                    let reservation =
                        Reservation::new(&gate.limiter, refill, gate.limit.is_shared, units);
                    reservations.extend(reservation.record(feedback));
                }
                _ => unreachable!("a rule makes one kind of grant"),
            }
        }
        (!reservations.is_empty()).then(|| Reserved::new(reservations))
    }

    /// Gives back everything but the slots that are held until the response's body ends.
    #[inline]
    pub(crate) fn into_body_slots(self) -> Option<Box<BodySlots>> {
        let is_slot =
            |it: &Permit| matches!(&it.grant, Grant::Slot(slot) if slot.is_held_by_attempt());
        let has_slot = self.0.iter().any(is_slot);
        has_slot.then(|| Box::new(BodySlots(self.0.into_iter().filter(is_slot).collect())))
    }
}

impl LimitFeedback<'_> {
    fn sample(&self) -> Option<Sample> {
        match self.signal {
            _ if self.is_overload => Some(Sample::Overload),
            Signal::Passed => {
                Some(Sample::Served { latency: self.latency, allowed: self.time_allowed })
            }
            Signal::Throttled { .. } | Signal::Neutral => None,
        }
    }
}

/// The slots that a response holds while its body is read.
#[derive(Debug)]
pub(crate) struct BodySlots(SmallVec<[Permit; 1]>);

impl BodySlots {
    /// Holds them until `time`. They lapse then, unless this is called again.
    pub(crate) fn keep_until(&mut self, time: Instant) {
        for Permit { gate, grant, .. } in &mut self.0 {
            if let Grant::Slot(slot) = grant {
                let (State { queue, usage }, is_new) =
                    (&mut *gate.limiter.lock(), slot.is_held_by_attempt());
                usage.slots.lease_until(slot, time);
                if is_new {
                    // The head now has a time to look again.
                    queue.wake_head();
                }
            }
        }
    }
}

#[derive(Debug)]
pub(super) enum Grant {
    Units(u64),
    /// With a slot that `max_in_flight` counts, if the call needs one.
    Turn(Turn, Option<Slot>),
    Slot(Slot),
}

/// One limit's grant. Dropping it frees its slot, and all the rest too if nothing was sent.
#[derive(Debug)]
pub(crate) struct Permit {
    gate: Gate,
    grant: Grant,
    is_used: bool,
}

impl Permit {
    #[inline]
    pub(super) fn new(gate: Gate, grant: Grant) -> Self {
        Self { gate, grant, is_used: false }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let State { queue, usage } = &mut *self.gate.limiter.lock();
        usage.give_back(&self.gate.limit, &self.grant, self.is_used);
        queue.wake_head();
    }
}
