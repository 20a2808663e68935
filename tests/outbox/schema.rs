//! The stored format, across processes and releases.

use std::future::pending;

use futures_util::future::join_all;
use reqwest_resilience::outbox::{ErrorKind, Failure, Outbox, Settlement, Status};

use crate::support::*;

on_both_databases!(
    many_may_create_the_outbox_at_once,
    a_newer_format_is_refused_and_stops_a_running_worker,
    a_dump_of_format_1_carries_on_where_it_left_off,
);

async fn many_may_create_the_outbox_at_once(db: Db) {
    let api = Api::start().await;
    let open_and_use = async |_| db.open().await.enqueue(api.post("/200")).await.unwrap();
    join_all((0..8).map(open_and_use)).await;
    assert_eq!(db.open().await.counts().await.unwrap().get(Status::New), 8);
    // This would fail if the outbox had taken the name that sqlx keeps the user's migrations under.
    db.execute("CREATE TABLE _sqlx_migrations (version BIGINT)").await;
}

async fn a_newer_format_is_refused_and_stops_a_running_worker(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    let id = outbox.enqueue(api.post("/200")).await.unwrap();
    db.execute("INSERT INTO resilience_outbox_format VALUES (3)").await;
    let refused = Outbox::connect(&db.url).await.unwrap_err();
    let stopped = worker(&outbox).run(pending::<()>()).await.unwrap_err();
    let others = [
        Outbox::builder().connect_existing(&db.url).await.map(drop),
        Outbox::builder().migrate(&db.url).await.map(drop),
        outbox.settle(id, Settlement::Abandoned).await,
        outbox.requeue(id).await,
        outbox.purge(Status::Failed, HOUR).await.map(drop),
    ];
    for error in [refused, stopped].into_iter().chain(others.map(Result::unwrap_err)) {
        assert_eq!(error.kind(), ErrorKind::NewerFormat);
        assert!(error.to_string().contains("format 3"), "{error}");
    }
    assert_eq!((outbox.counts().await.unwrap().get(Status::New), api.count()), (1, 0));
}

/// The dumps are never made again: every later release must read them as they are.
async fn a_dump_of_format_1_carries_on_where_it_left_off(db: Db) {
    let api = Api::start().await;
    let dump = match db.is_sqlite() {
        true => include_str!("fixtures/format-1.sqlite.sql"),
        false => include_str!("fixtures/format-1.postgres.sql"),
    };
    db.execute(&dump.replace("http://api.invalid", &api.origin)).await;
    let outbox = db.open().await;
    let of = async |entity| outbox.by_entity(entity, None, 10).await.unwrap().remove(0);
    assert_eq!(of("delivered").await.response_body().unwrap(), b"lead");
    assert_eq!(of("refused").await.failure(), Some(Failure::Permanent));

    let _worker = start(worker(&outbox));
    succeed(&outbox, 5).await;
    let in_doubt = finished(&outbox, of("in-flight").await.id()).await;
    assert_eq!(in_doubt.failure(), Some(Failure::OutcomeUnknown));
    let mut seen = api.seen();
    seen.sort_by_key(|seen| seen.key().map(str::to_owned));
    let paths = Vec::from_iter(seen.iter().map(|seen| seen.uri.path()));
    assert_eq!(paths, ["/200/first", "/200/second", "/200/retry", "/200/new"]);
    assert_eq!((seen[3].key(), &seen[3].body[..]), (Some("key-2"), &b"lead"[..]));
    assert_eq!(seen[3].headers["content-type"], "text/plain");
    assert_eq!(
        outbox.enqueue(api.post("/200").dedupe_key("form-1")).await.unwrap(),
        of("new").await.id()
    );
}
