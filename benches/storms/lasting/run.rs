//! Offering calls at random times, and what became of each.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use http::{Request, StatusCode};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use reqwest::Body;
use reqwest_resilience::{CallOptions, Cost};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

use super::client::Setup;
use crate::support::api::{Answer, Api};
use crate::support::report::Measure;
use crate::support::server::Link;
use crate::support::stats::Sample;

pub(super) const FIVE_MINUTES: Duration = Duration::from_secs(300);

/// The header in which a server tells a call's true cost.
pub(super) const COST: &str = "x-cost";

/// A server's behaviour.
pub(super) trait Script: Send + Sync + 'static {
    /// `at` is the time since the run began.
    fn answer(&self, call: usize, at: Duration) -> impl Future<Output = Answer> + Send;
}

/// When calls arrive, in order, and their options.
pub(super) struct Load {
    pub(super) calls: Vec<(Duration, CallOptions)>,
    /// The time that is judged.
    pub(super) span: Range<Duration>,
}

impl Load {
    /// A Poisson process, of which the last two fifths are judged.
    pub(super) fn random(per_second: f64, length: Duration) -> Self {
        let (mut rng, mut at) = (StdRng::seed_from_u64(1), Duration::ZERO);
        let times = std::iter::repeat_with(|| {
            at += Duration::from_secs_f64(-(1.0 - rng.random::<f64>()).ln() / per_second);
            at
        });
        let calls = times.take_while(|&at| at < length).map(|at| (at, CallOptions::new()));
        Self { calls: calls.collect(), span: length * 3 / 5..length }
    }

    pub(super) async fn offer(self, setup: Setup, script: impl Script, link: Link) -> Run {
        let server =
            Arc::new(Logged { script, start: Mutex::new(Instant::now()), log: Mutex::default() });
        let client = setup.connect(&server, link);
        let (start, mut tasks) = (Instant::now(), JoinSet::new());
        *server.start.lock().unwrap() = start;
        for (number, (at, options)) in self.calls.into_iter().enumerate() {
            if start.elapsed() < at {
                sleep_until(start + at).await;
            }
            let (arrived, posting) = (start.elapsed(), client.post(number, options));
            tasks.spawn(async move {
                let mut status = None;
                if let Some(response) = posting.await {
                    let (cost, head) = (Cost::of(&response), response.status());
                    if let Some(units) = response.headers().get(COST) {
                        cost.settle(units.to_str().unwrap().parse().unwrap());
                    }
                    status = response.bytes().await.is_ok().then_some(head);
                }
                Call { number, arrived, sent: None, ended: start.elapsed(), status }
            });
        }
        let mut calls = tasks.join_all().await;
        let Log { first_seen, refusals } = std::mem::take(&mut *server.log.lock().unwrap());
        calls.iter_mut().for_each(|call| call.sent = first_seen.get(&call.number).copied());
        Run { calls, refusals, span: self.span, limit: f64::NAN }
    }
}

struct Logged<S> {
    script: S,
    start: Mutex<Instant>,
    log: Mutex<Log>,
}

#[derive(Default)]
struct Log {
    first_seen: HashMap<usize, Duration>,
    /// When each request came that got a 429 or a 503.
    refusals: Vec<Duration>,
}

impl<S: Script> Api for Logged<S> {
    async fn answer(&self, request: Request<Body>) -> Answer {
        let (call, at) =
            (request.uri().path()[1..].parse().unwrap(), self.start.lock().unwrap().elapsed());
        self.log.lock().unwrap().first_seen.entry(call).or_insert(at);
        let response = self.script.answer(call, at).await?;
        if !response.status().is_success() {
            self.log.lock().unwrap().refusals.push(at);
        }
        Ok(response)
    }
}

pub(super) struct Call {
    pub(super) number: usize,
    pub(super) arrived: Duration,
    /// When the server first saw it.
    pub(super) sent: Option<Duration>,
    pub(super) ended: Duration,
    status: Option<StatusCode>,
}

impl Call {
    pub(super) fn succeeded(&self) -> bool {
        self.status.is_some_and(|status| status.is_success())
    }

    pub(super) fn wait(&self) -> Option<f64> {
        Some(self.sent?.saturating_sub(self.arrived).as_secs_f64())
    }
}

pub(super) struct Run {
    pub(super) calls: Vec<Call>,
    pub(super) refusals: Vec<Duration>,
    pub(super) span: Range<Duration>,
    /// The most successes a second that are possible.
    pub(super) limit: f64,
}

impl Run {
    pub(super) const GOODPUT: Measure<Self> = Measure::new(Self::goodput, 1, " a second");
    pub(super) const SHARE: Measure<Self> =
        Measure::new(|it| 100.0 * it.goodput() / it.limit, 1, "% of the limit");
    pub(super) const IN_DOUBT: Measure<Self> = Measure::new(Self::in_doubt, 2, "% in doubt");
    pub(super) const TOLD_AT_ONCE: Measure<Self> =
        Measure::new(Self::told_at_once, 1, "% told at once");
    pub(super) const P99_WAIT: Measure<Self> =
        Measure::new(|it| it.p99_wait(|_| true), 2, " s wait");
    pub(super) const REFUSALS: Measure<Self> =
        Measure::new(|it| it.refusals() / it.successes().count() as f64, 3, " refusals a success");

    pub(super) fn with_limit(self, limit: f64) -> Self {
        Self { limit, ..self }
    }

    /// The calls that ended in the judged time.
    fn judged(&self) -> impl Iterator<Item = &Call> {
        self.calls.iter().filter(|call| self.span.contains(&call.ended))
    }

    pub(super) fn successes(&self) -> impl Iterator<Item = &Call> {
        self.judged().filter(|call| call.succeeded())
    }

    pub(super) fn refusals(&self) -> f64 {
        self.refusals.iter().filter(|&at| self.span.contains(at)).count() as f64
    }

    pub(super) fn seconds(&self) -> f64 {
        (self.span.end - self.span.start).as_secs_f64()
    }

    pub(super) fn goodput(&self) -> f64 {
        self.successes().count() as f64 / self.seconds()
    }

    pub(super) fn p99_wait(&self, include: impl Fn(&Call) -> bool) -> f64 {
        Sample::from_iter(self.successes().filter(|it| include(it)).filter_map(Call::wait))
            .quantile(0.99)
    }

    fn in_doubt(&self) -> f64 {
        percent(self.judged().filter(|it| it.sent.is_some()).map(|it| it.status.is_none()))
    }

    fn told_at_once(&self) -> f64 {
        let failed = self.judged().filter(|call| !call.succeeded());
        percent(failed.map(|call| call.ended - call.arrived <= Duration::from_millis(100)))
    }
}

fn percent(cases: impl Iterator<Item = bool>) -> f64 {
    let (all, hits) = cases.fold((0, 0), |(all, hits), hit| (all + 1, hits + u32::from(hit)));
    100.0 * f64::from(hits) / f64::from(all.max(1))
}

/// A generator for each call gives every client the same luck.
pub(super) fn rng_of(call: usize) -> StdRng {
    StdRng::seed_from_u64(call as u64 + 2)
}
