//! What can go wrong with a file.

use std::time::Duration;

use http::Method;
use reqwest_resilience::BoxError;
use reqwest_resilience::outbox::{ErrorKind, Message, Outbox, Settlement, Status};
use sqlx::SqlitePool;
use sqlx::sqlite::SqliteConnectOptions;

use crate::support::*;

async fn pool(db: &Db, pragma: &'static str, value: &'static str) -> SqlitePool {
    let options = db.url.parse::<SqliteConnectOptions>().unwrap().busy_timeout(Duration::ZERO);
    SqlitePool::connect_with(options.pragma(pragma, value)).await.unwrap()
}

#[tokio::test]
async fn a_full_database_is_an_error_and_loses_nothing() {
    let (db, api) = (Db::sqlite(), Api::start().await);
    let outbox = Outbox::with_pool(pool(&db, "max_page_count", "30").await).await.unwrap();
    let large = || Message::new(api.request(Method::POST, "/200", &"x".repeat(10_000)));
    let mut stored = 0;
    let error = loop {
        match outbox.enqueue(large()).await {
            Ok(_) => stored += 1,
            Err(error) => break error,
        }
    };
    assert_eq!(error.to_string(), "the database or its disk is full (code 13)");
    assert_eq!(worker(&outbox).send_now(large()).await.unwrap_err().kind(), ErrorKind::Database);
    assert!(stored > 0 && api.count() == 0);
    assert_eq!(db.open().await.counts().await.unwrap().get(Status::New), stored);
}

/// Under a reader's lock the insert itself succeeds and returns its id, and only its commit fails.
#[tokio::test]
async fn a_locked_database_is_an_error() {
    let (db, api) = (Db::sqlite(), Api::start().await);
    let pool = pool(&db, "journal_mode", "DELETE").await;
    let outbox = Outbox::with_pool(pool.clone()).await.unwrap();
    for lock in ["BEGIN IMMEDIATE", "BEGIN; SELECT * FROM resilience_outbox"] {
        let holder = pool.begin_with(lock).await.unwrap();
        let error = outbox.enqueue(api.post("/200")).await.unwrap_err();
        assert_eq!(error.to_string(), "the database is locked (code 5)");
        holder.rollback().await.unwrap();
    }
    outbox.enqueue(api.post("/200")).await.unwrap();
    assert_eq!(outbox.counts().await.unwrap().get(Status::New), 1);
}

#[tokio::test]
async fn a_file_from_a_newer_release_is_left_byte_for_byte() {
    let db = Db::sqlite();
    db.execute("CREATE TABLE resilience_outbox_format AS SELECT 3 AS version").await;
    let read = || std::fs::read(db.dir.as_ref().unwrap().path().join("outbox.db")).unwrap();
    let before = read();
    assert_eq!(Outbox::connect(&db.url).await.unwrap_err().kind(), ErrorKind::NewerFormat);
    assert!(read() == before);
}

#[tokio::test]
async fn a_place_that_cannot_hold_an_outbox_is_refused() {
    let dir = tempfile::tempdir().unwrap();
    std::fs::write(dir.path().join("notes.txt"), "not a database, but long enough for one")
        .unwrap();
    let file = |name| format!("sqlite://{}/{name}", dir.path().display());
    for (url, cause) in [
        ("sqlite::memory:".to_owned(), "would lose its messages"),
        ("sqlite://".to_owned(), "would lose its messages"),
        (file("memory.db?mode=memory"), "would lose its messages"),
        (file("missing/outbox.db"), "its directory must exist"),
        (file("notes.txt"), "not a database"),
    ] {
        let error = Outbox::connect(&url).await.unwrap_err();
        assert!(error.to_string().contains(cause), "{url}: {error}");
    }
}

#[tokio::test]
async fn a_closed_pool_ends_the_worker() {
    let db = Db::sqlite();
    let pool = SqlitePool::connect(&db.url).await.unwrap();
    let outbox = Outbox::with_pool(pool.clone()).await.unwrap();
    pool.close().await;
    let error = worker(&outbox).run(std::future::pending::<()>()).await.unwrap_err();
    assert_eq!(error.to_string(), "the database pool has been closed");
}

/// A future that is not `Send` would not compile here, nor in a web framework's handler.
#[tokio::test]
async fn every_operation_can_run_in_a_spawned_task() {
    let (db, api) = (Db::sqlite(), Api::start().await);
    let task = tokio::spawn(async move {
        Outbox::connect(&db.url).await?;
        let pool = SqlitePool::connect(&db.url).await?;
        let outbox = Outbox::with_pool(pool.clone()).await?;
        let mut tx = pool.begin().await?;
        outbox.enqueue_in(&mut tx, api.post("/200")).await?;
        tx.commit().await?;
        outbox.enqueue(api.post("/200")).await?;
        let id = worker(&outbox).send_now(api.post("/404")).await?.id();
        while outbox.get(id).await?.is_some_and(|record| record.status() == Status::Processing) {}
        outbox.requeue(id).await?;
        outbox.settle(id, Settlement::Abandoned).await?;
        outbox.request(id).await?;
        outbox.by_status(Status::New, None, 1).await?;
        outbox.by_entity("lead", None, 1).await?;
        outbox.oldest_waiting().await?;
        outbox.purge(Status::Failed, HOUR).await?;
        Ok::<_, BoxError>(outbox.counts().await?)
    });
    let counts = task.await.unwrap().unwrap();
    assert_eq!([Status::New, Status::Failed].map(|status| counts.get(status)), [2, 1]);
}

#[test]
fn a_failed_enqueue_frees_the_write_lock_though_its_runtime_is_not_run_again() {
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let (db, resting) = (Db::sqlite(), runtime());
    let _outbox = resting.block_on(async {
        let (outbox, api) = (db.open().await, Api::start().await);
        let message = || api.post("/400").dedupe_key("order-7");
        worker(&outbox).send_now(message()).await.unwrap();
        outbox.enqueue_all([api.post("/200"), message()]).await.unwrap_err();
        outbox
    });
    runtime().block_on(db.execute("DELETE FROM resilience_outbox"));
}
