//! What a partition knows of its server's health: the retry budget, the circuit, the hedge budget.

use std::pin::pin;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use crate::breaker::circuit::{Circuit, Epoch};
use crate::breaker::settings::{CircuitBreaker, CircuitState};
use crate::retry::budget::{Bucket, Credit, RetryBudget};
use crate::retry::hedge::HedgeBudget;
use crate::state::Retain;
use crate::util::sync::Lock;

#[derive(Debug)]
pub(crate) struct Health {
    bucket: Lock<Bucket>,
    loan_ended: Notify,
    circuit: Option<Lock<Circuit>>,
    pub(crate) hedges: Lock<HedgeBudget>,
}

impl Health {
    pub(crate) fn new(
        budget: &RetryBudget,
        breaker: Option<&CircuitBreaker>,
        now: Instant,
    ) -> Self {
        Self {
            bucket: Lock::new(Bucket::new(budget.clone(), now)),
            loan_ended: Notify::new(),
            circuit: breaker.map(|breaker| Lock::new(Circuit::new(breaker.clone()))),
            hedges: Lock::new(HedgeBudget::new()),
        }
    }

    pub(crate) fn earn(&self) {
        self.bucket.lock().earn();
    }

    pub(crate) fn is_spent(&self, now: Instant) -> bool {
        self.bucket.lock().credit(now) == Credit::Spent
    }

    /// A token for a retry. If all are on loan, waits for one until `limit`.
    pub(crate) async fn borrow(&self, limit: Instant) -> Option<RetryPermit<'_>> {
        loop {
            let mut ended = pin!(self.loan_ended.notified());
            ended.as_mut().enable();
            let credit = self.bucket.lock().borrow(Instant::now());
            match credit {
                Credit::Available => {
                    self.wake_waiters();
                    return Some(RetryPermit { health: self, failed: false });
                }
                Credit::OnLoan => timeout_at(limit, ended).await.ok()?,
                Credit::Spent => return None,
            }
        }
    }

    /// Wakes one for a token that is free, and all of them if none ever will be.
    fn wake_waiters(&self) {
        let credit = self.bucket.lock().credit(Instant::now());
        match credit {
            Credit::Available => self.loan_ended.notify_one(),
            Credit::OnLoan => {}
            Credit::Spent => self.loan_ended.notify_waiters(),
        }
    }

    pub(crate) fn circuit_state(&self, now: Instant) -> CircuitState {
        self.circuit.as_ref().map_or(CircuitState::Closed, |circuit| circuit.lock().state(now))
    }

    /// Whether the circuit would let an attempt through, or else when to come back.
    pub(crate) fn check_circuit(&self, now: Instant) -> Result<(), Duration> {
        self.circuit.as_ref().map_or(Ok(()), |circuit| circuit.lock().check(now))
    }

    /// Lets an attempt through the circuit. Also gives the new state, if this changed it.
    pub(crate) fn pass(
        &self,
        now: Instant,
    ) -> Result<(CircuitPermit<'_>, Option<CircuitState>), Duration> {
        let Some(circuit) = &self.circuit else {
            return Ok((CircuitPermit(None), None));
        };
        let (epoch, change) = circuit.lock().admit(now)?;
        Ok((CircuitPermit(Some((circuit, epoch))), change))
    }
}

impl Retain for Health {
    fn must_retain(&self, now: Instant) -> bool {
        self.circuit.as_ref().is_some_and(|circuit| circuit.lock().is_guarding(now))
    }
}

/// A retry's token. Dropping it gives it back.
#[derive(Debug)]
pub(crate) struct RetryPermit<'a> {
    health: &'a Health,
    failed: bool,
}

impl RetryPermit<'_> {
    pub(crate) fn settle(mut self, failed: bool) {
        self.failed = failed;
    }
}

impl Drop for RetryPermit<'_> {
    fn drop(&mut self) {
        self.health.bucket.lock().settle(self.failed);
        self.health.wake_waiters();
    }
}

/// An attempt's way through the circuit. Dropping it frees the probe's slot, if it was the probe.
#[derive(Debug)]
pub(crate) struct CircuitPermit<'a>(Option<(&'a Lock<Circuit>, Epoch)>);

impl CircuitPermit<'_> {
    /// Gives the circuit's new state, if this result changed it.
    pub(crate) fn settle(mut self, failed: bool, now: Instant) -> Option<CircuitState> {
        let (circuit, epoch) = self.0.take()?;
        circuit.lock().record(epoch, failed, now)
    }
}

impl Drop for CircuitPermit<'_> {
    fn drop(&mut self) {
        if let Some((circuit, epoch)) = self.0 {
            circuit.lock().abandon(epoch);
        }
    }
}
