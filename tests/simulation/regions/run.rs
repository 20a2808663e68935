//! Playing one world of endpoints.

use std::collections::HashSet;
use std::future::pending;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use http::{Extensions, HeaderValue};
use reqwest::{Request, Response, ResponseBuilderExt};
use reqwest_middleware::{ClientBuilder, Middleware, Next};
use reqwest_resilience::testing::Repeatable;
use reqwest_resilience::{CallOptions, History, HistoryHandle, RequestBuilderExt};
use tokio::runtime::Builder;
use tokio::time::{Instant, sleep};

use super::scenario::{FIRST_PORT, Kind, Scenario, State, URL};
use crate::run::HTTP;
use crate::{join, ms, pause, wire};

#[derive(Debug)]
pub(super) struct Call {
    pub(super) kind: Kind,
    pub(super) visits: Vec<Visit>,
    pub(super) history: History,
}

/// One request, as an endpoint saw it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Visit {
    pub(super) endpoint: usize,
    /// The endpoint handled it.
    pub(super) acted: bool,
    /// And did not know its key already.
    pub(super) applied: bool,
}

impl Call {
    pub(super) fn has_moved(&self) -> bool {
        self.visits.iter().any(|visit| visit.endpoint != self.visits[0].endpoint)
    }
}

#[derive(Clone, Default)]
struct Visits(Arc<Mutex<Vec<Visit>>>);

pub(super) fn run(scenario: &Arc<Scenario>, seed: u64) -> Vec<Call> {
    let _repeatable = Repeatable::with_seed(seed);
    let runtime = Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    runtime.block_on(play(scenario))
}

async fn play(scenario: &Arc<Scenario>) -> Vec<Call> {
    let resilience = scenario.resilience();
    let regions =
        Regions { scenario: Arc::clone(scenario), start: Instant::now(), keys: Mutex::default() };
    let client = ClientBuilder::new(HTTP.clone()).with(resilience.clone()).with(regions).build();
    let mut starts = Duration::ZERO;
    let calls = scenario.calls.iter().enumerate().map(|(number, &(gap, kind))| {
        starts += gap;
        let (visits, handle, starts) = (Visits::default(), HistoryHandle::new(), starts);
        let mut request = client.request(kind.method(), URL).body("order");
        if kind == Kind::KeyedPost {
            request = request.options(CallOptions::new().idempotency_key(format!("key-{number}")));
        }
        let request = request.with_extension(visits.clone()).with_extension(handle.clone());
        async move {
            pause(starts).await;
            let _ = request.send().await;
            let visits = visits.0.lock().unwrap().clone();
            Call { kind, visits, history: handle.get().unwrap() }
        }
    });
    let reload = async {
        if let Some(time) = scenario.reload_at {
            sleep(time).await;
            resilience.reload(scenario.reloaded()).unwrap();
        }
    };
    tokio::join!(biased; join::in_order(calls), reload).0
}

struct Regions {
    scenario: Arc<Scenario>,
    start: Instant,
    /// With the endpoint that knows each, or `None` if all do.
    keys: Mutex<HashSet<(Option<usize>, HeaderValue)>>,
}

#[async_trait::async_trait]
impl Middleware for Regions {
    async fn handle(
        &self,
        request: Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> reqwest_middleware::Result<Response> {
        let endpoint = usize::from(request.url().port().unwrap() - FIRST_PORT);
        let state = self.scenario.state(endpoint, self.start.elapsed());
        let acted = !matches!(state, State::Refusing | State::Shedding | State::Throttling);
        let is_new = |key: &HeaderValue| {
            let owner = (!self.scenario.share_keys).then_some(endpoint);
            self.keys.lock().unwrap().insert((owner, key.clone()))
        };
        let applied = acted && request.headers().get("idempotency-key").is_none_or(is_new);
        let visit = Visit { endpoint, acted, applied };
        extensions.get::<Visits>().unwrap().0.lock().unwrap().push(visit);

        sleep(ms(if state == State::Slow { 700 } else { 10 })).await;
        let failure = |kind| wire::error(kind, request.url());
        let answer = http::Response::builder().url(request.url().clone());
        let answer = match state {
            State::Well | State::Slow => answer,
            State::Shedding => answer.status(503),
            State::Throttling => answer.status(429).header("retry-after", 1),
            State::BehindBadGateway => answer.status(502),
            // This client can resolve no name, so nothing is sent.
            State::Refusing => return next.run(request, extensions).await,
            State::Garbling => return Err(failure(io::ErrorKind::InvalidData)),
            State::LosingReplies => return Err(failure(io::ErrorKind::ConnectionReset)),
            State::Hanging => pending().await,
        };
        Ok(answer.body("").unwrap().into())
    }
}
