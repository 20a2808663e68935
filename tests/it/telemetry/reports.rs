//! The history and the log.

use std::env;
use std::process::Command;

use reqwest_resilience::{
    Auth, Backoff, CallError, CallOptions, CircuitBreaker, ErrorKind, Hedge, HistoryHandle,
    RequestBuilderExt, StopReason, Token,
};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn the_history_lists_each_attempt() {
    let api = Api::script([status(503).after(ms(30)), silence(), ok().after(ms(20))]);
    let builder = quick().backoff(Backoff::exponential(ms(100), ms(100)));
    let response = api.client(builder).get(&api.url).send().await.unwrap();
    let attempts = history(&response).attempts().iter();
    let attempts: Vec<_> = attempts
        .map(|it| (it.status().map(u16::from), it.error_kind(), it.wait(), it.duration()))
        .collect();
    assert_eq!(
        attempts,
        [
            (Some(503), None, ms(0), ms(30)),
            (None, Some(ErrorKind::ReadTimeout), ms(100), secs(10)),
            (Some(200), None, ms(100), ms(20)),
        ]
    );
}

#[tokio::test(start_paused = true)]
async fn our_error_is_in_the_source_chain_and_tells_the_whole_story() {
    let api = Api::script([status(502), silence()]);
    let error = api.client(quick().max_attempts(2)).put(&api.url).send().await.unwrap_err();
    let ours = std::error::Error::source(&error).unwrap().downcast_ref::<CallError>().unwrap();
    assert_eq!(
        ours.to_string(),
        "no response within 10s (the middleware's `read_timeout`); 2 attempts (502, read_timeout); \
         stopped: attempts_exhausted (see `max_attempts`); the server may have acted"
    );
    assert_eq!(format!("{ours:?}"), format!("CallError({ours})"));
}

#[tokio::test(start_paused = true)]
async fn a_handle_yields_the_history_of_a_cancelled_call() {
    for (step, attempt, may_have_acted) in
        [(silence(), "cancelled", true), (status(429).header("retry-after", "9"), "429", false)]
    {
        let (api, handle) = (Api::script([step]), HistoryHandle::new());
        let request = api
            .client(quick().idempotency_keys(true))
            .post(&api.url)
            .with_extension(handle.clone());
        tokio::time::timeout(secs(1), request.send()).await.unwrap_err();

        let history = handle.get().unwrap();
        assert_eq!(
            (history.stop_reason(), history.may_have_acted()),
            (StopReason::Cancelled, may_have_acted)
        );
        assert_eq!(history.attempts()[0].to_string(), attempt);
        assert_eq!(api.headers("idempotency-key"), [history.idempotency_key().unwrap()]);
    }
}

#[tokio::test(start_paused = true)]
async fn each_attempt_is_logged_with_the_listed_fields() {
    let api = Api::script([closed().after(ms(30)), ok().after(ms(20))]);
    let client = api.client(quick().service("crm").backoff(Backoff::exponential(ms(100), ms(100))));
    let options = CallOptions::new().operation("find").entity_id("lead\n7 \"x\"");
    logs::capture();
    client.get(api.at("/leads/7")).options(options).send().await.unwrap();

    let call = r#"service="crm" operation="find" entity_id="lead\n7 \"x\"" http.request.method="GET" server.address="127.0.0.1" server.port=1"#;
    assert_eq!(
        logs::take(),
        [
            format!(
                r#"WARN retrying {call} error.type="connection_lost" duration_ms=30 wait_ms=100"#
            ),
            format!(
                r#"DEBUG call finished {call} http.response.status_code=200 http.request.resend_count=1 duration_ms=20 stop_reason="success""#
            ),
        ]
    );
}

#[tokio::test(start_paused = true)]
async fn the_level_follows_what_happened() {
    logs::capture();
    for (method, step, expected) in [
        ("GET", status(404), "INFO call finished"),
        ("GET", status(501), "DEBUG call finished"),
        ("GET", status(503), "WARN giving up"),
        ("POST", ok(), "DEBUG call finished"),
        ("POST", status(422), "INFO call finished"),
        ("POST", status(502), "WARN outcome of write unknown"),
        ("POST", silence(), "WARN outcome of write unknown"),
    ] {
        let api = Api::script([step]);
        let request =
            api.client(quick().max_attempts(1)).request(method.parse().unwrap(), &api.url);
        let _ = tokio::time::timeout(secs(1), request.send()).await;
        let lines = logs::take();
        assert!(lines.len() == 1 && lines[0].starts_with(expected), "{lines:?}");
    }
}

/// One field of each line that was logged, or `-` where a line does not have it.
fn field<'a>(lines: &'a [String], name: &str) -> Vec<&'a str> {
    let value = |line: &'a String| {
        let value = line.split(' ').find_map(|word| word.strip_prefix(name)?.strip_prefix('='));
        value.unwrap_or("-").trim_matches('"')
    };
    lines.iter().map(value).collect()
}

#[tokio::test(start_paused = true)]
async fn a_status_from_400_is_an_error_type_and_only_a_resend_has_a_count() {
    logs::capture();
    for (last, error_type) in [(200, "-"), (304, "-"), (404, "404"), (999, "999")] {
        let api = Api::script([status(503), closed(), status(last)]);
        api.client(quick()).get(&api.url).send().await.unwrap();
        let lines = logs::take();
        assert_eq!(field(&lines, "error.type"), ["503", "connection_lost", error_type]);
        assert_eq!(field(&lines, "http.request.resend_count"), ["-", "1", "2"]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_body_that_breaks_is_the_error_type_whatever_the_status() {
    let api = Api::script([ok().length(9).chunk(ms(1), "short").then_cut()]);
    logs::capture();
    let _ = api.client(quick().max_attempts(1)).get(&api.url).send().await;
    let lines = logs::take();
    assert_eq!(field(&lines, "http.response.status_code"), ["200"]);
    assert_eq!(field(&lines, "error.type"), ["connection_lost"]);
}

#[tokio::test(start_paused = true)]
async fn only_an_attempt_that_was_dropped_is_logged_as_cancelled() {
    logs::capture();
    let api = Api::script([silence(), ok()]);
    api.client(quick().hedge(Hedge::after(ms(50)))).get(&api.url).send().await.unwrap();
    assert_eq!(field(&logs::take(), "error.type"), ["cancelled", "-"]);

    let api = Api::script([silence()]);
    let no_token = Auth::bearer(&api.url, |_| std::future::pending());
    for (builder, error_type) in [(quick(), "cancelled"), (quick().auth(no_token), "-")] {
        tokio::time::timeout(secs(1), api.client(builder).get(&api.url).send()).await.unwrap_err();
        let lines = logs::take();
        assert_eq!(field(&lines, "stop_reason"), ["cancelled"]);
        assert_eq!(field(&lines, "error.type"), [error_type]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_that_is_refused_before_any_attempt_has_an_error_type() {
    let api = Api::script([status(502)]);
    let breaker = CircuitBreaker::default().min_attempts(1).min_duration(ms(0));
    let client = api.client(quick().max_attempts(1).circuit_breaker(breaker));
    client.get(&api.url).send().await.unwrap();
    logs::capture();
    client.get(&api.url).send().await.unwrap_err();
    assert_eq!(field(&logs::take(), "error.type"), ["circuit_open"]);
}

#[tokio::test(start_paused = true)]
async fn an_ipv6_address_is_logged_without_brackets() {
    let auth = Auth::bearer("https://[::1]", |_| async { Ok(Token::new("t")) });
    logs::capture();
    Api::script([ok()]).client(quick().auth(auth)).get("https://[::1]").send().await.unwrap();
    // The refresh, and then the call.
    let lines = logs::take();
    assert_eq!(field(&lines, "server.address"), ["::1", "::1"]);
    assert_eq!(field(&lines, "server.port"), ["443", "443"]);
}

/// The lines that a GET and a PROPFIND log.
async fn log_two_methods() -> Vec<String> {
    let api = Api::script([ok()]);
    logs::capture();
    for method in ["GET", "PROPFIND"] {
        api.client(quick()).request(method.parse().unwrap(), &api.url).send().await.unwrap();
    }
    logs::take()
}

#[tokio::test(start_paused = true)]
async fn an_unknown_method_is_logged_as_other_beside_its_name() {
    let lines = log_two_methods().await;
    assert_eq!(field(&lines, "http.request.method"), ["GET", "_OTHER"]);
    assert_eq!(field(&lines, "http.request.method_original"), ["-", "PROPFIND"]);
}

/// Safe code cannot set a variable in its own process, so this test runs itself in a child.
#[tokio::test(start_paused = true)]
async fn the_environment_replaces_the_known_methods() {
    const VARIABLE: &str = "OTEL_INSTRUMENTATION_HTTP_KNOWN_METHODS";
    if env::var_os(VARIABLE).is_some() {
        let lines = log_two_methods().await;
        assert_eq!(field(&lines, "http.request.method"), ["_OTHER", "PROPFIND"]);
        return;
    }
    let child = Command::new(env::current_exe().unwrap())
        .args(["--exact", "telemetry::reports::the_environment_replaces_the_known_methods"])
        .env(VARIABLE, "PROPFIND,REPORT")
        .output()
        .unwrap();
    let output = String::from_utf8_lossy(&child.stdout);
    assert!(output.contains("ok. 1 passed"), "{output}");
}
