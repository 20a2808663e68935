//! The database's clock steps back an hour.

use std::time::{Duration, SystemTime};

use reqwest_resilience::outbox::{Filter, Status};

use crate::support::*;

on_both_databases!(the_backlog_goes_on_and_no_wait_is_cut_short, retry_still_applies);

/// Moves all stored times an hour ahead, which looks the same.
async fn step_back(db: &Db) {
    let later = |table: &str, columns: &str| {
        let sums =
            Vec::from_iter(columns.split(' ').map(|time| format!("{time} = {time} + 3600000")));
        format!("UPDATE {table} SET {};", sums.join(", "))
    };
    let times = "created_at updated_at not_before due_at lease_until first_try_at expires_at";
    db.execute(&later("resilience_outbox", times)).await;
    db.execute(&later("resilience_outbox_destinations", "updated_at since rest_until")).await;
}

async fn the_backlog_goes_on_and_no_wait_is_cut_short(db: Db) {
    let (outbox, api, resting) = (db.open().await, Api::start().await, Api::start().await);
    worker(&outbox).send_now(resting.post("/429,200")).await.unwrap();
    // The worker of this message dies.
    outbox.enqueue(api.post("/hold,200").keyed()).await.unwrap();
    let dying = || worker(&outbox).lease(Duration::from_secs(2));
    outbox.pause(&Filter::new().origin(&resting.origin)).await.unwrap();
    tokio::select! {
        _ = dying().run(std::future::pending::<()>()) => unreachable!(),
        () = api.receives(1) => {}
    }
    outbox.resume(&Filter::new().origin(&resting.origin)).await.unwrap();
    outbox.enqueue_all((0..1100).map(|_| api.post("/200"))).await.unwrap();
    outbox.enqueue_all((0..2).map(|_| api.post("/200").entity("a").ordered())).await.unwrap();
    let enqueued_at = SystemTime::now();
    let delayed = outbox.enqueue(api.post("/200").delay(HOUR / 2)).await.unwrap();
    step_back(&db).await;

    let _worker = start(dying());
    succeed(&outbox, 2 + 1100 + 2).await;
    let due_at = record(&outbox, delayed).await.next_try_at().unwrap();
    assert!((enqueued_at + HOUR / 2..SystemTime::now() + HOUR / 2).contains(&due_at));
}

async fn retry_still_applies(db: Db) {
    let (outbox, api) = (db.open().await, Api::start().await);
    outbox.enqueue_all([api.post("/200"), api.post("/200").delay(HOUR)]).await.unwrap();
    step_back(&db).await;
    assert_eq!(outbox.retry_now(&Filter::new().status(Status::New)).await.unwrap(), 1);
}

/// A function of the same name, earlier on the search path, stands in for the clock.
#[cfg(feature = "outbox-postgres")]
#[tokio::test]
#[ignore = "needs the server that .ci/postgres starts"]
async fn a_running_worker_follows_a_step_either_way() {
    let (mut db, api) = (Db::postgres().await, Api::start().await);
    db.url += "?options[search_path]=public,pg_catalog";
    db.execute(
        "CREATE TABLE clock AS SELECT interval '0' AS error;
         CREATE FUNCTION statement_timestamp() RETURNS timestamptz STABLE LANGUAGE sql
         AS 'SELECT pg_catalog.statement_timestamp() + error FROM clock'",
    )
    .await;
    let (outbox, all) = (db.open().await, Filter::new().origin(&api.origin));
    let _worker = start(worker(&outbox));
    for (step, error) in (1..).zip(["-1 hour", "1 hour"]) {
        // Its answer comes after the step.
        outbox.enqueue(api.post("/hold")).await.unwrap();
        api.receives(2 * step - 1).await;
        outbox.pause(&all).await.unwrap();
        outbox.enqueue(api.post("/200")).await.unwrap();
        db.execute(&format!("UPDATE clock SET error = '{error}'")).await;
        outbox.resume(&all).await.unwrap();
        api.receives(2 * step).await;
        api.release(1);
        succeed(&outbox, 2 * step as u64).await;
    }
    assert_eq!(api.count(), 4);
}
