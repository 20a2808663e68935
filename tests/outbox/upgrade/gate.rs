//! What each release may do before `upgrade`, and after it.

use reqwest_resilience::outbox::{ErrorKind, Filter, Status};

use super::{formats, is_extended};
use crate::endpoints;
use crate::support::first_release::FirstRelease;
use crate::support::*;

with_the_first_release!(
    opening_leaves_the_database_to_the_first_release_too,
    new_features_are_refused_until_the_upgrade,
    new_features_work_after_the_upgrade_on_a_handle_that_was_open,
    a_write_to_an_endpoint_waits_for_the_upgrade,
    the_upgrade_shuts_the_first_release_out,
    a_second_upgrade_changes_nothing,
    a_new_database_needs_no_upgrade,
);

async fn opening_leaves_the_database_to_the_first_release_too(db: Db) {
    let api = Api::start().await;
    FirstRelease::open(&db).await.unwrap();
    assert!(!is_extended(&db).await);
    let outbox = db.open().await;
    assert!(is_extended(&db).await);
    assert_eq!(formats(&db).await, ["1"]);

    let mut old = FirstRelease::working(&db, "").await;
    old.enqueue(&api.origin, "/200/old").await.unwrap();
    outbox.enqueue(api.post("/200/new")).await.unwrap();
    outbox.enqueue(api.post("/200/ordered").entity("a").ordered()).await.unwrap();
    succeed(&outbox, 3).await;
    old.ask("stop").await.unwrap();
    assert_eq!(api.count(), 3);
}

async fn new_features_are_refused_until_the_upgrade(db: Db) {
    FirstRelease::open(&db).await.unwrap();
    let (api, outbox) = (Api::start().await, db.open().await);
    let refusals = [
        outbox.enqueue(api.post("/200").queue("hooks")).await.unwrap_err(),
        outbox.enqueue(api.post("/200").expire_after(HOUR)).await.unwrap_err(),
        outbox.enqueue_all([api.post("/200"), api.post("/200").queue("hooks")]).await.unwrap_err(),
        worker(&outbox).send_now(api.post("/200").expire_after(HOUR)).await.unwrap_err(),
        outbox.pause(&Filter::new().origin(&api.origin)).await.unwrap_err(),
        #[cfg(feature = "webhooks")]
        outbox.enqueue(api.post("/200").webhook().partition("acme")).await.unwrap_err(),
    ];
    for error in refusals {
        assert_eq!(error.kind(), ErrorKind::NeedsUpgrade, "{error}");
        assert!(error.to_string().contains("upgrade"), "{error}");
    }
    assert_eq!(sql::count(&db, "resilience_outbox").await, 0);
    assert_eq!(formats(&db).await, ["1"]);
}

async fn new_features_work_after_the_upgrade_on_a_handle_that_was_open(db: Db) {
    FirstRelease::open(&db).await.unwrap();
    let (api, paused, outbox) = (Api::start().await, Api::start().await, db.open().await);
    outbox.enqueue(api.post("/200").queue("hooks")).await.unwrap_err();
    db.open().await.upgrade().await.unwrap();

    outbox.pause(&Filter::new().origin(&paused.origin)).await.unwrap();
    outbox.enqueue(paused.post("/200")).await.unwrap();
    let queued = outbox.enqueue(api.post("/200").queue("hooks")).await.unwrap();
    let expiring = outbox.enqueue(api.post("/200").expire_after(HOUR)).await.unwrap();
    let _workers = [start(worker(&outbox)), start(worker(&outbox).queues(["hooks"]))];
    assert_eq!(finished(&outbox, queued).await.status(), Status::Success);
    assert_eq!(finished(&outbox, expiring).await.status(), Status::Success);
    flush(&outbox).await;
    assert_eq!(paused.count(), 0);
}

/// The first release would send it again at the API's own URL.
async fn a_write_to_an_endpoint_waits_for_the_upgrade(db: Db) {
    FirstRelease::open(&db).await.unwrap();
    let (a, b, outbox) = (Api::start().await, Api::start().await, db.open().await);
    let id = outbox.enqueue(endpoints::message(reqwest::Method::POST, "/200")).await.unwrap();
    let _worker = start(worker_with(&outbox, endpoints::client(&[&a.origin, &b.origin])));
    until("it waits", async || record(&outbox, id).await.last_error() == Some("needs_upgrade"))
        .await;
    assert_eq!((a.count(), record(&outbox, id).await.tries()), (0, 0));

    outbox.upgrade().await.unwrap();
    assert_eq!((finished(&outbox, id).await.status(), a.count()), (Status::Success, 1));
}

async fn the_upgrade_shuts_the_first_release_out(db: Db) {
    let (api, mut old) = (Api::start().await, FirstRelease::working(&db, "").await);
    db.open().await.upgrade().await.unwrap();
    assert_eq!(formats(&db).await, ["1", "2"]);
    FirstRelease::open(&db).await.unwrap_err().assert_is_newer_format();
    old.enqueue(&api.origin, "/200").await.unwrap_err().assert_is_newer_format();
    old.ask("join").await.unwrap_err().assert_is_newer_format();
}

async fn a_second_upgrade_changes_nothing(db: Db) {
    FirstRelease::open(&db).await.unwrap();
    let (one, other) = (db.open().await, db.open().await);
    tokio::try_join!(one.upgrade(), other.upgrade()).unwrap();
    one.upgrade().await.unwrap();
    assert_eq!(formats(&db).await, ["1", "2"]);
}

async fn a_new_database_needs_no_upgrade(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    outbox.enqueue(api.post("/200").queue("hooks")).await.unwrap();
    FirstRelease::open(&db).await.unwrap_err().assert_is_newer_format();
}
