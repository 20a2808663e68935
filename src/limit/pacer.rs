//! When the next request may go: the generic cell rate algorithm (GCRA), with pauses.
//!
//! Each request takes a *turn*. The pacer remembers one instant: when the last turn would have
//! been if all turns were evenly spaced. The next turn is scheduled one interval later. A burst of
//! `n` lets a request go up to `n - 1` intervals before its scheduled time.
//!
//! Turns are not booked ahead. Only the call at the head of the queue asks for one. So a dropped
//! call leaves no gap, and a pause or a new rate applies at once to all calls that wait.

use std::time::Duration;

use tokio::time::Instant;

use super::Limit;
use super::adaptive::Adaptive;
use super::quota::Quota;
use crate::util::time::{after, scale};

/// Timers fire late and count in milliseconds. The pacer makes up for this much lateness.
/// Otherwise the rate would always fall short, and could never pass 1,000 a second.
pub(super) const CATCH_UP: Duration = Duration::from_millis(5);
/// The pause after a 429 that names no time.
const DEFAULT_PAUSE: Duration = Duration::from_millis(250);

#[derive(Clone, Debug)]
pub(super) struct Pacer {
    last: Option<Scheduled>,
    /// What `last` becomes again if its turn is given back.
    before_last: Option<Scheduled>,
    turns_taken: u64,
    pub(super) paused_until: Option<Instant>,
    adaptive: Adaptive,
}

/// A turn's place in the even schedule.
#[derive(Clone, Copy, Debug)]
struct Scheduled {
    at: Instant,
    /// How long before `at` the turn was taken. It is above zero only in a burst.
    lead: Duration,
    /// The interval between turns at that time.
    interval: Duration,
}

impl Scheduled {
    /// Where the turn would have been under the current settings.
    ///
    /// The lead is kept as a number of turns, not as a time. Otherwise a burst at a slow rate would
    /// stall a faster rate for minutes, and a drop in the rate would grant a new burst.
    fn rescaled(self, interval: Duration, burst: u32) -> Instant {
        if self.lead.is_zero() {
            return self.at;
        }
        let lead = if interval == self.interval {
            self.lead
        } else {
            scale(interval, self.lead.div_duration_f64(self.interval))
        };
        after(self.at - self.lead, lead.min(burst_span(interval, burst)))
    }
}

/// A turn that was taken.
#[derive(Clone, Copy, Debug)]
pub(super) struct Turn {
    at: Instant,
    number: u64,
    due: Instant,
    /// If this is before `due`, the call waited for the rate, and a faster rate would have helped
    /// it.
    pub(super) waiting_since: Instant,
}

/// What an answer says about the rate.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Signal {
    Passed,
    Throttled { retry_after: Option<Duration> },
    Failed,
}

impl Signal {
    /// Whether the answer can change the pacer, so that its headers are worth parsing.
    pub(super) fn matters_to(self, limit: &Limit) -> bool {
        limit.interval.is_none() || matches!(self, Self::Throttled { .. })
    }
}

impl Pacer {
    pub(super) fn new(now: Instant) -> Self {
        let adaptive = Adaptive::new(now);
        Self { last: None, before_last: None, turns_taken: 0, paused_until: None, adaptive }
    }

    /// When the next turn is due.
    pub(super) fn next(&self, limit: &Limit, now: Instant) -> Instant {
        self.schedule(self.interval(limit, now), limit.burst, now).1
    }

    /// The earliest that a call with `ahead` others before it can expect its turn.
    pub(super) fn estimate(&self, limit: &Limit, ahead: usize, now: Instant) -> Instant {
        let interval = self.interval(limit, now);
        let queue = match limit.interval {
            Some(_) => scale(interval, ahead as f64),
            None => self.adaptive.time_to_serve(ahead, limit.max_pause, now),
        };
        let (scheduled, due) = self.schedule(interval, limit.burst, now);
        let start = scheduled.map_or(now, |at| at.max(now));
        let paced = after(start, queue).checked_sub(burst_span(interval, limit.burst));
        paced.unwrap_or(now).max(due).max(now)
    }

    /// Takes the next turn if it is due. The call began to wait when it `arrived`.
    pub(super) fn take(&mut self, limit: &Limit, arrived: Instant, now: Instant) -> Option<Turn> {
        let interval = self.interval(limit, now);
        let (scheduled, due) = self.schedule(interval, limit.burst, now);
        if due > now {
            return None;
        }
        // Time in which nobody asked for a turn is not saved up.
        let earliest = arrived.max(now.checked_sub(CATCH_UP).unwrap_or(now));
        let at = scheduled.map_or(earliest, |at| at.max(earliest));
        self.before_last =
            self.last.replace(Scheduled { at, lead: at.duration_since(now), interval });
        self.turns_taken += 1;
        Some(Turn { at: now, number: self.turns_taken, due, waiting_since: arrived })
    }

    /// Takes back a turn in which nothing was sent, unless a later turn has been taken.
    pub(super) fn give_back(&mut self, turn: &Turn) {
        if turn.number == self.turns_taken {
            self.last = self.before_last;
        }
    }

    /// Learns from the answer to the request sent in `turn`. True if it paused the partition.
    pub(super) fn record(
        &mut self,
        limit: &Limit,
        turn: &Turn,
        signal: Signal,
        quota: Option<Quota>,
        now: Instant,
    ) -> bool {
        let max_pause = limit.max_pause;
        if limit.interval.is_none() {
            match signal {
                Signal::Passed => {
                    self.adaptive.passed(turn.waiting_since < turn.due, max_pause, now)
                }
                Signal::Throttled { .. } => self.adaptive.throttled(turn.at, max_pause, now),
                Signal::Failed => {}
            }
            if let Some(quota) = &quota {
                self.adaptive.advertised(quota, max_pause, now);
            }
        }
        let refill = quota.and_then(|quota| quota.exhausted_for());
        let pause = match signal {
            Signal::Throttled { retry_after } => retry_after.or(refill).or(Some(DEFAULT_PAUSE)),
            Signal::Passed | Signal::Failed => refill,
        };
        let until = pause.map(|pause| after(now, pause.min(max_pause)));
        self.paused_until = self.paused_until.max(until);
        until.is_some()
    }

    /// Whether forgetting this pacer would let a request out early.
    pub(super) fn is_holding_back(&self, now: Instant) -> bool {
        let next = self.last.map(|last| after(last.at, last.interval));
        next.max(self.paused_until) > Some(now)
    }

    pub(super) fn has_learned(&self) -> bool {
        self.adaptive.has_learned()
    }

    pub(super) fn interval(&self, limit: &Limit, now: Instant) -> Duration {
        limit.interval.unwrap_or_else(|| self.adaptive.interval(limit.max_pause, now))
    }

    /// The next turn's place in the even schedule, if there is one yet, and when that turn is due.
    fn schedule(&self, interval: Duration, burst: u32, now: Instant) -> (Option<Instant>, Instant) {
        let span = burst_span(interval, burst);
        let paced = self.last.map(|last| after(last.rescaled(interval, burst), interval));
        // A pause uses up the burst, so that the partition starts again at an even rate.
        let scheduled = paced.max(self.paused_until.map(|until| after(until, span)));
        let due = scheduled.and_then(|at| at.checked_sub(span)).max(self.paused_until);
        (scheduled, due.unwrap_or(now))
    }
}

/// How long before its scheduled time a turn may be taken.
fn burst_span(interval: Duration, burst: u32) -> Duration {
    interval.saturating_mul(burst - 1)
}

#[cfg(test)]
mod tests;
