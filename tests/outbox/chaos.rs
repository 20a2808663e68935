//! Workers that are killed, and a database that crashes, while deliveries wait inside the client.
//!
//! The times are random. Set `OUTBOX_CHAOS_SEED` to try others.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use reqwest_resilience::outbox::Outbox;
use tokio::process::Child;
use tokio::time::sleep;

use crate::support::ledger::Ledger;
use crate::support::outcomes::{assert_none, drained, paths_where};
use crate::support::process::{self, Role};
use crate::support::*;

on_both_databases!(
    postgres_alone:
    kills_at_any_moment_put_hardly_any_unsent_message_in_doubt,
    kills_during_a_stall_put_exactly_the_stalled_messages_in_doubt,
);
on_both_databases!(messages_that_wait_for_the_rate_limit_survive_a_kill);

const KILLS: usize = 8;
/// For each worker. The rest of its claims wait inside its client.
const IN_FLIGHT: usize = 4;
/// A message is marked a moment before its request leaves, and a kill can come in between. With a
/// few milliseconds for that moment, about one of the kills should do so.
const MOST_UNSENT: usize = 5;
const IN_DOUBT: &str = "failure = 'outcome_unknown'";

async fn kills_at_any_moment_put_hardly_any_unsent_message_in_doubt(db: Db) {
    let (api, mut random) = (Ledger::start(Duration::from_millis(60)).await, seeded());
    let faults = async {
        let mut survivor = busy_worker(&db, &api, "survivor").await;
        for kill in 0..KILLS {
            let victim = busy_worker(&db, &api, &format!("victim-{kill}")).await;
            if kill == KILLS / 2 {
                crash_database(&db).await;
            }
            sleep(Duration::from_millis(random.random_range(50..500))).await;
            process::kill(victim).await;
        }
        // Waiting closes its input.
        assert!(survivor.wait().await.unwrap().success());
    };
    let in_doubt = under_load(&db, &api, faults).await;

    let survivors = api.paths(|arrival| arrival.sender == "survivor");
    assert_none(in_doubt.intersection(&survivors), "are in doubt though their worker lived");
    let unsent = &in_doubt - &api.paths(|_| true);
    assert!(unsent.len() <= MOST_UNSENT, "{} in doubt never arrived: {unsent:?}", unsent.len());
    assert!(in_doubt.len() <= KILLS * IN_FLIGHT, "{} are in doubt", in_doubt.len());
    assert!(in_doubt.len() > unsent.len(), "no kill caught an unkeyed write in flight");
}

/// Before each kill the API stalls as many requests as the client allows in flight, and the earlier
/// results are recorded. So no message is about to leave, and none has an answer that could be
/// lost.
async fn kills_during_a_stall_put_exactly_the_stalled_messages_in_doubt(db: Db) {
    let (api, mut random) = (Ledger::start(Duration::from_millis(20)).await, seeded());
    let faults = async {
        for kill in 0..KILLS {
            let name = format!("victim-{kill}");
            let victim = busy_worker(&db, &api, &name).await;
            if kill == KILLS / 2 {
                crash_database(&db).await;
            }
            sleep(Duration::from_millis(random.random_range(50..500))).await;
            api.stall(&name);
            let stalled = || api.count(|arrival| arrival.is_stalled && arrival.sender == name);
            until("the client is full", async || stalled() >= IN_FLIGHT).await;
            let answered = api.paths(|arrival| !arrival.is_stalled).len() as u64;
            sql::until_messages(&db, answered, "status = 'success'").await;
            process::kill(victim).await;
        }
    };
    let in_doubt = under_load(&db, &api, faults).await;

    let stalled = api.paths(|arrival| arrival.is_stalled && arrival.key.is_none());
    assert_none(in_doubt.difference(&stalled), "are in doubt but were not in flight");
    assert_none(stalled.difference(&in_doubt), "got no answer but are not in doubt");
    assert!(!stalled.is_empty(), "no kill caught an unkeyed write in flight");
}

async fn messages_that_wait_for_the_rate_limit_survive_a_kill(db: Db) {
    let (api, outbox) = (Ledger::start(Duration::ZERO).await, db.open().await);
    for n in 0..60 {
        outbox.enqueue(api.post(&format!("/{n}"))).await.unwrap();
    }
    let role = Role::Deliver { name: "victim".into(), per_second: 6, max_in_flight: None };
    let victim = process::spawn(&db, role);
    until("a second has passed", async || api.count(|_| true) >= 7).await;
    process::kill(victim).await;
    assert!(api.count(|_| true) < 30, "too few were still waiting");

    let _next = start(worker(&outbox));
    drained(&outbox).await;
    let in_doubt = paths_where(&db, IN_DOUBT).await.len();
    assert!(in_doubt <= 2, "{in_doubt} are in doubt");
    assert_eq!(paths_where(&db, "status = 'success'").await.len(), 60 - in_doubt);
    assert_none(&api.applied_twice(), "arrived twice");
}

/// Enqueues for as long as `faults` runs, delivers what is left, and checks what must hold after
/// any fault. Returns the paths of the messages that ended in doubt.
async fn under_load(db: &Db, api: &Ledger, faults: impl Future<Output = ()>) -> BTreeSet<String> {
    let (outbox, is_over) = (db.open().await, Cell::new(false));
    let faults = async {
        sql::until_messages(db, 1, "id = 100").await;
        faults.await;
        is_over.set(true);
    };
    let (accepted, ()) = tokio::join!(enqueue_until(&outbox, api, &is_over), faults);
    let last = start(worker(&outbox));
    drained(&outbox).await;
    last.stop().await;

    let succeeded = paths_where(db, "status = 'success'").await;
    let in_doubt = paths_where(db, IN_DOUBT).await;
    assert_none(accepted.difference(&(&succeeded | &in_doubt)), "were lost or failed");
    assert_none(succeeded.difference(&api.paths(|_| true)), "succeeded but never arrived");
    assert_none(&api.applied_twice(), "were applied twice");
    assert_none(in_doubt.iter().filter(|path| path.starts_with("/keyed")), "keyed ones failed");
    let was_resent = api.count(|_| true) > api.paths(|_| true).len();
    assert!(was_resent, "no kill caught a keyed write in flight");
    in_doubt
}

/// Every other message is keyed. The dedupe key makes it safe to try an enqueue again.
async fn enqueue_until(outbox: &Outbox, api: &Ledger, is_over: &Cell<bool>) -> BTreeSet<String> {
    let mut accepted = BTreeSet::new();
    while !is_over.get() {
        let is_keyed = accepted.len() % 2 == 0;
        let path = format!("/{}/{}", if is_keyed { "keyed" } else { "plain" }, accepted.len());
        let message = api.post(&path).dedupe_key(&path);
        if outbox.enqueue(if is_keyed { message.keyed() } else { message }).await.is_ok() {
            accepted.insert(path);
        }
        sleep(Duration::from_millis(4)).await;
    }
    accepted
}

/// Starts a worker process, and waits for its first request.
async fn busy_worker(db: &Db, api: &Ledger, name: &str) -> Child {
    let max_in_flight = Some(IN_FLIGHT as u32);
    let child =
        process::spawn(db, Role::Deliver { name: name.into(), per_second: 40, max_in_flight });
    until(&format!("{name} delivers"), async || api.count(|arrival| arrival.sender == name) > 0)
        .await;
    child
}

/// SQLite has no server, and crashes with each worker.
async fn crash_database(db: &Db) {
    if db.is_sqlite() {
        return;
    }
    let started = async || sql::texts(db, "SELECT CAST(pg_postmaster_start_time() AS TEXT)").await;
    let before = started().await;
    server::Outage::begin().await.end().await;
    assert_ne!(started().await, before, "PostgreSQL was not restarted");
}

fn seeded() -> StdRng {
    let seed = std::env::var("OUTBOX_CHAOS_SEED").map_or(1, |seed| seed.parse().unwrap());
    StdRng::seed_from_u64(seed)
}
