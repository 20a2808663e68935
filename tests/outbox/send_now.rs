//! Store, then send now.

use http::Method;
use reqwest_resilience::outbox::{Failure, Message, Sent, Status};
use tokio::sync::mpsc;

use crate::support::*;

on_both_databases!(
    the_caller_gets_the_whole_response,
    a_message_that_cannot_go_now_is_saved_for_a_worker,
    a_failure_says_why,
    a_duplicate_is_not_sent,
    a_dropped_call_still_runs_to_its_end,
);

async fn the_caller_gets_the_whole_response(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    let body = "x".repeat(500_000);
    let request = api.request(Method::POST, "/201?x-lead=7", &body);
    let url = request.url().clone();
    let sent = worker(&outbox).send_now(Message::new(request)).await.unwrap();
    let Sent::Delivered { id, response, .. } = sent else { panic!("{sent:?}") };
    assert_eq!((response.url(), response.content_length()), (&url, Some(500_000)));
    assert_eq!(response.headers()["x-lead"], "7");
    assert_eq!(response.text().await.unwrap(), body);
    let record = reaches(&outbox, id, Status::Success).await;
    assert_eq!(
        (record.response_body().unwrap().len(), record.response_truncated()),
        (65_536, true)
    );
}

async fn a_message_that_cannot_go_now_is_saved_for_a_worker(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    let worker = worker(&outbox);
    let in_line = |script| api.post(script).entity("lead").ordered();
    for message in [in_line("/429,200"), in_line("/200"), api.post("/200").delay(HOUR)] {
        let sent = worker.send_now(message).await.unwrap();
        assert!(matches!(sent, Sent::Saved { .. }), "{sent:?}");
    }
    assert_eq!(api.count(), 1);
    let _worker = start(worker);
    succeed(&outbox, 2).await;
    assert_eq!(api.paths(), ["/429,200", "/429,200", "/200"]);
}

async fn a_failure_says_why(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    for (code, expected) in [(422, Failure::Permanent), (504, Failure::OutcomeUnknown)] {
        let sent = worker(&outbox).send_now(api.post(&format!("/{code}"))).await.unwrap();
        let Sent::Failed { failure, response, .. } = sent else { panic!("{sent:?}") };
        assert_eq!((failure, response.unwrap().status().as_u16()), (expected, code));
    }
}

async fn a_duplicate_is_not_sent(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    let first = outbox.enqueue(api.post("/200").dedupe_key("form-1")).await.unwrap();
    let sent = worker(&outbox).send_now(api.post("/200").dedupe_key("form-1")).await.unwrap();
    assert!(matches!(sent, Sent::Duplicate { id, .. } if id == first), "{sent:?}");
    assert_eq!(api.count(), 0);
}

async fn a_dropped_call_still_runs_to_its_end(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    let (tell, mut heard) = mpsc::unbounded_channel();
    let worker = worker(&outbox).on_finish(move |record| {
        tell.send(record).unwrap();
        async {}
    });
    tokio::select! {
        sent = worker.send_now(api.post("/hold")) => panic!("{sent:?}"),
        () = api.receives(1) => {}
    }
    drop(worker);
    api.release(1);
    assert_eq!(heard.recv().await.unwrap().status(), Status::Success);
}
