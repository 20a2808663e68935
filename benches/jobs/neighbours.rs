//! What a call that waits does to others: its callers, its partition, and the loop around it.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use http::{Request, StatusCode};
use reqwest::Body;
use reqwest_resilience::{Concurrency, CostLimit, RateLimit, Resilience, ScopeLayer};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};
use tower::{Layer, ServiceExt, service_fn};

use crate::contender::Contender;
use crate::site::{ROUND_TRIP, Site};
use crate::support::api::{self, Answer, Api, InProcess, reply};
use crate::support::report::Target::{AtMost, Exactly, Under};
use crate::support::server::{Caller, Link, Server, unavailable_if};
use crate::table::{REQUESTS, Row, Run, SECONDS, SUCCESSES, WHOLE_JOB};

/// A service that answers 503 if its own call fails.
struct Tier(Caller);

impl Api for Tier {
    async fn answer(&self, request: Request<Body>) -> Answer {
        let upstream = self.0.clone();
        let forward = service_fn(move |_| {
            let call = upstream.call(0);
            async { Ok(unavailable_if(!call.await)) }
        });
        // The layer does nothing for a peer. A task of its own keeps the tier out of its caller's scope.
        tokio::spawn(ScopeLayer::default().layer(forward).oneshot(request)).await?
    }
}

pub(crate) async fn tiers() {
    let run = async |contender: Contender, ()| {
        let backend = Server::new(ROUND_TRIP, |_| unavailable_if(true));
        let site = Site::new(contender.client(), &backend, Link::InProcess);
        let mut caller = site.caller.clone();
        for _ in 0..3 {
            let client = contender.client().ending_in(Arc::new(InProcess(Tier(caller).into())));
            caller = Caller { client, url: api::nowhere() };
        }
        site.run(1, caller.call(0).await.into())
    };
    let row = Row::run("One call through three services to a dead backend", [()], run).await;
    row.print(&[REQUESTS, SECONDS])
        .check("requests", Exactly(3.0), |_, run, _, ()| Some(run.requests))
        .check("seconds, to be under a read timeout", Under(10.0), |_, run, _, ()| {
            Some(run.seconds)
        });
}

pub(crate) async fn shared_partition() {
    let run = async |contender: Contender, status: StatusCode| {
        let is_good = |call| call % 2 == 0;
        let server = Server::new(ROUND_TRIP, move |arrival| {
            reply(if is_good(arrival.call) { StatusCode::OK } else { status })
        });
        let (site, mut calls) =
            (Site::new(contender.client(), &server, Link::InProcess), JoinSet::new());
        for number in 0..2000 {
            let (began, call) = (Instant::now(), site.caller.call(number));
            calls.spawn(async move { call.await.then(|| began.elapsed() - ROUND_TRIP) });
            sleep(Duration::from_millis(10)).await;
        }
        let delays = Vec::from_iter(calls.join_all().await.into_iter().flatten());
        let seconds = delays.iter().max().unwrap().as_secs_f64();
        Run { seconds, ..site.run(1000, delays.len() as u32) }
    };
    let job = "2,000 calls in 20 s; every second one always gets 429 or 503";
    let row = Row::run(job, [StatusCode::TOO_MANY_REQUESTS, StatusCode::SERVICE_UNAVAILABLE], run);
    (row.await.print(&[SUCCESSES, REQUESTS, (|run| run.seconds * 1e3, 0, " ms of delay to them")]))
        .must_finish(1.0)
        .check("seconds of delay", AtMost(0.0), |_, run, _, _| Some(run.seconds));
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum HeldBy {
    Rate,
    AdaptiveRate,
    Cost,
    Concurrency,
    AdaptiveConcurrency,
    /// Each first request fails.
    Budget,
}

pub(crate) async fn unpolled() {
    let run = async |contender: Contender, held_by| {
        let (ours, mut seen) = (Resilience::builder(), HashSet::new());
        let (ours, at_a_time) = match held_by {
            HeldBy::Rate => (ours.rate_limit(RateLimit::per_second(50)), 10),
            HeldBy::AdaptiveRate => (ours.rate_limit(RateLimit::adaptive()), 10),
            HeldBy::Cost => (ours.cost_limit(CostLimit::per_minute(3000).burst(1)).cost(1), 10),
            HeldBy::Concurrency => (ours.concurrency(Concurrency::fixed(10)), 10),
            HeldBy::AdaptiveConcurrency => (ours.concurrency(Concurrency::adaptive()), 10),
            HeldBy::Budget => (ours, 50),
        };
        let server = Server::new(ROUND_TRIP, move |arrival| {
            unavailable_if(held_by == HeldBy::Budget && seen.insert(arrival.call))
        });
        let site = Site::new(contender.client_with(ours), &server, Link::InProcess);
        let items = stream::iter(0..100).map(|number| site.caller.call(number));
        let (mut items, mut successes) =
            (items.buffer_unordered(at_a_time).zip(stream::iter(100..)), 0);
        while let Some((has_succeeded, number)) = items.next().await {
            successes += u32::from(has_succeeded) + u32::from(site.caller.call(number).await);
        }
        site.run(200, successes)
    };

    let job = "A loop over `buffer_unordered` makes a call in its body; 200 calls under a limit";
    let limits = [
        HeldBy::Rate,
        HeldBy::AdaptiveRate,
        HeldBy::Cost,
        HeldBy::Concurrency,
        HeldBy::AdaptiveConcurrency,
    ];
    Row::run(job, limits, run).await.print(WHOLE_JOB).must_finish(1.0);
    let job = "The same without a limit; each first request fails";
    Row::run(job, [HeldBy::Budget], run).await.print(WHOLE_JOB).must_finish(1.0);
}
