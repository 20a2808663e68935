//! Databases of each earlier format, with a message in every state.

use std::time::{SystemTime, UNIX_EPOCH};

use futures_util::future::join_all;
use reqwest_resilience::outbox::{ErrorKind, Failure, Filter, Outbox, Record, Status};

use super::{EXTENDED, FENCED, FORMAT_1, FORMAT_2, Fixture, ORIGIN, formats, relations};
use crate::support::*;

on_both_databases!(
    format_1_opens_whole_and_is_delivered,
    so_does_format_1_with_the_added_columns,
    so_does_format_1_with_the_fence,
    so_does_format_2_with_its_queues_pauses_and_webhooks,
    only_one_of_many_processes_migrates,
    connect_existing_refuses_format_1_and_leaves_it_as_it_is,
);

/// Each message's entity, status and failure, in the order of their ids.
const STATES: [&str; 16] = [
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

/// The messages that only the dump of format 2 has.
const STATES_OF_FORMAT_2: [&str; 7] = [
    "expired failed expired",
    "not-repeatable failed not_repeatable",
    "at-endpoint failed outcome_unknown",
    "reserved new -",
    "paused new -",
    "queued new -",
    "webhook new -",
];

async fn format_1_opens_whole_and_is_delivered(db: Db) {
    opens_and_carries_on(&db, FORMAT_1, &[]).await;
}

async fn so_does_format_1_with_the_added_columns(db: Db) {
    opens_and_carries_on(&db, EXTENDED, &[]).await;
}

async fn so_does_format_1_with_the_fence(db: Db) {
    opens_and_carries_on(&db, FENCED, &[]).await;
}

async fn so_does_format_2_with_its_queues_pauses_and_webhooks(db: Db) {
    let (api, outbox) = opens_and_carries_on(&db, FORMAT_2, &STATES_OF_FORMAT_2).await;
    let of = async |entity| first_of(&outbox, entity).await;
    let again = api.post("/200/again").queue("billing").dedupe_key("form-1");
    assert_eq!(outbox.enqueue(again).await.unwrap(), of("queued").await.id());
    let exhausted = of("exhausted").await;
    let tries = exhausted.try_log().iter().map(|tried| (tried.number(), tried.status().unwrap()));
    assert_eq!(Vec::from_iter(tries), [1, 2].map(|number| (number, 429.try_into().unwrap())));

    let _billing = start(worker(&outbox).queues(["billing"]));
    for entity in ["reserved", "queued"] {
        let record = finished(&outbox, of(entity).await.id()).await;
        assert_eq!((record.status(), record.tries()), (Status::Success, 1));
    }
    assert_eq!(of("paused").await.status(), Status::New);
    assert!(outbox.resume(&Filter::new().origin(ORIGIN).partition("on-hold")).await.unwrap());
    assert_eq!(finished(&outbox, of("paused").await.id()).await.status(), Status::Success);

    #[cfg(feature = "webhooks")]
    {
        let id = of("webhook").await.id();
        let stored = outbox.request(id).await.unwrap().unwrap();
        let client = crate::webhooks::Secrets::new().client();
        let _hooks = start(worker_with(&outbox, client).queues(["hooks"]));
        assert_eq!(finished(&outbox, id).await.status(), Status::Success);
        let seen = api.seen().pop().unwrap();
        assert_eq!(seen.headers["webhook-id"], stored.headers()["webhook-id"]);
    }
}

async fn only_one_of_many_processes_migrates(db: Db) {
    FORMAT_1.load(&db, &Api::start().await).await;
    let migrations = join_all((0..4).map(|_| Outbox::builder().migrate(&db.url))).await;
    let mut found = Vec::from_iter(migrations.into_iter().map(Result::unwrap));
    found.sort();
    assert_eq!(found, [1, 2, 2, 2]);
    assert_eq!(formats(&db).await, ["1", "2"]);
}

async fn connect_existing_refuses_format_1_and_leaves_it_as_it_is(db: Db) {
    EXTENDED.load(&db, &Api::start().await).await;
    let before = relations(&db).await;
    let error = Outbox::builder().connect_existing(&db.url).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Config);
    assert!(error.to_string().contains("stop the workers of format 1"), "{error}");
    assert_eq!(formats(&db).await, ["1"]);
    assert_eq!(relations(&db).await, before);
}

async fn opens_and_carries_on(db: &Db, fixture: Fixture, more_states: &[&str]) -> (Api, Outbox) {
    let api = Api::start().await;
    fixture.load(db, &api).await;
    let queries = queries_for_every_value(db).await;
    let values = async || join_all(queries.iter().map(|query| sql::texts(db, query))).await;
    let written = values().await;

    let outbox = db.open().await;
    assert_eq!(formats(db).await, ["1", "2"]);
    assert_eq!(values().await, written);
    assert!(!relations(db).await.contains(&"resilience_outbox_by_due".to_owned()));
    let records = outbox.list(&Filter::new(), None, 100).await.unwrap();
    assert_eq!(Vec::from_iter(records.iter().map(state)), [&STATES, more_states].concat());
    for record in &records {
        assert_is_read_as_stored(db, &outbox, record).await;
    }
    carry_on(db, &api, &outbox).await;
    (api, outbox)
}

/// For each table that holds data, a query that gives all its present columns, a line for each row.
async fn queries_for_every_value(db: &Db) -> Vec<String> {
    let (quote, columns_of) = match db.is_sqlite() {
        true => ("quote", "SELECT name FROM pragma_table_info('TABLE')"),
        false => (
            "quote_nullable",
            "SELECT CAST(column_name AS TEXT) FROM information_schema.columns
             WHERE table_name = 'TABLE'",
        ),
    };
    let mut queries = Vec::new();
    for suffix in ["", "_bells", "_destinations", "_pauses", "_identity"] {
        let table = format!("resilience_outbox{suffix}");
        if sql::has_table(db, &table).await {
            let columns = sql::texts(db, &columns_of.replace("TABLE", &table)).await;
            let values = columns.iter().map(|name| format!("' {name}=' || {quote}({name})"));
            let line = Vec::from_iter(values).join(" || ");
            queries.push(format!("SELECT {line} FROM {table} ORDER BY 1"));
        }
    }
    queries
}

fn state(record: &Record) -> String {
    let failure = record.failure().map_or("-", Failure::as_str);
    format!("{} {} {failure}", record.entity().unwrap(), record.status())
}

/// Compares what the API says about a message with its columns.
async fn assert_is_read_as_stored(db: &Db, outbox: &Outbox, record: &Record) {
    fn text(value: Option<impl ToString>) -> String {
        value.map_or("-".into(), |value| value.to_string())
    }
    let millis = |time: SystemTime| time.duration_since(UNIX_EPOCH).unwrap().as_millis();
    let request = outbox.request(record.id()).await.unwrap().unwrap();
    let fields = [
        ("coalesce(queue, 'default')", record.queue().to_owned()),
        ("service", text(record.service())),
        ("operation", text(record.operation())),
        ("partition_name", text(record.partition())),
        ("idempotency_key", text(record.idempotency_key())),
        ("tries", record.tries().to_string()),
        ("CAST(may_have_acted AS INTEGER)", u8::from(record.may_have_acted()).to_string()),
        ("created_at", millis(record.created_at()).to_string()),
        ("updated_at", millis(record.updated_at()).to_string()),
        ("due_at", text(record.next_try_at().map(millis))),
        ("expires_at", text(record.expires_at().map(millis))),
        ("last_error", text(record.last_error())),
        ("response_status", text(record.response_status().map(u16::from))),
        ("length(response_body)", text(record.response_body().map(<[u8]>::len))),
        (
            "coalesce(CAST(response_truncated AS INTEGER), 0)",
            u8::from(record.response_truncated()).to_string(),
        ),
        ("method", request.method().to_string()),
        ("url", request.url().to_string()),
        ("timeout", text(request.timeout().map(|timeout| timeout.as_millis()))),
    ];
    let columns = fields.iter().map(|(column, _)| format!("coalesce(CAST({column} AS TEXT), '-')"));
    let line = Vec::from_iter(columns).join(" || ' ' || ");
    let select = format!("SELECT {line} FROM resilience_outbox WHERE id = {}", record.id());
    assert_eq!(sql::texts(db, &select).await, [fields.map(|(_, value)| value).join(" ")]);
    assert_eq!(request.headers()["content-type"], "text/plain");
    assert_eq!(request.body().unwrap().as_bytes().unwrap(), b"lead");
}

async fn first_of(outbox: &Outbox, entity: &str) -> Record {
    outbox.by_entity(entity, None, 1).await.unwrap().remove(0)
}

async fn carry_on(db: &Db, api: &Api, outbox: &Outbox) {
    let of = async |entity| first_of(outbox, entity).await;
    let sent = |part: &str| {
        let paths = api.paths().into_iter().map(|path| path.replacen("/200", "", 1));
        Vec::from_iter(paths.filter(|path| path.contains(part)))
    };
    assert_eq!(of("delivered").await.origin(), ORIGIN);
    assert_eq!(of("delivered").await.response_body().unwrap(), b"lead");
    for (key, entity) in [("form-1", "delivered"), ("form-2", "new")] {
        let again = outbox.enqueue(api.post("/200/again").dedupe_key(key)).await.unwrap();
        assert_eq!(again, of(entity).await.id());
    }

    let running = start(worker(outbox));
    succeed(outbox, 6).await;
    let in_flight = finished(outbox, of("in-flight").await.id()).await;
    assert_eq!(in_flight.failure(), Some(Failure::OutcomeUnknown));
    flush(outbox).await;
    assert_eq!(sent("ordered"), ["/200/ordered/1", "/200/ordered/2"]);
    assert_eq!(sent("in-flight"), ["/hold/in-flight-keyed"]);
    assert_eq!(sent("new"), ["/200/new"]);
    assert_eq!(sent("").len(), 4, "{:?}", sent(""));

    assert_eq!(outbox.retry_now(&Filter::new().entity("retry")).await.unwrap(), 1);
    outbox.requeue(of("blocked").await.id()).await.unwrap();
    succeed(outbox, 10).await;
    running.stop().await;
    assert_eq!(sent("blocked"), ["/400/blocked/1", "/200/blocked/2"]);
    assert_eq!(of("retry").await.tries(), 2);
    assert_eq!(of("delayed").await.status(), Status::New);
    for entity in ["retry", "in-flight-keyed", "new"] {
        let seen = api.seen().into_iter().find(|seen| seen.uri.path().ends_with(entity)).unwrap();
        let key =
            format!("SELECT idempotency_key FROM resilience_outbox WHERE entity = '{entity}'");
        assert_eq!(sql::texts(db, &key).await, [seen.key().unwrap()]);
        assert_eq!(seen.headers["content-type"], "text/plain");
        assert_eq!(seen.body, "lead");
    }
}
