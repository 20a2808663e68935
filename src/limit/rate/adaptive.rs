//! Finding a server's rate limit without being told it.
//!
//! The method is that of TCP's congestion control, applied to a rate:
//!
//! 1. Until the first 429 the rate grows exponentially.
//! 2. A 429 starts a *run*, which the next success ends. Single requests probe for that end, at
//!    growing gaps.
//! 3. The whole run is one signal. The rate drops to a little under what got through.
//! 4. It then grows slowly, and faster the longer it meets no 429.
//!
//! "What got through" must be measured over the server's window, whose length is not known. But a
//! window is a busy time followed by the run. So the requests before the run are divided by the
//! time up to the run's end, and the starting point that gives the highest rate is taken. An
//! earlier one adds time in which the quota was not used up, and a later one leaves requests out.

use std::time::Duration;

use tokio::time::Instant;

use super::pacer::{DEFAULT_PAUSE, RatePermit};
use crate::limit::forecast::Forecast;
use crate::util::time::{after, seconds};

/// Rates are in requests a second. Most servers allow this one, and growth soon passes it.
const START: f64 = 20.0;
/// No client reaches this rate, so it also stands for "no limit".
pub(crate) const MAX_RATE: f64 = 1e6;

/// A cut lowers the rate by this share, and one step of the recovery raises it by the same.
const CUT: f64 = 0.05;
/// A step takes at least this many successes, so that 429s stay rare under a small quota.
const SUCCESSES_FOR_A_STEP: f64 = 50.0;
/// The slowest growth before the first 429, as a share of the rate in each second.
const SLOWEST_START: f64 = 0.25;

/// A cut is forgotten after this long, if calls have hardly had to wait for the rate since.
const FORGET_AFTER: Duration = Duration::from_secs(5 * 60);

const SECOND: Duration = Duration::from_secs(1);
/// The longest gap between probes, unless an eighth of the run so far is longer.
const PROBE_GAP: Duration = Duration::from_secs(10);

#[derive(Clone, Debug)]
pub(crate) struct AdaptiveRate {
    rate: f64,
    log: SendLog,
    run: Option<ThrottleRun>,
    recovery: Option<Recovery>,
}

#[derive(Clone, Debug)]
struct ThrottleRun {
    /// The first permit that got a 429.
    first: RatePermit,
    rate_before: f64,
    /// When the next probe is due.
    next_probe: Instant,
    /// How long to wait for a probe's answer before sending another.
    probe_timeout: Duration,
    /// The run is forgotten if no probe is sent by this time, since it may have ended unseen.
    expires: Instant,
}

#[derive(Clone, Debug)]
struct Recovery {
    /// When the last 429 cut the rate. Answers to requests that were sent earlier are ignored.
    since: Instant,
    /// The least time that a step takes.
    step_time: Duration,
    steps: f64,
    /// The sum of `1 / rate` over the successes since the cut. It shows how much the rate is used.
    seconds_used: f64,
}

impl Recovery {
    /// A longer pause makes the recovery slower, so that runs that cost more time are rarer.
    fn new(pause: Duration, now: Instant) -> Self {
        let step_time = pause.clamp(DEFAULT_PAUSE, SECOND) * 20;
        Self { since: now, step_time, steps: 0.0, seconds_used: 0.0 }
    }
}

impl Default for AdaptiveRate {
    fn default() -> Self {
        Self { rate: START, log: SendLog::default(), run: None, recovery: None }
    }
}

impl AdaptiveRate {
    pub(crate) fn rate(&self) -> f64 {
        self.rate
    }

    pub(crate) fn was_throttled(&self) -> bool {
        self.recovery.is_some()
    }

    pub(crate) fn has_learned(&self) -> bool {
        self.rate != START || self.was_throttled()
    }

    pub(crate) fn next_probe(&self) -> Option<Instant> {
        Some(self.run.as_ref()?.next_probe)
    }

    /// Skips the growth up to a `rate` that is known to be allowed.
    pub(crate) fn start_from(&mut self, rate: f64) {
        if !self.was_throttled() {
            self.rate = self.rate.max(rate.min(MAX_RATE));
        }
    }

    /// How long a backlog takes while the rate grows exponentially. `at_this_rate` is its time at
    /// the current rate.
    pub(crate) fn time_while_growing(at_this_rate: Duration) -> Forecast {
        let growing_by = |share: f64| seconds((at_this_rate.as_secs_f64() * share).ln_1p() / share);
        Forecast { least: growing_by(1.0), most: growing_by(SLOWEST_START) }
    }

    pub(crate) fn sent(&mut self, permit: &RatePermit) {
        let is_outdated = |recovery: &mut Recovery| {
            let age = permit.at - recovery.since;
            age > FORGET_AFTER && recovery.seconds_used < age.as_secs_f64() / 10.0
        };
        if !permit.was_held_back && self.recovery.take_if(is_outdated).is_some() {
            self.rate = self.rate.max(START);
            self.run = None;
        }
        self.log.add(permit);
        if let Some(run) = &mut self.run {
            run.next_probe = after(permit.at, run.probe_timeout);
        }
    }

    /// Records a success. `tested` is the rate that it has shown to be safe, if it has shown any.
    pub(crate) fn passed(&mut self, permit: &RatePermit, tested: Option<f64>, now: Instant) {
        if self.is_stale(permit) {
            return;
        }
        if self.run.take().is_some() {
            self.log.start_at(permit);
        }
        let Some(rate) = tested else { return };
        match &mut self.recovery {
            Some(Recovery { step_time, steps, seconds_used, .. }) => {
                let step = (step_time.as_secs_f64() * rate).max(SUCCESSES_FOR_A_STEP).recip();
                *steps += step;
                *seconds_used += rate.recip();
                self.rate *= 1.0 + CUT * step * steps.powi(2).clamp(1.0, 20.0);
            }
            None => {
                // Once the rate passes the server's limit, requests get 429s for one round trip. So
                // the further away the server is, the less the rate may gain in a second.
                let gain = (5.0 / (now - permit.at).as_secs_f64()).max(START);
                self.rate += (gain / rate).clamp(SLOWEST_START, 1.0);
            }
        }
    }

    /// Records a 429, and returns how long to pause. `tried` is the rate at which the request was
    /// sent. The pause is at least `asked`, the wait that the server named.
    pub(crate) fn throttled(
        &mut self,
        permit: &RatePermit,
        tried: f64,
        asked: Option<Duration>,
        now: Instant,
    ) -> Duration {
        let least_pause = asked.unwrap_or(DEFAULT_PAUSE);
        if self.is_stale(permit) {
            return least_pause;
        }
        let run = self.run.take().filter(|run| permit.at < run.expires);
        let (first, rate_before) = run.map_or((*permit, tried), |run| (run.first, run.rate_before));

        let so_far = permit.at - first.at;
        let pause = least_pause.max((so_far / 2).min(PROBE_GAP.max(so_far / 8)));
        // A server rounds its wait up to whole seconds. If it names no wait, the run may end at any
        // time in the pause.
        let rest = asked.map_or(pause / 2, |asked| asked.saturating_sub(SECOND));
        let got_through = self.log.highest_rate(&first, so_far.saturating_add(rest));
        // With few calls there are few successes whatever the limit is, so a cut has a floor.
        self.rate = (got_through.min(rate_before) * (1.0 - CUT)).max(rate_before.min(START) / 4.0);

        self.recovery = Some(Recovery::new(least_pause, now));
        let probe_timeout =
            if asked.is_some() { Duration::ZERO } else { (now - permit.at) * 5 / 4 };
        let expires = after(now, pause.saturating_add(PROBE_GAP.max(seconds(2.0 / self.rate))));
        self.run =
            Some(ThrottleRun { first, rate_before, next_probe: now, probe_timeout, expires });
        pause
    }

    fn is_stale(&self, permit: &RatePermit) -> bool {
        self.recovery.as_ref().is_some_and(|recovery| permit.at <= recovery.since)
    }
}

/// These methods serve a rate that replicas learn together.
#[cfg(feature = "valkey")]
impl AdaptiveRate {
    pub(crate) fn last_cut(&self) -> Option<Instant> {
        Some(self.recovery.as_ref()?.since)
    }

    pub(crate) fn set_rate(&mut self, rate: f64) {
        self.rate = rate.min(MAX_RATE);
    }

    /// Starts a recovery, because another replica has got a 429 and paused for this long.
    pub(crate) fn follow_cut(&mut self, pause: Duration, now: Instant) {
        self.recovery = Some(Recovery::new(pause, now));
    }
}

/// Some of the permits since the last run, oldest first. The older they are, the fewer are kept.
#[derive(Clone, Debug, Default)]
struct SendLog(Vec<RatePermit>);

impl SendLog {
    const CAPACITY: usize = 32;
    const RESOLUTION: Duration = Duration::from_millis(100);

    fn add(&mut self, permit: &RatePermit) {
        if self.0.last().is_some_and(|last| permit.at - last.at < Self::RESOLUTION) {
            return;
        }
        if self.0.len() == Self::CAPACITY {
            // Drops the permit whose neighbours are closest to each other, relative to their age.
            let closeness = |index: usize| {
                let before = self.0[index - 1].at;
                let after = self.0[index + 1].at;
                (after - before).div_duration_f64(permit.at - before)
            };
            let inner = 1..Self::CAPACITY - 1;
            let index = inner.min_by(|&a, &b| closeness(a).total_cmp(&closeness(b)));
            self.0.remove(index.unwrap_or(0));
        }
        self.0.push(*permit);
    }

    fn start_at(&mut self, permit: &RatePermit) {
        self.0.retain(|logged| logged.number > permit.number);
        self.0.truncate(Self::CAPACITY - 1);
        self.0.insert(0, *permit);
    }

    /// The highest rate from any logged permit to the end of a run of 429s. `first` is the permit
    /// that began the run, and `run` is its length. A span counts as a second at least.
    fn highest_rate(&self, first: &RatePermit, run: Duration) -> f64 {
        let rates = self.0.iter().map(|start| {
            let span = (first.at - start.at).saturating_add(run).max(SECOND);
            first.number.saturating_sub(start.number) as f64 / span.as_secs_f64()
        });
        rates.fold(0.0, f64::max)
    }
}

#[cfg(test)]
mod tests;
