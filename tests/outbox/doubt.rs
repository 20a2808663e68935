//! A message is in doubt only if its request may have left, and fails only for a fault of its own.

use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use http::Extensions;
use reqwest::{Request, Response};
use reqwest_middleware::{Error, Middleware, Next};
use reqwest_resilience::outbox::{Failure, Filter, MessageId, Outbox, Settlement, Status};
use reqwest_resilience::{Auth, BoxError, Concurrency, RateLimit, Resilience, Token};

use crate::support::outcomes::drained;
use crate::support::*;

on_both_databases!(
    a_worker_that_dies_waiting_for_a_token_leaves_no_doubt,
    a_rate_limit_with_a_long_queue_leaves_no_doubt,
    a_message_that_waits_in_the_client_can_be_cancelled_or_paused,
    a_request_that_goes_around_resilience_is_marked_too,
    a_late_result_replaces_an_unknown_outcome,
    a_late_result_does_not_replace_a_settlement,
    a_late_result_stops_its_own_worker_from_sending_again,
    a_later_middleware_that_fails_once_may_have_acted,
    faults_of_the_way_or_of_the_client_are_not_permanent,
    a_redirect_to_a_login_page_can_be_requeued,
);

const LEASE: Duration = Duration::from_secs(1);

async fn a_worker_that_dies_waiting_for_a_token_leaves_no_doubt(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    outbox.enqueue_all((0..10).map(|_| api.post("/200"))).await.unwrap();
    let never = |_| pending::<Result<Token, BoxError>>();
    let client = client_with(Resilience::builder().auth(Auth::bearer(&api.origin, never)));
    tokio::select! {
        _ = worker_with(&outbox, client).lease(LEASE).run(pending::<()>()) => panic!("it ended"),
        () = sql::until_messages(&db, 10, "lease_until IS NOT NULL AND status = 'new'") => {}
    }
    let _next = start(worker(&outbox));
    succeed(&outbox, 10).await;
    assert_eq!(sql::count(&db, "resilience_outbox WHERE tries = 1").await, 10);
}

/// The queue is longer than the deadline, so its last calls could be sent with too little time.
async fn a_rate_limit_with_a_long_queue_leaves_no_doubt(db: Db) {
    let (api, outbox) = (ledger::Ledger::start(Duration::from_millis(400)).await, db.open().await);
    let limited =
        Resilience::builder().rate_limit(RateLimit::per_period(1, Duration::from_millis(200)));
    let client = bare_client().with(limited.deadline(Duration::from_secs(3)).build().unwrap());
    outbox.enqueue_all((0..40).map(|n| api.post(&format!("/{n}")))).await.unwrap();
    let _worker = start(worker_with(&outbox, client.build()));
    drained(&outbox).await;
    assert_eq!(outbox.counts().await.unwrap().get(Status::Success), 40);
}

async fn a_message_that_waits_in_the_client_can_be_cancelled_or_paused(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    let named = reqwest_resilience::Api::new("crm", &api.origin).concurrency(Concurrency::fixed(1));
    let _worker = start(worker_with(&outbox, client_with(Resilience::builder().api(named))));
    outbox.enqueue(api.post("/hold")).await.unwrap();
    api.receives(1).await;
    let cancelled = outbox.enqueue(api.post("/200/cancelled")).await.unwrap();
    let paused = outbox.enqueue(api.post("/200/paused")).await.unwrap();
    sql::until_messages(&db, 2, "lease_until IS NOT NULL AND status = 'new'").await;

    outbox.settle(cancelled, Settlement::Abandoned).await.unwrap();
    let origin = Filter::new().origin(&api.origin);
    outbox.pause(&origin).await.unwrap();
    api.release(1);
    sql::until_messages(&db, 0, "lease_until IS NOT NULL").await;
    assert_eq!(api.paths(), ["/hold"]);
    outbox.resume(&origin).await.unwrap();
    assert_eq!(finished(&outbox, paused).await.tries(), 1);
    assert_eq!(api.paths(), ["/hold", "/200/paused"]);
}

/// Uses `Resilience` for every path but `/hold`.
struct Sometimes(Resilience);

#[async_trait::async_trait]
impl Middleware for Sometimes {
    async fn handle(
        &self,
        request: Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> Result<Response, Error> {
        match request.url().path() {
            "/hold" => next.run(request, extensions).await,
            _ => self.0.handle(request, extensions, next).await,
        }
    }
}

async fn a_request_that_goes_around_resilience_is_marked_too(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    let client = bare_client().with(Sometimes(Resilience::default())).build();
    let _worker = start(worker_with(&outbox, client));
    flush(&outbox).await;
    let id = outbox.enqueue(api.post("/hold")).await.unwrap();
    api.receives(1).await;
    assert_eq!(record(&outbox, id).await.status(), Status::Processing);
}

/// A request that the API holds, and that another worker has given up as in doubt.
async fn given_up(
    db: &Db,
    api: &Api,
    outbox: &Outbox,
) -> (MessageId, impl Future<Output = ()> + use<>) {
    let id = outbox.enqueue(api.post("/hold")).await.unwrap();
    let stalled = start(worker(outbox).lease(HOUR));
    api.receives(1).await;
    let stopped = stalled.stop();
    db.update(id, "lease_until = 0").await;
    let next = start(worker(outbox));
    assert_eq!(finished(outbox, id).await.failure(), Some(Failure::OutcomeUnknown));
    next.stop().await;
    (id, stopped)
}

async fn a_late_result_replaces_an_unknown_outcome(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    let (id, stopped) = given_up(&db, &api, &outbox).await;
    assert_eq!(record(&outbox, id).await.try_log()[0].error(), Some("lease_lost"));
    api.release(1);
    stopped.await;
    let record = record(&outbox, id).await;
    assert_eq!((record.status(), record.failure(), record.tries()), (Status::Success, None, 1));
    assert_eq!(Vec::from_iter(record.try_log().iter().map(|tried| tried.status().unwrap())), [200]);
}

async fn a_late_result_does_not_replace_a_settlement(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    let (id, stopped) = given_up(&db, &api, &outbox).await;
    outbox.settle(id, Settlement::Abandoned).await.unwrap();
    api.release(1);
    stopped.await;
    assert_eq!(record(&outbox, id).await.failure(), Some(Failure::Abandoned));
}

/// The result frees the only slot, and the message that waits for that slot is the same one.
async fn a_late_result_stops_its_own_worker_from_sending_again(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    let id = outbox.enqueue(api.post("/hold,200").keyed()).await.unwrap();
    let _worker = start(worker(&outbox).concurrency(1).lease(HOUR));
    api.receives(1).await;
    db.update(id, "lease_until = 0").await;
    reaches(&outbox, id, Status::Retry).await;
    tokio::time::sleep(Duration::from_millis(100)).await;
    api.release(1);
    flush(&outbox).await;
    let record = record(&outbox, id).await;
    assert_eq!((record.status(), record.tries(), api.count()), (Status::Success, 1, 1));
}

/// Fails every second call, starting with the first.
struct FlakySigner(Arc<AtomicUsize>);

#[async_trait::async_trait]
impl Middleware for FlakySigner {
    async fn handle(
        &self,
        request: Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> Result<Response, Error> {
        match self.0.fetch_add(1, SeqCst) % 2 {
            0 => Err(Error::middleware(std::io::Error::other("the vault is sealed"))),
            _ => next.run(request, extensions).await,
        }
    }
}

async fn a_later_middleware_that_fails_once_may_have_acted(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    let client = bare_client().with(Resilience::default()).with(FlakySigner(Arc::default()));
    let _worker = start(worker_with(&outbox, client.build()));
    let keyed = finished(&outbox, outbox.enqueue(api.post("/200").keyed()).await.unwrap()).await;
    assert_eq!((keyed.status(), keyed.tries()), (Status::Success, 2));
    let plain = finished(&outbox, outbox.enqueue(api.post("/200")).await.unwrap()).await;
    assert_eq!(plain.failure(), Some(Failure::OutcomeUnknown));
}

async fn faults_of_the_way_or_of_the_client_are_not_permanent(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    let _worker = start(worker(&outbox));
    for (script, failure) in [
        ("/407,421,425,200", None),
        ("/507,511,200", None),
        ("/507,200?x-should-retry=false", Some(Failure::Permanent)),
        // Only the log shows that neither earlier try can still be running.
        ("/429,429,409,200", Some(Failure::Permanent)),
        ("/503,429,409,200", None),
    ] {
        let id = outbox.enqueue(api.post(script).keyed()).await.unwrap();
        assert_eq!(finished(&outbox, id).await.failure(), failure, "{script}");
    }
}

async fn a_redirect_to_a_login_page_can_be_requeued(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    let _worker = start(worker(&outbox));
    let id = outbox.enqueue(api.post("/302,200?location=/login")).await.unwrap();
    let failed = finished(&outbox, id).await;
    assert_eq!((failed.status(), failed.may_have_acted()), (Status::Failed, true));
    outbox.requeue(id).await.unwrap();
    assert_eq!(finished(&outbox, id).await.status(), Status::Success);
}
