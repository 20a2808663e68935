//! PostgreSQL crashes while deliveries are in flight.

use std::time::Duration;

use reqwest_resilience::outbox::{Failure, Status};
use tokio::time::{Instant, sleep_until};

use crate::support::outcomes::drained;
use crate::support::server::Outage;
use crate::support::*;

const MESSAGES: usize = 16;
/// It is renewed at each third, so it ends from 3 to 4.5 s into the outage.
const LEASE: Duration = Duration::from_millis(4500);
const OUTAGE: Duration = Duration::from_secs(7);

#[tokio::test]
#[ignore = "needs the server that .ci/postgres starts"]
async fn answers_that_come_before_the_lease_ends_are_recorded_after_the_outage() {
    answer_during_an_outage(Duration::ZERO).await;
}

#[tokio::test]
#[ignore = "needs the server that .ci/postgres starts"]
async fn so_are_answers_that_come_after_it_ends() {
    answer_during_an_outage(Duration::from_secs(6)).await;
}

async fn answer_during_an_outage(after: Duration) {
    let (db, api) = (Db::postgres_alone().await, Api::start().await);
    let outbox = db.open().await;
    for n in 0..MESSAGES {
        outbox.enqueue(api.post(&format!("/hold/{n}"))).await.unwrap();
    }
    let running = start(worker(&outbox).lease(LEASE));
    api.receives(MESSAGES).await;

    let (outage, began) = (Outage::begin().await, Instant::now());
    sleep_until(began + after).await;
    api.release(MESSAGES);
    sleep_until(began + OUTAGE).await;
    outage.end().await;

    drained(&outbox).await;
    running.stop().await;
    assert_eq!(outbox.counts().await.unwrap().get(Status::Success), MESSAGES as u64);
    assert_eq!(api.count(), MESSAGES);
}

#[tokio::test]
#[ignore = "needs the server that .ci/postgres starts"]
async fn a_database_whose_commits_are_not_durable_remembers_that_a_request_left() {
    let (db, api) = (Db::postgres_alone().await, Api::start().await);
    let (_, name) = db.url.rsplit_once('/').unwrap();
    db.execute(&format!("ALTER DATABASE {name} SET synchronous_commit = off")).await;
    let outbox = db.open().await;
    let id = outbox.enqueue(api.post("/hold,200")).await.unwrap();
    db.execute("CHECKPOINT").await;

    // The machine loses power: the worker and the database go down together.
    let outage = tokio::select! {
        _ = worker(&outbox).lease(LEASE).run(std::future::pending::<()>()) => unreachable!(),
        outage = async { api.receives(1).await; Outage::begin().await } => outage,
    };
    outage.end().await;

    let outbox = db.open().await;
    let _worker = start(worker(&outbox));
    assert_eq!(finished(&outbox, id).await.failure(), Some(Failure::OutcomeUnknown));
    assert_eq!(api.count(), 1);
}
