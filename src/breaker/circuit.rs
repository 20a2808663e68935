//! The circuit breaker's state machine.
//!
//! ```text
//! closed --too many failures--> open --`open_for` passes--> half open --probe succeeds--> closed
//!                                 ^-------probe fails-----------'
//! ```
//!
//! A failure rate alone is a poor signal: 500 calls that fail in the same millisecond fill any
//! window, although the server may be fine a moment later. So the circuit opens only when the rate
//! has also stayed high for `min_duration`, and that time counts only while failures keep coming.
//!
//! A response whose body is still open may yet break, so it enters the window only when it ends.
//! But failures must not fill the window alone while many long streams run well. So open bodies
//! count as successes when the rate is worked out, and enter the window as such if a request fails.

use std::mem;
use std::time::Duration;

use tokio::time::Instant;

use super::CircuitBreaker;
use crate::report::CircuitState;
use crate::util::time::after;

/// The sliding window holds this many attempts, a bit for each.
pub(crate) const WINDOW: u32 = u64::BITS;
/// After this long without a failure or a probe, what is known of the server is out of date.
const FORGET_AFTER: Duration = Duration::from_secs(5 * 60);
/// Each failed probe doubles the open time, up to this many times its setting.
const MAX_OPEN_FACTOR: u32 = 12;
/// The wait to report to a refused call while a probe is in flight, since its end is not known.
const WHILE_PROBING: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(crate) struct Circuit {
    phase: Phase,
    /// Counts changes of phase, so that a slow attempt from an earlier phase is ignored.
    epoch: Epoch,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Epoch(u64);

/// When an attempt was let through.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Entry {
    epoch: Epoch,
    /// For a probe, the time until which it holds other calls back.
    holds_until: Option<Instant>,
}

/// What an attempt tells the circuit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Report {
    Succeeded,
    Failed,
    /// A good head has come. One of the next two follows.
    BodyOpened,
    BodyEnded,
    BodyBroke,
}

impl Entry {
    pub(crate) fn is_probe(self) -> bool {
        self.holds_until.is_some()
    }
}

#[derive(Debug)]
enum Phase {
    Closed(FailureWindow),
    Open {
        until: Instant,
        failed_probes: u32,
    },
    /// A probe in flight holds other calls back until `held_until` at most.
    HalfOpen {
        held_until: Option<Instant>,
        failed_probes: u32,
    },
}

impl Circuit {
    pub(crate) fn new() -> Self {
        Self { phase: Phase::Closed(FailureWindow::default()), epoch: Epoch(0) }
    }

    pub(crate) fn state(&self, now: Instant) -> CircuitState {
        match self.phase {
            Phase::Closed(_) => CircuitState::Closed,
            Phase::Open { until, .. } if now < until => CircuitState::Open,
            Phase::Open { .. } | Phase::HalfOpen { .. } => CircuitState::HalfOpen,
        }
    }

    /// A copy without the probe that may be in flight. `None` if the circuit is closed.
    pub(crate) fn fork(&self) -> Option<Self> {
        let phase = match self.phase {
            Phase::Closed(_) => return None,
            Phase::Open { until, failed_probes } => Phase::Open { until, failed_probes },
            Phase::HalfOpen { failed_probes, .. } => {
                Phase::HalfOpen { held_until: None, failed_probes }
            }
        };
        Some(Self { phase, ..Self::new() })
    }

    /// Whether forgetting this circuit would let calls through that it should refuse.
    pub(crate) fn is_guarding(&self, now: Instant) -> bool {
        matches!(self.phase, Phase::Open { until, .. } if now < after(until, FORGET_AFTER))
    }

    /// Succeeds if an attempt would be let through. Otherwise gives the time to wait.
    pub(crate) fn check(&self, now: Instant) -> Result<(), Duration> {
        match self.phase {
            Phase::Open { until, .. } if now < until => Err(until - now),
            Phase::HalfOpen { held_until: Some(until), .. } if now < until => {
                Err(WHILE_PROBING.min(until - now))
            }
            _ => Ok(()),
        }
    }

    /// Lets an attempt through, which must end in [`Self::record`] or [`Self::abandon`].
    /// Also gives the new state, if this changed it.
    pub(crate) fn admit(
        &mut self,
        settings: &CircuitBreaker,
        now: Instant,
    ) -> Result<(Entry, Option<CircuitState>), Duration> {
        self.check(now)?;
        let is_probe = !matches!(self.phase, Phase::Closed(_));
        let holds_until = is_probe.then(|| after(now, settings.open_for));
        let change = match &mut self.phase {
            Phase::Closed(_) => None,
            &mut Phase::Open { failed_probes, .. } => {
                Some(self.enter(Phase::HalfOpen { held_until: holds_until, failed_probes }, now))
            }
            Phase::HalfOpen { held_until, .. } => {
                *held_until = holds_until;
                None
            }
        };
        Ok((Entry { epoch: self.epoch, holds_until }, change))
    }

    /// Records an attempt's result. Gives the new state, if this changed it.
    ///
    /// A probe's head closes the circuit. Its `entry` is then renewed, so that its body still counts.
    pub(crate) fn record(
        &mut self,
        settings: &CircuitBreaker,
        entry: &mut Entry,
        report: Report,
        now: Instant,
    ) -> Option<CircuitState> {
        let failed_probes = match &mut self.phase {
            _ if entry.epoch != self.epoch => return None,
            Phase::Closed(window) => window.trips(report, settings, now).then_some(0)?,
            Phase::HalfOpen { failed_probes, .. } if report == Report::Failed => {
                failed_probes.saturating_add(1)
            }
            _ => {
                let open_bodies = u32::from(report == Report::BodyOpened);
                let window = FailureWindow { open_bodies, ..FailureWindow::default() };
                let state = self.enter(Phase::Closed(window), now);
                *entry = Entry { epoch: self.epoch, holds_until: None };
                return Some(state);
            }
        };
        let factor = 2_u32.saturating_pow(failed_probes).min(MAX_OPEN_FACTOR);
        let until = after(now, settings.open_for.saturating_mul(factor));
        Some(self.enter(Phase::Open { until, failed_probes }, now))
    }

    /// An attempt ended without saying anything about the server.
    pub(crate) fn abandon(&mut self, entry: Entry) {
        if let Phase::HalfOpen { held_until, .. } = &mut self.phase
            && entry.epoch == self.epoch
        {
            // A later probe may have taken its place.
            held_until.take_if(|until| Some(*until) == entry.holds_until);
        }
    }

    fn enter(&mut self, phase: Phase, now: Instant) -> CircuitState {
        self.phase = phase;
        self.epoch.0 += 1;
        self.state(now)
    }
}

#[derive(Debug, Default)]
struct FailureWindow {
    /// The newest attempt is the lowest bit.
    failures: u64,
    attempts: u32,
    /// The responses that are not yet in the window.
    open_bodies: u32,
    last_failure: Option<Instant>,
    /// How long failures have kept coming while their rate was too high.
    failing_for: Duration,
}

impl FailureWindow {
    fn trips(&mut self, report: Report, settings: &CircuitBreaker, now: Instant) -> bool {
        if self.last_failure.is_some_and(|last| now.duration_since(last) > FORGET_AFTER) {
            *self = Self { open_bodies: self.open_bodies, ..Self::default() };
        }
        match report {
            Report::BodyOpened => {
                self.open_bodies = self.open_bodies.saturating_add(1);
                return false;
            }
            // It has entered the window already.
            Report::BodyEnded if self.open_bodies == 0 => return false,
            Report::BodyEnded | Report::BodyBroke => {
                self.open_bodies = self.open_bodies.saturating_sub(1);
            }
            Report::Failed => {
                (0..mem::take(&mut self.open_bodies).min(WINDOW)).for_each(|_| self.push(false));
            }
            Report::Succeeded => {}
        }
        let failed = matches!(report, Report::Failed | Report::BodyBroke);
        self.push(failed);
        let previous_failure = if failed { self.last_failure.replace(now) } else { None };

        let seen = f64::from(self.attempts) + f64::from(self.open_bodies);
        if f64::from(self.failures.count_ones()) < settings.failure_rate * seen {
            self.failing_for = Duration::ZERO;
            return false;
        }
        // A long gap counts only in part. Otherwise a short burst of failures, and one more failure
        // much later, would look like an outage.
        let gap = previous_failure.map_or(Duration::ZERO, |last| now.duration_since(last));
        self.failing_for += gap.min(settings.min_duration / 3);
        failed
            && self.attempts >= settings.min_attempts
            && self.failing_for >= settings.min_duration
    }

    /// The shift drops the oldest attempt from the window.
    fn push(&mut self, failed: bool) {
        self.failures = (self.failures << 1) + u64::from(failed);
        self.attempts = (self.attempts + 1).min(WINDOW);
    }
}

#[cfg(test)]
mod tests;
