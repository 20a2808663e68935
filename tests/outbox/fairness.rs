//! Destinations that hang leave room for those that answer.

use std::time::Duration;

use futures_util::future::join_all;
use reqwest_resilience::outbox::Status;

use crate::support::*;

on_both_databases!(
    twenty_origins_that_hang_starve_nobody,
    nor_does_one_partition_of_a_host,
    nor_do_thousands_of_partitions_of_a_host,
    more_backlogs_than_one_scan_finds_all_get_an_early_turn,
);

async fn twenty_origins_that_hang_starve_nobody(db: Db) {
    let (hanging, outbox) = (join_all([(); 20].map(|()| Api::start())).await, db.open().await);
    let messages = hanging.iter().flat_map(|api| (0..30).map(|_| api.post("/hold")));
    outbox.enqueue_all(messages).await.unwrap();
    let _worker = start(worker(&outbox).concurrency(32));
    let held = || hanging.iter().map(Api::count).sum::<usize>();
    until("they hold all that they may", async || held() >= 24).await;
    tokio::time::sleep(Duration::from_millis(1200)).await;

    let healthy = Api::start().await;
    outbox.enqueue_all((0..100).map(|_| healthy.post("/200"))).await.unwrap();
    succeed(&outbox, 100).await;
    assert_eq!(outbox.counts().await.unwrap().get(Status::Failed), 0, "a call timed out first");
    assert_eq!(held(), 24);
}

async fn nor_does_one_partition_of_a_host(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    outbox.enqueue_all((0..120).map(|_| api.post("/hold").partition("stuck"))).await.unwrap();
    let _worker = start(worker(&outbox));
    api.receives(24).await;
    outbox.enqueue_all((0..20).map(|_| api.post("/200").partition("fine"))).await.unwrap();
    succeed(&outbox, 20).await;
    assert_eq!(api.count(), 24 + 20);
}

async fn nor_do_thousands_of_partitions_of_a_host(db: Db) {
    let (api, healthy, outbox) = (Api::start().await, Api::start().await, db.open().await);
    let messages = (0..2500).map(|n| api.post("/hold").partition(n.to_string()));
    outbox.enqueue_all(messages).await.unwrap();
    let _worker = start(worker(&outbox));
    api.receives(30).await;
    outbox.enqueue_all((0..20).map(|_| healthy.post("/200"))).await.unwrap();
    succeed(&outbox, 20).await;
    assert_eq!(api.count(), 30);
}

async fn more_backlogs_than_one_scan_finds_all_get_an_early_turn(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    let busy = (0..8 * 1100).map(|n| api.post("/200").partition(format!("a{}", n % 1100)));
    outbox.enqueue_all(busy).await.unwrap();
    let last = outbox.enqueue(api.post("/200/last").partition("z")).await.unwrap();
    let _worker = start(worker(&outbox).concurrency(8).poll_interval(HOUR));
    reaches(&outbox, last, Status::Success).await;
    let place = api.paths().iter().position(|path| path == "/200/last").unwrap();
    assert!(place < 3000, "it was request {place}");
}
