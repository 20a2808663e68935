//! All that follows a failure: deciding whether to resend, and waiting for that.
//!
//! A healthy call never makes this state.

use std::mem;
use std::time::Duration;

use tokio::time::Instant;

use super::admission::Admission;
use super::admit::wait_for_token;
use super::assess::AttemptContext;
use super::gates::Gates;
use super::patience::{self, Retry};
use super::queueing;
use super::recorder::Recorder;
use super::result::{AttemptResult, Stop};
use crate::balance::Endpoint;
use crate::budget::RetryPermit;
use crate::limit::Priority;
use crate::report::{Class, Effect, FailedAttempt, Refusal, StopReason};
use crate::retry::{Decision, OtherEndpoint, Situation, Used};
use crate::telemetry::Event;
use crate::transport::ReadAhead;
use crate::util::hook::Hook;
use crate::util::jitter;
use crate::util::time::{after, pause};

pub(crate) struct Retries<'a> {
    gates: &'a Gates<'a>,
    used: Used,
    first_failure: Instant,
    has_waited: bool,
    /// The budget's permit for the next attempt, if that is a retry.
    permit: Option<RetryPermit<'a>>,
    /// Kept until the next attempt is admitted, since the call returns it if there is none.
    last: Option<AttemptResult<'a>>,
    /// A final answer whose body broke. The call returns it if no retry gets a better one.
    broken: Option<AttemptResult<'a>>,
    /// The endpoint whose token the call has refreshed.
    refreshed_at: Option<&'a Endpoint>,
    /// The call has been given its refresh back once, because it got another replica's token.
    had_other_replicas_token: bool,
}

impl<'a> Retries<'a> {
    pub(crate) fn new(gates: &'a Gates<'a>) -> Box<Self> {
        Box::new(Self {
            gates,
            used: Used::after(gates.plan.earlier_retries()),
            first_failure: Instant::now(),
            has_waited: false,
            permit: None,
            last: None,
            broken: None,
            refreshed_at: None,
            had_other_replicas_token: false,
        })
    }

    /// Drops the last result, now that a resend has been admitted, and gives that resend its context.
    #[cold]
    pub(crate) fn begin(&mut self, admission: &Admission<'a>, effect: Effect) -> AttemptContext {
        if self.last.is_some() {
            self.broken = self.take_best().filter(AttemptResult::has_broken_body);
        }
        self.restore_refresh(admission);
        let (after_refresh, may_resend_at_once) =
            (self.used.refresh, self.used.may_resend_at_once());
        AttemptContext { effect, after_refresh, may_resend_at_once }
    }

    /// A call may refresh its token once. It may do so again if this attempt goes to an endpoint
    /// with another token. The first refresh that only fetches another replica's token is free too.
    fn restore_refresh(&mut self, admission: &Admission<'a>) {
        if let (Some(earlier), Some(endpoint)) = (self.refreshed_at, admission.endpoint()) {
            self.used.refresh = endpoint.shares_token_with(earlier);
        }
        let credential = admission.credential.as_ref();
        if self.used.refresh && credential.is_some_and(|token| token.is_from_other_replica) {
            self.used.refresh = mem::replace(&mut self.had_other_replicas_token, true);
        }
    }

    /// Takes the result of an attempt, or the refusal to make one. Waits until the next may start,
    /// or says why the call stops. The success of a retry is one such reason.
    pub(crate) async fn prepare(
        &mut self,
        ended: Result<AttemptResult<'a>, Refusal>,
        recorder: &Recorder<'_>,
    ) -> Result<(), Stop> {
        let AttemptResult { assessment, end, .. } = match ended {
            Ok(result) => self.last.insert(result),
            Err(refusal) => return self.wait_if_postponed(refusal).await,
        };
        // A retry that was postponed keeps its permit, since it has yet to be sent.
        if let Some(mut permit) = self.permit.take_if(|_| assessment.class != Class::Postponed) {
            permit.settle(assessment, *end);
        }
        if assessment.class == Class::Success {
            return Err(Stop::Decided(StopReason::Success));
        }
        if let Some(checkpoint) = self.gates.plan.options.checkpoint() {
            checkpoint.assessed(recorder.effect);
        }
        let (decision, other_endpoint) = self.decide(recorder);
        match decision {
            Decision::Stop(reason) => Err(Stop::Decided(reason)),
            Decision::Refresh => self.refresh(recorder).await,
            Decision::Retry(wait) => self.back_off(wait, other_endpoint, recorder).await,
            Decision::Resend(wait) => {
                self.announce(recorder, wait);
                self.drain(wait).await;
                pause(wait).await;
                Ok(())
            }
        }
    }

    /// Tells the log, the user's hook and the operation that a resend follows after `wait`.
    fn announce(&self, recorder: &Recorder<'_>, wait: Duration) {
        let plan = self.gates.plan;
        let last = self.last.as_ref().expect("an attempt has just ended");
        let attempt = &recorder.attempts[last.index];
        plan.emit(Event::Retrying { attempt: (last.index, attempt), wait });
        if let Some(round) = plan.round() {
            round.note_retries(self.used.retries);
        }
        if let Some(Hook(on_retry)) = &plan.settings.on_retry {
            on_retry(&FailedAttempt {
                method: plan.request().method(),
                url: &self.gates.url_at(last.endpoint),
                attempt,
                error: last.result.as_ref().err(),
                cause: attempt,
                is_users_cause: false,
                number: plan.earlier_retries() + last.index as u32 + 1,
                wait,
            });
        }
    }

    /// A refusal stops the call, unless a hook has asked for another try.
    async fn wait_if_postponed(&mut self, refusal: Refusal) -> Result<(), Stop> {
        let Refusal::Postponed { retry_after, .. } = refusal else { return Err(refusal.into()) };
        let plan = self.gates.plan;
        let time_to_wait = self.time_to_wait(Instant::now(), OtherEndpoint::None);
        let situation = Situation::postponed(retry_after, time_to_wait);
        match plan.retry_rules().next(&mut self.used, &situation, jitter::sample()) {
            Decision::Resend(wait) => {
                pause(wait).await;
                Ok(())
            }
            _ => Err(refusal.into()),
        }
    }

    fn decide(&mut self, recorder: &Recorder<'_>) -> (Decision, OtherEndpoint) {
        let (gates, plan) = (self.gates, self.gates.plan);
        let last = self.last.as_ref().expect("an attempt has just ended");
        // This is not `last.end`, since the winner of a race may have ended long before the loser.
        let now = recorder.last_event;
        let other_endpoint = match (&gates.failover, last.endpoint) {
            (Some(failover), Some(endpoint)) => failover.failed(endpoint, &last.assessment, now),
            _ => OtherEndpoint::None,
        };
        let situation = Situation {
            last: last.assessment,
            may_have_acted: recorder.effect == Effect::Possible,
            replayable: plan.template.is_replayable(),
            time_to_wait: self.time_to_wait(now, other_endpoint),
            other_endpoint,
        };
        (plan.retry_rules().next(&mut self.used, &situation, jitter::sample()), other_endpoint)
    }

    fn time_to_wait(&self, now: Instant, other_endpoint: OtherEndpoint) -> Option<Duration> {
        let plan = self.gates.plan;
        // What one endpoint took to fail says nothing of the time that another will need.
        let last = self.last.as_ref().filter(|_| other_endpoint == OtherEndpoint::None);
        let last_attempt = last.map_or(Duration::ZERO, |last| last.latency);
        plan.timeouts.time_to_wait(now, plan.time_to_finish(now), last_attempt)
    }

    async fn refresh(&mut self, recorder: &Recorder<'_>) -> Result<(), Stop> {
        self.drain(Duration::ZERO).await;
        let refused = self.last.as_ref().and_then(|last| last.refused_token.as_deref());
        let limit = self.gates.plan.timeouts.wait_limit(Instant::now());
        let gates = self.gates;
        self.refreshed_at = self.last.as_ref().and_then(|last| last.endpoint);
        if let (Some(failover), Some(endpoint)) = (&gates.failover, self.refreshed_at) {
            failover.return_to(endpoint);
        }
        wait_for_token(gates, gates.host(self.refreshed_at), refused, limit).await?;
        self.announce(recorder, Duration::ZERO);
        Ok(())
    }

    /// Waits for the call's own backoff, and then for the budget.
    async fn back_off(
        &mut self,
        wait: Duration,
        other_endpoint: OtherEndpoint,
        recorder: &Recorder<'_>,
    ) -> Result<(), Stop> {
        let (gates, plan, now) = (self.gates, self.gates.plan, Instant::now());
        gates.check_retry(wait, now)?;
        let is_first = !mem::replace(&mut self.has_waited, true);
        let waiting = plan.cells.own.budget.join(&plan.settings.retry_budget, is_first, now);
        let waiting = waiting.ok_or(Stop::Decided(StopReason::BudgetSpent))?;
        self.announce(recorder, wait);
        self.drain(wait).await;
        pause(after(now, wait) - Instant::now()).await;
        patience::note_absence(plan, after(now, wait));
        // A call from a hook needs no credit, since the calls that hold them may be waiting for it.
        if queueing::demand(plan).priority == Priority::Hook {
            return Ok(());
        }
        let last = self.last.as_ref().expect("an attempt has just ended");
        let (used, first_failure, crowded_since) =
            (&self.used, self.first_failure, waiting.crowded_since);
        let retry =
            Retry { last, used, other_endpoint, first_failure, crowded_since, wait, since: now };
        let patience = retry.patience(plan);
        let time_to_wait = |now| self.time_to_wait(now, other_endpoint);
        self.permit =
            Some(patience::wait_for_permit(gates, waiting, patience, time_to_wait).await?);
        Ok(())
    }

    /// Reads a short response to its end, so that its connection can be used again. Frees its slots
    /// in any case, since the resend may need them.
    async fn drain(&mut self, wait: Duration) {
        if let Some(AttemptResult { result: Ok(reply), .. }) = &mut self.last {
            reply.read_ahead(ReadAhead::to_drain(wait), &self.gates.plan.timeouts).await;
            reply.release_slots();
        }
    }

    /// The attempt to return, if the call ended now.
    pub(crate) fn take_best(&mut self) -> Option<AttemptResult<'a>> {
        let last = self.last.take()?;
        match self.broken.take() {
            Some(earlier) if !last.replaces(&earlier, self.gates.plan.idempotency) => Some(earlier),
            _ => Some(last),
        }
    }
}
