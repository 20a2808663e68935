//! A fault of the client's set-up or of its hooks does not fail a message.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use reqwest::{Method, Request};
use reqwest_resilience::outbox::{Failure, Message};
use reqwest_resilience::{Auth, BoxError, NotSent, Repeat, Resilience, Token, Verdict};

use crate::support::*;

on_both_databases!(
    a_signer_that_fails_spends_no_try,
    a_failed_handshake_is_tried_again,
    a_token_that_the_classifier_refuses_counts_as_a_401,
);

async fn a_signer_that_fails_spends_no_try(db: Db) {
    let (outbox, api, calls) = (db.open().await, Api::start().await, Arc::new(AtomicUsize::new(0)));
    let counter = Arc::clone(&calls);
    let builder = Resilience::builder().signer(&api.origin, move |context| {
        std::future::ready(match counter.fetch_add(1, SeqCst) {
            0 => Err(BoxError::from("the vault is sealed")),
            1 => Err(NotSent::retry_after(Duration::from_millis(20)).into()),
            _ => Ok(context.into_request()),
        })
    });
    let _worker = start(worker_with(&outbox, client_with(builder)).max_tries(1));
    let record = finished(&outbox, outbox.enqueue(api.post("/200")).await.unwrap()).await;
    assert_eq!((record.failure(), record.tries(), calls.load(SeqCst)), (None, 1, 3));
}

async fn a_failed_handshake_is_tried_again(db: Db) {
    let (outbox, speaks_no_tls) = (db.open().await, Api::start().await);
    let url = speaks_no_tls.origin.replace("http", "https").parse().unwrap();
    let _worker = start(worker(&outbox).max_tries(2));
    let id = outbox.enqueue(Message::new(Request::new(Method::POST, url))).await.unwrap();
    let record = finished(&outbox, id).await;
    assert_eq!(
        (record.failure(), record.last_error()),
        (Some(Failure::TriesExhausted), Some("tls"))
    );
}

async fn a_token_that_the_classifier_refuses_counts_as_a_401(db: Db) {
    let (outbox, api) = (db.open().await, Api::start().await);
    let builder = Resilience::builder()
        .auth(Auth::bearer(&api.origin, |_| async { Ok(Token::new("t")) }))
        .classifier(|attempt| (attempt.status()? == 403).then_some(Verdict::RefreshToken));
    let _worker = start(worker_with(&outbox, client_with(builder)));
    let id = outbox.enqueue(api.post("/403,403,200").repeat(Repeat::IfIdempotent)).await.unwrap();
    let record = finished(&outbox, id).await;
    assert_eq!((record.failure(), record.tries()), (None, 2));
}
