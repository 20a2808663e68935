//! Admission: everything that an attempt needs before it may be sent.
//!
//! [`Gates::try_admit`] checks each need in a fixed order, and never waits. If one is not met, it
//! says which. [`Gates::admit`] then waits for that one and starts the checks again, since the
//! deadline, the circuit and the token can all change during a wait.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use reqwest::Request;
use tokio::time::{Instant, timeout_at};

use super::gates::{Gates, check_kill_switch, circuit_open};
use crate::auth::{Credential, Signer};
use crate::breaker::{CircuitPermit, CircuitState};
use crate::config::Target;
use crate::limit::{RateGates, RatePermits, Waiter};
use crate::report::Refusal;
use crate::transport::{Deadline, MIN_ATTEMPT_TIME, Upload};

/// What one attempt has been granted. Dropping it gives everything back.
pub(super) struct Admission<'a> {
    /// The time of the last check. Once admitted, the attempt starts at this time.
    pub(super) at: Instant,
    /// The attempt's place in the history, from 0.
    pub(super) index: usize,
    pub(super) credential: Option<Arc<Credential>>,
    pub(super) rate: Option<RatePermits>,
    pub(super) upload: Option<Box<Upload>>,
    pub(super) circuit: Option<CircuitPermit<'a>>,
    /// The whole request, if the origin has a signer.
    pub(super) signed: Option<Box<Request>>,
}

impl Admission<'_> {
    #[inline]
    pub(super) fn new(index: usize, now: Instant) -> Self {
        Self {
            at: now,
            index,
            signed: None,
            credential: None,
            rate: None,
            upload: None,
            circuit: None,
        }
    }
}

/// What an attempt must wait for.
#[derive(Clone, Copy, PartialEq)]
enum Need {
    Token,
    Turn,
    Body,
}

impl<'a> Gates<'a> {
    /// Fills `admission` with all that the next attempt needs.
    #[inline]
    pub(super) async fn admit(&'a self, admission: &mut Admission<'a>) -> Result<(), Refusal> {
        if let Some(deadline) = &self.plan.timeouts.deadline {
            in_time(deadline, admission.at)?;
        }
        // A call that an open circuit would refuse must not wait or start a refresh first.
        self.check_circuit(admission.at)?;
        let queued = match self.try_admit(admission)? {
            None => Duration::ZERO,
            Some(need) => self.wait_and_admit(need, admission).await?,
        };
        if admission.rate.is_some() {
            self.plan.shared.telemetry.waited_for_turn(&self.plan.labels(), queued);
        }
        match self.signer {
            Some(signer) => self.sign_until_current(signer, admission).await,
            None => Ok(()),
        }
    }

    /// Admits a hedge, which waits only for its signature, and never probes a circuit.
    pub(super) async fn admit_hedge(&'a self, index: usize, now: Instant) -> Option<Admission<'a>> {
        let mut admission = Admission::new(index, now);
        let is_closed =
            |at| self.circuit.as_ref().is_none_or(|it| it.state(at) == CircuitState::Closed);
        let is_admitted = is_closed(now)
            && matches!(self.try_admit(&mut admission), Ok(None))
            && self.budget.hedges.lock().try_spend();
        if let Some(signer) = self.signer.filter(|_| is_admitted) {
            self.sign(signer, &mut admission).await.ok()?;
            admission.signed.as_ref().filter(|_| is_closed(admission.at))?;
            self.admit_signed(&mut admission).ok()?;
        }
        is_admitted.then_some(admission)
    }

    /// Takes what is available at once. Gives the first need that is not met, if there is one.
    #[inline]
    fn try_admit(&'a self, admission: &mut Admission<'a>) -> Result<Option<Need>, Refusal> {
        let (target, now) = (self.plan.current_target(), admission.at);
        check_kill_switch(&target)?;
        if let Some(tokens) = &self.tokens {
            admission.credential = tokens.current(now);
            if admission.credential.is_none() {
                // If the token expired in the queue, the refresher may need this call's turn.
                admission.rate = None;
                return Ok(Some(Need::Token));
            }
        }
        if admission.rate.is_none() && target.has_rate_limit() {
            admission.rate = self.rate_gates(&target, now).try_acquire(now);
            if admission.rate.is_none() {
                return Ok(Some(Need::Turn));
            }
        }
        // The body comes after the queue. Otherwise every queued upload would hold a file open.
        if self.plan.template.is_streamed() && admission.upload.is_none() {
            return Ok(Some(Need::Body));
        }
        // The circuit's permit comes last, so that a probe is never held up by a wait.
        match self.signer {
            Some(_) => self.check_circuit(now)?,
            None => self.pass_circuit(admission)?,
        }
        Ok(None)
    }

    /// The kill switch and the circuit may have changed while the signer ran.
    fn admit_signed(&'a self, admission: &mut Admission<'a>) -> Result<(), Refusal> {
        check_kill_switch(&self.plan.current_target())?;
        self.pass_circuit(admission)
    }

    #[inline]
    fn pass_circuit(&'a self, admission: &mut Admission<'a>) -> Result<(), Refusal> {
        if let Some(circuit) = &self.circuit {
            let (permit, change) = circuit.admit(admission.at).map_err(circuit_open)?;
            admission.circuit = Some(permit);
            self.announce(change);
        }
        Ok(())
    }

    /// Waits for each need in turn. Gives the time spent in the rate limit's queue.
    #[cold]
    fn wait_and_admit<'w>(
        &'a self,
        mut need: Need,
        admission: &'w mut Admission<'a>,
    ) -> BoxFuture<'w, Result<Duration, Refusal>> {
        Box::pin(async move {
            let (limit, mut queued) = (self.plan.timeouts.wait_limit(admission.at), Duration::ZERO);
            loop {
                match need {
                    Need::Token => self.wait_for_token(None, limit).await?,
                    Need::Turn => {
                        admission.rate = Some(self.wait_for_turn(limit).await?);
                        queued += admission.at.elapsed();
                    }
                    Need::Body => {
                        let upload = within(limit, self.plan.template.upload()).await?;
                        admission.upload = upload.map(Box::new);
                    }
                }
                admission.at = Instant::now();
                in_time(&limit, admission.at)?;
                match self.try_admit(admission)? {
                    Some(next) => need = next,
                    None => return Ok(queued),
                }
            }
        })
    }

    /// Signs the request, and starts admission again if its token did not outlast the signer.
    #[cold]
    fn sign_until_current<'w>(
        &'a self,
        signer: &'a Signer,
        admission: &'w mut Admission<'a>,
    ) -> BoxFuture<'w, Result<(), Refusal>> {
        Box::pin(async move {
            let limit = self.plan.timeouts.wait_limit(admission.at);
            loop {
                self.sign(signer, admission).await?;
                if admission.signed.is_some() {
                    return self.admit_signed(admission);
                }
                in_time(&limit, admission.at)?;
                *admission = Admission::new(admission.index, admission.at);
                self.wait_and_admit(Need::Token, admission).await?;
            }
        })
    }

    /// Waits until there is a token, other than the `refused` one.
    pub(super) async fn wait_for_token(
        &self,
        refused: Option<&Credential>,
        limit: Deadline,
    ) -> Result<(), Refusal> {
        match &self.tokens {
            Some(tokens) => within(limit, tokens.ready(refused, limit.at - MIN_ATTEMPT_TIME)).await,
            None => Ok(()),
        }
    }

    /// Waits in the queues of the rate limits. After each reload the call looks its limits up
    /// again. It keeps its number, and so its place, even if it moves to another queue.
    async fn wait_for_turn(&self, limit: Deadline) -> Result<RatePermits, Refusal> {
        let shared = self.plan.shared;
        let (number, until) = (shared.next_waiter(), limit.at - MIN_ATTEMPT_TIME);
        let waiter = Waiter { number, arrived: Instant::now(), until };
        let mut has_place = false;
        loop {
            // Made before the target is read, so that no reload can fall between the two.
            let reloaded = shared.reloaded.notified();
            let target = self.plan.current_target();
            check_kill_switch(&target)?;
            let gates = self.rate_gates(&target, Instant::now());
            if has_place || gates.can_serve(&waiter) {
                has_place = true;
                tokio::select! {
                    biased;
                    () = reloaded => continue,
                    permits = gates.acquire(waiter) => if let Some(permits) = permits {
                        return Ok(permits);
                    },
                }
            }
            return Err(Refusal::RateLimited { retry_after: gates.retry_after(Instant::now()) });
        }
    }

    #[inline]
    fn rate_gates(&self, target: &Target, now: Instant) -> RateGates {
        let (url, name) = (self.plan.request().url(), self.plan.options.partition());
        target.with_partition(url, name, |partition| target.rate_gates(partition, now))
    }
}

#[inline]
pub(super) fn in_time(limit: &Deadline, now: Instant) -> Result<(), Refusal> {
    if now < limit.at { Ok(()) } else { Err(Refusal::Deadline(limit.timeout)) }
}

pub(super) async fn within<T>(
    limit: Deadline,
    future: impl Future<Output = Result<T, Refusal>>,
) -> Result<T, Refusal> {
    timeout_at(limit.at, future).await.unwrap_or(Err(Refusal::Deadline(limit.timeout)))
}
