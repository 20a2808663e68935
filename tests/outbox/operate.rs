//! Counting, listing, requeueing, settling and purging.

use std::time::Duration;

use reqwest_resilience::outbox::{
    ErrorKind, Failure, Filter, MessageId, Record, Repair, Settlement, Status,
};

use crate::support::*;

on_both_databases!(
    listings_come_in_pages,
    the_oldest_waiting_message_has_an_age,
    a_requeued_message_starts_afresh_under_its_key,
    a_requeue_gives_the_key_no_new_life,
    a_repair_that_does_not_apply_says_why,
    purge_deletes_only_what_is_old_and_finished,
    a_plan_changes_nothing_until_it_runs_and_spares_newer_messages,
    a_plan_to_requeue_leaves_out_doubt_unless_it_is_asked_for,
    an_overview_shows_partitions_but_its_debug_output_does_not,
);

async fn listings_come_in_pages(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    let mut ids = Vec::new();
    for entity in ["a", "b", "a", "a", "b"] {
        ids.push(outbox.enqueue(api.post("/200").entity(entity)).await.unwrap());
    }
    outbox.settle(ids[2], Settlement::Abandoned).await.unwrap();
    let counts = outbox.counts().await.unwrap();
    assert_eq!(
        [Status::New, Status::Failed, Status::Retry].map(|status| counts.get(status)),
        [4, 1, 0]
    );

    let ids_of =
        |page: Result<Vec<Record>, _>| Vec::from_iter(page.unwrap().iter().map(Record::id));
    assert_eq!(ids_of(outbox.by_status(Status::New, None, 3).await), [ids[0], ids[1], ids[3]]);
    assert_eq!(ids_of(outbox.by_status(Status::New, Some(ids[3]), 3).await), [ids[4]]);
    assert_eq!(ids_of(outbox.by_entity("a", Some(ids[0]), 1000).await), [ids[2], ids[3]]);
    for limit in [0, 1001] {
        let error = outbox.by_status(Status::New, None, limit).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Config);
    }
}

async fn the_oldest_waiting_message_has_an_age(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    assert_eq!(outbox.oldest_waiting().await.unwrap(), None);
    outbox.enqueue(api.post("/200")).await.unwrap();
    let old = outbox.enqueue(api.post("/200")).await.unwrap();
    db.update(old, "not_before = not_before - 3600000").await;
    assert!(outbox.oldest_waiting().await.unwrap().unwrap() >= HOUR);
    outbox.settle(old, Settlement::Delivered).await.unwrap();
    assert!(outbox.oldest_waiting().await.unwrap().unwrap() < HOUR);
}

async fn a_requeued_message_starts_afresh_under_its_key(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    let _worker = start(worker(&outbox).max_tries(2));
    let id = outbox.enqueue(api.post("/502,502,503,200").keyed()).await.unwrap();
    let failed = finished(&outbox, id).await;
    assert_eq!((failed.failure(), failed.may_have_acted()), (Some(Failure::TriesExhausted), true));

    outbox.requeue(id).await.unwrap();
    let done = finished(&outbox, id).await;
    assert_eq!((done.status(), done.failure(), done.tries()), (Status::Success, None, 2));
    assert!(api.seen().iter().all(|seen| seen.key() == failed.idempotency_key()));
}

async fn a_requeue_gives_the_key_no_new_life(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    let _worker = start(worker(&outbox));
    let id = outbox.enqueue(api.post("/502,404,429,502,200").keyed()).await.unwrap();
    reaches(&outbox, id, Status::Failed).await;
    db.update(id, "first_try_at = first_try_at - 2 * 3600000").await;
    outbox.requeue(id).await.unwrap();
    let record = finished(&outbox, id).await;
    assert_eq!((record.failure(), api.count()), (Some(Failure::OutcomeUnknown), 4));
}

async fn a_repair_that_does_not_apply_says_why(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    let abandoned = outbox.enqueue(api.post("/200")).await.unwrap();
    outbox.settle(abandoned, Settlement::Abandoned).await.unwrap();
    let in_flight = outbox.enqueue(api.post("/hold")).await.unwrap();
    let _worker = start(worker(&outbox));
    api.receives(1).await;

    let missing = MessageId::from(999);
    for (result, kind, words) in [
        (outbox.requeue(missing).await, ErrorKind::NotFound, "no message 999"),
        (
            outbox.settle(missing, Settlement::Delivered).await,
            ErrorKind::NotFound,
            "no message 999",
        ),
        (outbox.requeue(abandoned).await, ErrorKind::WrongStatus, "not abandoned"),
        (outbox.requeue(in_flight).await, ErrorKind::WrongStatus, "is `processing`"),
        (
            outbox.settle(in_flight, Settlement::Abandoned).await,
            ErrorKind::WrongStatus,
            "is `processing`",
        ),
        (outbox.purge(Status::New, HOUR).await.map(drop), ErrorKind::Config, "`status`: New"),
    ] {
        let error = result.unwrap_err();
        assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
    }
}

async fn purge_deletes_only_what_is_old_and_finished(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    db.execute(
        "WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 2500)
         INSERT INTO resilience_outbox (status, lane, created_at, updated_at, not_before,
                                        key_lifetime, repeat, method, url, headers)
         SELECT CASE WHEN i % 10 = 0 THEN 'failed' ELSE 'success' END,
                {empty}, 0, 0, 0, 0, 'never', 'GET', '', {empty} FROM n"
            .replace("{empty}", if db.is_sqlite() { "x''" } else { "''" })
            .as_str(),
    )
    .await;
    let recent = outbox.enqueue(api.post("/200").dedupe_key("k")).await.unwrap();
    outbox.settle(recent, Settlement::Delivered).await.unwrap();

    assert_eq!(outbox.purge(Status::Success, Duration::MAX).await.unwrap(), 0);
    assert_eq!(outbox.purge(Status::Success, HOUR).await.unwrap(), 2250);
    assert_eq!(outbox.purge(Status::Failed, HOUR).await.unwrap(), 250);
    assert_eq!(outbox.purge(Status::Success, Duration::ZERO).await.unwrap(), 1);
    assert!(outbox.get(recent).await.unwrap().is_none());
    assert!(outbox.enqueue(api.post("/200").dedupe_key("k")).await.unwrap() > recent);
}

async fn a_plan_changes_nothing_until_it_runs_and_spares_newer_messages(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    outbox.enqueue_all((0..600).map(|_| api.post("/200"))).await.unwrap();
    let plan = outbox.plan(Repair::Settle(Settlement::Abandoned), &Filter::new()).await.unwrap();
    let newer = outbox.enqueue(api.post("/200")).await.unwrap();
    assert_eq!(plan.count(), 600);
    assert_eq!(outbox.counts().await.unwrap().get(Status::New), 601);

    let mut batches = Vec::new();
    assert_eq!(plan.run(|size| batches.push(size)).await.unwrap(), 600);
    assert_eq!(batches, [512, 88]);
    assert_eq!(record(&outbox, newer).await.status(), Status::New);
}

async fn a_plan_to_requeue_leaves_out_doubt_unless_it_is_asked_for(db: Db) {
    let (api, outbox, all) = (Api::start().await, db.open().await, Filter::new());
    let running = start(worker(&outbox));
    let id = outbox.enqueue(api.post("/502")).await.unwrap();
    assert_eq!(finished(&outbox, id).await.failure(), Some(Failure::OutcomeUnknown));
    running.stop().await;

    for (repair, count) in [(Repair::Requeue, 0), (Repair::RequeueEvenIfActed, 1)] {
        assert_eq!(outbox.plan_one(repair, &all, id).await.unwrap().count(), count);
        let plan = outbox.plan(repair, &all).await.unwrap();
        assert_eq!(plan.run(|_| {}).await.unwrap(), count);
    }
    for (id, kind) in [(id, ErrorKind::WrongStatus), (9.into(), ErrorKind::NotFound)] {
        assert_eq!(outbox.plan_one(Repair::Requeue, &all, id).await.unwrap_err().kind(), kind);
    }
}

async fn an_overview_shows_partitions_but_its_debug_output_does_not(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    worker(&outbox).send_now(api.post("/429").partition("hunter2")).await.unwrap();
    outbox.pause(&Filter::new().partition("hunter2")).await.unwrap();
    let overview = async || outbox.overview(&Filter::new()).await.unwrap();
    until("the destination rests", async || !overview().await.resting().is_empty()).await;

    let overview = overview().await;
    assert_eq!(overview.resting()[0].partition(), Some("hunter2"));
    assert_eq!(overview.pauses()[0].partition(), Some("hunter2"));
    assert!(!format!("{overview:?}").contains("hunter2"), "{overview:?}");
}
