//! Worker processes that are killed.

use std::collections::HashSet;
use std::process::Stdio;
use std::time::Duration;

use reqwest_resilience::outbox::{Failure, Outbox, Status};
use tokio::io::AsyncReadExt;
use tokio::process::{Child, Command};

use crate::support::*;

const WORKER_URL: &str = "OUTBOX_TEST_WORKER_URL";

on_both_databases!(
    a_post_in_flight_goes_again_only_under_its_key,
    a_thousand_keyed_messages_survive_twenty_kills,
);

/// Runs this binary again, as the test below.
fn spawn_worker(db: &Db) -> Child {
    Command::new(std::env::current_exe().unwrap())
        .args(["--exact", "crashes::a_worker_process_delivers_until_its_input_closes"])
        .env(WORKER_URL, &db.url)
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .kill_on_drop(true)
        .spawn()
        .unwrap()
}

#[tokio::test]
async fn a_worker_process_delivers_until_its_input_closes() {
    if let Ok(url) = std::env::var(WORKER_URL) {
        let worker = worker(&Outbox::connect(&url).await.unwrap()).lease(Duration::from_secs(2));
        return worker.max_tries(100).run(tokio::io::stdin().read_u8()).await.unwrap();
    }
    let (db, api) = (Db::sqlite(), Api::start().await);
    let (mut child, outbox) = (spawn_worker(&db), db.open().await);
    outbox.enqueue(api.post("/200").keyed()).await.unwrap();
    succeed(&outbox, 1).await;
    assert!(child.wait().await.unwrap().success());
}

async fn a_post_in_flight_goes_again_only_under_its_key(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    let keyed = outbox.enqueue(api.post("/hold,200/keyed").keyed()).await.unwrap();
    let plain = outbox.enqueue(api.post("/hold,200/plain")).await.unwrap();
    let mut child = spawn_worker(&db);
    api.receives(2).await;
    child.kill().await.unwrap();

    let _next = start(worker(&outbox));
    let (keyed, plain) = (finished(&outbox, keyed).await, finished(&outbox, plain).await);
    assert_eq!(keyed.status(), Status::Success);
    assert_eq!(
        (plain.failure(), plain.last_error()),
        (Some(Failure::OutcomeUnknown), Some("lease_lost"))
    );
    let seen = api.seen();
    let keys = Vec::from_iter(seen.iter().filter_map(|seen| seen.key()));
    assert_eq!((seen.len(), keys), (3, vec![keyed.idempotency_key().unwrap(); 2]));
}

async fn a_thousand_keyed_messages_survive_twenty_kills(db: Db) {
    kill_twenty_times(&db, async || {}).await;
}

#[cfg(feature = "outbox-postgres")]
#[tokio::test]
#[ignore = "needs the server that .ci/postgres starts"]
async fn they_survive_a_crash_of_postgresql_too() {
    let db = Db::postgres_alone().await;
    kill_twenty_times(&db, async || server::Outage::begin().await.end().await).await;
}

/// The API lets a few requests through between kills, so that each catches deliveries in flight.
async fn kill_twenty_times(db: &Db, midway: impl AsyncFn()) {
    let (api, outbox) = (Api::start().await, db.open().await);
    for n in 0..1000 {
        outbox.enqueue(api.post(&format!("/hold/{n}")).keyed()).await.unwrap();
    }
    let mut survivor = spawn_worker(db);
    for kill in 0..20 {
        let (mut victim, before) = (spawn_worker(db), api.count());
        // More than the survivor alone can send on these releases.
        api.release(10);
        api.receives(before + 10 + 24).await;
        if kill == 10 {
            midway().await;
        }
        api.release(10);
        victim.kill().await.unwrap();
    }
    api.release(1_000_000);
    succeed(&outbox, 1000).await;
    assert!(survivor.wait().await.unwrap().success());

    let seen = api.seen();
    let pairs =
        HashSet::<_>::from_iter(seen.iter().map(|seen| (seen.uri.path(), seen.key().unwrap())));
    let (paths, keys): (HashSet<_>, HashSet<_>) = pairs.iter().copied().unzip();
    assert_eq!([pairs.len(), paths.len(), keys.len()], [1000; 3]);
    assert!(seen.len() > 1000, "no kill caught a delivery in flight");
}
