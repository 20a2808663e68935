//! Hedging: what it saves when few replies are slow, and what it costs when all are.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use http::{Request, StatusCode};
use reqwest::Body;
use reqwest_middleware::ClientBuilder;
use reqwest_resilience::{Hedge, Resilience};
use tokio::time::{Instant, sleep};

use crate::support::api::{self, Answer, Api};
use crate::support::report::Target::AtMost;
use crate::support::report::{self, Measure};
use crate::support::stats::Sample;
use crate::support::{clients, load};

const CALLS: u32 = 2_000;
const TASKS: u32 = 50;

const P99: Measure<Run> = Measure::new(|it| it.milliseconds.quantile(0.99), 0, " ms at p99");
const LOAD: Measure<Run> = Measure::new(|it| it.requests_a_call, 3, " requests a call");

pub(crate) async fn slow_tail() {
    let scenario = "5% of replies take 1 s, the rest 5 ms; hedge after 50 ms; 2,000 calls";
    compare(scenario, 0.05, &[P99.must_be(AtMost(100.0)), LOAD.must_be(AtMost(1.1))]).await;
}

pub(crate) async fn all_slow() {
    compare("The same, but every reply is slow", 1.0, &[LOAD.must_be(AtMost(1.11))]).await;
}

async fn compare(scenario: &str, slow_share: f64, measures: &[Measure<Run>]) {
    let hedged = Resilience::builder().hedge(Hedge::after(Duration::from_millis(50)));
    let (ours, peer) = tokio::join!(
        Run::of(clients::from_client_builder(hedged), slow_share),
        Run::of(clients::reqwest_retry(), slow_share),
    );
    report::compare(scenario, measures, &ours, [Some(peer)]);
}

struct Run {
    milliseconds: Sample,
    requests_a_call: f64,
}

impl Run {
    async fn of(client: ClientBuilder, slow_share: f64) -> Self {
        let server = Arc::new(SometimesSlow { slow_share, requests: AtomicU32::new(0) });
        let (client, url) = (client.build(), api::listen(Arc::clone(&server)));
        let (record, times) = mpsc::channel();
        let successes = load::from_tasks(TASKS, CALLS, move |_| {
            let (request, record, start) =
                (client.get(url.clone()), record.clone(), Instant::now());
            async move {
                let succeeded = load::succeeds(request).await;
                record.send(start.elapsed().as_secs_f64() * 1e3).unwrap();
                succeeded
            }
        });
        assert_eq!(successes.await, CALLS, "a call that fails has no latency to compare");
        Self {
            milliseconds: times.try_iter().collect(),
            requests_a_call: f64::from(server.requests.load(Relaxed)) / f64::from(CALLS),
        }
    }
}

struct SometimesSlow {
    slow_share: f64,
    requests: AtomicU32,
}

impl Api for SometimesSlow {
    async fn answer(&self, _: Request<Body>) -> Answer {
        self.requests.fetch_add(1, Relaxed);
        let milliseconds = if rand::random_bool(self.slow_share) { 1_000 } else { 5 };
        sleep(Duration::from_millis(milliseconds)).await;
        Ok(api::reply(StatusCode::OK))
    }
}
