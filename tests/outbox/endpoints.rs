//! A message that may have acted at one endpoint goes to no other, whichever worker sends it.

use reqwest::Method;
use reqwest_middleware::ClientWithMiddleware;
use reqwest_resilience::outbox::{Failure, Message, Status};
use reqwest_resilience::{Api as Named, Resilience};

use crate::support::*;

on_both_databases!(
    a_message_that_was_rejected_fails_over,
    one_endpoints_429_holds_up_no_other_message,
    a_message_in_doubt_stays_with_its_endpoint,
    the_endpoint_is_stored_before_the_request_leaves,
    a_message_in_doubt_fails_when_its_endpoint_is_removed,
    a_message_in_doubt_moves_if_the_endpoints_share_their_keys,
    an_idempotent_message_moves,
);

/// What messages address. Nothing is sent there.
const URL: &str = "http://127.0.0.1:1";

fn named(endpoints: &[&String]) -> Named {
    Named::new("shop", URL).endpoints(endpoints)
}

fn client(endpoints: &[&String]) -> ClientWithMiddleware {
    client_with(Resilience::builder().api(named(endpoints)))
}

fn message(method: Method, path: &str) -> Message {
    Message::new(reqwest::Request::new(method, format!("{URL}{path}").parse().unwrap())).keyed()
}

async fn a_message_that_was_rejected_fails_over(db: Db) {
    let (a, b, outbox) = (Switch::start(503).await, Switch::start(200).await, db.open().await);
    a.set(503, Some(0));
    let keyless = Message::new(reqwest::Request::new(Method::POST, URL.parse().unwrap()));
    let id = outbox.enqueue(keyless).await.unwrap();
    let _worker = start(worker_with(&outbox, client(&[&a.origin, &b.origin])));
    assert_eq!((finished(&outbox, id).await.status(), b.count()), (Status::Success, 1));
}

async fn one_endpoints_429_holds_up_no_other_message(db: Db) {
    let (a, b, outbox) = (Switch::start(429).await, Switch::start(200).await, db.open().await);
    a.set(429, Some(3600));
    let first = outbox.enqueue(message(Method::POST, "/first")).await.unwrap();
    let _worker = start(worker_with(&outbox, client(&[&a.origin, &b.origin])));
    reaches(&outbox, first, Status::Retry).await;
    let second = outbox.enqueue(message(Method::POST, "/second")).await.unwrap();
    let rests = sql::count(&db, "resilience_outbox_destinations WHERE rest_until IS NOT NULL");
    assert_eq!(rests.await, 0);
    assert_eq!((finished(&outbox, second).await.status(), a.count()), (Status::Success, 1));
}

async fn a_message_in_doubt_stays_with_its_endpoint(db: Db) {
    let (a, b, outbox) = (Switch::start(502).await, Switch::start(200).await, db.open().await);
    let id = outbox.enqueue(message(Method::POST, "/order")).await.unwrap();
    let first = start(worker_with(&outbox, client(&[&a.origin, &b.origin])));
    a.receives(2).await;
    first.stop().await;

    a.set(200, None);
    let _second = start(worker_with(&outbox, client(&[&b.origin, &a.origin])));
    assert_eq!((finished(&outbox, id).await.status(), b.count()), (Status::Success, 0));
}

async fn the_endpoint_is_stored_before_the_request_leaves(db: Db) {
    let (a, b, outbox) = (Api::start().await, Api::start().await, db.open().await);
    let id = outbox.enqueue(message(Method::POST, "/hold,200")).await.unwrap();
    let lease = std::time::Duration::from_secs(1);
    let dying = worker_with(&outbox, client(&[&a.origin, &b.origin])).lease(lease);
    tokio::select! {
        _ = dying.run(std::future::pending::<()>()) => panic!("it ended"),
        () = a.receives(1) => {}
    }
    let _next = start(worker_with(&outbox, client(&[&b.origin, &a.origin])));
    assert_eq!(finished(&outbox, id).await.status(), Status::Success);
    assert_eq!((a.count(), b.count()), (2, 0));
}

async fn a_message_in_doubt_fails_when_its_endpoint_is_removed(db: Db) {
    let (a, b, outbox) = (Switch::start(502).await, Switch::start(200).await, db.open().await);
    let id = outbox.enqueue(message(Method::POST, "/order")).await.unwrap();
    let first = start(worker_with(&outbox, client(&[&a.origin, &b.origin])));
    a.receives(1).await;
    first.stop().await;

    let _second = start(worker_with(&outbox, client(&[&b.origin])));
    let record = finished(&outbox, id).await;
    assert_eq!((record.failure(), b.count()), (Some(Failure::OutcomeUnknown), 0));
    assert_eq!(record.last_error(), Some("endpoint_removed"));

    // The operator has looked, and says to send it again.
    outbox.requeue(id).await.unwrap();
    reaches(&outbox, id, Status::Success).await;
}

async fn moves(db: Db, method: Method, share_keys: bool) {
    let (a, b, outbox) = (Switch::start(502).await, Switch::start(200).await, db.open().await);
    let id = outbox.enqueue(message(method, "/order")).await.unwrap();
    let api = named(&[&a.origin, &b.origin]).endpoints_share_keys(share_keys);
    let _worker = start(worker_with(&outbox, client_with(Resilience::builder().api(api))));
    assert_eq!((finished(&outbox, id).await.status(), b.count()), (Status::Success, 1));
}

async fn a_message_in_doubt_moves_if_the_endpoints_share_their_keys(db: Db) {
    moves(db, Method::POST, true).await;
}

async fn an_idempotent_message_moves(db: Db) {
    moves(db, Method::PUT, false).await;
}
