//! All that follows a failure: deciding whether to resend, and waiting for that.
//!
//! A healthy call never makes this state.

use std::mem;
use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use super::admission::Admission;
use super::admit::wait_for_token;
use super::assess::AttemptContext;
use super::gates::Gates;
use super::recorder::Recorder;
use super::result::AttemptResult;
use super::stop::Stop;
use super::timing::Timing;
use crate::balance::Endpoint;
use crate::budget::RetryPermit;
use crate::report::{Class, Effect, Refusal, StopReason};
use crate::retry::{Decision, OtherEndpoint, Situation, Used};
use crate::transport::ReadAhead;
use crate::util::jitter;
use crate::util::time::{after, pause};

pub(crate) struct Retries<'a> {
    gates: &'a Gates<'a>,
    used: Used,
    /// The budget's permit for the next attempt, if that is a retry.
    permit: Option<RetryPermit<'a>>,
    /// Kept until the next attempt is admitted, since the call returns it if there is none.
    last: Option<AttemptResult<'a>>,
    /// A final answer whose body broke. The call returns it if no retry gets a better one.
    broken: Option<AttemptResult<'a>>,
    /// The endpoint whose token the call has refreshed.
    refreshed_at: Option<&'a Endpoint>,
    /// One refresh has only fetched another replica's token. That one was not counted.
    had_other_replicas_token: bool,
}

impl<'a> Retries<'a> {
    pub(crate) fn new(gates: &'a Gates<'a>) -> Box<Self> {
        Box::new(Self {
            gates,
            used: Used::default(),
            permit: None,
            last: None,
            broken: None,
            refreshed_at: None,
            had_other_replicas_token: false,
        })
    }

    /// Drops the last result, since a resend has been admitted. Earlier attempts had this `effect`.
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

    /// A call may refresh its token once. It gets that refresh back if this attempt goes to an
    /// endpoint with another token, or, once only, if the refresh just took another replica's
    /// token.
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
    /// or says why there is none. That includes a retry that has succeeded.
    pub(crate) async fn prepare(
        &mut self,
        ended: Result<AttemptResult<'a>, Refusal>,
        recorder: &Recorder<'_>,
    ) -> Result<(), Stop> {
        let class = match ended {
            Ok(result) => self.last.insert(result).assessment.class,
            Err(refusal) => return self.wait_if_postponed(refusal).await,
        };
        // A retry that was postponed keeps its permit, since it has yet to be sent.
        if let Some(permit) = self.permit.take_if(|_| class != Class::Postponed) {
            permit.settle(class.is_transient());
        }
        if class == Class::Success {
            return Err(Stop::Decided(StopReason::Success));
        }
        if let Some(checkpoint) = self.gates.plan.options.checkpoint() {
            checkpoint.assessed(recorder.effect);
        }
        match self.decide(recorder) {
            Decision::Stop(reason) => Err(Stop::Decided(reason)),
            Decision::Refresh => self.refresh(recorder).await,
            Decision::Retry(wait) => self.back_off(wait, recorder).await,
            Decision::Resend(wait) => {
                recorder.retrying(wait);
                self.drain(wait).await;
                pause(wait).await;
                Ok(())
            }
        }
    }

    /// A refusal stops the call, unless a hook has asked for another try.
    async fn wait_if_postponed(&mut self, refusal: Refusal) -> Result<(), Stop> {
        let Refusal::Postponed { retry_after, .. } = refusal else { return Err(refusal.into()) };
        let plan = self.gates.plan;
        let time_to_wait = self.time_to_wait(Instant::now(), Duration::ZERO);
        let situation = Situation::postponed(retry_after, time_to_wait);
        match plan.retry_rules().next(&mut self.used, &situation, jitter::sample()) {
            Decision::Resend(wait) => {
                pause(wait).await;
                Ok(())
            }
            _ => Err(refusal.into()),
        }
    }

    fn decide(&mut self, recorder: &Recorder<'_>) -> Decision {
        let (gates, plan) = (self.gates, self.gates.plan);
        let last = self.last.as_ref().expect("an attempt has just ended");
        let now = recorder.last_event;
        let other_endpoint = match (&gates.failover, last.endpoint) {
            (Some(failover), Some(endpoint)) => failover.failed(endpoint, &last.assessment, now),
            _ => OtherEndpoint::None,
        };
        // What one endpoint took to fail says nothing of the time that another will need.
        let expected =
            if other_endpoint == OtherEndpoint::None { last.latency } else { Duration::ZERO };
        let situation = Situation {
            last: last.assessment,
            may_have_acted: recorder.effect == Effect::Possible,
            replayable: plan.template.is_replayable(),
            // After a race, the attempt that counts may have ended long before the other one.
            time_to_wait: self.time_to_wait(now, expected),
            other_endpoint,
        };
        plan.retry_rules().next(&mut self.used, &situation, jitter::sample())
    }

    fn time_to_wait(&self, now: Instant, last_attempt: Duration) -> Option<Duration> {
        let plan = self.gates.plan;
        plan.timeouts.time_to_wait(now, Timing(plan).time_to_finish(now), last_attempt)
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
        recorder.retrying(Duration::ZERO);
        Ok(())
    }

    async fn back_off(&mut self, wait: Duration, recorder: &Recorder<'_>) -> Result<(), Stop> {
        let (gates, now) = (self.gates, Instant::now());
        gates.check_retry(wait, now)?;
        recorder.retrying(wait);
        self.drain(wait).await;
        if !wait.is_zero() {
            sleep_until(after(now, wait)).await;
        }
        self.permit = gates.borrow_for_retry().await?;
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
