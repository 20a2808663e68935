//! Both releases at work on one database, as in a rolling deployment.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::time::Duration;

use reqwest_resilience::outbox::{Outbox, Status};
use tokio::time::{sleep, timeout};

use super::formats;
use crate::support::first_release::{FIRST_RELEASE, FirstRelease};
use crate::support::ledger::Ledger;
use crate::support::outcomes::{assert_none, drained, paths_where};
use crate::support::*;

with_the_first_release!(
    every_message_is_delivered_once_through_the_opening_and_the_upgrade,
    the_upgrade_waits_for_a_delivery_of_the_first_release,
    a_worker_that_has_not_noticed_the_upgrade_leaves_named_queues_alone,
);

/// Between one producer's enqueues.
const GAP: Duration = Duration::from_millis(2);

async fn every_message_is_delivered_once_through_the_opening_and_the_upgrade(db: Db) {
    let api = Ledger::start(Duration::from_millis(10)).await;
    let mut old_worker = FirstRelease::working(&db, "").await;
    let by_old = || api.count(|it| it.sender == FIRST_RELEASE);
    let by_new = || api.count(|it| it.sender != FIRST_RELEASE);

    let deploy = async {
        until("the first release is busy", async || by_old() >= 50).await;
        let outbox = db.open().await;
        let (new_worker, is_upgraded) = (start(worker(&outbox)), Cell::new(false));
        let upgrade = async {
            let before = by_old();
            until("the first release has gone on", async || by_old() >= before + 50).await;
            until("this release has joined in", async || by_new() >= 50).await;
            outbox.upgrade().await.unwrap();
            is_upgraded.set(true);
        };
        let (mut accepted, ()) = tokio::join!(enqueue_until(&outbox, &api, &is_upgraded), upgrade);
        for path in (0..50).map(|n| format!("/hooks/{n}")) {
            outbox.enqueue(api.post(&path).queue("hooks")).await.unwrap();
            accepted.insert(path);
        }
        (outbox, new_worker, accepted)
    };
    let (old, (outbox, new_worker, new)) = tokio::join!(enqueue_until_shut_out(&db, &api), deploy);
    old_worker.ask("join").await.unwrap_err().assert_is_newer_format();
    let hooks_worker = start(worker(&outbox).queues(["hooks"]));
    drained(&outbox).await;
    tokio::join!(new_worker.stop(), hooks_worker.stop());

    let (accepted, arrived) = (&old | &new, api.paths(|_| true));
    assert_none(&paths_where(&db, "status <> 'success'").await, "failed");
    assert_none(accepted.difference(&arrived), "never arrived");
    assert_none(arrived.difference(&accepted), "arrived although they were refused");
    assert_none(&api.applied_twice(), "arrived twice");
    let old_hooks = api.paths(|it| it.sender == FIRST_RELEASE && it.path.starts_with("/hooks"));
    assert_none(&old_hooks, "of a named queue were sent by the first release");
}

/// Returns the paths that were accepted.
async fn enqueue_until_shut_out(db: &Db, api: &Ledger) -> BTreeSet<String> {
    let (mut old, mut accepted) = (FirstRelease::open(db).await.unwrap(), BTreeSet::new());
    let refused = async {
        loop {
            let path = format!("/old/{}", accepted.len());
            match old.enqueue(&api.origin, &path).await {
                Ok(_) => accepted.insert(path),
                Err(refusal) => break refusal,
            };
            sleep(GAP).await;
        }
    };
    timeout(PATIENCE, refused).await.expect("it was never refused").assert_is_newer_format();
    accepted
}

async fn enqueue_until(outbox: &Outbox, api: &Ledger, is_over: &Cell<bool>) -> BTreeSet<String> {
    let mut accepted = BTreeSet::new();
    while !is_over.get() {
        let path = format!("/new/{}", accepted.len());
        outbox.enqueue(api.post(&path)).await.unwrap();
        accepted.insert(path);
        sleep(GAP).await;
    }
    accepted
}

async fn the_upgrade_waits_for_a_delivery_of_the_first_release(db: Db) {
    let (api, mut old) = (Api::start().await, FirstRelease::working(&db, "").await);
    let id = old.enqueue(&api.origin, "/hold").await.unwrap();
    api.receives(1).await;
    let outbox = db.open().await;
    let answer_late = async {
        sleep(Duration::from_secs(1)).await;
        assert_eq!(formats(&db).await, ["1"]);
        api.release(1);
    };
    let upgrade = async {
        outbox.upgrade().await.unwrap();
        assert_eq!(record(&outbox, id).await.status(), Status::Success);
    };
    tokio::join!(upgrade, answer_late);
}

/// The first release checks the format only when it polls, but claims whenever a delivery ends.
async fn a_worker_that_has_not_noticed_the_upgrade_leaves_named_queues_alone(db: Db) {
    let (api, mut old) = (Api::start().await, FirstRelease::open(&db).await.unwrap());
    let slow = old.enqueue(&api.origin, "/hold").await.unwrap();
    old.ask("work concurrency=1 poll=3600000").await.unwrap();
    api.receives(1).await;
    // Too old for the upgrade to wait for it.
    db.update(slow, "updated_at = updated_at - 60000, first_try_at = first_try_at - 60000").await;
    let outbox = db.open().await;
    outbox.upgrade().await.unwrap();
    let hook = outbox.enqueue(api.post("/200/hook").queue("hooks")).await.unwrap();

    api.release(1);
    reaches(&outbox, slow, Status::Success).await;
    old.ask("stop").await.unwrap();
    assert_eq!(api.paths(), ["/hold"]);
    assert_eq!(record(&outbox, hook).await.status(), Status::New);
}
