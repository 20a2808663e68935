//! Getting everything that an attempt needs before it may be sent.
//!
//! [`try_admit`] checks each need in a fixed order, and never waits. If one is not met, it says
//! which. [`admit`] then waits for that one and starts the checks again, since the deadline, the
//! circuit and the token can all change during a wait.

use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::time::{Instant, timeout_at};

use super::admission::Admission;
use super::gates::Gates;
use super::host::Host;
use super::queueing;
use crate::auth::Credential;
use crate::balance::Endpoint;
use crate::breaker::CircuitBreaker;
use crate::config::{Placement, Settings};
use crate::report::{CircuitState, Refusal, ServerState, Timeout};
use crate::target::Target;
use crate::transport::{Deadline, MAX_LOCAL_WAIT};
use crate::util::time::after;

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

/// Fills `admission` with all that the next attempt needs.
pub(crate) async fn admit(admission: &mut Admission<'_>) -> Result<(), Refusal> {
    let gates = admission.gates;
    if let Some(deadline) = gates.plan.timeouts.deadline_at(admission.at) {
        in_time(&deadline, admission.at)?;
    }
    // A call that an open circuit would refuse must not wait or start a refresh first.
    if gates.plan.settings.circuit_breaker.is_some() {
        gates.check_circuit(admission.at)?;
    }
    let queued = match try_admit(admission)? {
        None => Duration::ZERO,
        Some(need) => wait_and_admit(need, admission).await?,
    };
    if admission.permits.is_some() {
        gates.plan.shared.telemetry.waited_for_permits(&gates.plan.labels(), queued);
    }
    Ok(())
}

/// Admits a hedge, which waits only for its signature, and never probes a circuit.
pub(crate) async fn admit_hedge<'a>(
    gates: &'a Gates<'a>,
    index: usize,
    now: Instant,
) -> Option<Admission<'a>> {
    let mut admission = Admission::new(gates, index, now);
    choose_endpoint(&mut admission).ok()?;
    let circuit = admission.host.circuit(gates.plan);
    let is_closed = |now| circuit.is_none_or(|circuit| circuit.state(now) == CircuitState::Closed);
    if !is_closed(now) {
        return None;
    }
    let need = try_admit(&mut admission).ok()?;
    if !matches!(need, None | Some(Need::Signature))
        || !gates.plan.cells.own.budget.hedges.lock().try_spend()
    {
        return None;
    }
    if need.is_some() {
        admission.sign().await.ok()?;
        admission.at = Instant::now();
        if !is_closed(admission.at) || try_admit(&mut admission).ok()?.is_some() {
            return None;
        }
    }
    Some(admission)
}

/// Takes what is available at once. Gives the first need that is not met, if there is one.
#[inline(always)]
fn try_admit(admission: &mut Admission<'_>) -> Result<Option<Need>, Refusal> {
    let plan = admission.gates.plan;
    let target = plan.current_target();
    target.check_kill_switch()?;
    if admission.gates.failover.is_some() {
        choose_endpoint(admission)?;
    }
    let host = admission.host;
    if host.tokens.is_some() && !take_token(admission) {
        return Ok(Some(Need::Token));
    }
    if !target.limits.is_empty() && !take_permits(admission, &target)? {
        return Ok(Some(Need::Permits));
    }
    // The body comes after the queue. Otherwise every queued upload would hold a file open.
    if plan.template.is_streamed() && admission.upload.is_none() && admission.signed.is_none() {
        return Ok(Some(Need::Body));
    }
    if host.signer.is_some() && admission.signed.is_none() {
        return Ok(Some(Need::Signature));
    }
    if plan.options.checkpoint().is_some() && !admission.has_passed_checkpoint {
        return Ok(Some(Need::Checkpoint));
    }
    // The circuit's permit comes last, so that a probe is never held up by a wait.
    if let Some(breaker) = &plan.settings.circuit_breaker
        && !pass_circuit(admission, breaker)?
    {
        return Ok(Some(Need::Endpoint));
    }
    Ok(None)
}

/// Chooses the attempt's endpoint, if it needs one and has none.
#[inline(never)]
fn choose_endpoint(admission: &mut Admission<'_>) -> Result<(), Refusal> {
    if let (Some(failover), None) = (&admission.gates.failover, &admission.endpoint) {
        let permit = failover.choose_endpoint(admission.index == 0, admission.at)?;
        admission.host = failover.host(permit.endpoint);
        admission.endpoint = Some(Box::new(permit));
        admission.credential = None;
        admission.signed = None;
    }
    Ok(())
}

/// Tells whether there is a token to send.
#[inline(never)]
fn take_token(admission: &mut Admission<'_>) -> bool {
    let tokens = admission.host.tokens.as_ref();
    admission.set_credential(tokens.and_then(|tokens| tokens.current(admission.at)));
    if admission.credential.is_none() {
        // If the token expired in the queue, the refresher may need this call's permits.
        admission.permits = None;
    }
    admission.credential.is_some()
}

/// Tells whether the attempt has a permit from each limit.
#[inline(never)]
fn take_permits(admission: &mut Admission<'_>, target: &Target) -> Result<bool, Refusal> {
    if admission.permits.is_none() {
        admission.permits = queueing::try_permits(admission.gates.plan, target, admission.at)?;
        admission.signed.take_if(|_| admission.permits.is_none());
    }
    Ok(admission.permits.is_some())
}

/// Tells whether the circuit lets the attempt through. Without endpoints, "no" is a refusal.
#[inline(never)]
fn pass_circuit(admission: &mut Admission<'_>, breaker: &CircuitBreaker) -> Result<bool, Refusal> {
    let gates = admission.gates;
    let Some(circuit) = admission.host.circuit(gates.plan) else { return Ok(true) };
    let (permit, change) = match circuit.admit(breaker, admission.at) {
        Err(_) if admission.endpoint.is_some() => return Ok(false),
        admitted => admitted.map_err(Refusal::circuit_open)?,
    };
    admission.circuit = Some(permit);
    gates.report_circuit(change, admission.endpoint());
    Ok(true)
}

/// Waits for each need in turn. Gives the time spent in the limits' queues.
#[cold]
fn wait_and_admit<'w>(
    mut need: Need,
    admission: &'w mut Admission<'_>,
) -> BoxFuture<'w, Result<Duration, Refusal>> {
    Box::pin(async move {
        let gates = admission.gates;
        let (timeouts, start) = (&gates.plan.timeouts, admission.at);
        let mut limit = timeouts.wait_limit(start);
        let mut queued = Duration::ZERO;
        loop {
            if need == Need::Permits && timeouts.deadline().is_none() {
                limit = queue_limit(gates.plan.settings, start);
            }
            let waited = wait_for(need, limit, admission).await;
            let (began, now) = (admission.at, Instant::now());
            admission.at = now;
            match need {
                Need::Endpoint | Need::Token => {}
                Need::Permits => {
                    queued += now - began;
                    admission.has_queued = true;
                }
                // The call was not being polled, so this does not show how long its hook takes.
                Need::Body | Need::Signature if admission.keeper.lapses > 0 => {}
                Need::Body | Need::Signature | Need::Checkpoint => {
                    admission.prepared_in += now - began;
                    if admission.has_queued && now >= limit.at {
                        gates.plan.record_deadline_miss(admission.prepared_in, now);
                    }
                }
            }
            match timeouts.deadline_at(now).filter(|moved| moved.at > limit.at) {
                // We woke late and the default deadline has moved, so there may be time after all.
                Some(moved) => {
                    limit = moved;
                    waited.or_else(|refusal| ignore_if_for_time(need, refusal))?;
                }
                None => waited?,
            }
            in_time(&limit, now)?;
            match try_admit(admission)? {
                Some(next) => need = next,
                None => return Ok(queued),
            }
        }
    })
}

/// Limits all the waits of a call that must queue and has no deadline. It leaves room for the wait
/// that the user allows, or else for the longest pause that a server can ask for.
fn queue_limit(settings: &Settings, start: Instant) -> Deadline {
    let wait = settings.max_queue_wait.unwrap_or(settings.max_retry_after);
    Deadline::new(start, wait.saturating_mul(2).max(MAX_LOCAL_WAIT), Timeout::Deadline)
}

/// Ignores a refusal that the old deadline may have caused, if `try_admit` will find the need again.
fn ignore_if_for_time(need: Need, refusal: Refusal) -> Result<(), Refusal> {
    match (need, refusal) {
        (Need::Token, _) | (Need::Permits, Refusal::Limited { is_max_wait: false, .. }) => Ok(()),
        (_, refusal) => Err(refusal),
    }
}

async fn wait_for(
    need: Need,
    limit: Deadline,
    admission: &mut Admission<'_>,
) -> Result<(), Refusal> {
    let gates = admission.gates;
    admission.has_passed_checkpoint = need == Need::Checkpoint;
    if let Some(checkpoint) = gates.plan.options.checkpoint()
        && need != Need::Checkpoint
    {
        checkpoint.must_wait();
    }
    match need {
        Need::Endpoint => admission.endpoint = None,
        Need::Token => get_token_or_move(admission, limit).await?,
        Need::Permits => {
            // The choice would be out of date when the wait ends.
            admission.endpoint.take_if(|permit| !permit.is_trial);
            admission.permits = Some(queueing::wait_for_permits(gates.plan, limit).await?);
        }
        Need::Body => {
            let upload =
                admission.keeper.hold(&mut admission.permits, gates.plan.template.upload());
            admission.upload = within(limit, upload).await?.map(Box::new);
        }
        Need::Signature => within(limit, admission.sign()).await?,
        Need::Checkpoint => pass_checkpoint(gates, admission.endpoint(), limit).await?,
    }
    Ok(())
}

async fn pass_checkpoint(
    gates: &Gates<'_>,
    endpoint: Option<&Endpoint>,
    limit: Deadline,
) -> Result<(), Refusal> {
    let Some(checkpoint) = gates.plan.options.checkpoint() else { return Ok(()) };
    let placement = gates.failover.as_ref().zip(endpoint).map(|(failover, at)| Placement {
        endpoint: at.name.url.clone(),
        url: gates.url_at(endpoint).into_owned(),
        moves_freely: failover.moves_freely,
    });
    within(gates.plan.latest_start(limit, Instant::now()), checkpoint.pass(placement).map(Ok)).await
}

/// A region's token issuer often fails together with the region. So if another endpoint has a token
/// of its own, the call moves there after one failed refresh, or after one read timeout.
async fn get_token_or_move(admission: &mut Admission<'_>, limit: Deadline) -> Result<(), Refusal> {
    let (gates, host, now) = (admission.gates, admission.host, Instant::now());
    let movable = gates.failover.as_ref().zip(admission.endpoint());
    let movable = movable.filter(|(failover, at)| !failover.with_other_tokens(at).is_empty());
    let (Some((failover, endpoint)), Some(tokens)) = (movable, &host.tokens) else {
        return wait_for_token(gates, host, None, limit).await;
    };
    let max_wait = gates.plan.timeouts.read.min((limit.at - now) / 2);
    match timeout_at(after(now, max_wait), tokens.ready(None, now)).await {
        Ok(Ok(())) => return Ok(()),
        // This may be about one tenant's grant, and says nothing of the endpoint.
        Ok(Err(_)) => {}
        Err(_) => admission.record_at_endpoint(ServerState::Failed, false, Instant::now()),
    }
    failover.avoid_token_of(endpoint);
    admission.endpoint = None;
    Ok(())
}

/// Waits for a token other than the refused one, for as long as that leaves time to finish.
pub(crate) async fn wait_for_token(
    gates: &Gates<'_>,
    host: &Host,
    refused: Option<&Credential>,
    limit: Deadline,
) -> Result<(), Refusal> {
    let Some(tokens) = &host.tokens else { return Ok(()) };
    let latest = gates.plan.latest_start(limit, Instant::now());
    within(latest, tokens.ready(refused, latest.at)).await
}

fn in_time(limit: &Deadline, now: Instant) -> Result<(), Refusal> {
    if now < limit.at { Ok(()) } else { Err(Refusal::Deadline(limit.timeout)) }
}

pub(crate) async fn within<T>(
    limit: Deadline,
    future: impl Future<Output = Result<T, Refusal>>,
) -> Result<T, Refusal> {
    timeout_at(limit.at, future).await.unwrap_or(Err(Refusal::Deadline(limit.timeout)))
}
