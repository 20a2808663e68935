//! The signer: when it runs, what it sees, and what its failure does.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use reqwest::Request;
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware};
use reqwest_resilience::{
    Auth, BoxError, CallOptions, CircuitBreaker, ErrorKind, Hedge, History, NotSent, RateLimit,
    RequestBuilderExt, ResilienceBuilder, SignContext, StopReason, Token,
};
use tokio::time::sleep;

use crate::support::*;

fn with_header(context: SignContext, value: impl ToString) -> Result<Request, BoxError> {
    let mut request = context.into_request();
    request.headers_mut().append("x-signed", value.to_string().parse()?);
    Ok(request)
}

/// Signs with the time at which it ends, in milliseconds.
fn timestamping(api: &Api, takes: Duration) -> ResilienceBuilder {
    let clock = api.clone();
    quick().signer(&api.url, move |context| {
        let clock = clock.clone();
        async move {
            sleep(takes).await;
            with_header(context, clock.elapsed().as_millis())
        }
    })
}

#[tokio::test(start_paused = true)]
async fn each_attempt_and_hedge_is_signed_after_all_waiting() {
    let api = Api::script([ok(), status(503).header("retry-after", "7"), silence(), ok()]);
    let limit = RateLimit::per_minute(20);
    let client =
        api.client(timestamping(&api, ms(100)).rate_limit(limit).hedge(Hedge::after(secs(4))));
    client.get(&api.url).send().await.unwrap();
    let history = history_of(client.get(&api.url)).await;
    assert_eq!(history.to_string(), "3 attempts (503, cancelled, 200); stopped: success");
    assert_eq!(api.headers("x-signed"), Vec::from_iter(api.times().iter().map(u128::to_string)));
}

#[tokio::test(start_paused = true)]
async fn the_signer_sees_the_final_request_and_the_partition_and_only_its_own_origin() {
    let api = Api::script([ok()]);
    let builder = quick()
        .idempotency_keys(true)
        .auth(Auth::bearer(&api.url, |_| async { Ok(Token::new("t")) }));
    let client = api.client(builder.propagate_to(&api.url).signer(&api.url, |context| async {
        let partition = context.partition().ok_or("no partition")?.to_owned();
        let mut request = context.into_request();
        let names = ["authorization", "idempotency-key", "x-request-attempt"];
        let seen = names.map(|name| request.headers().contains_key(name));
        let signature =
            format!("{partition} {seen:?} {:?}", request.body().and_then(|body| body.as_bytes()));
        request.headers_mut().insert("x-signed", signature.parse()?);
        Ok(request)
    }));
    for url in [&*api.url, "http://127.0.0.1:2"] {
        client
            .post(url)
            .body("a")
            .options(CallOptions::new().partition("acme"))
            .send()
            .await
            .unwrap();
    }
    assert_eq!(api.headers("x-signed"), ["acme [true, true, true] Some([97])", "-"]);
}

#[tokio::test]
async fn a_url_that_the_signer_changes_is_no_redirect() {
    let api = Api::script([status(401), ok()]).listen().await;
    let builder = quick().auth(Auth::bearer(&api.url, |_| async { Ok(Token::new("t")) })).signer(
        &api.url,
        |context| async {
            let mut request = context.into_request();
            request.url_mut().set_path("/signed");
            Ok(request)
        },
    );
    assert_eq!(ours(builder).post(&api.url).send().await.unwrap().status(), 200);
    assert_eq!(api.seen()[1].path, "/signed");
}

#[tokio::test(start_paused = true)]
async fn a_signer_that_fails_or_hangs_sends_nothing() {
    let api = Api::script([ok()]);
    let failing = quick().signer(&api.url, |_| async { Err("SECRET".into()) });
    for (builder, kind) in
        [(failing, ErrorKind::NotSent), (timestamping(&api, secs(999)), ErrorKind::Deadline)]
    {
        let error = api.client(builder).post(&api.url).send().await.unwrap_err();
        let history = History::of_error(&error).unwrap();
        assert_eq!(
            (ErrorKind::of(&error), history.attempts().len(), history.may_have_acted()),
            (kind, 0, false)
        );
        assert_eq!(history.cause().is_some(), kind == ErrorKind::NotSent);
        assert!(!full_text(&error).contains("SECRET"));
    }
    assert_eq!(api.count(), 0);
}

/// Fails with `error` at its call number `failing`, from 0.
fn failing_once(api: &Api, failing: usize, error: fn() -> BoxError) -> ClientWithMiddleware {
    let calls = AtomicUsize::new(0);
    api.client(quick().signer(&api.url, move |context| {
        let call = calls.fetch_add(1, SeqCst);
        async move { if call == failing { Err(error()) } else { with_header(context, call) } }
    }))
}

#[tokio::test(start_paused = true)]
async fn a_failure_on_a_retry_leaves_the_response_in_hand() {
    let api = Api::script([status(503)]);
    let response = failing_once(&api, 1, || "down".into()).get(&api.url).send().await.unwrap();
    assert_eq!(ending(&response), (503, StopReason::NotSent));
}

#[tokio::test(start_paused = true)]
async fn a_signer_can_put_a_post_off_and_its_stream_is_still_whole() {
    let api = Api::script([ok()]);
    let client = failing_once(&api, 0, || NotSent::retry_after(secs(3)).into());
    client.post(&api.url).body(stream([pattern(9)])).send().await.unwrap();
    assert_eq!(
        (api.headers("x-signed"), api.seen()[0].body.to_vec()),
        (vec!["1".into()], pattern(9))
    );
    assert!(api.times()[0] >= 3000);
}

#[tokio::test(start_paused = true)]
async fn a_token_that_expires_while_the_signer_runs_is_not_sent() {
    let api = Api::script([ok()]);
    let auth = Auth::bearer(&api.url, |_| async { Ok(Token::new("new")) });
    let auth = auth.initial_token(Token::new("old").expires_in(secs(1)));
    api.client(timestamping(&api, secs(2)).auth(auth)).get(&api.url).send().await.unwrap();
    assert_eq!(api.headers("authorization"), ["Bearer new"]);
    assert_eq!(api.headers("x-signed"), ["4000"]);
}

#[tokio::test(start_paused = true)]
async fn the_signers_own_calls_are_not_signed_and_can_probe_the_circuit() {
    let (api, own) = (
        Api::script([status(502), ok().body("nonce")]),
        Arc::new(OnceLock::<ClientWithMiddleware>::new()),
    );
    let (client, url) = (Arc::clone(&own), api.at("/nonce"));
    let builder = quick().signer(&api.url, move |context| {
        let nonce = client.get().unwrap().get(&url).send();
        async { with_header(context, nonce.await?.text().await?) }
    });
    let breaker = CircuitBreaker::default().min_attempts(1).min_duration(ms(0));
    let client = own.get_or_init(|| api.client(builder.circuit_breaker(breaker)));
    assert_eq!(
        ErrorKind::of(&client.post(&api.url).send().await.unwrap_err()),
        ErrorKind::CircuitOpen
    );
    sleep(secs(60)).await;
    client.post(&api.url).send().await.unwrap();
    assert_eq!(api.headers("x-signed"), ["-", "-", "nonce"]);
}

#[tokio::test(start_paused = true)]
async fn an_outer_resilience_obeys_the_signer_of_a_nested_one() {
    let errors: [(fn() -> BoxError, _); 2] = [
        (|| NotSent::retry_after(secs(5)).into(), (3, Some(secs(5)))),
        (|| "down".into(), (1, None)),
    ];
    for (error, expected) in errors {
        let api = Api::script([ok()]);
        let inner = quick().signer(&api.url, move |_| async move { Err(error()) }).build().unwrap();
        let stack = ClientBuilder::new(http().build().unwrap()).with(quick().build().unwrap());
        let history = history_of(stack.with(inner).with(api.clone()).build().post(&api.url)).await;
        assert_eq!((history.attempts().len(), history.retry_after()), expected);
    }
}

#[test]
fn a_bad_origin_is_named() {
    let builder = quick()
        .signer("https://api.example.com/v2", |context| async { Ok(context.into_request()) });
    assert!(builder.build().unwrap_err().to_string().starts_with("invalid setting `signer`"));
}
