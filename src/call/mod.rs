//! The one path that every call takes.
//!
//! ```text
//! call:     resolve settings -> deadline -> key -> loop -> history, body guard
//! attempt:  pick endpoint -> admit -> stamp token, sign -> send -> assess -> settle
//! ```
//!
//! | Module | Job |
//! | --- | --- |
//! | [`options`], [`plan`] | What is fixed before the first attempt |
//! | [`timing`] | What the latency of earlier attempts says about this one |
//! | [`host`], [`failover`], [`queueing`], [`gates`] | The tokens, circuits, endpoints and limits that apply to the call |
//! | [`keeper`], [`admission`], [`admit`] | What an attempt is granted, and how it gets that |
//! | [`exchange`], [`throttling`], [`assess`], [`peek`], [`settle`], [`open_body`], [`attempt`] | Sending one attempt, and passing its result to the gates |
//! | [`recorder`] | Writes the history, and reports it however the call ends |
//! | [`race`] | Hedges a slow attempt |
//! | [`patience`], [`retries`] | Decides what follows a failure, and waits for it |
//! | [`round`] | Reports to the operation or the download that has made the call |
//! | [`finish`] | Makes the response or the error |
//!
//! Each module uses only those above it. [`Call`] runs the loop.
//!
//! The cost of a healthy call is mostly the code and memory that it touches. So every wait, and all
//! that follows a failure, is in a boxed future of its own. The steps that every call takes are
//! inlined, and those of optional features are not. Run the `overhead` benchmark if you change that.

mod admission;
mod admit;
mod assess;
mod attempt;
mod exchange;
mod failover;
mod finish;
mod gates;
mod host;
mod keeper;
mod open_body;
mod options;
mod patience;
mod peek;
mod plan;
mod queueing;
mod race;
mod recorder;
mod result;
mod retries;
mod round;
mod settle;
mod throttling;
mod timing;

use std::pin::pin;

use futures_util::future::BoxFuture;
use http::Extensions;
use reqwest::{Request, Response};
use reqwest_middleware::Error;
use tokio::time::Instant;

use self::admission::Admission;
use self::admit::admit;
use self::assess::AttemptContext;
use self::gates::Gates;
use self::host::Host;
use self::options::ResolvedOptions;
use self::plan::Plan;
use self::recorder::Recorder;
use self::result::{AttemptResult, Stop};
use self::retries::Retries;
use self::settle::RunningAttempt;
use crate::report::{Class, Refusal, StopReason};
use crate::target::Shared;
use crate::transport::{Downstream, missing_from};
use crate::util::poll_watch::watched;

pub(crate) fn run<'a>(
    shared: &'a Shared,
    mut request: Request,
    extensions: &'a mut Extensions,
    next: impl Downstream + 'a,
) -> BoxFuture<'a, Result<Response, Error>> {
    // With the room allocated first, the large future is built in place and not copied.
    let future = Box::write(Box::new_uninit(), async move {
        let carried = missing_from(extensions, &mut request);
        let options = ResolvedOptions::new(shared, &request, extensions, carried.as_ref());
        let plan = Plan::new(shared, &options, &mut request, extensions, carried.as_ref());
        let gates = Gates::new(&plan);
        let recorder = Recorder::new(&plan, extensions);
        let mut call = Call { gates: &gates, next: &next, recorder, retries: None };

        call.run(extensions).await
    });
    Box::<dyn Future<Output = _> + Send>::into_pin(future)
}

struct Call<'a, D> {
    gates: &'a Gates<'a>,
    next: &'a D,
    recorder: Recorder<'a>,
    /// `None` until an attempt fails or is refused.
    retries: Option<Box<Retries<'a>>>,
}

impl<'a, D: Downstream> Call<'a, D> {
    /// Makes attempts until one succeeds or something stops the call.
    async fn run(&mut self, extensions: &mut Extensions) -> Result<Response, Error> {
        let gates = self.gates;
        let mut now = gates.plan.start;
        if let Some(round) = gates.plan.round() {
            round::enter(round, gates.plan);
        }
        let (stop, best) = match gates.check_options() {
            Err(error) => (Stop::Refused(Refusal::BadOptions(error)), None),
            Ok(()) => loop {
                let resend = match self.attempt(now, extensions).await {
                    Ok(AttemptResult { result, endpoint, assessment, .. })
                        if assessment.class == Class::Success && self.retries.is_none() =>
                    {
                        break (Stop::Decided(StopReason::Success), Some((result, endpoint)));
                    }
                    ended => self.prepare_resend(ended),
                };
                if let Err(stop) = resend.await {
                    let best = self.retries.take().and_then(|mut retries| retries.take_best());
                    break (stop, best.map(|best| (best.result, best.endpoint)));
                }
                now = Instant::now();
            },
        };
        if gates.any_host(Host::awaits_rotation) {
            gates.wait_for_rotations().await;
        }
        let recorder = &mut self.recorder;
        match best {
            Some((Ok(reply), at)) => Ok(finish::respond(gates, recorder, reply, at, &stop)),
            Some((Err(error), at)) => Err(finish::fail(gates, recorder, Some(error), at, &stop)),
            None => Err(finish::fail(gates, recorder, None, None, &stop)),
        }
    }

    /// Admits one attempt and makes it, with its hedge if it gets one.
    async fn attempt(
        &mut self,
        now: Instant,
        extensions: &mut Extensions,
    ) -> Result<AttemptResult<'a>, Refusal> {
        let (gates, next, recorder) = (self.gates, self.next, &mut self.recorder);
        let mut admission = Admission::new(gates, recorder.attempts.len(), now);
        admit(&mut admission).await?;
        let effect = recorder.effect;
        let context = match &mut self.retries {
            Some(retries) => retries.begin(&admission, effect),
            None => AttemptContext { effect, after_refresh: false, may_resend_at_once: true },
        };
        let progress = attempt::track(&admission, extensions);
        recorder.begin(&progress, &admission);
        let hedge = gates.plan.hedge().map(|hedge| (hedge, extensions.clone()));
        let watch = admission.start_watch();
        let running = RunningAttempt { admission: &mut admission };
        // The loser of a race must be dropped before it is recorded. Only then does its progress show
        // whether its request was sent.
        let result = {
            let attempt =
                pin!(attempt::run(running.admission, &progress, context, next, extensions));
            let attempt = pin!(watched(watch, attempt));
            match hedge {
                None => attempt.await,
                Some((hedge, extensions)) => {
                    Box::pin(race::run(gates, next, attempt, context, hedge, extensions, recorder))
                        .await
                }
            }
        };
        running.end();
        recorder.end(&result, gates.failover.as_deref());
        Ok(result)
    }

    #[cold]
    fn prepare_resend(
        &mut self,
        ended: Result<AttemptResult<'a>, Refusal>,
    ) -> BoxFuture<'_, Result<(), Stop>> {
        let retries = self.retries.get_or_insert_with(|| Retries::new(self.gates));
        Box::pin(retries.prepare(ended, &self.recorder))
    }
}
