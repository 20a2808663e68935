//! What users' tests rely on: the fake server's faults look like the network's, and its ledger.

use std::time::Duration;

use http::{HeaderName, Method};
use reqwest_middleware::ClientBuilder;
use reqwest_resilience::testing::{Answer, FakeServer};
use reqwest_resilience::{
    CallOptions, CircuitChange, CircuitState, ErrorKind, History, HistoryHandle, Outcome, Progress,
    RefreshContext, RefreshReason, Repeat, RequestBuilderExt, Resilience, SignContext, Token,
};

use crate::support::*;

const URL: &str = "https://bank.example.com/charges";

#[tokio::test(start_paused = true)]
async fn a_payment_survives_a_lost_reply_and_is_applied_once() {
    let bank = FakeServer::script([Answer::lost(), Answer::status(201)]);
    let client = bank.client(Resilience::builder().idempotency_keys(true).build().unwrap());
    let response = client.post(URL).body("999").send().await.unwrap();
    assert_eq!(response.status(), 201);
    assert_eq!(bank.received().len(), 2);
    assert_eq!(bank.applied().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_double_charge_shows() {
    let paypal = HeaderName::from_static("paypal-request-id");
    let bank = || FakeServer::script([Answer::lost(), Answer::status(201)]);
    let keyed = || Resilience::builder().idempotency_keys(true);
    for (bank, builder, charges) in [
        (bank(), Resilience::builder().repeat(Repeat::Always), 2),
        (bank().ignore_keys(), keyed(), 2),
        (bank().idempotency_header(paypal.clone()), keyed(), 2),
        (bank().idempotency_header(paypal.clone()), keyed().idempotency_header(paypal), 1),
    ] {
        bank.client(builder.build().unwrap()).post(URL).send().await.unwrap();
        assert_eq!(bank.applied().len(), charges);
    }
}

#[tokio::test(start_paused = true)]
async fn only_a_write_that_takes_effect_is_applied() {
    for (method, answer, applied) in [
        (Method::POST, status(200), 1),
        (Method::DELETE, status(204), 1),
        (Method::POST, status(200).after(secs(60)), 1),
        (Method::POST, status(504).applied(true), 1),
        (Method::POST, silence().applied(true), 1),
        (Method::POST, status(200).applied(false), 0),
        (Method::POST, status(302), 0),
        (Method::POST, status(503), 0),
        (Method::POST, closed(), 0),
        (Method::POST, silence(), 0),
        (Method::GET, status(200), 0),
    ] {
        let (case, server) = (format!("{method} {answer:?}"), FakeServer::script([answer]));
        let client = server.client(Resilience::builder().max_attempts(1).build().unwrap());
        let _ = client.request(method, URL).send().await;
        assert_eq!((server.received().len(), server.applied().len()), (1, applied), "{case}");
    }
}

#[tokio::test(start_paused = true)]
async fn each_origin_has_its_own_keys() {
    let server = FakeServer::script([201]);
    let client = server.client(Resilience::default());
    for url in [URL, URL, "https://eu.example.com/charges"] {
        client.post(url).options(CallOptions::new().idempotency_key("a")).send().await.unwrap();
    }
    assert_eq!(Vec::from_iter(server.applied().iter().map(|write| write.index())), [0, 2]);
}

/// All that a caller can learn from a failed POST.
async fn symptoms(request: reqwest_middleware::RequestBuilder) -> (ErrorKind, [bool; 3], String) {
    let handle = HistoryHandle::new();
    let error = request.with_extension(handle.clone()).send().await.unwrap_err();
    let facts = [error.is_connect(), error.is_timeout(), error.url().is_some()];
    (ErrorKind::of(&error), facts, handle.get().unwrap().to_string())
}

#[tokio::test]
async fn each_fault_looks_as_it_does_on_a_real_socket() {
    let builder = || quick().connect_timeout(ms(300)).read_timeout(secs(2));
    let ((refusing, _port), hanging) = (net::refusing(), net::never_handshakes().await);
    let closing = Api::script([closed()]).listen().await;
    let silent = Api::script([silence()]).listen().await;
    let down = |how: fn(&FakeServer, Duration)| {
        let server = FakeServer::script([200]);
        how(&server, secs(1000));
        server
    };
    let cases = [
        (refusing, down(FakeServer::refuse_connections)),
        (hanging.https(), down(FakeServer::hang_connections)),
        (closing.url, FakeServer::script([Answer::lost()])),
        (silent.url, FakeServer::script([silence()])),
    ];
    let bodies: [fn() -> reqwest::Body; 3] = [|| "".into(), || "a".into(), || stream([vec![1]])];
    let compare = async |url: &str,
                         fake: &FakeServer,
                         client: &reqwest_middleware::ClientWithMiddleware,
                         body: fn() -> _| {
        let faked = ClientBuilder::from_client(client.clone()).with(fake.clone()).build();
        let (faked, real) = tokio::join!(
            symptoms(faked.post(url).body::<reqwest::Body>(body())),
            symptoms(client.post(url).body::<reqwest::Body>(body()))
        );
        assert_eq!(faked, real);
    };
    let mut all = Vec::new();
    for (url, fake) in &cases {
        for body in bodies {
            for client in both(builder()) {
                all.push(async move { compare(url, fake, &client, body).await });
            }
        }
    }
    futures_util::future::join_all(all).await;
}

#[tokio::test(start_paused = true)]
async fn an_outage_ends_and_uses_up_no_answer() {
    let server = FakeServer::script([201, 500]);
    let client = server.client(Resilience::default());
    server.hang_connections(secs(4));
    let response = client.put(URL).send().await.unwrap();
    assert_eq!(
        History::of(&response).unwrap().to_string(),
        "2 attempts (connect_timeout, 201); stopped: success"
    );
    assert_eq!(server.received()[0].at(), secs(4));
}

#[tokio::test(start_paused = true)]
async fn a_body_comes_before_its_chunks() {
    let server = FakeServer::script([ok().body("a").chunk(secs(3), "b")]);
    let response = server.client(Resilience::default()).get(URL).send().await.unwrap();
    assert_eq!(response.url().as_str(), URL);
    assert_eq!(response.text().await.unwrap(), "ab");
}

#[tokio::test(start_paused = true)]
async fn a_body_is_framed_as_http_frames_it() {
    for (method, answer, expected) in [
        (Method::GET, ok().length(4).body("half"), Ok("half")),
        (Method::GET, ok().length(8).body("half"), Err(ErrorKind::ConnectionLost)),
        (Method::HEAD, ok().length(8).body("half"), Ok("")),
        (Method::GET, status(204).body("half"), Ok("")),
    ] {
        let client = FakeServer::script([answer]).client(Resilience::default());
        let text = client.request(method, URL).send().await.unwrap().text().await;
        assert_eq!(text.as_deref().map_err(|error| ErrorKind::of(error)), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_handler_can_ask_its_own_server() {
    let own = std::sync::Arc::new(std::sync::OnceLock::<FakeServer>::new());
    let seen = own.clone();
    let server = own.get_or_init(|| {
        FakeServer::from_fn(move |_| {
            status(if seen.get().unwrap().applied().is_empty() { 201 } else { 409 })
        })
    });
    let client = server.client(Resilience::default());
    for expected in [201, 409] {
        assert_eq!(client.put(URL).send().await.unwrap().status(), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn the_arguments_of_hooks_hold_what_they_were_given() {
    let context = RefreshContext::fake(RefreshReason::Refused)
        .with_refused_token("a")
        .with_challenge("b".parse().unwrap())
        .with_refresh_token("c")
        .with_partition("d");
    let texts = [
        context.refused_token(),
        context.challenge(),
        context.refresh_token(),
        context.partition(),
    ];
    assert_eq!(texts, ["a", "b", "c", "d"].map(Some));

    let token = Token::new("a").expires_in(secs(5)).refresh_token("r");
    assert_eq!((token.expose_secret(), token.expose_refresh_token()), ("a", Some("r")));
    assert!((secs(4)..=secs(5)).contains(&token.remaining_life().unwrap()));

    let request = reqwest::Request::new(Method::PUT, URL.parse().unwrap());
    let error = reqwest_middleware::Error::middleware(std::fmt::Error);
    let outcome = Outcome::fake_error(&request, &error, ErrorKind::Tls);
    assert_eq!((outcome.status(), outcome.error_kind()), (None, Some(ErrorKind::Tls)));

    let context = SignContext::fake(request).with_partition("acme");
    assert_eq!(context.partition(), Some("acme"));
    assert_eq!(context.into_request().method(), Method::PUT);

    let change = CircuitChange::fake("o", CircuitState::Open).with_api("a").with_partition("p");
    assert_eq!((change.origin(), change.api(), change.partition()), ("o", Some("a"), Some("p")));

    let progress = Progress::fake(1, Some(2)).with_breaks(3, 4);
    assert_eq!((progress.received(), progress.total()), (1, Some(2)));
    assert_eq!((progress.resumes(), progress.restarts()), (3, 4));
}
