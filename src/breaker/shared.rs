//! One partition's circuit as its calls share it, and the permit that an attempt holds.

use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::time::Instant;

use super::CircuitBreaker;
use super::circuit::{Circuit, Report, Ticket};
use crate::report::CircuitState;
use crate::state::Retain;
use crate::util::poll_watch::PollWatch;
use crate::util::sync::Lock;

#[derive(Debug)]
pub(crate) struct SharedCircuit(Lock<ProbedCircuit>);

#[derive(Debug)]
struct ProbedCircuit {
    circuit: Circuit,
    probe: Option<(Ticket, Weak<PollWatch>)>,
}

impl ProbedCircuit {
    /// A probe that is not being polled must hold no other call back. So this abandons it, and
    /// gives the circuit. The probe's result still counts if it comes first.
    fn without_stalled_probe(&mut self, now: Instant) -> &mut Circuit {
        let is_stalled =
            |watch: &Weak<PollWatch>| watch.upgrade().is_none_or(|watch| watch.is_unpolled(now));
        if let Some((ticket, _)) = self.probe.take_if(|(_, watch)| is_stalled(watch)) {
            self.circuit.abandon(ticket);
        }
        &mut self.circuit
    }
}

impl SharedCircuit {
    pub(crate) fn new() -> Self {
        Self::with(Circuit::new())
    }

    fn with(circuit: Circuit) -> Self {
        Self(Lock::new(ProbedCircuit { circuit, probe: None }))
    }

    /// A copy without the probe that may be in flight. `None` if the circuit is closed.
    pub(crate) fn fork(&self) -> Option<Self> {
        self.0.lock().circuit.fork().map(Self::with)
    }

    pub(crate) fn state(&self, now: Instant) -> CircuitState {
        self.0.lock().circuit.state(now)
    }

    /// Succeeds if an attempt would be let through. Otherwise gives the time to wait.
    pub(crate) fn check(&self, now: Instant) -> Result<(), Duration> {
        self.0.lock().without_stalled_probe(now).check(now)
    }

    /// Lets an attempt through. Also gives the new state, if this changed it.
    pub(crate) fn admit(
        self: &Arc<Self>,
        settings: &CircuitBreaker,
        now: Instant,
    ) -> Result<(CircuitPermit<'_>, Option<CircuitState>), Duration> {
        let (ticket, change) = self.0.lock().without_stalled_probe(now).admit(settings, now)?;
        Ok((CircuitPermit { circuit: self, ticket, is_settled: false }, change))
    }
}

impl Retain for SharedCircuit {
    fn must_retain(&self, now: Instant) -> bool {
        self.0.lock().circuit.is_guarding(now)
    }
}

/// Lets one attempt through the circuit. If a probe's permit is dropped, the next call can probe.
#[derive(Debug)]
pub(crate) struct CircuitPermit<'a> {
    circuit: &'a Arc<SharedCircuit>,
    ticket: Ticket,
    is_settled: bool,
}

impl CircuitPermit<'_> {
    /// Tells the circuit how to see whether the attempt is being polled, if it is a probe.
    pub(crate) fn follow(&self, watch: &Arc<PollWatch>) {
        if self.ticket.is_probe() {
            self.circuit.0.lock().probe = Some((self.ticket, Arc::downgrade(watch)));
        }
    }

    /// Records the attempt's result. Gives the circuit's new state, if this changed it.
    pub(crate) fn settle(
        &mut self,
        settings: &CircuitBreaker,
        report: Report,
        now: Instant,
    ) -> Option<CircuitState> {
        self.is_settled = true;
        self.circuit.0.lock().circuit.record(settings, &mut self.ticket, report, now)
    }

    /// The permit of an attempt that has reported [`Report::BodyOpened`], for its body to keep.
    pub(crate) fn into_open_body(self) -> CircuitBody {
        CircuitBody { circuit: Arc::clone(self.circuit), ticket: self.ticket }
    }
}

/// A response that the circuit counts when its body ends.
pub(crate) struct CircuitBody {
    circuit: Arc<SharedCircuit>,
    ticket: Ticket,
}

impl CircuitBody {
    /// Gives the circuit's new state, if this changed it.
    pub(crate) fn end(
        mut self,
        settings: &CircuitBreaker,
        is_broken: bool,
        now: Instant,
    ) -> Option<CircuitState> {
        let report = if is_broken { Report::BodyBroke } else { Report::BodyEnded };
        self.circuit.0.lock().circuit.record(settings, &mut self.ticket, report, now)
    }
}

impl Drop for CircuitPermit<'_> {
    fn drop(&mut self) {
        if !self.is_settled {
            self.circuit.0.lock().circuit.abandon(self.ticket);
        }
    }
}
