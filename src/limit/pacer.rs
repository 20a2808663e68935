//! When the next request may go: the generic cell rate algorithm, with pauses.
//!
//! Turns are not booked ahead. Only the call at the head of the queue asks, so a dropped call
//! leaves no hole, and a pause or a new rate applies at once to all who wait.

use std::time::Duration;

use tokio::time::Instant;

use crate::limit::adaptive::Adaptive;
use crate::limit::quota::Quota;
use crate::limit::settings::{Rate, RateLimit};
use crate::util::time::{after, scale};

/// Timers wake late and tick in milliseconds. Up to this much lateness is made up for, or the
/// rate would always fall short and could never pass 1,000 a second.
const CATCH_UP: Duration = Duration::from_millis(5);
/// The pause after a 429 that names no time.
const DEFAULT_PAUSE: Duration = Duration::from_millis(250);

#[derive(Debug)]
pub(crate) struct Pacer {
    pace: Pace,
    burst: u32,
    /// The longest that a server can make the partition wait.
    max_pause: Duration,
    last: Option<Scheduled>,
    paused_until: Option<Instant>,
}

#[derive(Debug)]
enum Pace {
    Fixed(Duration),
    Adaptive(Box<Adaptive>),
}

/// Where a turn would have been, had every turn been evenly spaced.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Scheduled {
    at: Instant,
    /// How far ahead of the clock that was, as it is in a burst.
    lead: Duration,
    /// The interval that the lead was run up at.
    interval: Duration,
}

impl Scheduled {
    /// A burst is owed in turns, not in time. Or one taken at a slow pace would stall a faster
    /// pace for minutes, and a drop in the pace would grant a new burst.
    fn at_pace(self, interval: Duration) -> Instant {
        if interval == self.interval {
            return self.at;
        }
        after(self.at - self.lead, scale(interval, self.lead.div_duration_f64(self.interval)))
    }
}

/// A turn that was taken.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Turn {
    at: Instant,
    /// The pace held the call back, so a faster one would have been of use.
    held_back: bool,
    slot: Scheduled,
    previous_slot: Option<Scheduled>,
}

/// What an answer says about the pace.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Signal {
    Passed,
    Throttled { retry_after: Option<Duration> },
    Failed,
}

impl Pacer {
    pub(crate) fn new(limit: &RateLimit, max_pause: Duration, now: Instant) -> Self {
        let pace = match limit.rate {
            Rate::Fixed { requests, period } => Pace::Fixed(period / requests),
            Rate::Adaptive => Pace::Adaptive(Box::new(Adaptive::new(max_pause, now))),
        };
        Self { pace, burst: limit.burst, max_pause, last: None, paused_until: None }
    }

    /// When the next turn is.
    pub(crate) fn next(&self, now: Instant) -> Instant {
        let early = self.burst_span(now);
        let paced = self.next_slot(now).and_then(|slot| slot.checked_sub(early));
        paced.max(self.paused_until).unwrap_or(now)
    }

    /// The earliest that a call with `ahead` others before it can expect its turn.
    pub(crate) fn estimate(&self, ahead: usize, now: Instant) -> Instant {
        let queue = match &self.pace {
            Pace::Fixed(interval) => scale(*interval, ahead as f64),
            Pace::Adaptive(adaptive) => adaptive.time_to_serve(ahead, now),
        };
        let start = self.next_slot(now).map_or(now, |slot| slot.max(now));
        let paced = after(start, queue).checked_sub(self.burst_span(now));
        paced.unwrap_or(now).max(self.next(now)).max(now)
    }

    /// Takes the turn if it is due, or says when it is. The call began to wait when it `arrived`.
    pub(crate) fn take(&mut self, arrived: Instant, now: Instant) -> Result<Turn, Instant> {
        let due = self.next(now);
        if due > now {
            return Err(due);
        }
        let earliest = arrived.max(now.checked_sub(CATCH_UP).unwrap_or(now));
        let at = self.next_slot(now).map_or(earliest, |slot| slot.max(earliest));
        let slot = Scheduled { at, lead: at.duration_since(now), interval: self.interval(now) };
        let previous_slot = self.last.replace(slot);
        Ok(Turn { at: now, held_back: due > arrived, slot, previous_slot })
    }

    /// Takes back a turn in which nothing was sent, unless the schedule has moved on.
    pub(crate) fn give_back(&mut self, turn: &Turn) {
        if self.last == Some(turn.slot) {
            self.last = turn.previous_slot;
        }
    }

    /// Learns from the answer to the request sent in `turn`. True if it paused the partition.
    pub(crate) fn record(
        &mut self,
        turn: &Turn,
        signal: Signal,
        quota: Option<Quota>,
        now: Instant,
    ) -> bool {
        if let Pace::Adaptive(adaptive) = &mut self.pace {
            match signal {
                Signal::Passed => adaptive.passed(turn.held_back, now),
                Signal::Throttled { .. } => adaptive.throttled(turn.at, now),
                Signal::Failed => {}
            }
            if let Some(quota) = &quota {
                adaptive.advertised(quota, now);
            }
        }
        let refill = quota.and_then(|quota| quota.exhausted_for());
        let pause = match signal {
            Signal::Throttled { retry_after } => retry_after.or(refill).or(Some(DEFAULT_PAUSE)),
            Signal::Passed | Signal::Failed => refill,
        };
        pause.inspect(|&pause| self.pause(pause, now)).is_some()
    }

    /// Whether such an answer can change anything, and so is worth the reading of its headers.
    pub(crate) fn learns_from(&self, signal: Signal) -> bool {
        matches!(self.pace, Pace::Adaptive(_)) || matches!(signal, Signal::Throttled { .. })
    }

    /// Whether forgetting this pacer would let a request out early.
    pub(crate) fn is_holding_back(&self, now: Instant) -> bool {
        self.next_slot(now) > Some(now)
    }

    fn pause(&mut self, pause: Duration, now: Instant) {
        self.paused_until = self.paused_until.max(Some(after(now, pause.min(self.max_pause))));
    }

    /// A pause uses up the burst, so that the partition resumes paced.
    fn next_slot(&self, now: Instant) -> Option<Instant> {
        let interval = self.interval(now);
        let paced = self.last.map(|last| after(last.at_pace(interval), interval));
        paced.max(self.paused_until.map(|until| after(until, self.burst_span(now))))
    }

    fn burst_span(&self, now: Instant) -> Duration {
        self.interval(now).saturating_mul(self.burst - 1)
    }

    fn interval(&self, now: Instant) -> Duration {
        match &self.pace {
            Pace::Fixed(interval) => *interval,
            Pace::Adaptive(adaptive) => adaptive.interval(now),
        }
    }
}

#[cfg(test)]
mod tests;
