//! Which answers lead to another try, and when.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use http::Method;
use reqwest::Request;
use reqwest_middleware::ClientWithMiddleware;
use reqwest_resilience::outbox::Failure::*;
use reqwest_resilience::outbox::{Message, Status};
use reqwest_resilience::testing::{Answer, FakeServer};
use reqwest_resilience::{
    Auth, Backoff, BoxError, RateLimit, RefreshContext, Repeat, Resilience, Token, TokenRefresher,
};
use tokio::net::TcpSocket;

use crate::support::*;

on_both_databases!(
    each_answer_leads_to_its_fate,
    the_same_holds_for_a_client_without_resilience,
    a_post_without_a_key_outwaits_a_closed_port,
    retry_after_is_obeyed,
    a_2xx_delivers_even_if_its_body_breaks,
    a_key_that_expires_while_waiting_protects_no_longer,
    a_keys_life_starts_at_the_first_try_that_may_have_acted,
    a_damaged_row_fails_alone,
    the_current_token_is_sent_and_none_is_stored,
    a_local_refusal_spends_no_try,
    a_message_waits_for_the_kill_switch,
    a_message_gets_the_token_of_its_partition,
    the_clients_rate_limit_holds_messages_back_without_spending_tries,
);

async fn each_answer_leads_to_its_fate(db: Db) {
    // The client's own retries must not reach the server.
    let eager = Resilience::builder().max_attempts(5).repeat(Repeat::Always);
    check_fates(db, client_with(eager)).await;
}

async fn the_same_holds_for_a_client_without_resilience(db: Db) {
    check_fates(db, bare_client().build()).await;
}

async fn check_fates(db: Db, client: ClientWithMiddleware) {
    type Kind = fn(&Api, &str) -> Message;
    let plain: Kind = |api, script| api.post(script);
    let keyed: Kind = |api, script| api.post(script).keyed();
    let put: Kind = |api, script| Message::new(api.request(Method::PUT, script, ""));
    let always: Kind = |api, script| api.post(script).repeat(Repeat::Always);
    let never: Kind = |api, script| api.post(script).keyed().repeat(Repeat::Never);

    // The server echoes the body.
    let behind_envoy: Kind =
        |api, script| Message::new(api.request(Method::POST, script, "reset reason: remote reset"));

    let outbox = db.open().await;
    let _worker = start(worker_with(&outbox, client).max_tries(3));
    for (kind, script, failure, tries) in [
        (plain, "/404", Some(Permanent), 1),
        (plain, "/200", None, 1),
        (plain, "/503,429,200?retry-after=0", None, 3),
        (plain, "/503,200", Some(OutcomeUnknown), 1),
        (plain, "/408,200", Some(OutcomeUnknown), 1),
        (plain, "/499,200", Some(Permanent), 1),
        (plain, "/401,200", None, 2),
        (plain, "/429,200?x-should-retry=false", None, 2),
        (plain, "/429", Some(TriesExhausted), 3),
        (plain, "/502,200", Some(OutcomeUnknown), 1),
        (plain, "/308", Some(Permanent), 1),
        (plain, "/503?retry-after=18446744073709551615", Some(RetryAfterTooLong), 1),
        (keyed, "/500,500,200", None, 3),
        (keyed, "/502,409,200", None, 3),
        (keyed, "/503,409,200", None, 3),
        (keyed, "/429,409,200", Some(Permanent), 2),
        (keyed, "/522,599,200", None, 3),
        (plain, "/529,200?retry-after=0", None, 2),
        (plain, "/522,200", Some(OutcomeUnknown), 1),
        (plain, "/302", Some(Permanent), 1),
        (plain, "/304", Some(Permanent), 1),
        (plain, "/303", Some(OutcomeUnknown), 1),
        (keyed, "/303", Some(OutcomeUnknown), 1),
        (behind_envoy, "/503,200?server=envoy&retry-after=0", Some(OutcomeUnknown), 1),
        (put, "/504,200", None, 2),
        (always, "/502,200", None, 2),
        (never, "/429,200", Some(NotRepeatable), 1),
    ] {
        let api = Api::start().await;
        let id = outbox.enqueue(kind(&api, script)).await.unwrap();
        let record = finished(&outbox, id).await;
        assert_eq!((record.failure(), record.tries()), (failure, tries), "{script}");
        let seen = api.seen();
        assert_eq!(seen.len(), tries as usize, "{script}");
        assert!(seen.iter().all(|seen| seen.key() == record.idempotency_key()), "{script}");
    }
}

async fn a_post_without_a_key_outwaits_a_closed_port(db: Db) {
    let (outbox, socket) = (db.open().await, TcpSocket::new_v4().unwrap());
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let url = format!("http://{}", socket.local_addr().unwrap()).parse().unwrap();
    let worker = worker(&outbox).max_tries(u32::MAX);
    let id = worker.send_now(Message::new(Request::new(Method::POST, url))).await.unwrap().id();
    let refused = reaches(&outbox, id, Status::Retry).await;
    assert_eq!((refused.last_error(), refused.may_have_acted()), (Some("connect"), false));

    let _worker = start(worker);
    let app = axum::Router::new().fallback(async || "welcome");
    tokio::spawn(axum::serve(socket.listen(8).unwrap(), app).into_future());
    assert_eq!(finished(&outbox, id).await.response_body().unwrap(), b"welcome");
}

async fn retry_after_is_obeyed(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    let _worker = start(worker(&outbox));
    let id = outbox.enqueue(api.post("/429?retry-after=3600")).await.unwrap();
    let waiting = reaches(&outbox, id, Status::Retry).await;
    let wait = waiting.next_try_at().unwrap().duration_since(waiting.updated_at()).unwrap();
    assert!((HOUR..HOUR * 2).contains(&wait), "{wait:?}");
    assert_eq!(waiting.response_status().unwrap(), 429);
    flush(&outbox).await;
    assert_eq!(api.count(), 1);
}

async fn a_key_that_expires_while_waiting_protects_no_longer(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    let _worker = start(worker(&outbox).backoff(Backoff::schedule([HOUR])));
    for (script, hours, failure) in [
        ("/502,200/a", 1, None),
        ("/502,200/b", 7, Some(OutcomeUnknown)),
        ("/409,200/c?x-should-retry=true", 7, None),
    ] {
        let id = outbox.enqueue(api.post(script).keyed()).await.unwrap();
        reaches(&outbox, id, Status::Retry).await;
        db.update(id, &format!("due_at = 0, first_try_at = first_try_at - {hours} * 3600000"))
            .await;
        let record = finished(&outbox, id).await;
        assert_eq!(record.failure(), failure, "{script}");
        assert_eq!(record.response_status().unwrap(), if failure.is_some() { 502 } else { 200 });
    }
    assert_eq!(api.count(), 5);
}

async fn a_keys_life_starts_at_the_first_try_that_may_have_acted(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    let _worker = start(worker(&outbox).backoff(Backoff::schedule([HOUR, HOUR])));
    let id = outbox.enqueue(api.post("/429,502,200").keyed()).await.unwrap();
    reaches(&outbox, id, Status::Retry).await;
    db.update(id, "due_at = 0, first_try_at = first_try_at - 7 * 3600000").await;
    db.execute("DELETE FROM resilience_outbox_destinations").await;
    until("it has been tried twice", async || record(&outbox, id).await.tries() == 2).await;
    assert_eq!(record(&outbox, id).await.status(), Status::Retry);
}

async fn a_damaged_row_fails_alone(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    let (garbage, not_utf8) = match db.is_sqlite() {
        true => ("x'00ff'", "url || CAST(x'ff' AS TEXT)"),
        false => (r"'\x00ff'", "'file:///x'"),
    };
    let mut damaged = Vec::new();
    for (column, value) in [
        ("url", "'no url'"),
        ("url", not_utf8),
        ("method", "'PO ST'"),
        ("headers", garbage),
        ("idempotency_key", "' '"),
        ("repeat", "'sometimes'"),
    ] {
        let id = outbox.enqueue(api.post("/200/damaged")).await.unwrap();
        db.update(id, &format!("{column} = {value}, lane = {garbage}, created_at = -1")).await;
        damaged.push((id, format!("damaged_{column}")));
        outbox.enqueue(api.post("/200/sound")).await.unwrap();
    }
    let _worker = start(worker(&outbox));
    for (id, label) in damaged {
        let record = finished(&outbox, id).await;
        assert_eq!((record.failure(), record.last_error()), (Some(Damaged), Some(&*label)));
    }
    succeed(&outbox, 6).await;
    assert_eq!(api.paths(), ["/200/sound"; 6]);
}

/// Hands out the token of the present generation, and fails while that is 0.
#[derive(Clone, Default)]
struct Tokens(Arc<AtomicU32>);

impl TokenRefresher for Tokens {
    async fn refresh(&self, _: RefreshContext) -> Result<Token, BoxError> {
        match self.0.load(SeqCst) {
            0 => Err("the token service is down".into()),
            generation => Ok(Token::new(format!("secret-token-{generation}"))),
        }
    }
}

impl Tokens {
    fn client(&self, api: &Api) -> ClientWithMiddleware {
        client_with(Resilience::builder().auth(Auth::bearer(&api.origin, self.clone())))
    }
}

async fn the_current_token_is_sent_and_none_is_stored(db: Db) {
    let (api, outbox, tokens) = (Api::start().await, db.open().await, Tokens::default());
    let worker = worker_with(&outbox, tokens.client(&api));
    tokens.0.store(1, SeqCst);
    worker.send_now(api.post("/200")).await.unwrap();
    let id = outbox.enqueue(api.post("/401,200")).await.unwrap();
    tokens.0.store(2, SeqCst);
    let _worker = start(worker);

    assert_eq!(reaches(&outbox, id, Status::Success).await.tries(), 1);
    assert_eq!(api.seen()[2].headers["authorization"], "Bearer secret-token-2");
    assert!(outbox.request(id).await.unwrap().unwrap().headers().is_empty());
    for file in db.dir.iter().flat_map(|dir| dir.path().read_dir().unwrap()) {
        let bytes = std::fs::read(file.unwrap().path()).unwrap();
        assert!(!String::from_utf8_lossy(&bytes).contains("secret-token"));
    }
}

async fn a_local_refusal_spends_no_try(db: Db) {
    let (api, outbox, tokens) = (Api::start().await, db.open().await, Tokens::default());
    let _worker = start(worker_with(&outbox, tokens.client(&api)).max_tries(1));
    let id = outbox.enqueue(api.post("/200").repeat(Repeat::Never)).await.unwrap();
    let refused = reaches(&outbox, id, Status::Retry).await;
    assert_eq!((refused.tries(), refused.last_error()), (0, Some("no_token")));

    tokens.0.store(1, SeqCst);
    let done = finished(&outbox, id).await;
    assert_eq!((done.status(), done.tries(), done.last_error()), (Status::Success, 1, None));
}

async fn a_message_waits_for_the_kill_switch(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    let killed = reqwest_resilience::Config::new().kill_switch(true);
    let resilience = Resilience::builder().config(killed).build().unwrap();
    let _worker =
        start(worker_with(&outbox, bare_client().with(resilience.clone()).build()).max_tries(1));
    let id = outbox.enqueue(api.post("/200")).await.unwrap();
    let refused = reaches(&outbox, id, Status::Retry).await;
    assert_eq!((refused.tries(), refused.last_error(), api.count()), (0, Some("circuit_open"), 0));

    resilience.reload(reqwest_resilience::Config::new()).unwrap();
    assert_eq!(finished(&outbox, id).await.status(), Status::Success);
}

async fn a_message_gets_the_token_of_its_partition(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    let refresh =
        async |context: RefreshContext| Ok(Token::new(context.partition().unwrap_or("nobody")));
    let client = client_with(Resilience::builder().auth(Auth::bearer(&api.origin, refresh)));
    let _worker = start(worker_with(&outbox, client));
    let id = outbox.enqueue(api.post("/200").partition("acme")).await.unwrap();
    assert_eq!(finished(&outbox, id).await.partition(), Some("acme"));
    assert_eq!(api.seen()[0].headers["authorization"], "Bearer acme");
}

async fn the_clients_rate_limit_holds_messages_back_without_spending_tries(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    let client = client_with(Resilience::builder().rate_limit(RateLimit::per_period(1, HOUR)));
    let worker = worker_with(&outbox, client).max_tries(1);
    worker.send_now(api.post("/200")).await.unwrap();
    let id = worker.send_now(api.post("/200")).await.unwrap().id();
    let refused = reaches(&outbox, id, Status::Retry).await;
    assert_eq!((refused.tries(), refused.last_error(), api.count()), (0, Some("rate_limited"), 1));
}

async fn a_2xx_delivers_even_if_its_body_breaks(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    let server = FakeServer::script([Answer::status(201).body("half").then_cut()]);
    let _worker = start(worker_with(&outbox, server.client(Resilience::default())));
    for message in [api.post("/plain"), api.post("/keyed").keyed()] {
        let record = finished(&outbox, outbox.enqueue(message).await.unwrap()).await;
        assert_eq!(record.status(), Status::Success);
    }
    assert_eq!(server.received().len(), 2);
}
