//! A scripted server that logs what reaches it, and the tally of a run against it.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use http::{Request, Response, StatusCode};
use reqwest::{Body, Url};
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware};
use tokio::time::{Instant, sleep};

use crate::support::api::{self, Answer, Api, InProcess};
use crate::support::load;
use crate::support::report::Measure;

pub(crate) struct Arrival {
    /// The call that this request belongs to.
    pub(crate) call: u32,
    /// Since the server's first request.
    pub(crate) at: Duration,
}

type Script = Box<dyn FnMut(&Arrival) -> Response<Body> + Send>;

pub(crate) struct Server {
    round_trip: Duration,
    state: Mutex<State>,
}

struct State {
    script: Script,
    start: Option<Instant>,
    log: Vec<(Duration, StatusCode)>,
}

/// How a client reaches a [`Server`].
#[derive(Clone, Copy)]
pub(crate) enum Link {
    Loopback,
    InProcess,
}

impl Server {
    pub(crate) fn new(
        round_trip: Duration,
        script: impl FnMut(&Arrival) -> Response<Body> + Send + 'static,
    ) -> Arc<Self> {
        let state = State { script: Box::new(script), start: None, log: Vec::new() };
        Arc::new(Self { round_trip, state: Mutex::new(state) })
    }

    /// A server next door that answers 503 whenever `fails` says so.
    pub(crate) fn failing(mut fails: impl FnMut(&Arrival) -> bool + Send + 'static) -> Arc<Self> {
        Self::new(Duration::ZERO, move |arrival| unavailable_if(fails(arrival)))
    }

    pub(crate) fn connect(self: &Arc<Self>, client: ClientBuilder, link: Link) -> Caller {
        let (client, url) = match link {
            Link::Loopback => (client, api::listen(Arc::clone(self))),
            Link::InProcess => (client.with(InProcess(Arc::clone(self))), api::nowhere()),
        };
        Caller { client: client.build(), url }
    }

    /// Counts the requests so far by their time and the status that they got.
    pub(crate) fn count(&self, include: impl Fn(Duration, StatusCode) -> bool) -> f64 {
        let log = &self.state.lock().unwrap().log;
        log.iter().filter(|&&(at, status)| include(at, status)).count() as f64
    }

    pub(crate) async fn tally(&self, caller: Caller, tasks: u32, calls: u32) -> Tally {
        let start = Instant::now();
        let successes = load::from_tasks(tasks, calls, move |number| caller.call(number)).await;
        Tally {
            elapsed: start.elapsed(),
            calls: calls.into(),
            successes: successes.into(),
            requests: self.count(|_, _| true),
            throttled: self.count(|_, status| status == StatusCode::TOO_MANY_REQUESTS),
        }
    }

    fn play(&self, call: u32) -> Response<Body> {
        let state = &mut *self.state.lock().unwrap();
        let at = state.start.get_or_insert_with(Instant::now).elapsed();
        let response = (state.script)(&Arrival { call, at });
        state.log.push((at, response.status()));
        response
    }

    async fn travel(&self) {
        // Even a sleep of zero lasts until the timer's next tick.
        if !self.round_trip.is_zero() {
            sleep(self.round_trip / 2).await;
        }
    }
}

impl Api for Server {
    async fn answer(&self, request: Request<Body>) -> Answer {
        self.travel().await;
        let response = self.play(request.uri().path()[1..].parse().unwrap());
        self.travel().await;
        Ok(response)
    }
}

pub(crate) fn unavailable_if(fails: bool) -> Response<Body> {
    api::reply(if fails { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::OK })
}

/// A client, and where it calls.
#[derive(Clone)]
pub(crate) struct Caller {
    pub(crate) client: ClientWithMiddleware,
    pub(crate) url: Url,
}

impl Caller {
    pub(crate) fn call(&self, number: u32) -> impl Future<Output = bool> + use<> {
        load::succeeds(self.client.get(self.url_of(number)))
    }

    pub(crate) fn url_of(&self, number: u32) -> String {
        format!("{}{number}", self.url)
    }
}

pub(crate) struct Tally {
    elapsed: Duration,
    calls: f64,
    successes: f64,
    requests: f64,
    throttled: f64,
}

impl Tally {
    pub(crate) const REQUESTS: Measure<Self> = Measure::new(|it| it.requests, 0, " requests");
    pub(crate) const SUCCESSES: Measure<Self> = Measure::new(|it| it.successes, 0, " succeed");
    pub(crate) const SUCCESS_RATE: Measure<Self> =
        Measure::new(|it| 100.0 * it.successes / it.calls, 2, "% succeed");
    pub(crate) const THROTTLED: Measure<Self> = Measure::new(|it| it.throttled, 0, " × 429");
    pub(crate) const SECONDS: Measure<Self> = Measure::new(|it| it.elapsed.as_secs_f64(), 1, " s");
}
