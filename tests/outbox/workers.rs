//! Concurrency, fairness, shutdown and the hook.

use std::collections::HashSet;
use std::future::pending;
use std::time::Duration;

use http::{Extensions, Method};
use reqwest::{Request, Response};
use reqwest_middleware::{Middleware, Next};
use reqwest_resilience::Backoff;
use reqwest_resilience::outbox::{ErrorKind, Failure, Message, Status};
use tokio::sync::mpsc;

use crate::support::*;

on_both_databases!(
    several_workers_deliver_each_message_once,
    an_api_that_hangs_leaves_slots_for_the_others,
    more_origins_than_one_poll_can_see_all_get_their_turn,
    an_enqueue_wakes_the_worker,
    shutdown_finishes_what_is_in_flight_and_starts_nothing,
    the_hook_hears_of_final_outcomes_only_and_may_panic,
    a_panic_or_a_hang_in_the_client_is_an_unknown_outcome,
    the_stored_response_is_bounded,
    bad_settings_are_named,
);

/// Stands in for the network.
struct Stub;

#[async_trait::async_trait]
impl Middleware for Stub {
    async fn handle(
        &self,
        request: Request,
        _: &mut Extensions,
        _: Next<'_>,
    ) -> reqwest_middleware::Result<Response> {
        match request.url().path() {
            "/panic" => panic!("a bug in a middleware"),
            "/try_timeout" => pending().await,
            _ => Ok(http::Response::new("").into()),
        }
    }
}

async fn several_workers_deliver_each_message_once(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    let mut workers = Vec::new();
    for concurrency in [1, 8, 200] {
        workers.push(start(worker(&db.open().await).concurrency(concurrency)));
    }
    for n in 0..300 {
        outbox.enqueue(api.post(&format!("/200/{n}"))).await.unwrap();
    }
    succeed(&outbox, 300).await;
    assert_eq!((api.count(), HashSet::<_>::from_iter(api.paths()).len()), (300, 300));
}

async fn an_api_that_hangs_leaves_slots_for_the_others(db: Db) {
    let (hanging, outbox) = (Api::start().await, db.open().await);
    for _ in 0..100 {
        outbox.enqueue(hanging.post("/hold")).await.unwrap();
    }
    let _worker = start(worker(&outbox).concurrency(8));
    hanging.receives(6).await;
    flush(&outbox).await;
    let claimed = outbox.counts().await.unwrap().get(Status::Processing);
    assert_eq!((hanging.count(), claimed), (6, 6), "nothing is claimed before it can be sent");

    hanging.release(100);
    succeed(&outbox, 101).await;
}

async fn more_origins_than_one_poll_can_see_all_get_their_turn(db: Db) {
    let outbox = db.open().await;
    let enqueue = async |n, delay| {
        let request = Request::new(Method::GET, format!("http://n{n}.invalid").parse().unwrap());
        outbox.enqueue(Message::new(request).delay(delay)).await.unwrap()
    };
    for n in 1000..2100 {
        enqueue(n, HOUR).await;
    }
    let last = enqueue(9999, Duration::ZERO).await;
    let _worker = start(worker_with(&outbox, bare_client().with(Stub).build()));
    assert_eq!(finished(&outbox, last).await.status(), Status::Success);
}

async fn an_enqueue_wakes_the_worker(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    let _worker = start(worker(&outbox).poll_interval(HOUR));
    for message in [api.post("/200"), api.post("/200"), api.post("/200").entity("a").ordered()] {
        let id = outbox.enqueue(message).await.unwrap();
        assert_eq!(finished(&outbox, id).await.status(), Status::Success);
    }
}

async fn shutdown_finishes_what_is_in_flight_and_starts_nothing(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    let first = outbox.enqueue(api.post("/hold")).await.unwrap();
    let second = outbox.enqueue(api.post("/200")).await.unwrap();
    let running = start(worker(&outbox).concurrency(1));
    api.receives(1).await;
    let stopped = running.stop();
    api.release(1);
    stopped.await;
    assert_eq!(record(&outbox, first).await.status(), Status::Success);
    assert_eq!(record(&outbox, second).await.status(), Status::New);
}

async fn the_hook_hears_of_final_outcomes_only_and_may_panic(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    let (tell, mut heard) = mpsc::unbounded_channel();
    let running = start(worker(&outbox).concurrency(1).on_finish(move |record| {
        tell.send((record.id(), record.status())).unwrap();
        async { panic!("a bug in the hook") }
    }));
    for (script, status) in [("/429,200", Status::Success), ("/404", Status::Failed)] {
        let id = outbox.enqueue(api.post(script)).await.unwrap();
        assert_eq!(heard.recv().await, Some((id, status)));
        assert_eq!(record(&outbox, id).await.status(), status);
    }
    running.stop().await;
    assert_eq!(heard.recv().await, None);
}

async fn a_panic_or_a_hang_in_the_client_is_an_unknown_outcome(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    let worker = worker_with(&outbox, bare_client().with(Stub).build());
    let running = start(worker.try_timeout(Duration::from_millis(50)));
    for label in ["panic", "try_timeout"] {
        let id = outbox.enqueue(api.post(&format!("/{label}"))).await.unwrap();
        let record = finished(&outbox, id).await;
        assert_eq!(
            (record.failure(), record.last_error()),
            (Some(Failure::OutcomeUnknown), Some(label))
        );
    }
    running.stop().await;
}

#[tokio::test]
async fn the_default_try_timeout_leaves_room_for_the_clients_timeouts() {
    let patient = reqwest_resilience::Resilience::builder().read_timeout(HOUR);
    outlasts_the_default_try_timeout(patient.clone().build().unwrap()).await;
    outlasts_the_default_try_timeout(patient.no_deadline().build().unwrap()).await;
}

async fn outlasts_the_default_try_timeout(resilience: reqwest_resilience::Resilience) {
    let (api, db) = (Api::start().await, Db::sqlite());
    let outbox = db.open().await;
    let _worker = start(worker_with(&outbox, bare_client().with(resilience).build()));
    let id = outbox.enqueue(api.post("/hold")).await.unwrap();
    api.receives(1).await;
    tokio::time::pause();
    tokio::time::advance(HOUR / 2).await;
    tokio::time::resume();
    api.release(1);
    assert_eq!(finished(&outbox, id).await.failure(), None);
}

async fn the_stored_response_is_bounded(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    let _worker = start(worker(&outbox).response_limit(4));
    for (body, stored, truncated) in
        [("", "", false), ("1234", "1234", false), ("12345", "1234", true)]
    {
        let id =
            outbox.enqueue(Message::new(api.request(Method::POST, "/200", body))).await.unwrap();
        let record = finished(&outbox, id).await;
        assert_eq!(record.response_body(), Some(stored.as_bytes()));
        assert_eq!(record.response_truncated(), truncated);
    }
}

async fn bad_settings_are_named(db: Db) {
    let worker = worker(&db.open().await);
    for (bad, setting) in [
        (worker.clone().concurrency(0), "`concurrency`: 0"),
        (worker.clone().lease(Duration::ZERO), "`lease`: 0ns"),
        (worker.clone().lease(Duration::MAX), "`lease`"),
        (worker.clone().poll_interval(Duration::ZERO), "`poll_interval`"),
        (worker.clone().try_timeout(Duration::ZERO), "`try_timeout`"),
        (worker.clone().response_limit(usize::MAX), "`response_limit`"),
        (worker.clone().max_tries(0), "`max_tries`"),
        (worker.clone().backoff(Backoff::schedule([])), "`backoff`"),
    ] {
        let error = bad.run(pending::<()>()).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Config);
        assert!(error.to_string().contains(setting), "{error}");
    }
}
