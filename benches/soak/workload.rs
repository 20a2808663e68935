//! The calls of each run.

use std::sync::Arc;
use std::time::Duration;

use reqwest::Url;
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware};
use reqwest_resilience::{
    Api, Auth, Backoff, CallOptions, CircuitBreaker, Config, Hedge, RateLimit, RequestBuilderExt,
    Resilience, ResilienceBuilder, Route, Token,
};
use reqwest_retry::Jitter;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use crate::support::api::{Healthy, InProcess};
use crate::support::{clients, load};

const TASKS: u32 = 64;
const APIS: u32 = 10;
pub(crate) const CALLS_A_RELOAD: u32 = 100;
/// Short, so that a run's time goes on calls and not on waiting.
const READ_TIMEOUT: Duration = Duration::from_millis(500);
const FIRST_WAIT: Duration = Duration::from_millis(2);

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum Contender {
    Ours,
    Retry,
}

impl Contender {
    pub(crate) const ALL: [Self; 2] = [Self::Ours, Self::Retry];

    fn with_defaults(self) -> ClientBuilder {
        match self {
            Self::Ours => clients::from_client_builder(Resilience::builder()),
            Self::Retry => clients::reqwest_retry(),
        }
    }

    fn impatient(self, url: &Url) -> ClientBuilder {
        match self {
            Self::Ours => clients::from_client_builder(
                stateful(url)
                    .read_timeout(READ_TIMEOUT)
                    .backoff(Backoff::exponential(FIRST_WAIT / 2, FIRST_WAIT * 2))
                    .idempotency_keys(true)
                    .hedge(Hedge::after(READ_TIMEOUT / 5)),
            ),
            Self::Retry => {
                clients::stack_on(clients::http_with_timeouts().read_timeout(READ_TIMEOUT))
                    .with(clients::retry_middleware(FIRST_WAIT, Jitter::Bounded))
            }
        }
    }
}

/// A budget, a circuit and a token for each partition.
fn stateful(url: &Url) -> ResilienceBuilder {
    let origin = url.origin().ascii_serialization();
    let auth =
        Auth::bearer(origin, |_| async { Ok(Token::new(rand::random::<u64>().to_string())) });
    Resilience::builder().auth(auth).circuit_breaker(CircuitBreaker::default())
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum Workload {
    MixedFaults(Contender),
    Crowd(Contender),
    /// Each call names a new one. It needs no socket.
    Partitions,
    /// The config of ten APIs is replaced once in every hundred calls. It needs no socket.
    Reloads,
}

impl Workload {
    /// Gives the number of calls that succeed.
    pub(crate) async fn run(self, calls: u32, url: Url) -> u32 {
        match self {
            Self::MixedFaults(contender) => {
                let client = contender.impatient(&url).build();
                let call = move |number| mixed_call(&client, url.clone(), number);
                load::from_tasks(TASKS, calls, call).await
            }
            Self::Crowd(contender) => {
                let client = contender.with_defaults().build();
                load::from_tasks(calls, calls, move |_| load::succeeds(client.get(url.clone())))
                    .await
            }
            Self::Partitions => {
                let settings = stateful(&url).rate_limit(RateLimit::adaptive());
                let client = clients::plain(settings).with(InProcess(Arc::new(Healthy))).build();
                let call = move |number: u32| {
                    let tenant = CallOptions::new().partition(format!("tenant-{number}"));
                    load::succeeds(client.get(url.clone()).options(tenant))
                };
                load::from_tasks(TASKS, calls, call).await
            }
            Self::Reloads => {
                let resilience = stateful(&url).config(config(&url, 0)).build().unwrap();
                let client = clients::bare()
                    .with(resilience.clone())
                    .with(InProcess(Arc::new(Healthy)))
                    .build();
                let call = move |number: u32| {
                    if number.is_multiple_of(CALLS_A_RELOAD) {
                        resilience.reload(config(&url, number / CALLS_A_RELOAD)).unwrap();
                    }
                    let tenant = CallOptions::new().partition(format!("tenant-{}", number % 97));
                    let url = url.join(&format!("api-{}/things/7", number % APIS)).unwrap();
                    load::succeeds(client.get(url).options(tenant))
                };
                load::from_tasks(TASKS, calls, call).await
            }
        }
    }
}

/// Its rates are low enough for calls to queue, and each version has one API that no other has.
fn config(url: &Url, version: u32) -> Config {
    let api = |number| {
        let limit = || RateLimit::per_second(5000 + version % 1000).across_partitions(true);
        let name = format!("api-{number}");
        let route = Route::new("/things/{id}").rate_limit(limit());
        Api::new(&name, url.join(&name).unwrap()).rate_limit(limit()).route(route)
    };
    (0..APIS).chain([APIS + version]).map(api).fold(Config::new(), Config::api)
}

/// One call in four is a write, and one in 999 is dropped by its caller if it takes a millisecond.
fn mixed_call(
    client: &ClientWithMiddleware,
    url: Url,
    number: u32,
) -> impl Future<Output = bool> + use<> {
    let request = match number % 4 {
        0 => client.post(url).body(r#"{"amount":1999,"currency":"eur"}"#),
        _ => client.get(url),
    };
    async move {
        let call = load::succeeds(request);
        match number % 999 {
            0 => timeout(Duration::from_millis(1), call).await.unwrap_or(false),
            _ => call.await,
        }
    }
}
