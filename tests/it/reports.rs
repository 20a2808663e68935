//! The history and the log.

use reqwest_resilience::{
    Backoff, CallError, CallOptions, ErrorKind, HistoryHandle, RequestBuilderExt, StopReason,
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
        "no response within 10s (`read_timeout`); 2 attempts (502, read_timeout); \
         stopped: attempts_exhausted; the server may have acted"
    );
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
                r#"WARN retrying {call} error.type="connection_lost" http.request.resend_count=0 duration_ms=30 wait_ms=100"#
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
