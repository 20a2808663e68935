//! Playing one overload.

use std::future::pending;
use std::ops::Range;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::stream;
use http::Extensions;
use reqwest::{Body, Request, Response};
use reqwest_middleware::{ClientBuilder, Middleware, Next};
use reqwest_resilience::testing::Repeatable;
use reqwest_resilience::{CallOptions, ErrorKind, RequestBuilderExt};
use tokio::runtime::Builder;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use super::scenario::{JUDGED, SLOWDOWN, Scenario, URL};
use crate::pause;
use crate::random::Random;
use crate::run::HTTP;

/// All times are since the start of the run.
#[derive(Clone, Debug)]
pub(super) struct Call {
    pub(super) is_background: bool,
    pub(super) arrived: Duration,
    /// When the caller did not poll the call.
    pub(super) absent: Option<Range<Duration>>,
    pub(super) sent: Option<Duration>,
    /// When the body had been read.
    pub(super) ended: Duration,
    pub(super) result: Result<(), ErrorKind>,
}

pub(super) fn run(scenario: &Scenario, seed: u64) -> Vec<Call> {
    let _repeatable = Repeatable::with_seed(seed);
    let runtime = Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    runtime.block_on(play(scenario, &mut Random::new(seed)))
}

async fn play(scenario: &Scenario, random: &mut Random) -> Vec<Call> {
    let &Scenario { latency, was_quicker, streams_for, .. } = scenario;
    let start = Instant::now();
    let server = Server { start, latency, was_quicker, streams_for };
    let client = ClientBuilder::new(HTTP.clone()).with(scenario.resilience()).with(server).build();
    let mut calls = JoinSet::new();
    while start.elapsed() < JUDGED.end {
        // Their mean is the gap that the scenario asks for.
        pause(scenario.mean_gap() * random.pick(&[0, 1, 1, 2, 6]) / 2 / scenario.times_the_limit)
            .await;
        let (is_background, sent) =
            (random.chance(scenario.percent_in_background), Sent::default());
        let patience =
            random.maybe(scenario.percent_impatient, |random| random.millis(&[0, 40, 900]));
        let absence = random.maybe(scenario.percent_absent, |random| {
            (random.millis(&[0, 100, 1000]), random.millis(&[3, 60, 900, 4000]))
        });
        let options = CallOptions::new().background(is_background);
        let sending =
            client.post(format!("{URL}/call")).options(options).with_extension(sent.clone()).send();
        calls.spawn(async move {
            let arrived = start.elapsed();
            let mut absent = None;
            let sending = async {
                let mut sending = pin!(sending);
                if let Some((after, length)) = absence {
                    if let Ok(response) = timeout(after, &mut sending).await {
                        return response;
                    }
                    if sent.get().is_none() {
                        absent = Some(start.elapsed()..start.elapsed() + length);
                        sleep(length).await;
                    }
                }
                sending.await
            };
            let response = tokio::select! {
                biased;
                response = sending => response.map_err(|error| ErrorKind::of(&error)),
                () = give_up(patience, &sent) => Err(ErrorKind::Cancelled),
            };
            let result = match response {
                Ok(response) => response.bytes().await.map(drop).map_err(|it| ErrorKind::of(&it)),
                Err(kind) => Err(kind),
            };
            let (sent, ended) = (sent.get(), start.elapsed());
            Call { is_background, arrived, absent, sent, ended, result }
        });
    }
    calls.join_all().await
}

/// Completes if the call is still unsent when its caller's `patience` ends.
async fn give_up(patience: Option<Duration>, sent: &Sent) {
    if let Some(patience) = patience {
        sleep(patience).await;
        if sent.get().is_none() {
            return;
        }
    }
    pending().await
}

/// When the server saw a call.
#[derive(Clone, Default)]
struct Sent(Arc<Mutex<Option<Duration>>>);

impl Sent {
    fn get(&self) -> Option<Duration> {
        *self.0.lock().unwrap()
    }
}

struct Server {
    start: Instant,
    latency: Duration,
    was_quicker: bool,
    streams_for: Duration,
}

#[async_trait::async_trait]
impl Middleware for Server {
    async fn handle(
        &self,
        request: Request,
        extensions: &mut Extensions,
        _: Next<'_>,
    ) -> reqwest_middleware::Result<Response> {
        let now = self.start.elapsed();
        *extensions.get::<Sent>().unwrap().0.lock().unwrap() = Some(now);
        // As hyper does once it has a connection.
        request.body().map(http_body::Body::is_end_stream);
        sleep(if self.was_quicker && now < SLOWDOWN { self.latency / 10 } else { self.latency })
            .await;
        let time = self.streams_for;
        let chunk = async move {
            pause(time).await;
            Ok::<_, std::io::Error>("done")
        };
        Ok(http::Response::new(Body::wrap_stream(stream::once(chunk))).into())
    }
}
