//! Servers whose capacity the client does not know.

use std::ops::Range;
use std::time::Duration;

use http::StatusCode;
use rand::RngExt;
use rand::rngs::StdRng;
use reqwest_resilience::{Concurrency, Resilience, ResilienceBuilder};
use tokio::time::sleep;

use super::client::{Setup, Tuning, compare};
use super::run::{FIVE_MINUTES, Load, Run, Script, rng_of};
use super::shared_server::SharedServer;
use crate::support::api::{Answer, reply};
use crate::support::report::Target::{AtLeast, AtMost};
use crate::support::report::{self, Measure};
use crate::support::server::Link;

/// It suits a server that handles 100 a second, in half a second each.
pub(super) const TUNING: Tuning = Tuning::InFlight { calls: 50, per_second: 100 };

const OVERLOAD: &str = "The server shares 100 a second among all in flight; 200 are offered";
const MEASURES: [Measure<Run>; 2] = [Run::GOODPUT.must_be(AtLeast(80.0)), Run::IN_DOUBT];

pub(super) fn adaptive() -> ResilienceBuilder {
    Resilience::builder().concurrency(Concurrency::adaptive())
}

pub(super) async fn offer(per_second: f64, setup: Setup, link: Link) -> Run {
    Load::random(per_second, FIVE_MINUTES).offer(setup, SharedServer::start(|_| 100.0), link).await
}

pub(super) async fn overload() {
    let run = async |setup| offer(200.0, setup, Link::InProcess).await;
    compare(OVERLOAD, &MEASURES, (adaptive(), Some(TUNING)), run).await;
}

pub(super) async fn confirm(link: Link) {
    report::compare(OVERLOAD, &MEASURES, &offer(200.0, Setup::ours(adaptive()), link).await, []);
}

pub(super) async fn changing() {
    const HALVED: Range<u64> = 180..300;
    const DOUBLED: Range<u64> = 300..420;
    let measures = [
        Measure::new(|it| recovery(it, HALVED, 50.0), 0, " s").must_be(AtMost(60.0)),
        Measure::new(|it| recovery(it, DOUBLED, 100.0), 0, " s").must_be(AtMost(60.0)),
    ];
    let run = async |setup| {
        let server =
            SharedServer::start(|at| if HALVED.contains(&at.as_secs()) { 50.0 } else { 100.0 });
        Load::random(200.0, Duration::from_secs(DOUBLED.end))
            .offer(setup, server, Link::InProcess)
            .await
    };
    let name = "Its capacity halves, then doubles: the time until 80% of it succeeds again";
    compare(name, &measures, (adaptive(), Some(TUNING)), run).await;
}

/// The seconds from the start of `phase` to the end of its last 5 s that had under 80% of `capacity`.
fn recovery(run: &Run, phase: Range<u64>, capacity: f64) -> f64 {
    let successes = |seconds: Range<u64>| {
        run.calls
            .iter()
            .filter(|it| it.succeeded() && seconds.contains(&it.ended.as_secs()))
            .count()
    };
    let is_poor = |&end: &u64| (successes(end - 5..end) as f64) < 0.8 * capacity * 5.0;
    match (phase.start + 5..=phase.end).rfind(is_poor) {
        Some(end) if end == phase.end => f64::INFINITY,
        last => last.map_or(0.0, |end| (end - phase.start) as f64),
    }
}

/// It has no limit, and this gives each call's latency in seconds.
#[derive(Clone, Copy)]
struct Healthy(fn(&mut StdRng) -> f64);

impl Script for Healthy {
    async fn answer(&self, call: usize, _: Duration) -> Answer {
        sleep(Duration::from_secs_f64(self.0(&mut rng_of(call)))).await;
        Ok(reply(StatusCode::OK))
    }
}

pub(super) async fn healthy() {
    let share = Measure::new(|it: &Run| 100.0 * it.goodput() / it.limit, 1, "% of the throughput");
    let measures = [share.must_be(AtLeast(95.0))];
    for (latencies, server) in [
        (
            "spread over 5 ms to 5 s on a log scale",
            Healthy(|rng| 0.005 * 1000_f64.powf(rng.random())),
        ),
        ("half take 5 ms, and half 5 s", Healthy(|rng| if rng.random() { 0.005 } else { 5.0 })),
    ] {
        let offer = async |setup| {
            Load::random(200.0, FIVE_MINUTES).offer(setup, server, Link::InProcess).await
        };
        let unlimited = offer(Setup::ours(Resilience::builder())).await.goodput();
        let run = async |setup| offer(setup).await.with_limit(unlimited);
        let name = format!("A healthy API; 200 calls a second, {latencies}");
        compare(&name, &measures, (adaptive(), None), run).await;
    }
}
