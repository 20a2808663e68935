//! What is stored, and what is refused.

use std::collections::HashSet;
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::stream;
use http::{HeaderValue, Method};
use reqwest::Body;
use reqwest_resilience::outbox::{Database, ErrorKind, Message, MessageId, Outbox, Status};

use crate::support::*;

on_both_databases!(
    the_request_arrives_as_it_was_enqueued,
    a_dedupe_key_makes_further_enqueues_no_ops,
    a_delayed_message_waits,
    a_message_commits_or_rolls_back_with_the_users_transaction,
    credentials_are_refused,
    what_cannot_be_stored_is_refused_with_the_cause,
    any_text_is_stored_as_text,
    debug_output_shows_no_secret,
);

async fn refusal(outbox: &Outbox, message: Message) -> String {
    let error = outbox.enqueue(message).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidMessage);
    assert_eq!(outbox.counts().await.unwrap().get(Status::New), 0);
    error.to_string()
}

async fn the_request_arrives_as_it_was_enqueued(db: Db) {
    let api = Api::start().await;
    let mut request = api.request(Method::PATCH, "/201/a%20b?x-q=1", "");
    *request.body_mut() = Some(vec![0, 255, 10].into());
    *request.timeout_mut() = Some(HOUR);
    let values = [HeaderValue::from_static("one"), HeaderValue::from_bytes(b"\xff").unwrap()];
    values.iter().for_each(|value| _ = request.headers_mut().append("x-many", value.clone()));
    request.headers_mut().insert("idempotency-key", HeaderValue::from_static("mine"));
    let message = Message::new(request).keyed().entity("lead-1").service("crm").operation("edit");
    let id = db.open().await.enqueue(message).await.unwrap();

    let outbox = db.open().await;
    let stored = record(&outbox, id).await;
    assert_eq!((stored.status(), stored.tries()), (Status::New, 0));
    let labels = [stored.entity(), stored.service(), stored.operation(), stored.idempotency_key()];
    assert_eq!(labels, ["lead-1", "crm", "edit", "mine"].map(Some));
    assert_eq!(outbox.request(id).await.unwrap().unwrap().timeout(), Some(&HOUR));

    let _worker = start(worker(&outbox));
    let done = finished(&outbox, id).await;
    assert_eq!((done.status(), done.tries(), done.next_try_at()), (Status::Success, 1, None));
    assert_eq!(done.response_status().unwrap(), 201);
    assert_eq!(
        (done.response_body().unwrap(), done.response_truncated()),
        (&[0, 255, 10][..], false)
    );
    let [seen] = &api.seen()[..] else { panic!("not exactly one request") };
    assert_eq!((&seen.method, seen.key()), (&Method::PATCH, Some("mine")));
    assert_eq!(seen.uri, "/201/a%20b?x-q=1");
    assert!(seen.headers.get_all("x-many").iter().eq(&values));
}

async fn a_dedupe_key_makes_further_enqueues_no_ops(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    let enqueue = async |key| outbox.enqueue(api.post("/200").dedupe_key(key)).await.unwrap();
    let ids =
        HashSet::<_>::from_iter(join_all(["a", "b"].repeat(8).into_iter().map(enqueue)).await);
    assert_eq!(ids.len(), 2);

    let _worker = start(worker(&outbox));
    succeed(&outbox, 2).await;
    assert!(ids.contains(&enqueue("a").await));
    flush(&outbox).await;
    assert_eq!(api.count(), 2);
}

async fn a_delayed_message_waits(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    let id = outbox.enqueue(api.post("/200").delay(HOUR)).await.unwrap();
    outbox.enqueue(api.post("/200").delay(Duration::MAX)).await.unwrap();
    let _worker = start(worker(&outbox));
    flush(&outbox).await;
    let waiting = record(&outbox, id).await;
    assert_eq!(waiting.next_try_at(), Some(waiting.created_at() + HOUR));
    assert_eq!((api.count(), outbox.oldest_waiting().await.unwrap()), (0, None));
}

async fn a_message_commits_or_rolls_back_with_the_users_transaction(db: Db) {
    async fn enqueue_both<DB: Database>(url: &str, api: &Api) -> (Outbox, MessageId) {
        let pool = sqlx::Pool::<DB>::connect(url).await.unwrap();
        let outbox = Outbox::with_pool(pool.clone()).await.unwrap();
        let mut tx = pool.begin().await.unwrap();
        outbox.enqueue_in(&mut tx, api.post("/200/rolled-back")).await.unwrap();
        tx.rollback().await.unwrap();
        let mut tx = pool.begin().await.unwrap();
        let id = outbox.enqueue_in(&mut tx, api.post("/200/committed")).await.unwrap();
        assert!(outbox.get(id).await.unwrap().is_none());
        tx.commit().await.unwrap();
        (outbox, id)
    }

    let api = Api::start().await;
    let (outbox, id) = match db.is_sqlite() {
        #[cfg(feature = "outbox-postgres")]
        false => enqueue_both::<sqlx::Postgres>(&db.url, &api).await,
        _ => enqueue_both::<sqlx::Sqlite>(&db.url, &api).await,
    };
    let _worker = start(worker(&outbox));
    reaches(&outbox, id, Status::Success).await;
    assert_eq!(api.paths(), ["/200/committed"]);
}

async fn credentials_are_refused(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    let request = || api.request(Method::POST, "/200", "");
    let mut requests = Vec::new();
    for name in ["authorization", "proxy-authorization", "cookie", "x-api-key"] {
        let mut value = HeaderValue::from_static("hunter2");
        value.set_sensitive(name == "x-api-key");
        requests.push(request());
        requests.last_mut().unwrap().headers_mut().insert(name, value);
    }
    let (mut password, mut user) = (request(), request());
    password.url_mut().set_password(Some("hunter2")).unwrap();
    user.url_mut().set_username("hunter2").unwrap();
    for request in requests.into_iter().chain([password, user]) {
        let error = refusal(&outbox, Message::new(request)).await;
        assert!(error.contains("`Auth`") && !error.contains("hunter2"), "{error}");
    }
}

async fn what_cannot_be_stored_is_refused_with_the_cause(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await.body_limit(4));
    let mut streamed = api.request(Method::POST, "/200", "");
    *streamed.body_mut() = Some(Body::wrap_stream(stream::iter([Ok::<_, std::io::Error>("a")])));
    let mut long_head = api.request(Method::POST, "/200", "");
    long_head.headers_mut().insert("x-long", "a".repeat(70_000).parse().unwrap());
    let mut no_time = api.request(Method::POST, "/200", "");
    *no_time.timeout_mut() = Some(Duration::ZERO);
    let not_http = reqwest::Request::new(Method::GET, "data:,x".parse().unwrap());
    for (message, cause) in [
        (Message::new(streamed), "body is a stream"),
        (
            Message::new(api.request(Method::POST, "/200", "12345")),
            "has 5 bytes, and `Outbox::body_limit` is 4",
        ),
        (Message::new(long_head), "the limit is 65536"),
        (Message::new(no_time), "timeout is zero"),
        (Message::new(not_http), "neither `http` nor `https`"),
        (api.post("/200").entity("a\0b"), "entity id contains a NUL"),
        (api.post("/200").service("é".repeat(513)), "service has 1026 bytes"),
        (api.post("/200").dedupe_key(""), "dedupe key is empty"),
        (api.post("/200").dedupe_key("\u{1f}hooks\u{1f}7"), "starts with U+001F"),
        (api.post("/200").ordered(), "needs an `entity`"),
    ] {
        let error = refusal(&outbox, message).await;
        assert!(error.contains(cause), "{error}");
    }
    outbox.enqueue(api.post("/200")).await.expect("a body of exactly the limit");
}

async fn any_text_is_stored_as_text(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    let _worker = start(worker(&outbox));
    let longest = String::from_iter((0..1024).map(|_| rand::random_range('!'..='~')));
    let texts =
        ["'); DROP TABLE resilience_outbox; --", "007", "7", "NULL", "{now} $1 %", "名\n\\x🦀"];
    for text in texts.into_iter().chain([longest.as_str()]) {
        let message = api.post("/200").entity(text).service(text).operation(text).partition(text);
        let id = outbox.enqueue(message.dedupe_key(text).ordered()).await.unwrap();
        reaches(&outbox, id, Status::Success).await;
        let [found] = &outbox.by_entity(text, None, 10).await.unwrap()[..] else {
            panic!("{text}")
        };
        assert_eq!([found.entity(), found.service(), found.operation()], [Some(text); 3]);
    }
    assert!(outbox.by_entity("a\0b", None, 10).await.unwrap().is_empty());
}

async fn debug_output_shows_no_secret(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    let mut request = api.request(Method::POST, "/200/hunter2?x-echo=hunter2", "hunter2");
    request.headers_mut().insert("idempotency-key", HeaderValue::from_static("hunter2"));
    let (message, worker) = (Message::new(request).dedupe_key("hunter2"), worker(&outbox));
    let mut output = format!("{message:?} {outbox:?} {worker:?}");
    let sent = worker.send_now(message).await.unwrap();
    output += &format!("{sent:?} {:?}", finished(&outbox, sent.id()).await);
    for url in ["mysql://me:hunter2@localhost/x", "postgres://me:hunter2@[", "sqlite://x?hunter2"] {
        let error = Outbox::connect(url).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Config);
        output += &format!("{error} {error:?}");
    }
    assert!(!output.contains("hunter2") && !output.contains(&db.url), "{output}");
}

#[tokio::test]
async fn a_key_of_your_own_is_stored_unless_it_is_blank_or_the_request_has_one() {
    let (db, api) = (Db::sqlite(), Api::start().await);
    let outbox = db.open().await;
    let mut with_header = api.request(http::Method::POST, "/200", "");
    with_header.headers_mut().insert("idempotency-key", "header".parse().unwrap());
    for (message, expected) in [
        (api.post("/200").keyed().idempotency_key("order-1"), Some("order-1")),
        (api.post("/200").idempotency_key(" "), None),
        (Message::new(with_header).idempotency_key("order-1"), Some("header")),
    ] {
        let id = outbox.enqueue(message).await.unwrap();
        assert_eq!(record(&outbox, id).await.idempotency_key(), expected);
    }
    let error = outbox.enqueue(api.post("/200").idempotency_key("a\r\nb: c")).await.unwrap_err();
    assert!(error.to_string().contains("control character"), "{error}");
}
