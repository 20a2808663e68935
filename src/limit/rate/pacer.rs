//! When the next request may go: the generic cell rate algorithm (GCRA), with pauses.
//!
//! Each request takes a *permit*. The pacer remembers one instant: when the last permit would have
//! been if all permits were evenly spaced. The next permit is scheduled one interval later. A burst
//! of `n` lets a request go up to `n - 1` intervals before its scheduled time.
//!
//! Permits are not booked ahead. Only the call at the head of the queue asks for one. So a dropped
//! call leaves no gap, and a pause or a new rate applies at once to all calls that wait.

use std::time::Duration;

use tokio::time::Instant;

use super::Pace;
use super::learned::Learned;
use crate::limit::forecast::Forecast;
use crate::retry::Quota;
use crate::util::time::{after, scale, seconds};

/// Timers fire late and count in milliseconds. The pacer makes up for this much lateness. Otherwise
/// the rate would always fall short, and could never pass 1,000 a second.
const CATCH_UP: Duration = Duration::from_millis(5);
/// The pause after a 429 that names no time. It is short, since many quotas renew each second.
pub(crate) const DEFAULT_PAUSE: Duration = Duration::from_millis(250);

#[derive(Clone, Debug, Default)]
pub(crate) struct Pacer {
    last: Option<Scheduled>,
    /// The earlier value of `last`, which is restored if its permit is given back.
    before_last: Option<Scheduled>,
    pub(crate) permits_taken: u64,
    pub(crate) paused_until: Option<Instant>,
    pub(crate) learned: Learned,
}

/// A permit's place in the even schedule.
#[derive(Clone, Copy, Debug)]
struct Scheduled {
    at: Instant,
    /// How long before `at` the permit was taken. It is above zero only in a burst.
    lead: Duration,
    /// The interval between permits at that time.
    interval: Duration,
}

impl Scheduled {
    /// The permit's place in the schedule, under the current interval and burst.
    ///
    /// The lead is kept as a number of permits, not as a time. Otherwise a burst at a slow rate
    /// would stall a faster rate for minutes, and a drop in the rate would grant a new burst.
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

/// A permit that was taken.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RatePermit {
    pub(crate) at: Instant,
    /// Counts from 1.
    pub(crate) number: u64,
    /// The call waited for this rate and for nothing slower, so a faster rate would have helped it.
    pub(crate) was_held_back: bool,
}

/// What an answer says about the rate.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Signal {
    Passed,
    Throttled {
        retry_after: Option<Duration>,
    },
    /// It says nothing, as with a failure of another kind.
    Neutral,
}

impl Signal {
    /// Whether the answer can change the pacer, so that its headers are worth parsing.
    pub(crate) fn matters_to(self, pace: &Pace) -> bool {
        pace.interval.is_none() || matches!(self, Self::Throttled { .. })
    }
}

impl Pacer {
    pub(crate) fn with_permits_taken(permits: u64) -> Self {
        Self { permits_taken: permits, ..Self::default() }
    }

    /// When the next permit is due.
    pub(crate) fn next(&self, pace: &Pace, now: Instant) -> Instant {
        self.schedule(self.interval(pace, now), pace, now).1
    }

    /// How long a call will wait for its permit. `ahead` counts the calls in front of it.
    pub(crate) fn forecast(&self, pace: &Pace, ahead: u64, now: Instant) -> Forecast {
        let interval = self.interval(pace, now);
        let (scheduled, due) = self.schedule(interval, pace, now);
        let start = scheduled.map_or(now, |at| at.max(now));
        let wait = |queue| {
            let paced = after(start, queue).checked_sub(burst_span(interval, pace.burst));
            paced.unwrap_or(now).max(due) - now
        };
        let at_this_rate = scale(interval, ahead as f64);
        if pace.interval.is_some() {
            return Forecast::exactly(wait(at_this_rate));
        }
        let queue = self.learned.time_to_serve(at_this_rate, now);
        let for_quota = self.learned.advertised.forecast(self.permits_taken + ahead, now);
        Forecast { least: wait(queue.least), most: wait(queue.most) }.max(for_quota)
    }

    /// Takes the next permit if it is due. `arrived` is when the call began to wait.
    pub(crate) fn take(
        &mut self,
        pace: &Pace,
        arrived: Instant,
        now: Instant,
    ) -> Option<RatePermit> {
        let interval = self.interval(pace, now);
        let (scheduled, due) = self.schedule(interval, pace, now);
        if due > now {
            return None;
        }
        // Time in which nobody asked for a permit is not saved up.
        let lately = now.checked_sub(CATCH_UP).unwrap_or(now);
        let earliest = arrived.max(lately);
        let at = scheduled.map_or(earliest, |at| at.max(earliest));
        self.before_last =
            self.last.replace(Scheduled { at, lead: at.duration_since(now), interval });
        self.permits_taken += 1;
        let was_held_back = arrived < due && due >= lately;
        let permit = RatePermit { at: now, number: self.permits_taken, was_held_back };
        if pace.interval.is_none() {
            self.learned.sent(&permit);
        }
        Some(permit)
    }

    /// Takes back an unused permit, unless a later one has been taken.
    pub(crate) fn give_back(&mut self, permit: &RatePermit) {
        // Only one step back is remembered. A second would forget all earlier permits.
        let can_step_back = self.before_last.is_some() || permit.number == 1;
        if permit.number == self.permits_taken && can_step_back {
            self.last = self.before_last.take();
            self.permits_taken -= 1;
        }
    }

    /// Learns from the answer to the request that used `permit`.
    pub(crate) fn record(
        &mut self,
        pace: &Pace,
        permit: &RatePermit,
        signal: Signal,
        quota: Option<&Quota>,
        now: Instant,
    ) {
        let refill = quota.and_then(Quota::exhausted_for);
        let asked = match signal {
            Signal::Throttled { retry_after } => retry_after.or(refill),
            Signal::Passed | Signal::Neutral => refill,
        };
        let pause = match signal {
            _ if pace.interval.is_none() => {
                self.learned.record(pace, permit, signal, quota, asked, now)
            }
            Signal::Throttled { .. } => asked.or(Some(DEFAULT_PAUSE)),
            Signal::Passed | Signal::Neutral => asked,
        };
        if let Some(pause) = pause {
            self.pause_until(after(now, pause.min(pace.max_pause)));
        }
    }

    /// A pause never shortens an earlier one.
    pub(crate) fn pause_until(&mut self, time: Instant) {
        self.paused_until = self.paused_until.max(Some(time));
    }

    /// Whether forgetting this pacer would let a request out early.
    pub(crate) fn is_holding_back(&self, now: Instant) -> bool {
        let next = self.last.map(|last| after(last.at, last.interval));
        next.max(self.paused_until).max(self.learned.next(self.permits_taken)) > Some(now)
    }

    pub(crate) fn interval(&self, pace: &Pace, now: Instant) -> Duration {
        pace.interval.unwrap_or_else(|| seconds(self.learned.rate(pace, now).recip()))
    }

    /// The next permit's place in the even schedule, if there is one yet, and when it is due.
    fn schedule(
        &self,
        interval: Duration,
        pace: &Pace,
        now: Instant,
    ) -> (Option<Instant>, Instant) {
        let span = burst_span(interval, pace.burst);
        let paced = self.last.map(|last| after(last.rescaled(interval, pace.burst), interval));
        let mut paused_until = self.paused_until;
        if pace.interval.is_none() {
            paused_until = paused_until.max(self.learned.next(self.permits_taken));
        }
        // A pause uses up the burst, so that the partition starts again at an even rate.
        let scheduled = paced.max(paused_until.map(|until| after(until, span)));
        let due = scheduled.and_then(|at| at.checked_sub(span)).max(paused_until);
        (scheduled, due.unwrap_or(now))
    }
}

/// How long before its scheduled time a permit may be taken.
fn burst_span(interval: Duration, burst: u32) -> Duration {
    interval.saturating_mul(burst - 1)
}

#[cfg(test)]
mod tests;
