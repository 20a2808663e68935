//! Counting the calls in flight, and foreseeing when a slot will be free.
//!
//! A slot can be *lent* until some time, and lapses then. That needs no task and no timer: the call
//! at the head of the queue looks again when the first loan ends.

use std::collections::BTreeSet;
use std::time::Duration;

use tokio::time::Instant;

use super::Cap;
use super::adaptive::{Adaptive, Sample, Ticket};
use crate::limit::forecast::Forecast;
use crate::util::time::{after, seconds};

#[derive(Debug)]
pub(crate) struct Slots {
    in_use: u32,
    /// When each lent slot lapses, and a number that tells it from the others.
    loans: BTreeSet<Loan>,
    loans_made: u64,
    held_for: HoldTimes,
    adaptive: Adaptive,
}

type Loan = (Instant, u64);

#[derive(Debug)]
pub(crate) struct Slot {
    taken_at: Instant,
    holder: Holder,
}

#[derive(Debug)]
enum Holder {
    /// With a ticket while the adaptive limit waits for the result.
    Attempt(Option<Ticket>),
    Body(Loan),
    /// It stays taken until its loan ends.
    Nobody,
}

impl Slot {
    pub(crate) fn is_lent(&self) -> bool {
        !matches!(self.holder, Holder::Attempt(_))
    }
}

impl Slots {
    pub(crate) fn new(now: Instant) -> Self {
        Self::with(HoldTimes::new(now), Adaptive::default())
    }

    fn with(held_for: HoldTimes, adaptive: Adaptive) -> Self {
        Self { in_use: 0, loans: BTreeSet::new(), loans_made: 0, held_for, adaptive }
    }

    /// A copy of what has been learned, with every slot free.
    pub(crate) fn fork(&self) -> Self {
        Self::with(self.held_for.clone(), self.adaptive.fork())
    }

    pub(crate) fn has_learned(&self) -> bool {
        self.adaptive.has_learned()
    }

    pub(crate) fn limit(&self, cap: Cap) -> u32 {
        match cap {
            Cap::Fixed(limit) => limit,
            Cap::UpTo(max) => self.adaptive.limit(max),
        }
    }

    /// Succeeds if a slot is free. Otherwise gives the time when one lapses, if any is lent.
    pub(crate) fn check(&mut self, cap: Cap, now: Instant) -> Result<(), Option<Instant>> {
        while self.loans.first().is_some_and(|&(until, _)| until <= now) {
            self.loans.pop_first();
            self.in_use -= 1;
        }
        if self.in_use < self.limit(cap) { Ok(()) } else { Err(self.loans.first().map(|it| it.0)) }
    }

    #[inline]
    pub(crate) fn take(&mut self, cap: Option<Cap>, now: Instant) -> Slot {
        self.in_use += 1;
        let ticket = match cap {
            Some(Cap::UpTo(max)) => Some(self.adaptive.start(self.in_use, max)),
            Some(Cap::Fixed(_)) | None => None,
        };
        Slot { taken_at: now, holder: Holder::Attempt(ticket) }
    }

    /// Takes the result of the attempt in `slot`.
    pub(crate) fn record(&mut self, slot: &mut Slot, sample: Option<Sample>, now: Instant) {
        let Holder::Attempt(Some(ticket)) = slot.holder else { return };
        self.adaptive.end(ticket, sample);
        slot.holder = Holder::Attempt(None);
        // A server refuses much faster than it serves. If the slot were free at once, one slot too
        // many would feed it the whole queue.
        let until = after(slot.taken_at, seconds(self.held_for.mean()));
        if matches!(sample, Some(Sample::Overload)) && now < until {
            self.lend(until);
            slot.holder = Holder::Nobody;
        }
    }

    /// Lends `slot` to a response's body, or extends the loan if it has not lapsed.
    pub(crate) fn lend_until(&mut self, slot: &mut Slot, until: Instant) {
        let is_held = match &slot.holder {
            Holder::Attempt(_) => true,
            Holder::Body(loan) => self.loans.remove(loan),
            Holder::Nobody => false,
        };
        if is_held {
            slot.holder = Holder::Body(self.lend(until));
        }
    }

    /// With `is_sample`, the time for which it was held counts in later forecasts.
    #[inline]
    pub(crate) fn give_back(&mut self, slot: &Slot, is_sample: bool) {
        match &slot.holder {
            Holder::Attempt(None) => {}
            Holder::Attempt(Some(ticket)) => self.adaptive.end(*ticket, None),
            Holder::Body(loan) if self.loans.remove(loan) => {}
            Holder::Body(_) | Holder::Nobody => return,
        }
        self.in_use -= 1;
        if is_sample {
            let now = Instant::now();
            self.held_for.add((now - slot.taken_at).as_secs_f64(), now);
        }
    }

    /// How long a call with `ahead` others before it will wait for a slot.
    pub(crate) fn forecast(&self, cap: Cap, ahead: u64, now: Instant) -> Forecast {
        let limit = f64::from(self.limit(cap));
        // So many calls must end first, besides one.
        let calls = ahead as f64 + f64::from(self.in_use) - limit;
        let samples = self.held_for.count(now);
        if calls < 0.0 || samples < 1.0 {
            return Forecast::default();
        }
        let (mean, rounds) = (self.held_for.mean(), (calls / limit).floor());
        // Both the calls to come and those that were measured can be quicker or slower than usual.
        let variance = self.held_for.variance() * (calls + calls * calls / samples);
        let spread = 3.0 * variance.sqrt() / limit;
        // The first rounds may not be typical, as when each had to connect.
        let trust = 1.0 - (limit / samples).sqrt().min(1.0);
        let (least, most) = (rounds * mean * trust - spread, (rounds + 1.0) * mean + spread);
        let (least, most) = match cap {
            Cap::Fixed(_) => (least, most),
            // The limit doubles in each round.
            Cap::UpTo(max) if self.adaptive.is_growing(max) => (0.0, (rounds + 2.0).log2() * mean),
            Cap::UpTo(_) => (least / 2.0, most),
        };
        Forecast { least: seconds(least.max(0.0)), most: seconds(most) }
    }

    fn lend(&mut self, until: Instant) -> Loan {
        self.loans_made += 1;
        self.loans.insert((until, self.loans_made));
        (until, self.loans_made)
    }
}

/// Sums over the seconds for which slots were held. The weight of a sample fades with its age.
#[derive(Clone, Debug)]
struct HoldTimes {
    count: f64,
    sum: f64,
    sum_of_squares: f64,
    at: Instant,
}

impl HoldTimes {
    /// A sample's weight falls to about a third in this time, or in 20 mean holds if that is longer.
    const MEMORY: Duration = Duration::from_secs(20);

    fn new(now: Instant) -> Self {
        Self { count: 0.0, sum: 0.0, sum_of_squares: 0.0, at: now }
    }

    fn add(&mut self, time: f64, now: Instant) {
        let weight = self.weight(now);
        *self = Self {
            count: self.count * weight + 1.0,
            sum: self.sum * weight + time,
            sum_of_squares: self.sum_of_squares * weight + time * time,
            at: now,
        };
    }

    fn weight(&self, now: Instant) -> f64 {
        let memory = Self::MEMORY.as_secs_f64().max(20.0 * self.mean());
        (-(now - self.at).as_secs_f64() / memory).exp()
    }

    fn count(&self, now: Instant) -> f64 {
        self.count * self.weight(now)
    }

    fn mean(&self) -> f64 {
        self.sum / self.count.max(1.0)
    }

    fn variance(&self) -> f64 {
        (self.sum_of_squares / self.count.max(1.0) - self.mean().powi(2)).max(0.0)
    }
}
