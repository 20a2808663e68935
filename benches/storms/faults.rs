//! Servers that fail: now and then, once, or for a while.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use reqwest_resilience::{CircuitBreaker, Resilience, ResilienceBuilder};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

use crate::contender::{Contender, Results};
use crate::support::report::Measure;
use crate::support::report::Target::{AtLeast, AtMost, Exactly};
use crate::support::server::{Link, Server, Tally, unavailable_if};

pub(crate) async fn flaky() {
    let results = Results::side_by_side(async |contender| {
        // A generator for each call gives every client the same luck, in whatever order requests arrive.
        let mut rng = HashMap::new();
        let server = Server::failing(move |arrival| {
            let seeded = || StdRng::seed_from_u64(arrival.call.into());
            rng.entry(arrival.call).or_insert_with(seeded).random_ratio(1, 5)
        });
        let caller = server.connect(contender.client(Resilience::builder()), Link::Loopback);
        server.tally(caller, 50, 20_000).await
    });
    let measures = [Tally::SUCCESS_RATE.must_be(AtLeast(99.0))];
    results.await.print("One reply in five is 503; 20,000 calls from 50 tasks", &measures);
}

pub(crate) async fn blip() {
    let results = Results::in_turn(Contender::ALL, async |contender| {
        let mut seen = HashSet::new();
        let server = Server::new(Duration::from_millis(50), move |arrival| {
            unavailable_if(seen.insert(arrival.call))
        });
        server.tally(server.connect(contender.client(breaker()), Link::Loopback), 500, 500).await
    });
    let measures = [Tally::SUCCESSES.must_be(Exactly(500.0)), Tally::SECONDS];
    results.await.print("500 calls at once each fail once, 50 ms away; breaker on", &measures);
}

struct Outage {
    late_requests: f64,
    /// From the start of the outage to the end of the last call that failed.
    recovery: Duration,
}

impl Outage {
    const DOWN: Range<Duration> = Duration::from_secs(1)..Duration::from_secs(5);
    const LATE: Range<Duration> = Duration::from_secs(3)..Self::DOWN.end;
    /// Calls go on for 2 s past the target, so that a late recovery shows.
    const CALLS: u32 = 1_300;

    async fn weather(contender: Contender) -> Self {
        let server = Server::failing(|arrival| Self::DOWN.contains(&arrival.at));
        let caller = server.connect(contender.client(breaker()), Link::Loopback);
        let (start, mut calls) = (Instant::now(), JoinSet::new());
        for number in 0..Self::CALLS {
            sleep_until(start + Duration::from_millis(10) * number).await;
            let call = caller.call(number);
            calls.spawn(async move { (!call.await).then(|| start.elapsed()) });
        }
        let last_failure = calls.join_all().await.into_iter().flatten().max();
        Self {
            late_requests: server.count(|at, _| Self::LATE.contains(&at)),
            recovery: last_failure.unwrap_or_default().saturating_sub(Self::DOWN.start),
        }
    }
}

pub(crate) async fn outage() {
    let measures = [
        Measure::new(|it: &Outage| it.late_requests, 0, " requests in its last 2 s")
            .must_be(AtMost(2.0)),
        Measure::new(|it: &Outage| it.recovery.as_secs_f64(), 1, " s until healthy")
            .must_be(AtMost(10.0)),
    ];
    let results = Results::side_by_side(Outage::weather).await;
    results.print("A 4 s outage at 100 calls a second; breaker on", &measures);
}

fn breaker() -> ResilienceBuilder {
    Resilience::builder().circuit_breaker(CircuitBreaker::default())
}
