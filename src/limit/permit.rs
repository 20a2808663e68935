//! What an attempt holds of its limits, and what it tells them when it ends.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use http::HeaderMap;
use smallvec::SmallVec;
use tokio::time::Instant;

use super::concurrency::{Sample, Slot};
use super::cost::{Reservation, Reserved};
use super::limiter::{Gate, Limiter, State};
use super::rate::{Pace, Pacer, Resource, Signal, Turn};
use super::{LimitKind, Rule};
use crate::retry::Quota;

/// What came of an attempt, as the limits see it.
pub(crate) struct Report<'a> {
    pub(crate) signal: Signal,
    /// Those of the response, if one came.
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
    pub(crate) fn record(&mut self, report: &Report<'_>) -> Option<Reserved> {
        let (mut reservations, mut bucket) = (Vec::new(), None);
        for Permit { gate, grant, .. } in &mut self.0 {
            match (&gate.limit.rule, grant) {
                (Rule::Rate(pace), Grant::Turn(turn, _)) if pace.is_bucket => {
                    bucket = Some((&gate.limiter, *turn));
                }
                (Rule::Rate(pace), Grant::Turn(turn, _)) => {
                    let bucket = bucket.take();
                    // Unless all its policies are known, the first to run out seems to cover all.
                    let names_policy =
                        || report.headers.is_some_and(|it| it.contains_key("ratelimit"));
                    if report.signal.matters_to(pace) || names_policy() {
                        record_rate(
                            pace,
                            gate.limit.is_shared,
                            (&gate.limiter, *turn),
                            bucket,
                            report,
                        );
                    }
                }
                (Rule::Concurrency(_), Grant::Slot(slot)) => {
                    let State { queue, meters } = &mut *gate.limiter.lock();
                    meters.slots.record(slot, report.sample(), report.now);
                    queue.wake_head();
                }
                (&Rule::Cost(refill), &mut Grant::Units(units)) => {
                    let reservation =
                        Reservation::new(&gate.limiter, refill, gate.limit.is_shared, units);
                    reservations.extend(reservation.record(report));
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
        self.0
            .iter()
            .any(is_slot)
            .then(|| Box::new(BodySlots(self.0.into_iter().filter(is_slot).collect())))
    }
}

impl Report<'_> {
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

/// A limiter, and the turn that the attempt took there.
type TurnAt<'a> = (&'a Arc<Limiter>, Turn);

/// Tells a rate limit about an answer. A quota that the server names goes to its own bucket, which
/// need not be the one that the attempt was `expected` to count under.
#[inline(never)]
fn record_rate(
    pace: &Pace,
    is_shared: bool,
    own: TurnAt<'_>,
    expected: Option<TurnAt<'_>>,
    report: &Report<'_>,
) {
    let &Report { signal, now, headers: Some(headers), .. } = report else { return };
    let tell = |(limiter, turn): TurnAt<'_>, pace: &Pace, signal, quota: Option<&Quota>| {
        let State { queue, meters } = &mut *limiter.lock();
        meters.pacer.record(pace, &turn, signal, quota, now);
        meters.announce_pause(is_shared);
        queue.wake_head();
    };
    let is_throttled = matches!(signal, Signal::Throttled { .. });
    let quota = Quota::parse(headers, is_throttled, SystemTime::now());
    let named = quota.as_ref().and_then(|quota| {
        let name = quota.bucket?;
        let sent_since = own.0.lock().meters.pacer.turns_since(&own.1);
        let new = |is_first| {
            // If there are other buckets, what was sent meanwhile is more likely to be theirs.
            Limiter::with_pacer(Pacer::with_turns_taken(if is_first { sent_since } else { 0 }), now)
        };
        let mut buckets = own.0.buckets.get_or_init(Default::default).lock();
        Some((quota, buckets.learn(report.resource, name, new)?))
    });
    if !signal.matters_to(pace) {
        return;
    }
    let Some((quota, bucket)) = named else {
        if let Some(expected) = expected.filter(|_| !is_throttled) {
            tell(expected, &pace.for_bucket(), signal, None);
        }
        return tell(own, pace, signal, quota.as_ref());
    };
    let (for_bucket, for_all) = match signal {
        Signal::Throttled { .. } if quota.explains_throttling() => (signal, Signal::Neutral),
        Signal::Throttled { .. } => (Signal::Neutral, signal),
        Signal::Passed | Signal::Neutral => (signal, signal),
    };
    let taken = expected.filter(|(limiter, _)| Arc::ptr_eq(limiter, &bucket));
    tell(
        taken.unwrap_or((&bucket, own.1.for_another_pacer())),
        &pace.for_bucket(),
        for_bucket,
        Some(quota),
    );
    own.0.lock().meters.pacer.learned.start_from(quota);
    tell(own, pace, for_all, None);
}

/// The slots that a response holds while its body is read.
#[derive(Debug)]
pub(crate) struct BodySlots(SmallVec<[Permit; 1]>);

impl BodySlots {
    /// Holds them until `time`. They lapse then, unless this is called again.
    pub(crate) fn keep_until(&mut self, time: Instant) {
        for Permit { gate, grant, .. } in &mut self.0 {
            if let Grant::Slot(slot) = grant {
                let (State { queue, meters }, is_new) =
                    (&mut *gate.limiter.lock(), slot.is_held_by_attempt());
                meters.slots.lease_until(slot, time);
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
        let State { queue, meters } = &mut *self.gate.limiter.lock();
        meters.give_back(&self.gate.limit, &self.grant, self.is_used);
        queue.wake_head();
    }
}
