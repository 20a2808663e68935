//! Bad settings, and how options are layered.

use reqwest_resilience::{
    Auth, Backoff, CallOptions, CircuitBreaker, Concurrency, ErrorKind, Hedge, RateLimit, Repeat,
    RequestBuilderExt, Resilience, RetryBudget, Scope, Token,
};

use crate::support::*;

#[test]
fn a_bad_setting_is_named_with_its_value() {
    let (builder, breaker) = (Resilience::builder, CircuitBreaker::default);
    let auth = |origin| Auth::bearer(origin, |_| async { Ok(Token::new("t")) });
    for (builder, expected) in [
        (builder().connect_timeout(ms(0)), "`connect_timeout`: 0ns"),
        (builder().read_timeout(ms(0)), "`read_timeout`: 0ns"),
        (builder().deadline(ms(0)), "`deadline`: 0ns"),
        (builder().total_timeout(ms(0)), "`total_timeout`: 0ns"),
        (builder().max_attempts(0), "`max_attempts`: 0"),
        (builder().max_partitions(0), "`max_partitions`: 0"),
        (
            builder().backoff(Backoff::exponential(secs(2), secs(1))),
            "`backoff`: Exponential { base: 2s, cap: 1s }",
        ),
        (builder().backoff(Backoff::schedule([])), "`backoff`: Schedule([])"),
        (builder().auth(auth("api.example.com")), r#"`auth`: "api.example.com" must be an origin"#),
        (
            builder().auth(auth("https://a.example/v1")),
            r#"`auth`: "https://a.example/…" must be an origin"#,
        ),
        (builder().auth(auth("ftp://a.example")), r#"`auth`: "ftp://a.example" must be an origin"#),
        (
            builder().auth(auth("https://a.example")).auth(auth("https://A.example:443/")),
            "is given twice",
        ),
        (
            builder().auth(auth("https://a.example").initial_token(Token::new("a\n"))),
            "`auth.initial_token`",
        ),
        (builder().auth(auth("https://a.example").scheme("a\n")), "`auth.scheme`"),
        (builder().idempotency_keys_for("", "k".parse().unwrap()), r#"`idempotency_keys_for`: """#),
        (builder().retry_budget(RetryBudget::new(0, 0.0)), "`retry_budget.capacity`: 0"),
        (
            builder().retry_budget(RetryBudget::new(9, f64::NAN)),
            "`retry_budget.earned_per_answer`: NaN",
        ),
        (
            builder().circuit_breaker(breaker().failure_rate(50.0)),
            "`circuit_breaker.failure_rate`: 50",
        ),
        (
            builder().circuit_breaker(breaker().failure_rate(0.0)),
            "`circuit_breaker.failure_rate`: 0",
        ),
        (
            builder().circuit_breaker(breaker().min_attempts(65)),
            "`circuit_breaker.min_attempts`: 65",
        ),
        (builder().circuit_breaker(breaker().open_for(ms(0))), "`circuit_breaker.open_for`: 0ns"),
        (builder().rate_limit(RateLimit::per_second(0)), "`rate_limit.requests`: 0"),
        (builder().rate_limit(RateLimit::per_period(1, ms(0))), "`rate_limit.per`: 0ns"),
        (builder().concurrency(Concurrency::fixed(0)), "`concurrency`: 0"),
        (
            builder().rate_limit_for("http://a.example", RateLimit::adaptive().burst(0)),
            "`rate_limit.burst`: 0",
        ),
        (builder().hedge(Hedge::after(ms(1)).budget(0.0)), "`hedge.budget`: 0"),
        (builder().hedge(Hedge::after(ms(1)).budget(1.5)), "`hedge.budget`: 1.5"),
    ] {
        let message = builder.build().unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}

#[tokio::test(start_paused = true)]
async fn bad_options_fail_the_call_before_anything_is_sent() {
    let api = Api::script([ok()]);
    for (options, expected) in [
        (CallOptions::new().max_attempts(0), "`max_attempts`"),
        (CallOptions::new().read_timeout(ms(0)), "`read_timeout`"),
        (CallOptions::new().idempotency_key("a\r\nx-injected: b"), "`idempotency_key`"),
    ] {
        let error = api.client(quick()).post(&api.url).options(options).send().await.unwrap_err();
        assert_eq!((ErrorKind::of(&error), api.count()), (ErrorKind::InvalidRequest, 0));
        assert!(error.to_string().contains(expected), "{error}");
    }
}

#[tokio::test(start_paused = true)]
async fn options_merge_into_those_already_there() {
    let api = Api::script([status(503)]);
    let first = CallOptions::new().max_attempts(5).idempotency_key("k");
    let request = api.client(quick()).post(&api.url).with_extension(first);
    request.options(CallOptions::new().max_attempts(2)).send().await.unwrap();
    assert_eq!(api.headers("idempotency-key"), ["k", "k"]);
}

#[tokio::test(start_paused = true)]
async fn extreme_rate_limits_do_not_overflow() {
    let forever = std::time::Duration::MAX;
    for (limit, sent) in [
        (RateLimit::per_period(1, forever), 1),
        (RateLimit::per_period(1, forever).burst(u32::MAX), 2),
        (RateLimit::per_period(u32::MAX, ms(1)).burst(u32::MAX), 2),
    ] {
        let api = Api::script([ok()]);
        let client = api.client(quick().rate_limit(limit));
        let _ = (client.get(&api.url).send().await, client.get(&api.url).send().await);
        assert_eq!(api.count(), sent);
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_can_be_strict_and_a_scope_cannot_undo_that() {
    let lenient = || quick().repeat(Repeat::IfRejected);
    let strict = |is_strict| CallOptions::new().strict_rejections(is_strict);
    for (builder, of_scope, of_call, requests) in [
        (lenient(), CallOptions::new(), CallOptions::new(), 2),
        (lenient(), CallOptions::new(), strict(true), 1),
        (lenient(), strict(true), CallOptions::new(), 1),
        (lenient().strict_rejections(true), strict(false), CallOptions::new(), 1),
        (lenient().strict_rejections(true), CallOptions::new(), strict(false), 2),
    ] {
        let api = Api::script([status(503).header("retry-after", "1"), ok()]);
        let call = api.client(builder).post(&api.url).options(of_call);
        Scope::new().options(of_scope).run(call.send()).await.unwrap();
        assert_eq!(api.count(), requests);
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_can_turn_the_total_timeout_off() {
    let api = Api::script([ok().after(secs(2))]);
    let client = api.client(quick().total_timeout(secs(1)));
    assert_eq!(ErrorKind::of(&client.get(&api.url).send().await.unwrap_err()), ErrorKind::Deadline);
    let patient = client.get(&api.url).options(CallOptions::new().no_total_timeout());
    assert_eq!(patient.send().await.unwrap().status(), 200);
}

#[tokio::test(start_paused = true)]
async fn a_call_can_turn_the_limit_on_queueing_off() {
    let api = Api::script([ok()]);
    let client = api.client(quick().rate_limit(RateLimit::per_second(1)).max_queue_wait(ms(0)));
    client.get(&api.url).send().await.unwrap();
    let refused = client.get(&api.url).send().await.unwrap_err();
    assert_eq!(ErrorKind::of(&refused), ErrorKind::RateLimited);
    let patient = client.get(&api.url).options(CallOptions::new().no_max_queue_wait());
    assert_eq!(patient.send().await.unwrap().status(), 200);
}
