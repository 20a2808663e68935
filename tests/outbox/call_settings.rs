//! A message keeps what its call and its worker's client have said.

use std::future::pending;
use std::time::Duration;

use http::{HeaderName, Method};
use reqwest_middleware::{Extension, RequestBuilder};
use reqwest_resilience::outbox::{
    Database, ErrorKind, Failure, Message, Outbox, Settlement, Status,
};
use reqwest_resilience::{
    Auth, CallOptions, Operation, RefreshContext, Repeat, RequestBuilderExt, Resilience, Scope,
    Token,
};

use crate::support::*;

on_both_databases!(
    the_options_of_a_call_survive_build,
    the_options_of_a_scope_count_too,
    so_do_those_that_the_client_gives_to_every_call,
    what_a_message_cannot_keep_is_refused,
    a_client_that_honours_keys_gives_each_message_one,
    that_key_is_stored_before_the_request_leaves,
    a_message_that_may_have_acted_without_a_key_gets_none,
    a_client_that_never_resends_forbids_a_resend_after_doubt,
    the_dedupe_key_of_a_failed_message_is_an_error,
    an_operation_that_has_enqueued_is_not_run_again,
);

fn call(api: &Api, script: &str) -> RequestBuilder {
    bare_client().build().post(format!("{}{script}", api.origin)).body("lead")
}

fn message(request: RequestBuilder, options: CallOptions) -> Message {
    Message::new(request.options(options).build().unwrap())
}

fn keying() -> reqwest_middleware::ClientWithMiddleware {
    client_with(Resilience::builder().idempotency_keys(true))
}

async fn the_options_of_a_call_survive_build(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    let _worker = start(worker(&outbox));
    let options = CallOptions::new().partition("acme").idempotency_key("order-7");
    let options = options.service("crm").operation("charge").entity_id("lead-1");
    let message = message(call(&api, "/502,200"), options.repeat(Repeat::Never)).operation("own");
    let record = finished(&outbox, outbox.enqueue(message).await.unwrap()).await;
    let kept = [record.partition(), record.service(), record.operation(), record.entity()];
    assert_eq!(kept, ["acme", "crm", "own", "lead-1"].map(Some));
    assert_eq!(Vec::from_iter(api.seen().iter().map(|seen| seen.key())), [Some("order-7")]);
    assert_eq!(record.failure(), Some(Failure::OutcomeUnknown));
}

async fn the_options_of_a_scope_count_too(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    let acme = || Scope::new().options(CallOptions::new().partition("acme").repeat(Repeat::Never));
    let keyed = || api.post("/502").keyed();
    let made_inside = outbox.enqueue(acme().run(async { keyed() }).await).await.unwrap();
    let enqueued_inside = acme().run(outbox.enqueue(keyed())).await.unwrap();
    let sent_inside = acme().run(worker(&outbox).send_now(keyed())).await.unwrap().id();
    let _worker = start(worker(&outbox));
    for id in [made_inside, enqueued_inside, sent_inside] {
        let record = finished(&outbox, id).await;
        assert_eq!((record.partition(), record.tries()), (Some("acme"), 1));
    }
}

async fn so_do_those_that_the_client_gives_to_every_call(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    let auth = Auth::bearer(&api.origin, |context: RefreshContext| async move {
        Ok(Token::new(context.partition().unwrap_or("own")))
    });
    let acme = Extension(CallOptions::new().partition("acme").repeat(Repeat::Never));
    let resilience = Resilience::builder().auth(auth).build().unwrap();
    let worker = worker_with(&outbox, bare_client().with_init(acme).with(resilience).build());
    for message in [api.post("/502"), api.post("/502").partition("globex")] {
        let id = worker.send_now(message.keyed()).await.unwrap().id();
        assert_eq!(finished(&outbox, id).await.failure(), Some(Failure::OutcomeUnknown));
    }
    let tokens = api.seen().into_iter().map(|seen| seen.headers["authorization"].clone());
    assert_eq!(Vec::from_iter(tokens), ["Bearer acme", "Bearer globex"]);
}

async fn what_a_message_cannot_keep_is_refused(db: Db) {
    let (api, outbox, options) = (Api::start().await, db.open().await, CallOptions::new);
    let upload = bare_client().build().put(&api.origin);
    let upload = upload.body_factory(|| async { Ok(reqwest::Body::from("file")) });
    for (message, name) in [
        (message(call(&api, "/200"), options().skip_auth()), "skip_auth"),
        (message(call(&api, "/200"), options().endpoint(&api.origin)), "endpoint"),
        (message(call(&api, "/200"), options().after_unknown_outcome()), "after_unknown_outcome"),
        (message(call(&api, "/200"), options().idempotency_key("a\nb")), "control character"),
        (message(call(&api, "/200"), options().strict_rejections(true)), "strict_rejections"),
        (message(upload, options()), "body_factory"),
    ] {
        let error = outbox.enqueue(message).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidMessage);
        assert!(error.to_string().contains(name), "{error}");
    }
}

async fn a_client_that_honours_keys_gives_each_message_one(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    let header = HeaderName::from_static("request-id");
    let client = client_with(Resilience::builder().idempotency_keys_for(&api.origin, header));
    let _worker = start(worker_with(&outbox, client));
    let own = Message::new(call(&api, "/502,200/b").header("request-id", "own").build().unwrap());
    for message in [api.post("/502,200/a"), own] {
        let record = finished(&outbox, outbox.enqueue(message).await.unwrap()).await;
        assert_eq!(record.status(), Status::Success);
        let keys = api.seen().into_iter().rev().map(|seen| seen.headers["request-id"].clone());
        assert_eq!(Vec::from_iter(keys.take(2)), [record.idempotency_key().unwrap(); 2]);
    }

    let excepted = message(call(&api, "/502,200/c"), CallOptions::new().idempotency_keys(false));
    for message in [excepted, Api::start().await.post("/502,200")] {
        let record = finished(&outbox, outbox.enqueue(message).await.unwrap()).await;
        assert_eq!(record.failure(), Some(Failure::OutcomeUnknown));
        assert_eq!(record.idempotency_key(), None);
    }
}

/// Runs a worker until the API has a request, and then drops it as a crash would.
async fn crash(worker: reqwest_resilience::outbox::Worker, api: &Api) {
    tokio::select! {
        _ = worker.lease(Duration::from_secs(1)).run(pending::<()>()) => panic!("it ended"),
        () = api.receives(1) => {}
    }
}

async fn that_key_is_stored_before_the_request_leaves(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    let id = outbox.enqueue(api.post("/hold,200")).await.unwrap();
    crash(worker_with(&outbox, keying()), &api).await;
    let _next = start(worker_with(&outbox, keying()));
    let record = finished(&outbox, id).await;
    assert_eq!(record.status(), Status::Success);
    let key = Some(record.idempotency_key().unwrap());
    assert_eq!(Vec::from_iter(api.seen().iter().map(|seen| seen.key())), [key; 2]);
}

async fn a_message_that_may_have_acted_without_a_key_gets_none(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    let id = outbox.enqueue(api.post("/hold,200")).await.unwrap();
    crash(worker(&outbox), &api).await;
    let _next = start(worker_with(&outbox, keying()));
    let record = finished(&outbox, id).await;
    assert_eq!((record.failure(), api.count()), (Some(Failure::OutcomeUnknown), 1));
}

async fn a_client_that_never_resends_forbids_a_resend_after_doubt(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    let get = |api: &Api, script| Message::new(api.request(Method::GET, script, ""));
    let never = || worker_with(&outbox, client_with(Resilience::builder().repeat(Repeat::Never)));
    let id = outbox.enqueue(get(&api, "/hold,200")).await.unwrap();
    crash(never(), &api).await;
    let _next = start(never());
    let record = finished(&outbox, id).await;
    assert_eq!((record.failure(), api.count()), (Some(Failure::OutcomeUnknown), 1));

    for (script, repeat, failure, requests) in [
        ("/502,200", Repeat::IfRejected, Some(Failure::OutcomeUnknown), 1),
        ("/429,200", Repeat::IfRejected, None, 2),
        ("/502,200", Repeat::Always, None, 2),
    ] {
        let api = Api::start().await;
        let id = outbox.enqueue(get(&api, script).repeat(repeat)).await.unwrap();
        assert_eq!((finished(&outbox, id).await.failure(), api.count()), (failure, requests));
    }
}

async fn the_dedupe_key_of_a_failed_message_is_an_error(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    let lead = || api.post("/404").dedupe_key("lead-1");
    let id = worker(&outbox).send_now(lead()).await.unwrap().id();
    reaches(&outbox, id, Status::Failed).await;
    for error in [
        outbox.enqueue(lead()).await.unwrap_err(),
        outbox.enqueue_all([api.post("/200"), lead()]).await.unwrap_err(),
        worker(&outbox).send_now(lead()).await.unwrap_err(),
    ] {
        assert_eq!(error.kind(), ErrorKind::DuplicateOfFailed);
        assert!(error.to_string().contains(&format!("message {id}")), "{error}");
    }
    let batch = [api.post("/200"), api.post("/200").dedupe_key("other"), lead()];
    match db.dir {
        Some(_) => commit_after_refusal::<sqlx::Sqlite>(&db, batch).await,
        #[cfg(feature = "outbox-postgres")]
        None => commit_after_refusal::<sqlx::Postgres>(&db, batch).await,
        #[cfg(not(feature = "outbox-postgres"))]
        None => unreachable!(),
    }
    assert_eq!(sql::count(&db, "resilience_outbox").await, 1);

    outbox.settle(id, Settlement::Delivered).await.unwrap();
    assert_eq!(outbox.enqueue(lead()).await.unwrap(), id);
}

async fn commit_after_refusal<DB: Database>(db: &Db, batch: [Message; 3]) {
    let pool = sqlx::Pool::<DB>::connect(&db.url).await.unwrap();
    let outbox = Outbox::with_pool(pool.clone()).await.unwrap();
    let mut tx = pool.begin().await.unwrap();
    let error = outbox.enqueue_all_in(&mut tx, batch).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::DuplicateOfFailed);
    tx.commit().await.unwrap();
}

async fn an_operation_that_has_enqueued_is_not_run_again(db: Db) {
    let (api, outbox, client) = (Api::start().await, db.open().await, keying());
    let step = || async {
        client.get(format!("{}/200", api.origin)).send().await.unwrap();
        outbox.enqueue(api.post("/200")).await.unwrap();
        Err::<(), _>("a later part fails")
    };
    Operation::new().run(step).await.unwrap_err();
    assert_eq!(api.seen().len(), 1);
}
