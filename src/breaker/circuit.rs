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
/// Each failed probe doubles the open time, up to this many times its setting. By default that is
/// a minute, which bounds how long a server that is back goes unused.
const MAX_OPEN_FACTOR: u32 = 12;
/// The wait to report to a refused call while a probe is in flight, since its end is not known.
const WHILE_PROBING: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(crate) struct Circuit {
    phase: Phase,
    /// Counts changes of phase, so that a slow attempt from an earlier phase is ignored.
    epoch: u64,
}

/// What an attempt gets when it is let through, and hands in with its result.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Ticket {
    epoch: u64,
    /// Only a probe has this: the time until which it holds other calls back.
    holds_until: Option<Instant>,
}

/// What an attempt tells the circuit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Report {
    Succeeded,
    Failed,
    /// A good response has begun. `BodyEnded` or `BodyBroke` follows.
    BodyOpened,
    BodyEnded,
    BodyBroke,
}

impl Ticket {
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
        Self { phase: Phase::Closed(FailureWindow::default()), epoch: 0 }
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
    ) -> Result<(Ticket, Option<CircuitState>), Duration> {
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
        Ok((Ticket { epoch: self.epoch, holds_until }, change))
    }

    /// Records an attempt's result. Gives the new state, if this changed it.
    ///
    /// A probe's head closes the circuit. Its ticket is then renewed, so its body still counts.
    pub(crate) fn record(
        &mut self,
        settings: &CircuitBreaker,
        ticket: &mut Ticket,
        report: Report,
        now: Instant,
    ) -> Option<CircuitState> {
        if ticket.epoch != self.epoch {
            return None;
        }
        let failed_probes = match &mut self.phase {
            Phase::Closed(window) => window.trips(report, settings, now).then_some(0)?,
            Phase::HalfOpen { failed_probes, .. } if report == Report::Failed => {
                failed_probes.saturating_add(1)
            }
            _ => {
                let open_bodies = u32::from(report == Report::BodyOpened);
                let window = FailureWindow { open_bodies, ..FailureWindow::default() };
                let state = self.enter(Phase::Closed(window), now);
                *ticket = Ticket { epoch: self.epoch, holds_until: None };
                return Some(state);
            }
        };
        let factor = 2_u32.saturating_pow(failed_probes).min(MAX_OPEN_FACTOR);
        let until = after(now, settings.open_for.saturating_mul(factor));
        Some(self.enter(Phase::Open { until, failed_probes }, now))
    }

    /// Ends an attempt that has shown nothing about the server, so that another can probe.
    pub(crate) fn abandon(&mut self, ticket: Ticket) {
        if let Phase::HalfOpen { held_until, .. } = &mut self.phase
            && ticket.epoch == self.epoch
        {
            // A later probe may have taken its place.
            held_until.take_if(|until| Some(*until) == ticket.holds_until);
        }
    }

    fn enter(&mut self, phase: Phase, now: Instant) -> CircuitState {
        self.phase = phase;
        self.epoch += 1;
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
    /// Adds a result, and tells whether the circuit must open.
    fn trips(&mut self, report: Report, settings: &CircuitBreaker, now: Instant) -> bool {
        if self.last_failure.is_some_and(|last| now.duration_since(last) > FORGET_AFTER) {
            *self = Self { open_bodies: self.open_bodies, ..Self::default() };
        }
        match report {
            Report::BodyOpened => {
                self.open_bodies = self.open_bodies.saturating_add(1);
                return false;
            }
            // A failure has already moved this body into the window.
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
