//! Counting the calls in flight, and estimating when a slot will be free.
//!
//! A slot can be held until some time, and expires then. That needs no task and no timer: the
//! call at the head of the queue looks again when the first one expires.

use std::collections::BTreeSet;
use std::time::Duration;

use tokio::time::Instant;

use super::Cap;
use super::adaptive::{AdaptiveLimit, RoundEntry, Sample};
use crate::limit::forecast::Forecast;
use crate::util::time::{after, seconds};

/// The longest that a slot stays taken after the server has refused its attempt.
const MAX_COOL_DOWN: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(crate) struct Slots {
    in_use: u32,
    /// When each timed slot expires, and a number that tells it from the others.
    expiries: BTreeSet<Expiry>,
    expiries_made: u64,
    held_for: HoldTimes,
    /// Only the hold times since the last call that did not have to wait.
    held_in_this_queue: HoldTimes,
    pub(crate) adaptive: AdaptiveLimit,
}

type Expiry = (Instant, u64);

#[derive(Debug)]
pub(crate) struct Slot {
    taken_at: Instant,
    /// This is set while an adaptive limit waits for the attempt's result.
    round_entry: Option<RoundEntry>,
    /// This is set while the call waits for a hook or its body is open, and is put off while either
    /// is polled. Once it is gone from [`Slots::expiries`], the slot has been freed.
    pub(crate) expiry: Option<Expiry>,
    /// The server refused the attempt, so the slot stays taken for a time after it is given back.
    pub(crate) is_cooling_down: bool,
}

impl Slots {
    pub(crate) fn new(now: Instant) -> Self {
        Self {
            in_use: 0,
            expiries: BTreeSet::new(),
            expiries_made: 0,
            held_for: HoldTimes::new(now),
            held_in_this_queue: HoldTimes::new(now),
            adaptive: AdaptiveLimit::default(),
        }
    }

    /// A copy of what has been learned, with every slot free.
    pub(crate) fn fork(&self) -> Self {
        let (held_for, adaptive) = (self.held_for.clone(), self.adaptive.fork());
        Self { held_for, adaptive, ..Self::new(self.held_for.at) }
    }

    pub(crate) fn limit(&self, cap: Cap) -> u32 {
        match cap {
            Cap::Fixed(limit) => limit,
            Cap::UpTo(max) => self.adaptive.limit(max),
        }
    }

    /// Gives `now` if a slot is free. Otherwise gives the time when one expires, if any will.
    pub(crate) fn due(&mut self, cap: Cap, now: Instant) -> Option<Instant> {
        while self.expiries.first().is_some_and(|&(until, _)| until <= now) {
            self.expiries.pop_first();
            self.in_use -= 1;
        }
        let is_free = self.in_use < self.limit(cap);
        if is_free { Some(now) } else { self.expiries.first().map(|&(until, _)| until) }
    }

    pub(crate) fn take(&mut self, cap: Cap, has_waited: bool, now: Instant) -> Slot {
        if !has_waited {
            self.held_in_this_queue = HoldTimes::new(now);
        }
        self.in_use += 1;
        let round_entry = match cap {
            Cap::UpTo(max) => Some(self.adaptive.start(self.in_use, max)),
            Cap::Fixed(_) => None,
        };
        Slot { taken_at: now, round_entry, expiry: None, is_cooling_down: false }
    }

    /// Sets when `slot` expires, if ever. Gives `false` if it has expired already.
    pub(crate) fn set_expiry(&mut self, slot: &mut Slot, until: Option<Instant>) -> bool {
        let is_held = self.clear_expiry(slot);
        if is_held {
            slot.expiry = until.map(|until| self.expire_at(until));
        }
        is_held
    }

    /// Records the result of the attempt in `slot`.
    pub(crate) fn record(&mut self, slot: &mut Slot, sample: Option<Sample>, now: Instant) {
        let Some(entry) = slot.round_entry.take() else { return };
        self.adaptive.end(entry, sample);
        // A server refuses much faster than it serves. If the slot were free at once, the whole
        // queue would run through one surplus slot and be refused.
        let until = after(slot.taken_at, seconds(self.held_for.mean()).min(MAX_COOL_DOWN));
        if matches!(sample, Some(Sample::Overload)) && now < until {
            self.expire_at(until);
            slot.is_cooling_down = true;
        }
    }

    /// If a request has used the slot, the time for which it was held counts in later forecasts.
    pub(crate) fn give_back(&mut self, slot: &Slot, is_used: bool) {
        if let Some(entry) = slot.round_entry {
            self.adaptive.end(entry, None);
        }
        if slot.is_cooling_down || !self.clear_expiry(slot) {
            return;
        }
        self.in_use -= 1;
        if is_used {
            let now = Instant::now();
            let time = (now - slot.taken_at).as_secs_f64();
            self.held_for.add(time, now);
            self.held_in_this_queue.add(time, now);
        }
    }

    /// How long a call will wait for a slot. `ahead` counts the calls in front of it.
    pub(crate) fn forecast(&self, cap: Cap, ahead: u64, now: Instant) -> Forecast {
        let limit = f64::from(self.limit(cap));
        // This many calls must end first. The next one to end frees a slot for this call.
        let calls = ahead as f64 + f64::from(self.in_use) - limit;
        if calls < 0.0 {
            return Forecast::default();
        }
        let mean = self.held_for.mean();
        let rounds = (calls / limit).floor();
        let most = (rounds + 1.0) * mean + self.held_for.spread(calls, now) / limit;
        // Earlier calls may have been of another kind, so only the hold times of this queue prove a
        // long wait. Even its first rounds may not be typical, as when each had to connect.
        let seen = &self.held_in_this_queue;
        let trust = 1.0 - (limit / seen.count(now)).sqrt().min(1.0);
        let least = rounds * seen.mean() * trust - seen.spread(calls, now) / limit;
        let (least, most) = match cap {
            Cap::Fixed(_) => (least, most),
            // The limit doubles in each round.
            Cap::UpTo(max) if self.adaptive.is_growing(max) => (0.0, (rounds + 2.0).log2() * mean),
            Cap::UpTo(_) => (least / 2.0, most),
        };
        Forecast { least: seconds(least.max(0.0)), most: seconds(most) }
    }

    /// Tells whether the slot is still held.
    fn clear_expiry(&mut self, slot: &Slot) -> bool {
        slot.expiry.is_none_or(|expiry| self.expiries.remove(&expiry))
    }

    fn expire_at(&mut self, until: Instant) -> Expiry {
        self.expiries_made += 1;
        self.expiries.insert((until, self.expiries_made));
        (until, self.expiries_made)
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
    /// A sample's weight falls to about a third in this time, or in 20 mean holds if longer.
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

    /// How far the total time of this many calls may be from the mean: three standard deviations.
    /// Both those calls and the ones that were measured can be quicker or slower than usual.
    fn spread(&self, calls: f64, now: Instant) -> f64 {
        let variance = (self.sum_of_squares / self.count.max(1.0) - self.mean().powi(2)).max(0.0);
        3.0 * (variance * (calls + calls * calls / self.count(now).max(1.0))).sqrt()
    }
}

#[cfg(test)]
mod tests;
