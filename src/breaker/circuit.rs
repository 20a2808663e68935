//! The circuit breaker's state machine.
//!
//! A failure rate alone trips on a blip: 500 calls that fail in the same millisecond are all of
//! any window. So the rate must also have *lasted*, and time counts only while failures keep coming.

use std::time::Duration;

use tokio::time::Instant;

use crate::breaker::settings::{CircuitBreaker, CircuitState};
use crate::util::time::after;

/// The sliding window holds this many attempts, a bit for each.
pub(super) const WINDOW: u32 = u64::BITS;
/// After this long without a failure or a probe, what is known of the server is out of date.
const FORGET_AFTER: Duration = Duration::from_secs(5 * 60);
/// Relapses double the open time, up to this many times its setting.
const MAX_OPEN_FACTOR: u32 = 12;
/// What a call is told while the probe is out, since nobody knows how long that takes.
const WHILE_PROBING: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(crate) struct Circuit {
    settings: CircuitBreaker,
    phase: Phase,
    /// Counts changes of phase, so that a slow attempt from an earlier one is ignored.
    epoch: Epoch,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Epoch(u64);

#[derive(Debug)]
enum Phase {
    Closed(FailureWindow),
    Open { until: Instant, failed_probes: u32 },
    HalfOpen { probing: bool, failed_probes: u32 },
}

impl Circuit {
    pub(crate) fn new(settings: CircuitBreaker) -> Self {
        Self { settings, phase: Phase::Closed(FailureWindow::default()), epoch: Epoch(0) }
    }

    pub(crate) fn state(&self, now: Instant) -> CircuitState {
        match self.phase {
            Phase::Closed(_) => CircuitState::Closed,
            Phase::Open { until, .. } if now < until => CircuitState::Open,
            Phase::Open { .. } | Phase::HalfOpen { .. } => CircuitState::HalfOpen,
        }
    }

    /// Whether forgetting this circuit would let calls through that it should refuse.
    pub(crate) fn is_guarding(&self, now: Instant) -> bool {
        matches!(self.phase, Phase::Open { until, .. } if now < after(until, FORGET_AFTER))
    }

    /// Whether an attempt would be let through, or else when to come back.
    pub(crate) fn check(&self, now: Instant) -> Result<(), Duration> {
        match self.phase {
            Phase::Open { until, .. } if now < until => Err(until - now),
            Phase::HalfOpen { probing: true, .. } => Err(WHILE_PROBING),
            _ => Ok(()),
        }
    }

    /// Lets an attempt through, which must end in [`Self::record`] or [`Self::abandon`].
    /// Also gives the new state, if this changed it.
    pub(crate) fn admit(
        &mut self,
        now: Instant,
    ) -> Result<(Epoch, Option<CircuitState>), Duration> {
        self.check(now)?;
        let change = match &mut self.phase {
            Phase::Closed(_) => None,
            &mut Phase::Open { failed_probes, .. } => {
                Some(self.enter(Phase::HalfOpen { probing: true, failed_probes }, now))
            }
            Phase::HalfOpen { probing, .. } => {
                *probing = true;
                None
            }
        };
        Ok((self.epoch, change))
    }

    /// Takes an attempt's result. Gives the new state, if this changed it.
    pub(crate) fn record(
        &mut self,
        epoch: Epoch,
        failed: bool,
        now: Instant,
    ) -> Option<CircuitState> {
        let failed_probes = match &mut self.phase {
            _ if epoch != self.epoch => return None,
            Phase::Closed(window) => window.trips(failed, &self.settings, now).then_some(0)?,
            Phase::HalfOpen { failed_probes, .. } if failed => failed_probes.saturating_add(1),
            _ => return Some(self.enter(Phase::Closed(FailureWindow::default()), now)),
        };
        let factor = 2_u32.saturating_pow(failed_probes).min(MAX_OPEN_FACTOR);
        let until = after(now, self.settings.open_for.saturating_mul(factor));
        Some(self.enter(Phase::Open { until, failed_probes }, now))
    }

    /// An attempt ended without saying anything about the server.
    pub(crate) fn abandon(&mut self, epoch: Epoch) {
        if let Phase::HalfOpen { probing, .. } = &mut self.phase
            && epoch == self.epoch
        {
            *probing = false;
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
    last_failure: Option<Instant>,
    /// How long failures have kept coming while their rate was too high.
    failing_for: Duration,
}

impl FailureWindow {
    fn trips(&mut self, failed: bool, settings: &CircuitBreaker, now: Instant) -> bool {
        if self.last_failure.is_some_and(|last| now.duration_since(last) > FORGET_AFTER) {
            *self = Self::default();
        }
        self.failures = (self.failures << 1) + u64::from(failed);
        self.attempts = (self.attempts + 1).min(WINDOW);
        let previous_failure = if failed { self.last_failure.replace(now) } else { None };

        if f64::from(self.failures.count_ones()) < settings.failure_rate * f64::from(self.attempts)
        {
            self.failing_for = Duration::ZERO;
            return false;
        }
        // A gap counts only in part, or a blip and one failure long after it would be an outage.
        let gap = previous_failure.map_or(Duration::ZERO, |last| now.duration_since(last));
        self.failing_for += gap.min(settings.min_duration / 3);
        failed
            && self.attempts >= settings.min_attempts
            && self.failing_for >= settings.min_duration
    }
}

#[cfg(test)]
mod tests;
