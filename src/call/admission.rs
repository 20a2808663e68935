//! Admission: everything that an attempt needs before it may be sent.
//!
//! [`Gates::try_admit`] checks each need in a fixed order, and never waits. If one is not met, it
//! says which. [`Gates::admit`] then waits for that one and starts the checks again, since the
//! deadline, the circuit and the token can all change during a wait.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::time::{Instant, timeout_at};

use super::Placement;
use super::gates::{Gates, HostGates, check_kill_switch, circuit_open};
use crate::auth::{Credential, Signed};
use crate::balance::{Endpoint, EndpointPermit, EndpointSignal};
use crate::breaker::{CircuitPermit, CircuitState};
use crate::limit::Permits;
use crate::report::Refusal;
use crate::transport::{Deadline, Upload};
use crate::util::time::after;

/// What one attempt has been granted. Dropping it gives everything back.
pub(super) struct Admission<'a> {
    /// The time of the last check. Once admitted, the attempt starts at this time.
    pub(super) at: Instant,
    /// The attempt's place in the history, from 0.
    pub(super) index: usize,
    /// `None` if the API has no endpoints.
    pub(super) endpoint: Option<Box<EndpointPermit<'a>>>,
    pub(super) host: &'a HostGates,
    pub(super) credential: Option<Arc<Credential>>,
    pub(super) permits: Option<Permits>,
    pub(super) has_queued: bool,
    /// The time that the body factory, the signer and the checkpoint took.
    pub(super) prepared_in: Duration,
    pub(super) upload: Option<Box<Upload>>,
    pub(super) circuit: Option<CircuitPermit<'a>>,
    /// The whole request, if the origin has a signer.
    pub(super) signed: Option<Box<Signed>>,
    has_passed_checkpoint: bool,
}

impl<'a> Admission<'a> {
    #[inline]
    pub(super) fn new(gates: &'a Gates<'_>, index: usize, now: Instant) -> Self {
        Self {
            at: now,
            index,
            endpoint: None,
            host: &gates.own_host,
            signed: None,
            credential: None,
            permits: None,
            has_queued: false,
            prepared_in: Duration::ZERO,
            upload: None,
            circuit: None,
            has_passed_checkpoint: false,
        }
    }

    #[inline]
    pub(super) fn endpoint(&self) -> Option<&'a Endpoint> {
        self.endpoint.as_ref().map(|permit| permit.endpoint)
    }

    /// The token may have expired or been replaced while the signer ran. The signature is then
    /// void.
    #[inline]
    fn set_credential(&mut self, credential: Option<Arc<Credential>>) {
        if self.credential.as_ref().map(Arc::as_ptr) != credential.as_ref().map(Arc::as_ptr) {
            self.signed = None;
        }
        self.credential = credential;
    }
}

/// What an attempt must wait for.
#[derive(Clone, Copy, PartialEq)]
enum Need {
    /// The circuit of the chosen endpoint has refused it, so it needs another.
    Endpoint,
    Token,
    Permits,
    Body,
    Signature,
    Checkpoint,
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
        if admission.permits.is_some() {
            self.plan.shared.telemetry.waited_for_turn(&self.plan.labels(), queued);
        }
        Ok(())
    }

    /// Admits a hedge, which waits only for its signature, and never probes a circuit.
    pub(super) async fn admit_hedge(&'a self, index: usize, now: Instant) -> Option<Admission<'a>> {
        let mut admission = Admission::new(self, index, now);
        self.choose_endpoint(&mut admission).ok()?;
        let circuit = admission.host.circuit.as_ref();
        let is_closed = |now| circuit.is_none_or(|it| it.state(now) == CircuitState::Closed);
        if !is_closed(now) {
            return None;
        }
        let need = self.try_admit(&mut admission).ok()?;
        if !matches!(need, None | Some(Need::Signature)) || !self.budget.hedges.lock().try_spend() {
            return None;
        }
        if need.is_some() {
            self.sign(&mut admission).await.ok()?;
            admission.at = Instant::now();
            if !is_closed(admission.at) || self.try_admit(&mut admission).ok()?.is_some() {
                return None;
            }
        }
        Some(admission)
    }

    /// Takes what is available at once. Gives the first need that is not met, if there is one.
    #[inline]
    fn try_admit(&'a self, admission: &mut Admission<'a>) -> Result<Option<Need>, Refusal> {
        let (target, now) = (self.plan.current_target(), admission.at);
        check_kill_switch(&target)?;
        self.choose_endpoint(admission)?;
        let host = admission.host;
        if let Some(tokens) = &host.tokens {
            admission.set_credential(tokens.current(now));
            if admission.credential.is_none() {
                // If the token expired in the queue, the refresher may need this call's permits.
                admission.permits = None;
                return Ok(Some(Need::Token));
            }
        }
        if admission.permits.is_none() && target.has_limits() {
            admission.permits = self.try_permits(&target, now)?;
            if admission.permits.is_none() {
                admission.signed = None;
                return Ok(Some(Need::Permits));
            }
        }
        // The body comes after the queue. Otherwise every queued upload would hold a file open.
        if self.plan.template.is_streamed()
            && admission.upload.is_none()
            && admission.signed.is_none()
        {
            return Ok(Some(Need::Body));
        }
        if host.signer.is_some() && admission.signed.is_none() {
            return Ok(Some(Need::Signature));
        }
        if self.plan.options.checkpoint().is_some() && !admission.has_passed_checkpoint {
            return Ok(Some(Need::Checkpoint));
        }
        // The circuit's permit comes last, so that a probe is never held up by a wait.
        if let (Some(circuit), Some(breaker)) =
            (&host.circuit, &self.plan.settings().api.circuit_breaker)
        {
            let (permit, change) = match circuit.admit(breaker, now) {
                Err(_) if admission.endpoint.is_some() => return Ok(Some(Need::Endpoint)),
                admitted => admitted.map_err(circuit_open)?,
            };
            admission.circuit = Some(permit);
            self.report_change(change, admission.endpoint());
        }
        Ok(None)
    }

    /// Chooses the attempt's endpoint, if it needs one and has none.
    #[inline]
    fn choose_endpoint(&'a self, admission: &mut Admission<'a>) -> Result<(), Refusal> {
        if let (Some(failover), None) = (&self.failover, &admission.endpoint) {
            let permit = failover.choose_endpoint(admission.index == 0, admission.at)?;
            admission.host = failover.host(permit.endpoint);
            admission.endpoint = Some(Box::new(permit));
            admission.credential = None;
            admission.signed = None;
        }
        Ok(())
    }

    /// Waits for each need in turn. Gives the time spent in the limits' queues.
    #[cold]
    fn wait_and_admit<'w>(
        &'a self,
        mut need: Need,
        admission: &'w mut Admission<'a>,
    ) -> BoxFuture<'w, Result<Duration, Refusal>> {
        Box::pin(async move {
            let limit = self.plan.timeouts.wait_limit(admission.at);
            let mut queued = Duration::ZERO;
            loop {
                let waited = self.wait_for(need, limit, admission).await;
                let (began, now) = (admission.at, Instant::now());
                admission.at = now;
                match need {
                    Need::Endpoint | Need::Token => {}
                    Need::Permits => {
                        queued += now - began;
                        admission.has_queued = true;
                    }
                    Need::Body | Need::Signature | Need::Checkpoint => {
                        admission.prepared_in += now - began;
                        if admission.has_queued && now >= limit.at {
                            self.record_deadline_miss(admission.prepared_in, now);
                        }
                    }
                }
                waited?;
                in_time(&limit, now)?;
                match self.try_admit(admission)? {
                    Some(next) => need = next,
                    None => return Ok(queued),
                }
            }
        })
    }

    async fn wait_for(
        &self,
        need: Need,
        limit: Deadline,
        admission: &mut Admission<'a>,
    ) -> Result<(), Refusal> {
        admission.has_passed_checkpoint = need == Need::Checkpoint;
        if let Some(checkpoint) = self.plan.options.checkpoint()
            && need != Need::Checkpoint
        {
            checkpoint.must_wait();
        }
        match need {
            Need::Endpoint => admission.endpoint = None,
            Need::Token => self.get_token_or_move(admission, limit).await?,
            Need::Permits => {
                // The choice would be out of date when the wait ends.
                admission.endpoint.take_if(|permit| !permit.is_trial);
                admission.permits = Some(self.wait_for_permits(limit).await?);
            }
            Need::Body => {
                admission.upload = within(limit, self.plan.template.upload()).await?.map(Box::new);
            }
            Need::Signature => within(limit, self.sign(admission)).await?,
            Need::Checkpoint => self.pass_checkpoint(admission.endpoint(), limit).await?,
        }
        Ok(())
    }

    async fn pass_checkpoint(
        &self,
        endpoint: Option<&Endpoint>,
        limit: Deadline,
    ) -> Result<(), Refusal> {
        let Some(checkpoint) = self.plan.options.checkpoint() else { return Ok(()) };
        let placement = self.failover.as_ref().zip(endpoint).map(|(failover, it)| Placement {
            endpoint: it.name.url.clone(),
            url: self.url_at(endpoint).into_owned(),
            moves_freely: failover.moves_freely,
        });
        within(self.latest_start(limit, Instant::now()), checkpoint.pass(placement).map(Ok)).await
    }

    /// A region's issuer often fails together with the region. So if another endpoint has a token
    /// of its own, the call waits for one refresh only, and for one read timeout at most.
    async fn get_token_or_move(
        &self,
        admission: &mut Admission<'a>,
        limit: Deadline,
    ) -> Result<(), Refusal> {
        let (host, now) = (admission.host, Instant::now());
        let movable = self.failover.as_ref().zip(admission.endpoint());
        let movable = movable.filter(|(failover, it)| failover.can_do_without_token_of(it));
        let (Some((failover, endpoint)), Some(tokens)) = (movable, &host.tokens) else {
            return self.wait_for_token(host, None, limit).await;
        };
        let max_wait = self.plan.timeouts.read.min((limit.at - now) / 2);
        match timeout_at(after(now, max_wait), tokens.ready(None, now)).await {
            Ok(Ok(())) => return Ok(()),
            // This may be about one tenant's grant, and says nothing of the endpoint.
            Ok(Err(_)) => {}
            Err(_) => self.settle_endpoint(admission, EndpointSignal::Failed, Instant::now()),
        }
        failover.do_without_token_of(endpoint);
        admission.endpoint = None;
        Ok(())
    }

    /// Waits until there is a token, other than the `refused` one, while there is time to finish.
    pub(super) async fn wait_for_token(
        &self,
        host: &HostGates,
        refused: Option<&Credential>,
        limit: Deadline,
    ) -> Result<(), Refusal> {
        let Some(tokens) = &host.tokens else { return Ok(()) };
        let latest = self.latest_start(limit, Instant::now());
        within(latest, tokens.ready(refused, latest.at)).await
    }
}

#[inline]
fn in_time(limit: &Deadline, now: Instant) -> Result<(), Refusal> {
    if now < limit.at { Ok(()) } else { Err(Refusal::Deadline(limit.timeout)) }
}

pub(super) async fn within<T>(
    limit: Deadline,
    future: impl Future<Output = Result<T, Refusal>>,
) -> Result<T, Refusal> {
    timeout_at(limit.at, future).await.unwrap_or(Err(Refusal::Deadline(limit.timeout)))
}
