//! The async driver, which acts on what `policy` decides.
//!
//! ```text
//! call:     options -> deadline -> key -> retry loop -> history, body guard
//! attempt:  breaker check -> token ready -> limiter -> breaker permit -> stamp token
//!           -> timeouts -> send -> classify
//! ```
//!
//! [`Call::drive`] is the retry loop, and [`express`] a short cut past it for the commonest call.
//! What a call seldom does is boxed, to keep its future small. The `inline` and `cold` hints on the
//! way keep a healthy call's code together; run the `overhead` benchmark if you change one.

mod admission;
mod attempt;
mod express;
mod plan;
mod race;
mod recorder;
mod result;
mod stop;

use std::convert::Infallible;
use std::ops::ControlFlow;
use std::time::Duration;

use futures_util::future::BoxFuture;
use http::Extensions;
use reqwest::{Request, Response};
use reqwest_middleware::{Error, Next};
use tokio::time::{Instant, sleep_until};

use self::admission::Admission;
use self::attempt::Sent;
use self::plan::Plan;
use self::recorder::Recorder;
use self::result::AttemptResult;
use self::stop::Stop;
use crate::auth;
use crate::config::settings::Shared;
use crate::report::{CallError, StopReason};
use crate::retry::budgets::RetryPermit;
use crate::retry::classify::Class;
use crate::retry::rules::{AttemptFacts, RetryRules, Step};
use crate::transport::hide_url;
use crate::transport::read_ahead::ReadAhead;
use crate::util::jitter;
use crate::util::time::after;

pub(crate) fn run<'a>(
    shared: &'a Shared,
    mut request: Request,
    extensions: &'a mut Extensions,
    next: Next<'a>,
) -> BoxFuture<'a, Result<Response, Error>> {
    Box::pin(async move {
        let plan = Plan::new(shared, &mut request, extensions, next);
        let mut sent = None;
        if plan.may_go_express() {
            match plan.express(extensions).await {
                ControlFlow::Break(response) => return Ok(response),
                ControlFlow::Continue(unfinished) => sent = Some(unfinished),
            }
        }
        Call::run(&plan, sent, extensions).await
    })
}

struct Call<'a> {
    plan: &'a Plan<'a>,
    retries: RetryRules,
    recorder: Recorder<'a>,
    /// The first attempt, if it was sent express.
    sent: Option<Sent>,
    /// The budget's token for the next attempt, if that is a retry.
    loan: Option<RetryPermit<'a>>,
    /// Kept until the next attempt is certain, since the call returns it if there is none.
    last: Option<AttemptResult>,
    /// A final answer whose body broke. The call returns it if no retry does better.
    cut_short: Option<Box<AttemptResult>>,
}

impl<'a> Call<'a> {
    #[inline(never)]
    fn run(
        plan: &'a Plan<'a>,
        sent: Option<Sent>,
        extensions: &'a mut Extensions,
    ) -> BoxFuture<'a, Result<Response, Error>> {
        Box::pin(async move {
            let (retries, recorder) = (plan.retries(), Recorder::new(plan));
            let mut call =
                Self { plan, retries, recorder, sent, loan: None, last: None, cut_short: None };
            let Err(stop) = call.drive(extensions).await;
            call.finish(stop)
        })
    }

    /// Makes attempts until something halts the call, as a success does too.
    async fn drive(&mut self, extensions: &mut Extensions) -> Result<Infallible, Stop> {
        self.plan.validate().map_err(|error| Stop::BadOptions(error.into()))?;
        let mut now = self.plan.start;
        loop {
            let admission = self.plan.admit(now).await?;
            let facts = self.attempt(admission, extensions).await;
            // A success draws no random number, here or on the express way.
            let sample = if facts.class == Class::Success { 0.0 } else { jitter::sample() };
            match self.retries.next(&facts, sample) {
                Step::Stop(reason) => return Err(Stop::Rules(reason)),
                Step::Refresh => Box::pin(self.refresh()).await?,
                Step::Retry(wait) => Box::pin(self.back_off(wait)).await?,
            }
            now = Instant::now();
        }
    }

    async fn attempt(
        &mut self,
        admission: Admission<'_>,
        extensions: &mut Extensions,
    ) -> AttemptFacts {
        self.cut_short = self.take_best().filter(AttemptResult::is_cut_short).map(Box::new);
        let context = self.recorder.begin(self.retries.used.refresh, admission.issued);
        let tried = self.last.insert(match (self.sent.take(), self.plan.hedge()) {
            (Some(sent), _) => self.plan.judge(sent, admission, context).await,
            (None, None) => self.plan.attempt(admission, context, extensions).await,
            (None, Some(hedge)) => {
                Box::pin(self.plan.race(hedge, admission, context, &mut self.recorder, extensions))
                    .await
            }
        });
        if let Some(loan) = self.loan.take() {
            loan.settle(tried.class.is_transient());
        }
        let duration = self.recorder.end(tried);
        AttemptFacts {
            class: tried.class,
            token_refused: tried.refused.is_some(),
            may_have_acted: self.recorder.may_have_acted,
            replayable: self.plan.template.is_replayable(),
            retry_after: tried.retry_after,
            // The attempt that counts can have ended long before one that it raced.
            time_to_wait: self.plan.timeouts.time_to_wait(self.recorder.last_event, duration),
        }
    }

    async fn refresh(&mut self) -> Result<(), Stop> {
        self.drain(Duration::ZERO).await;
        let refused = self.last.as_ref().and_then(|last| last.refused.clone());
        self.plan.wait_for_token(refused.as_ref(), self.plan.wait_limit()).await?;
        self.recorder.retrying(Duration::ZERO);
        Ok(())
    }

    async fn back_off(&mut self, wait: Duration) -> Result<(), Stop> {
        let (health, now) = (&self.plan.health, Instant::now());
        // No sleep is worth it if the retry after it would be refused.
        if let Err(closed_for) = health.check_circuit(now)
            && closed_for > wait
        {
            return Err(Stop::CircuitOpen(closed_for));
        }
        if health.is_spent(now) {
            return Err(Stop::Rules(StopReason::BudgetSpent));
        }
        self.recorder.retrying(wait);
        self.drain(wait).await;
        sleep_until(after(now, wait)).await;

        // Every token may be on loan to calls that are waiting for this very refresher.
        if !auth::in_refresher() {
            let loan = health.borrow(self.plan.wait_limit().at).await;
            self.loan = Some(loan.ok_or(Stop::Rules(StopReason::BudgetSpent))?);
        }
        Ok(())
    }

    /// Reads the last response to its end, if that is near, so that its connection can be reused.
    async fn drain(&mut self, wait: Duration) {
        if let Some(AttemptResult { result: Ok(reply), .. }) = &mut self.last {
            self.plan.read_ahead(Some(ReadAhead::to_drain(wait)), reply).await;
        }
    }

    /// The attempt to return, if the call ended now.
    fn take_best(&mut self) -> Option<AttemptResult> {
        let last = self.last.take()?;
        match self.cut_short.take() {
            Some(earlier) if !last.does_better_than(&earlier, self.plan.idempotency) => {
                Some(*earlier)
            }
            _ => Some(last),
        }
    }

    fn finish(mut self, stop: Stop) -> Result<Response, Error> {
        let Plan { shared, is_nested, .. } = *self.plan;
        let result = match self.take_best() {
            Some(tried) => tried.result,
            None => Err(stop.error(self.plan.request().url())),
        };
        let history = self.recorder.close(stop);
        match result {
            Ok(reply) => Ok(reply.into_response(history)),
            Err(error) if is_nested => Err(error),
            Err(error) => {
                let error =
                    if shared.settings.full_urls_in_errors { error } else { hide_url(error) };
                CallError::explain(&error, &history);
                Err(error)
            }
        }
    }
}
