//! Calls a loopback API that misbehaves, and prints what the middleware does about it.
//!
//! ```text
//! cargo run --example tour
//! ```

mod api;
#[path = "../support/mod.rs"]
mod support;

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use futures_util::future::{join_all, try_join_all};
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware, RequestBuilder};
use reqwest_resilience::{
    Auth, BoxError, CircuitBreaker, CircuitState, ErrorKind, History, HistoryHandle, RateLimit,
    Resilience, ResilienceBuilder, Token,
};

use self::api::Api;

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let api = Arc::new(Api::default());
    let origin = support::serve(api::router(Arc::clone(&api))).await?;
    one_call_at_a_time(&api, &origin).await?;
    an_outage(&api, &origin).await?;
    a_quota(&api, &origin).await
}

async fn one_call_at_a_time(api: &Api, origin: &str) -> Result<(), BoxError> {
    let auth = Auth::bearer(origin, |_| async { Ok(Token::new("fresh")) })
        .initial_token(Token::new("expired"));
    let builder = Resilience::builder()
        .read_timeout(Duration::from_millis(500))
        .idempotency_keys(true)
        .auth(auth);
    let (client, _) = connect(builder)?;

    println!("A 503 is retried");
    timeline(client.get(format!("{origin}/flaky")), &["503", "200"]).await?;

    println!("\n`Retry-After: 1` is obeyed");
    let history = timeline(client.get(format!("{origin}/throttled")), &["429", "200"]).await?;
    expect(history.attempts()[1].wait() >= Duration::from_secs(1), "a wait of a second")?;

    println!("\nThe reply to a payment is lost");
    timeline(client.post(format!("{origin}/charges")).body("9.99"), &["read_timeout", "201"])
        .await?;
    let charges = api.charges.lock().unwrap().len();
    println!("  both attempts had the same idempotency key; charges made: {charges}");
    expect(charges == 1, "one charge")?;

    println!("\nAn expired token is refreshed");
    timeline(client.get(format!("{origin}/profile")), &["401", "200"]).await?;

    println!("\nA silent server is timed out");
    timeline(client.get(format!("{origin}/silent")), &["read_timeout"; 3]).await?;
    Ok(())
}

async fn an_outage(api: &Api, origin: &str) -> Result<(), BoxError> {
    println!("\nAn outage, at 100 calls a second for 2 s");
    let (client, resilience) =
        connect(Resilience::builder().circuit_breaker(CircuitBreaker::default()))?;
    let (url, mut ticks) =
        (format!("{origin}/down"), tokio::time::interval(Duration::from_millis(10)));
    let mut calls = Vec::new();
    for _ in 0..200 {
        ticks.tick().await;
        calls.push(tokio::spawn(client.get(&url).send()));
    }
    let errors = try_join_all(calls).await?.into_iter().filter_map(Result::err);
    let refused = errors.filter(|error| ErrorKind::of(error) == ErrorKind::CircuitOpen).count();
    let (requests, state) =
        (api.during_outage.load(SeqCst), resilience.circuit_state(&url.parse()?));
    println!("  the server saw {requests} requests, where three attempts a call would be 600");
    println!("  the circuit is {state:?}, and {refused} calls failed fast");
    expect(requests < 240 && state == CircuitState::Open, "an open circuit and few retries")
}

async fn a_quota(api: &Api, origin: &str) -> Result<(), BoxError> {
    println!("\n80 calls at once, to an API that allows 50 a second");
    let (client, _) = connect(Resilience::builder().rate_limit(RateLimit::per_second(40)))?;
    let start = Instant::now();
    let results = join_all((0..80).map(|_| client.get(format!("{origin}/metered")).send())).await;
    let succeeded =
        results.iter().flatten().filter(|response| response.status().is_success()).count();
    let throttled = api.over_quota.load(SeqCst);
    println!(
        "  {succeeded} succeeded in {:.1?}, and the API sent {throttled} 429s",
        start.elapsed()
    );
    expect(succeeded == 80 && throttled == 0, "every call to succeed without a 429")
}

fn connect(builder: ResilienceBuilder) -> Result<(ClientWithMiddleware, Resilience), BoxError> {
    let resilience = builder.build()?;
    let http = resilience.client_builder().no_proxy().build()?;
    Ok((ClientBuilder::new(http).with(resilience.clone()).build(), resilience))
}

/// Sends the request, prints its attempts, and checks that they went as `expected`.
async fn timeline(request: RequestBuilder, expected: &[&str]) -> Result<History, BoxError> {
    let handle = HistoryHandle::new();
    let result = request.with_extension(handle.clone()).send().await;
    let history = handle.get().ok_or("the call left no history")?;

    let mut clock = Duration::ZERO;
    for (number, attempt) in (1..).zip(history.attempts()) {
        clock += attempt.wait();
        let waited = if number > 1 {
            format!(", after waiting {} ms", attempt.wait().as_millis())
        } else {
            String::new()
        };
        let took = attempt.duration().as_millis();
        println!(
            "  {:>5} ms  attempt {number}  {attempt:<12}  took {took} ms{waited}",
            clock.as_millis()
        );
        clock += attempt.duration();
    }
    match result {
        Ok(response) => println!("  {:>5} ms  Ok({})", clock.as_millis(), response.status()),
        Err(error) => println!(
            "  {:>5} ms  Err, is_timeout() = {}: {history}",
            clock.as_millis(),
            error.is_timeout()
        ),
    }
    let outcomes: Vec<_> = history.attempts().iter().map(ToString::to_string).collect();
    expect(outcomes == expected, &expected.join(", "))?;
    Ok(history)
}

fn expect(holds: bool, what: &str) -> Result<(), BoxError> {
    if holds { Ok(()) } else { Err(format!("expected {what}").into()) }
}
