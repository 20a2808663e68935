//! One partition's circuit as its calls share it, and the permit that an attempt holds.

use std::time::Duration;

use tokio::time::Instant;

use super::CircuitBreaker;
use super::circuit::{Circuit, Entry};
use crate::report::CircuitState;
use crate::state::Retain;
use crate::util::sync::Lock;

#[derive(Debug)]
pub(crate) struct SharedCircuit(Lock<Circuit>);

impl SharedCircuit {
    pub(crate) fn new() -> Self {
        Self(Lock::new(Circuit::new()))
    }

    /// A copy without the probe that may be in flight. `None` if the circuit is closed.
    pub(crate) fn fork(&self) -> Option<Self> {
        self.0.lock().fork().map(|circuit| Self(Lock::new(circuit)))
    }

    pub(crate) fn state(&self, now: Instant) -> CircuitState {
        self.0.lock().state(now)
    }

    /// Succeeds if an attempt would be let through. Otherwise gives the time to wait.
    pub(crate) fn check(&self, now: Instant) -> Result<(), Duration> {
        self.0.lock().check(now)
    }

    /// Lets an attempt through. Also gives the new state, if this changed it.
    pub(crate) fn admit(
        &self,
        settings: &CircuitBreaker,
        now: Instant,
    ) -> Result<(CircuitPermit<'_>, Option<CircuitState>), Duration> {
        let (entry, change) = self.0.lock().admit(settings, now)?;
        Ok((CircuitPermit { circuit: self, entry, is_settled: false }, change))
    }
}

impl Retain for SharedCircuit {
    fn must_retain(&self, now: Instant) -> bool {
        self.0.lock().is_guarding(now)
    }
}

/// Lets one attempt through the circuit. If a probe's permit is dropped, the next call can probe.
#[derive(Debug)]
pub(crate) struct CircuitPermit<'a> {
    circuit: &'a SharedCircuit,
    entry: Entry,
    is_settled: bool,
}

impl CircuitPermit<'_> {
    /// Records the attempt's result. Gives the circuit's new state, if this changed it.
    pub(crate) fn settle(
        mut self,
        settings: &CircuitBreaker,
        failed: bool,
        now: Instant,
    ) -> Option<CircuitState> {
        self.is_settled = true;
        self.circuit.0.lock().record(settings, self.entry, failed, now)
    }
}

impl Drop for CircuitPermit<'_> {
    fn drop(&mut self) {
        if !self.is_settled {
            self.circuit.0.lock().abandon(self.entry);
        }
    }
}
