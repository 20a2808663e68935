//! Keeping a lease, and losing one.

use std::time::Duration;

use reqwest_resilience::outbox::{Failure, Status};

use crate::support::*;

on_both_databases!(
    a_delivery_may_outlast_its_lease,
    a_late_result_does_not_overwrite_the_next_workers,
    a_delivery_is_cut_off_when_its_lease_is_lost,
    a_worker_outwaits_a_database_that_refuses_it,
);

async fn a_delivery_may_outlast_its_lease(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    let lease = Duration::from_secs(3);
    let _workers = [(); 2].map(|()| start(worker(&outbox).lease(lease)));
    let id = outbox.enqueue(api.post("/hold")).await.unwrap();
    api.receives(1).await;
    tokio::time::sleep(lease * 3 / 2).await;
    api.release(1);
    let record = finished(&outbox, id).await;
    assert_eq!((record.status(), record.tries(), api.count()), (Status::Success, 1, 1));
}

async fn a_late_result_does_not_overwrite_the_next_workers(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    let id = outbox.enqueue(api.post("/hold,404").keyed()).await.unwrap();
    let stalled = start(worker(&outbox).lease(HOUR));
    api.receives(1).await;
    let stopped = stalled.stop();

    db.update(id, "lease_until = 0").await;
    let _next = start(worker(&outbox));
    reaches(&outbox, id, Status::Failed).await;
    api.release(1);
    stopped.await;
    let record = record(&outbox, id).await;
    assert_eq!((record.failure(), record.tries()), (Some(Failure::Permanent), 2));
    assert!(record.may_have_acted());
}

async fn a_delivery_is_cut_off_when_its_lease_is_lost(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    let id = outbox.enqueue(api.post("/hold")).await.unwrap();
    let running = start(worker(&outbox).lease(Duration::from_secs(3)));
    api.receives(1).await;
    db.update(id, "lease = 1, lease_until = lease_until + 3600000").await;
    // The API never answers, so this would wait for the client's timeout if the call went on.
    tokio::time::timeout(PATIENCE / 2, running.stop()).await.unwrap();
    assert_eq!(record(&outbox, id).await.status(), Status::Processing);
}

async fn a_worker_outwaits_a_database_that_refuses_it(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    let id = outbox.enqueue(api.post("/hold")).await.unwrap();
    let running = start(worker(&outbox).poll_interval(HOUR));
    api.receives(1).await;
    db.execute("ALTER TABLE resilience_outbox RENAME TO away").await;
    api.release(1);
    tokio::time::sleep(Duration::from_millis(300)).await;
    db.execute("ALTER TABLE away RENAME TO resilience_outbox").await;
    assert_eq!((finished(&outbox, id).await.status(), api.count()), (Status::Success, 1));
    running.stop().await;
}
