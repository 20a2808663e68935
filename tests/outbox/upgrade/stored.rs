//! A database that the first release wrote, with a message in every state.

use reqwest_resilience::outbox::{Failure, Outbox, Record, Status};

use crate::support::first_release::FirstRelease;
use crate::support::*;

with_the_first_release!(
    opening_and_upgrading_change_no_stored_value,
    a_new_worker_carries_on_before_the_upgrade,
    a_new_worker_carries_on_after_the_upgrade,
);

const OLD_COLUMNS: &str = "
    id status lane line created_at updated_at not_before due_at lease lease_until tries first_try_at
    may_have_acted failure last_error entity service operation partition_name dedupe_key
    idempotency_key key_lifetime repeat timeout method url headers response_status
    response_truncated response_body body";

/// What [`fill`] leaves: each message's entity, status and failure, in the order of their ids.
const FILLED: [&str; 16] = [
    "delivered success -",
    "refused failed permanent",
    "in-doubt failed outcome_unknown",
    "exhausted failed tries_exhausted",
    "settled success -",
    "abandoned failed abandoned",
    "blocked failed permanent",
    "blocked new -",
    "put-off failed retry_after_too_long",
    "retry retry -",
    "in-flight processing -",
    "in-flight-keyed processing -",
    "new new -",
    "delayed new -",
    "ordered new -",
    "ordered new -",
];

async fn fill(db: &Db, api: &Api) {
    let mut old = FirstRelease::open(db).await.unwrap();
    let mut enqueue = async |target| old.enqueue(&api.origin, target).await.unwrap();
    enqueue("/200/delivered entity=delivered dedupe=form-1").await;
    enqueue("/400/refused entity=refused").await;
    enqueue("/500/in-doubt entity=in-doubt").await;
    enqueue("/429/exhausted entity=exhausted").await;
    let settled = enqueue("/400/settled entity=settled").await;
    let abandoned = enqueue("/400/abandoned entity=abandoned").await;
    enqueue("/400,200/blocked/1 entity=blocked ordered").await;
    enqueue("/200/blocked/2 entity=blocked ordered").await;
    let worker = FirstRelease::working(db, "tries=2 backoff=10").await;
    sql::until_messages(db, 7, "status IN ('success', 'failed')").await;
    enqueue("/429/put-off?retry-after=9999999 entity=put-off").await;
    sql::until_messages(db, 8, "status IN ('success', 'failed')").await;
    worker.kill().await;

    let before = api.count();
    enqueue("/429,200/retry entity=retry keyed").await;
    enqueue("/hold,200/in-flight entity=in-flight").await;
    enqueue("/hold,200/in-flight-keyed entity=in-flight-keyed keyed").await;
    let worker = FirstRelease::working(db, "lease=3000 backoff=3600000").await;
    api.receives(before + 3).await;
    sql::until_messages(db, 1, "status = 'retry'").await;
    worker.kill().await;

    enqueue("/200/new entity=new keyed dedupe=form-2").await;
    enqueue("/200/delayed entity=delayed delay=3600000").await;
    enqueue("/200/ordered/1 entity=ordered ordered").await;
    enqueue("/200/ordered/2 entity=ordered ordered").await;
    old.ask(&format!("settle {settled} delivered")).await.unwrap();
    old.ask(&format!("settle {abandoned} abandoned")).await.unwrap();
    assert_eq!(states(db).await, FILLED);
}

async fn states(db: &Db) -> Vec<String> {
    let state = "entity || ' ' || status || ' ' || coalesce(failure, '-')";
    sql::texts(db, &format!("SELECT {state} FROM resilience_outbox ORDER BY id")).await
}

/// Every value of format 1: a line for each message, and then one for each wake-up.
async fn old_values(db: &Db) -> Vec<String> {
    let quote = if db.is_sqlite() { "quote" } else { "quote_nullable" };
    let values = OLD_COLUMNS.split_whitespace().map(|name| format!("'{name}=' || {quote}({name})"));
    let row = Vec::from_iter(values).join(" || ' ' || ");
    let messages = format!("SELECT {row} FROM resilience_outbox ORDER BY id");
    let wake_ups = format!("SELECT {quote}(line) FROM resilience_outbox_bells ORDER BY line");
    [sql::texts(db, &messages).await, sql::texts(db, &wake_ups).await].concat()
}

async fn first_of(outbox: &Outbox, entity: &str) -> Record {
    outbox.by_entity(entity, None, 1).await.unwrap().remove(0)
}

async fn opening_and_upgrading_change_no_stored_value(db: Db) {
    fill(&db, &Api::start().await).await;
    let written = old_values(&db).await;
    let outbox = db.open().await;
    assert_eq!(old_values(&db).await, written, "after opening");
    outbox.upgrade().await.unwrap();
    assert_eq!(old_values(&db).await, written, "after the upgrade");
}

async fn a_new_worker_carries_on_before_the_upgrade(db: Db) {
    let api = Api::start().await;
    fill(&db, &api).await;
    carry_on(&db, &api, &db.open().await).await;
}

async fn a_new_worker_carries_on_after_the_upgrade(db: Db) {
    let api = Api::start().await;
    fill(&db, &api).await;
    let outbox = db.open().await;
    outbox.upgrade().await.unwrap();
    carry_on(&db, &api, &outbox).await;
}

async fn carry_on(db: &Db, api: &Api, outbox: &Outbox) {
    let of = async |entity| first_of(outbox, entity).await;
    let before = api.count();
    let sent = |part: &str| {
        Vec::from_iter(api.paths().into_iter().skip(before).filter(|path| path.contains(part)))
    };
    assert_eq!(of("delivered").await.response_body().unwrap(), b"lead");
    for (key, entity) in [("form-1", "delivered"), ("form-2", "new")] {
        let again = outbox.enqueue(api.post("/200/again").dedupe_key(key)).await.unwrap();
        assert_eq!(again, of(entity).await.id());
    }

    let _worker = start(worker(outbox));
    succeed(outbox, 6).await;
    let in_flight = finished(outbox, of("in-flight").await.id()).await;
    assert_eq!(in_flight.failure(), Some(Failure::OutcomeUnknown));
    flush(outbox).await;
    assert_eq!(sent("ordered"), ["/200/ordered/1", "/200/ordered/2"]);
    assert_eq!(sent("in-flight"), ["/hold,200/in-flight-keyed"]);
    assert_eq!(sent("new"), ["/200/new"]);
    assert_eq!(sent("").len(), 4, "{:?}", sent(""));

    // As if the hour of its backoff had passed.
    db.update(of("retry").await.id(), "due_at = not_before").await;
    outbox.requeue(of("blocked").await.id()).await.unwrap();
    succeed(outbox, 10).await;
    assert_eq!(sent("blocked"), ["/400,200/blocked/1", "/200/blocked/2"]);
    assert_eq!(of("retry").await.tries(), 2);
    assert_eq!(of("delayed").await.status(), Status::New);
    for entity in ["retry", "in-flight-keyed", "new"] {
        let record = of(entity).await;
        for seen in api.seen().iter().filter(|seen| seen.uri.path().ends_with(entity)) {
            assert_eq!(seen.key(), record.idempotency_key());
            assert_eq!(seen.headers["content-type"], "text/plain");
            assert_eq!(seen.body, "lead");
        }
    }
}
