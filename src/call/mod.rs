//! The one path that every call takes.
//!
//! ```text
//! call:     resolve settings -> deadline -> key -> loop -> history, body guard
//! attempt:  pick endpoint -> admit -> stamp token, sign -> send -> assess -> settle
//! ```
//!
//! | Type | Job |
//! | --- | --- |
//! | [`Plan`] | Holds what is fixed before the first attempt |
//! | [`Gates`] | Admits each attempt, and passes its result to the budget, circuit, limits and token |
//! | [`Failover`](failover::Failover) | Knows which of the API's endpoints the call may still use |
//! | [`Sender`] | Sends one attempt and assesses it |
//! | [`Recorder`] | Writes the history, and reports it however the call ends |
//! | [`Call`] | Runs the loop |
//!
//! The cost of a healthy call is mostly the code and memory that it touches. So every wait, and all
//! that follows a failure, is in a boxed future of its own. Run the `overhead` benchmark if you
//! change that, or one of the `inline` and `cold` hints.

mod admission;
mod assess;
mod attempt;
mod checkpoint;
mod exchange;
mod failover;
mod feedback;
mod gates;
mod plan;
mod queueing;
mod race;
mod recorder;
mod result;
mod stamp;
mod timing;

use std::mem;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use http::Extensions;
use reqwest::{Request, Response};
use reqwest_middleware::{Error, Next};
use tokio::time::{Instant, sleep_until};

use self::admission::Admission;
use self::attempt::{AttemptContext, Sender};
pub(crate) use self::checkpoint::{Checkpoint, Placement};
use self::feedback::RunningAttempt;
use self::gates::Gates;
use self::plan::Plan;
use self::recorder::Recorder;
use self::result::AttemptResult;
use crate::auth::isolation;
use crate::balance::Endpoint;
use crate::client::Shared;
use crate::report::{CallError, Cause, NotSent, Refusal, StopReason};
use crate::retry::{AttemptFacts, Class, Effect, OtherEndpoint, RetryPermit, Step, Used};
use crate::transport::{ReadAhead, hide_url, refusal_error};
use crate::util::time::{after, pause};
use crate::util::{jitter, secrets};

pub(crate) fn run<'a>(
    shared: &'a Shared,
    mut request: Request,
    extensions: &'a mut Extensions,
    next: Next<'a>,
) -> BoxFuture<'a, Result<Response, Error>> {
    Box::pin(async move {
        let plan = Plan::new(shared, &mut request, extensions);
        let gates = Gates::new(&plan);
        let sender = Sender { plan: &plan, gates: &gates, next };
        let mut call = Call::new(&sender, extensions);
        let stop = call.drive(extensions).await;
        if gates.hosts().any(|host| host.own_rotation().is_some()) {
            Box::pin(gates.wait_for_rotations()).await;
        }
        call.finish(stop)
    })
}

/// Why a call goes no further.
enum Stop {
    /// The result of the last attempt allows no other, or needs none.
    Decided(StopReason),
    Refused(Refusal),
}

impl From<Refusal> for Stop {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

struct Call<'a> {
    sender: &'a Sender<'a>,
    recorder: Recorder<'a>,
    used: Used,
    /// The budget's permit for the next attempt, if that is a retry.
    retry_permit: Option<RetryPermit<'a>>,
    /// Kept until the next attempt is admitted, since the call returns it if there is none.
    last: Option<AttemptResult<'a>>,
    /// A final answer whose body broke. The call returns it if no retry gets a better one.
    cut_short: Option<Box<AttemptResult<'a>>>,
    /// The endpoint whose token the call has refreshed.
    refreshed_at: Option<&'a Endpoint>,
    /// One refresh has only fetched another replica's token. That one was not counted.
    had_other_replicas_token: bool,
}

impl<'a> Call<'a> {
    #[inline]
    fn new(sender: &'a Sender<'a>, extensions: &Extensions) -> Self {
        let recorder = Recorder::new(sender.plan, extensions);
        let used = Used::default();
        Self {
            sender,
            recorder,
            used,
            retry_permit: None,
            last: None,
            cut_short: None,
            refreshed_at: None,
            had_other_replicas_token: false,
        }
    }

    /// Makes attempts until one succeeds or something stops the call.
    async fn drive(&mut self, extensions: &mut Extensions) -> Stop {
        let Sender { plan, gates, .. } = *self.sender;
        if let Some(checkpoint) = plan.options.checkpoint() {
            checkpoint.entered(plan.settings());
        }
        if let Err(error) = gates.start() {
            return Stop::Refused(error.into());
        }
        let mut now = plan.start;
        loop {
            let refusal = {
                let mut admission = Admission::new(gates, self.recorder.next_index(), now);
                let refusal = gates.admit(&mut admission).await.err();
                if refusal.is_none()
                    && self.attempt(&mut admission, extensions).await == Class::Success
                {
                    return Stop::Decided(StopReason::Success);
                }
                refusal
            };
            if let Err(stop) = self.prepare_resend(refusal).await {
                return stop;
            }
            now = Instant::now();
        }
    }

    /// Makes one attempt, with its hedge if it gets one. Gives the class of the result.
    async fn attempt(
        &mut self,
        admission: &mut Admission<'a>,
        extensions: &mut Extensions,
    ) -> Class {
        let sender = self.sender;
        if self.last.is_some() {
            self.cut_short = self.take_best().filter(AttemptResult::is_cut_short).map(Box::new);
        }
        self.restore_refresh(admission);
        let context = AttemptContext {
            effect: self.recorder.effect,
            after_refresh: self.used.refresh,
            may_resend_at_once: self.used.may_resend_at_once(),
        };
        let progress = sender.track(admission, extensions);
        self.recorder.begin(&progress, admission);
        let hedge = sender.plan.hedge().map(|hedge| (hedge, extensions.clone()));
        let running = RunningAttempt::new(sender.gates, admission);
        // An attempt that lost its race is dropped before it is recorded, which shows if it left.
        let result = {
            let attempt = pin!(sender.attempt(running.admission, &progress, context, extensions));
            match hedge {
                None => attempt.await,
                Some((hedge, extensions)) => {
                    let recorder = &mut self.recorder;
                    Box::pin(race::run(sender, attempt, context, hedge, extensions, recorder)).await
                }
            }
        };
        running.end();
        let class = result.assessment.class;
        // A retry that was postponed keeps its permit, since it has yet to be sent.
        if let Some(permit) = self.retry_permit.take_if(|_| class != Class::Postponed) {
            permit.settle(class.is_transient());
        }
        self.recorder.end(self.last.insert(result), sender.gates.failover.as_deref());
        class
    }

    /// A call may refresh its token once. It gets that refresh back if this attempt goes to an
    /// endpoint with another token, or, once only, if the refresh just took another replica's
    /// token.
    #[inline]
    fn restore_refresh(&mut self, admission: &Admission<'a>) {
        if let (Some(earlier), Some(endpoint)) = (self.refreshed_at, admission.endpoint()) {
            self.used.refresh = endpoint.shares_token_with(earlier);
        }
        let credential = admission.credential.as_ref();
        if self.used.refresh && credential.is_some_and(|it| it.is_from_other_replica) {
            self.used.refresh = mem::replace(&mut self.had_other_replicas_token, true);
        }
    }

    /// Decides what comes next, and waits for it. Without a `refusal`, the last attempt has failed.
    #[cold]
    fn prepare_resend(&mut self, refusal: Option<Refusal>) -> BoxFuture<'_, Result<(), Stop>> {
        Box::pin(async move {
            if let Some(refusal) = refusal {
                return self.wait_if_postponed(refusal).await;
            }
            if let Some(checkpoint) = self.sender.plan.options.checkpoint() {
                checkpoint.assessed(self.recorder.effect);
            }
            match self.next_step() {
                Step::Stop(reason) => Err(Stop::Decided(reason)),
                Step::Refresh => self.refresh().await,
                Step::Retry(wait) => self.back_off(wait).await,
                Step::Resend(wait) => {
                    self.recorder.retrying(wait);
                    self.drain(wait).await;
                    pause(wait).await;
                    Ok(())
                }
            }
        })
    }

    /// A refusal stops the call, unless a hook has asked for another try.
    async fn wait_if_postponed(&mut self, refusal: Refusal) -> Result<(), Stop> {
        let Refusal::Postponed { retry_after, .. } = refusal else { return Err(refusal.into()) };
        let plan = self.sender.plan;
        let time_to_wait = self.time_to_wait(Instant::now(), Duration::ZERO);
        let facts = AttemptFacts::postponed(retry_after, time_to_wait);
        match plan.retry_rules().next(&mut self.used, &facts, jitter::sample()) {
            Step::Resend(wait) => {
                pause(wait).await;
                Ok(())
            }
            _ => Err(refusal.into()),
        }
    }

    fn next_step(&mut self) -> Step {
        let Sender { plan, gates, .. } = self.sender;
        let last = self.last.as_ref().expect("an attempt has just ended");
        let now = self.recorder.last_event;
        let other_endpoint = match (&gates.failover, last.endpoint) {
            (Some(failover), Some(endpoint)) => failover.failed(endpoint, &last.assessment, now),
            _ => OtherEndpoint::None,
        };
        // What one endpoint took to fail says nothing of the time that another will need.
        let expected =
            if other_endpoint == OtherEndpoint::None { last.latency } else { Duration::ZERO };
        let facts = AttemptFacts {
            class: last.assessment.class,
            token_refused: last.refused_token.is_some(),
            never_left: last.assessment.never_left,
            is_resent_at_once: last.assessment.is_resent_at_once,
            may_have_acted: self.recorder.effect == Effect::Possible,
            replayable: plan.template.is_replayable(),
            retry_after: last.assessment.retry_after,
            // After a race, the attempt that counts may have ended long before the other one.
            time_to_wait: self.time_to_wait(now, expected),
            other_endpoint,
        };
        plan.retry_rules().next(&mut self.used, &facts, jitter::sample())
    }

    fn time_to_wait(&self, now: Instant, last_attempt: Duration) -> Option<Duration> {
        let Sender { plan, gates, .. } = self.sender;
        plan.timeouts.time_to_wait(now, gates.time_to_finish(now), last_attempt)
    }

    async fn refresh(&mut self) -> Result<(), Stop> {
        self.drain(Duration::ZERO).await;
        let refused = self.last.as_ref().and_then(|last| last.refused_token.as_deref());
        let limit = self.sender.plan.timeouts.wait_limit(Instant::now());
        let gates = self.sender.gates;
        self.refreshed_at = self.last.as_ref().and_then(|last| last.endpoint);
        if let (Some(failover), Some(endpoint)) = (&gates.failover, self.refreshed_at) {
            failover.return_to(endpoint);
        }
        gates.wait_for_token(gates.host(self.refreshed_at), refused, limit).await?;
        self.recorder.retrying(Duration::ZERO);
        Ok(())
    }

    async fn back_off(&mut self, wait: Duration) -> Result<(), Stop> {
        let (gates, now) = (self.sender.gates, Instant::now());
        gates.check_retry(wait, now)?;
        self.recorder.retrying(wait);
        self.drain(wait).await;
        if !wait.is_zero() {
            sleep_until(after(now, wait)).await;
        }
        self.retry_permit = gates.borrow_for_retry().await?;
        Ok(())
    }

    /// Reads a short response to its end, so that its connection can be used again. Frees its slots
    /// in any case, since the resend may need them.
    async fn drain(&mut self, wait: Duration) {
        if let Some(AttemptResult { result: Ok(reply), .. }) = &mut self.last {
            reply.read_ahead(ReadAhead::to_drain(wait), &self.sender.plan.timeouts).await;
            reply.release_slots();
        }
    }

    /// The attempt to return, if the call ended now.
    #[inline]
    fn take_best(&mut self) -> Option<AttemptResult<'a>> {
        let last = self.last.take()?;
        match self.cut_short.take() {
            Some(earlier) if !last.replaces(&earlier, self.sender.plan.idempotency) => {
                Some(*earlier)
            }
            _ => Some(last),
        }
    }

    #[inline]
    fn finish(&mut self, stop: Stop) -> Result<Response, Error> {
        match self.take_best().map(|best| (best.result, best.endpoint)) {
            Some((Ok(mut reply), _)) => {
                if self.sender.gates.isolates_response() {
                    isolation::mark_response(&mut reply.head.headers);
                }
                if self.sender.plan.hides_urls() && reply.will_fail() {
                    let is_signed = self.sender.gates.hosts().any(|host| host.signer.is_some());
                    let unsigned = is_signed.then(|| self.sender.plan.request().url());
                    secrets::blank_in_query(&mut reply.url, unsigned);
                }
                Ok(reply.into_response(self.recorder.close(&stop, None)))
            }
            Some((Err(error), endpoint)) => Err(self.fail(Some(error), endpoint, &stop)),
            None => Err(self.fail(None, None, &stop)),
        }
    }

    /// The error to return: the last attempt's, or the refusal if no attempt was made.
    #[cold]
    fn fail(&mut self, error: Option<Error>, endpoint: Option<&Endpoint>, stop: &Stop) -> Error {
        let plan = self.sender.plan;
        let url = &*self.sender.gates.url_at(endpoint);
        let error = match (error, stop) {
            (Some(error), _) => error,
            (None, Stop::Refused(refusal)) => refusal_error(refusal.clone(), url),
            (None, Stop::Decided(_)) => unreachable!("a decision follows an attempt"),
        };
        if plan.is_nested {
            self.recorder.close(stop, None);
            return error;
        }
        let not_sent = NotSent::find(&error).filter(|_| error.is_middleware());
        let (error, hidden) = match not_sent.map(NotSent::wait) {
            // If the caller is a middleware that passes this error on, it must not say "not sent"
            // about the caller's own request.
            Some(retry_after) => {
                let cause = Cause(Arc::new(error));
                (
                    refusal_error(Refusal::Postponed { cause: cause.clone(), retry_after }, url),
                    Some(cause),
                )
            }
            None if plan.hides_urls() => hide_url(error, url),
            None => (error, None),
        };
        CallError::explain(&error, &self.recorder.close(stop, hidden));
        error
    }
}
