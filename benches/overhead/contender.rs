//! The clients that are timed, and the requests that they send.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use rand::seq::SliceRandom;
use reqwest::{Method, Url};
use reqwest_middleware::{ClientWithMiddleware, RequestBuilder};
use reqwest_resilience::{
    Api, Auth, CircuitBreaker, Concurrency, Hedge, RateLimit, Resilience, ResilienceBuilder, Route,
    Scope, Token,
};
use tokio::runtime::{Builder, Runtime};

use crate::support::{self, clients, load};

const IN_FLIGHT: u32 = 64;
const MANY_APIS: u32 = 100;
/// In each API.
const ROUTES: u32 = 20;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Contender {
    Bare,
    BuiltIn,
    Retry,
    /// A second reqwest-retry. Its distance from the first is the method's error.
    Control,
    Plain,
    Ours,
    /// The README's client for a real API.
    Real,
    /// That client, with 20 routes.
    OneApi,
    ManyApis,
    Everything,
}

impl Contender {
    pub(crate) const ALL: [Self; 10] = [
        Self::Bare,
        Self::BuiltIn,
        Self::Retry,
        Self::Control,
        Self::Plain,
        Self::Ours,
        Self::Real,
        Self::OneApi,
        Self::ManyApis,
        Self::Everything,
    ];

    /// Those that also run on several threads, where their calls contend for locks.
    pub(crate) const ON_THREADS: [Self; 5] =
        [Self::Retry, Self::Control, Self::Plain, Self::Ours, Self::Real];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Bare => "No middleware",
            Self::BuiltIn => "reqwest's built-in retry",
            Self::Retry => "reqwest-retry with timeouts",
            Self::Control => "The same again (control)",
            Self::Plain => "This crate, user's client",
            Self::Ours => "This crate, `client_builder`",
            Self::Real => "This crate, real client",
            Self::OneApi => "Real client, 20 routes",
            Self::ManyApis => "Real client, 100 APIs",
            Self::Everything if cfg!(feature = "metrics") => "This crate, all on, with metrics",
            Self::Everything => "This crate, all on",
        }
    }

    pub(crate) fn is_this_crate(self) -> bool {
        !matches!(self, Self::Bare | Self::BuiltIn | Self::Retry | Self::Control)
    }

    fn client(self, url: &Url) -> ClientWithMiddleware {
        let stack = match self {
            Self::Bare => clients::bare(),
            Self::BuiltIn => clients::stack_on(clients::http().retry(clients::built_in_policy())),
            Self::Retry | Self::Control => clients::reqwest_retry(),
            Self::Plain => clients::plain(Resilience::builder()),
            Self::Ours => clients::from_client_builder(Resilience::builder()),
            Self::Real => clients::from_client_builder(real(url).api(Api::new("payments", url))),
            Self::OneApi | Self::ManyApis => {
                let apis = (0..self.apis()).map(|number| api(url, number));
                clients::from_client_builder(apis.fold(real(url), ResilienceBuilder::api))
            }
            Self::Everything => clients::from_client_builder(everything(url)),
        };
        stack.build()
    }

    fn apis(self) -> u32 {
        match self {
            Self::OneApi => 1,
            Self::ManyApis => MANY_APIS,
            _ => 0,
        }
    }

    /// The URLs that the calls go to in turn. With named APIs, they cover every route of every API.
    fn urls(self, server: &Url) -> Arc<[Url]> {
        if self.apis() == 0 {
            return [server.clone()].into();
        }
        // Both clients get as many URLs, so that they differ only in their settings.
        let paths = (0..MANY_APIS * ROUTES)
            .map(|n| format!("api-{:02}/things-{:02}/1042", n % self.apis(), n / MANY_APIS));
        let mut urls = Vec::from_iter(paths.map(|path| server.join(&path).unwrap()));
        urls.shuffle(&mut rand::rng());
        urls.into()
    }
}

/// The settings in the README, but with a rate that no call reaches.
fn real(url: &Url) -> ResilienceBuilder {
    let origin = url.origin().ascii_serialization();
    Resilience::builder()
        .idempotency_keys(true)
        .auth(Auth::bearer(&origin, |_| async { Ok(Token::new("a-token")) }))
        .circuit_breaker(CircuitBreaker::default())
        .rate_limit(RateLimit::per_second(1_000_000))
}

fn api(server: &Url, number: u32) -> Api {
    let name = format!("api-{number:02}");
    let routes = (0..ROUTES).map(|route| {
        Route::new(format!("/things-{route:02}/{{id}}"))
            .name(format!("thing-{route:02}"))
            .methods([Method::GET, Method::POST])
            .read_timeout(Duration::from_secs(5))
    });
    routes.fold(Api::new(&name, server.join(&name).unwrap()), Api::route)
}

/// Every mechanism does its bookkeeping, under limits so wide that none holds a call back.
fn everything(url: &Url) -> ResilienceBuilder {
    real(url)
        .rate_limit(RateLimit::per_second(1_000_000).burst(100_000))
        .concurrency(Concurrency::fixed(2 * IN_FLIGHT))
        .hedge(Hedge::after(Duration::from_secs(5)))
        .propagate_to(url.origin().ascii_serialization())
}

#[derive(Clone)]
pub(crate) enum Workload {
    Get,
    Post(Bytes),
}

impl Workload {
    /// Rounds are short, so that all the contenders in one meet the machine in the same state.
    pub(crate) fn calls_a_round(&self) -> u32 {
        match self {
            Self::Get => 32 * IN_FLIGHT,
            Self::Post(_) => 4 * IN_FLIGHT,
        }
    }

    fn request(&self, client: &ClientWithMiddleware, url: Url) -> RequestBuilder {
        let request = match self {
            Self::Get => client.get(url),
            Self::Post(body) => client.post(url).body(body.clone()),
        };
        request
            .header("accept", "application/json")
            .header("accept-language", "en")
            .header("user-agent", "overhead/1.0")
            .header("x-api-version", "2024-06-20")
            .header("x-request-id", "7f9c2ba4e88f827d")
    }
}

/// A contender with its connections open. It has a runtime to itself, so that no other's timers
/// and tasks run in its time.
pub(crate) struct Runner {
    pub(crate) contender: Contender,
    client: ClientWithMiddleware,
    urls: Arc<[Url]>,
    workload: Workload,
    runtime: Runtime,
    #[cfg(feature = "metrics")]
    recorder: metrics_exporter_prometheus::PrometheusRecorder,
}

impl Runner {
    pub(crate) fn warmed_up(
        contender: Contender,
        url: &Url,
        workload: &Workload,
        threads: usize,
    ) -> Self {
        let runtime = match threads {
            1 => support::runtime(),
            _ => Builder::new_multi_thread().worker_threads(threads).enable_all().build().unwrap(),
        };
        let runner = Self {
            contender,
            client: contender.client(url),
            urls: contender.urls(url),
            workload: workload.clone(),
            runtime,
            #[cfg(feature = "metrics")]
            recorder: metrics_exporter_prometheus::PrometheusBuilder::new().build_recorder(),
        };
        runner.calls_a_second();
        runner
    }

    pub(crate) fn calls_a_second(&self) -> f64 {
        let start = Instant::now();
        allocation_counter::opt_out(|| self.round());
        f64::from(self.workload.calls_a_round()) / start.elapsed().as_secs_f64()
    }

    pub(crate) fn allocations_a_call(&self) -> f64 {
        let allocations = allocation_counter::measure(|| self.round()).count_total;
        allocations as f64 / f64::from(self.workload.calls_a_round())
    }

    fn round(&self) {
        let all_on = self.contender == Contender::Everything;
        #[cfg(feature = "metrics")]
        let _recording = all_on.then(|| metrics::set_default_local_recorder(&self.recorder));

        let (client, urls, workload) =
            (self.client.clone(), self.urls.clone(), self.workload.clone());
        let calls = workload.calls_a_round();
        let call = move |number: u32| {
            let url = urls[number as usize % urls.len()].clone();
            load::succeeds(workload.request(&client, url))
        };
        let successes = if all_on {
            let scope = Scope::new().deadline(Duration::from_secs(30));
            let call = move |number| scope.clone().run(call(number));
            self.runtime.block_on(load::from_tasks(IN_FLIGHT, calls, call))
        } else {
            self.runtime.block_on(load::from_tasks(IN_FLIGHT, calls, call))
        };
        assert_eq!(successes, calls, "{} failed a healthy call", self.contender.name());
    }
}
