//! A destination that fails rests, and its backlog waits untouched.

use std::time::{Duration, SystemTime};

use reqwest_resilience::outbox::{Filter, Outbox, Sent, Status, Worker};
use reqwest_resilience::{Backoff, Resilience};

use crate::support::outcomes::drained;
use crate::support::*;

on_both_databases!(
    a_backlog_outlasts_an_outage_that_begins_under_load,
    retry_after_stops_every_worker_and_rewrites_nothing,
    throttling_starts_a_rest_at_once,
    a_long_retry_after_holds_only_its_message_for_the_full_time,
    probes_go_at_gaps_that_double_and_are_safe_to_resend,
    a_bad_message_holds_up_nobody,
    a_bad_probe_does_not_keep_a_destination_resting,
    nor_do_several_bad_probes,
    a_rest_covers_one_partition,
    a_destination_ramps_up_after_a_rest,
    retry_now_ends_the_wait,
);

/// A worker whose first gap outlasts the test.
fn patient(outbox: &Outbox) -> Worker {
    worker(outbox).backoff(Backoff::exponential(HOUR, HOUR))
}

async fn rests(db: &Db) {
    let resting = "resilience_outbox_destinations WHERE rest_until IS NOT NULL";
    until("the destination rests", async || sql::count(db, resting).await == 1).await;
}

async fn a_backlog_outlasts_an_outage_that_begins_under_load(db: Db) {
    let (api, outbox) = (Switch::start(200).await, db.open().await);
    outbox.enqueue_all(api.posts(3000)).await.unwrap();
    let _worker = start(worker(&outbox));
    api.receives(200).await;
    api.set(502, None);
    rests(&db).await;
    api.receives(api.count() + 5).await;
    api.set(200, None);
    drained(&outbox).await;
    let failed = outbox.counts().await.unwrap().get(Status::Failed);
    assert!((3..=64).contains(&failed), "{failed} failed");
    assert_eq!(api.count(), 3000);
}

async fn retry_after_stops_every_worker_and_rewrites_nothing(db: Db) {
    let (api, outbox) = (Switch::start(503).await, db.open().await);
    api.set(503, Some(60));
    outbox.enqueue_all(api.posts(3000)).await.unwrap();
    let _first = start(worker(&outbox));
    rests(&db).await;
    let _second = start(worker(&db.open().await));
    flush(&outbox).await;
    let sent = worker(&outbox).send_now(api.post("/now")).await.unwrap();
    assert!(matches!(sent, Sent::Saved { .. }), "{sent:?}");
    assert!(api.count() <= 24, "{} requests", api.count());
    let touched =
        "resilience_outbox WHERE status <> 'success' AND (lease IS NOT NULL OR tries > 0)";
    assert!(sql::count(&db, touched).await <= 24);
}

async fn throttling_starts_a_rest_at_once(db: Db) {
    let (api, outbox) = (Switch::start(429).await, db.open().await);
    patient(&outbox).send_now(api.post("/first")).await.unwrap();
    rests(&db).await;
    outbox.enqueue(api.post("/second")).await.unwrap();
    let _worker = start(patient(&outbox));
    flush(&outbox).await;
    assert_eq!(api.count(), 1);
}

async fn a_long_retry_after_holds_only_its_message_for_the_full_time(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    let client = client_with(Resilience::builder().max_retry_after(Duration::from_millis(300)));
    let _worker = start(worker_with(&outbox, client));
    let first = outbox.enqueue(api.post("/503?retry-after=7200")).await.unwrap();
    let first = reaches(&outbox, first, Status::Retry).await;
    let second = outbox.enqueue(api.post("/200")).await.unwrap();
    let second = reaches(&outbox, second, Status::Success).await;
    assert!(second.updated_at() >= first.updated_at() + Duration::from_millis(300));
    assert!(first.next_try_at() > Some(SystemTime::now() + HOUR));
}

async fn probes_go_at_gaps_that_double_and_are_safe_to_resend(db: Db) {
    const FIRST: Duration = Duration::from_millis(100);
    let (api, outbox) = (Switch::start(502).await, db.open().await);
    let new_worker = |outbox| worker(outbox).backoff(Backoff::exponential(FIRST, FIRST));
    for message in api.posts(3) {
        new_worker(&outbox).send_now(message).await.unwrap();
    }
    rests(&db).await;
    outbox.enqueue_all(api.posts(200)).await.unwrap();
    outbox.enqueue_all([(); 2].map(|()| api.post("/keyed").keyed())).await.unwrap();
    let other = db.open().await;
    let _workers = [start(new_worker(&outbox)), start(new_worker(&other))];
    api.receives(3 + 5).await;

    let probes = &api.seen()[3..];
    assert!(probes.iter().all(|(path, _)| path == "/keyed"), "{probes:?}");
    for (pair, gap) in probes.windows(2).zip([2, 4, 8, 16]) {
        assert!(pair[1].1 - pair[0].1 >= gap * FIRST, "{probes:?}");
    }
}

async fn a_bad_message_holds_up_nobody(db: Db) {
    let (api, outbox) = (Switch::start(200).await, db.open().await);
    let _worker = start(worker(&outbox).max_tries(u32::MAX));
    outbox.enqueue(api.post("/bad").keyed()).await.unwrap();
    // With a gap that doubled each time, these would take hours.
    api.receives(25).await;
    outbox.enqueue_all(api.posts(100)).await.unwrap();
    succeed(&outbox, 100).await;
}

async fn a_bad_probe_does_not_keep_a_destination_resting(db: Db) {
    // It is a rejection that may pass, and no sign of throttling.
    let (api, outbox) = (Switch::start(421).await, db.open().await);
    for message in api.posts(3) {
        worker(&outbox).send_now(message).await.unwrap();
    }
    rests(&db).await;
    outbox.enqueue(api.post("/bad").keyed()).await.unwrap();
    api.set(200, None);
    let _worker = start(worker(&outbox).max_tries(u32::MAX));
    succeed(&outbox, 3).await;
    assert_eq!(api.seen()[3].0, "/bad");
}

async fn nor_do_several_bad_probes(db: Db) {
    let (api, outbox) = (Switch::start(200).await, db.open().await);
    outbox.enqueue_all([(); 3].map(|()| api.post("/bad").keyed())).await.unwrap();
    let _worker = start(worker(&outbox).max_tries(u32::MAX));
    rests(&db).await;
    let good = outbox.enqueue(api.post("/good")).await.unwrap();
    while record(&outbox, good).await.status() != Status::Success {
        assert!(api.count() < 30, "{:?}", api.seen());
        // Each gap is long, and passes at once.
        db.execute("UPDATE resilience_outbox_destinations SET gap = 300000, rest_until = 1").await;
        flush(&outbox).await;
    }
}

async fn a_rest_covers_one_partition(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    patient(&outbox).send_now(api.post("/429").partition("loud")).await.unwrap();
    rests(&db).await;
    let waits = outbox.enqueue(api.post("/200").partition("loud")).await.unwrap();
    outbox.enqueue_all([api.post("/200").partition("quiet"), api.post("/200")]).await.unwrap();
    let _worker = start(patient(&outbox));
    succeed(&outbox, 2).await;
    assert_eq!(record(&outbox, waits).await.status(), Status::New);
}

async fn a_destination_ramps_up_after_a_rest(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    worker(&outbox).max_tries(1).send_now(api.post("/429")).await.unwrap();
    rests(&db).await;
    outbox.enqueue_all((0..100).map(|_| api.post("/hold"))).await.unwrap();
    let _worker = start(worker(&outbox));
    let mut expected = 1;
    for (release, next) in [(0, 1), (1, 2), (2, 4), (4, 8)] {
        api.release(release);
        expected += next;
        api.receives(expected).await;
        // By then, a destination that is only slow would have got all its slots.
        tokio::time::sleep(Duration::from_millis(400)).await;
        assert_eq!(api.count(), expected);
    }
    api.release(100);
    succeed(&outbox, 100).await;
    assert_eq!(sql::count(&db, "resilience_outbox_destinations").await, 0);
}

async fn retry_now_ends_the_wait(db: Db) {
    let (api, outbox) = (Switch::start(429).await, db.open().await);
    let _worker = start(patient(&outbox));
    outbox.enqueue(api.post("/first")).await.unwrap();
    rests(&db).await;
    outbox.enqueue_all([api.post("/rests"), api.post("/later").delay(HOUR)]).await.unwrap();
    api.set(200, None);
    assert_eq!(outbox.retry_now(&Filter::new().origin(&api.origin)).await.unwrap(), 2);
    succeed(&outbox, 2).await;
    flush(&outbox).await;
    assert_eq!(api.count(), 3);
}
