//! Which answers may pass, and which of them show that the server did not act.

use reqwest::StatusCode;
use reqwest_middleware::ClientWithMiddleware;
use reqwest_resilience::{
    Auth, CallOptions, CircuitBreaker, CircuitState, ConflictRetry, RateLimit, Repeat,
    RequestBuilderExt, ResilienceBuilder, StopReason, Token, Verdict,
};

use crate::support::*;

const LOST: &str = "upstream connect error or disconnect/reset before headers. reset reason: connection termination";

fn envoy(body: impl Into<bytes::Bytes>) -> Step {
    status(503).header("server", "envoy").body(body)
}

/// Whether a POST that gets `answer` counts as rejected, and so is sent again under `IfRejected`.
async fn is_resent(builder: ResilienceBuilder, answer: Step) -> bool {
    let api = Api::script([answer, status(400)]);
    let history = history_of(api.client(builder.repeat(Repeat::IfRejected)).post(&api.url)).await;
    assert_eq!(history.may_have_acted(), api.count() == 1, "{history}");
    api.count() == 2
}

#[tokio::test(start_paused = true)]
async fn an_unregistered_server_error_is_retried_and_counts_against_the_server() {
    for (code, attempts) in
        [(520, 3), (522, 3), (529, 3), (530, 3), (509, 2), (555, 2), (999, 2), (507, 1), (511, 1)]
    {
        let api = Api::script([status(code)]);
        api.client(quick()).get(&api.url).send().await.unwrap();
        assert_eq!(api.count(), attempts, "{code}");

        let breaker = CircuitBreaker::default().min_attempts(1).min_duration(ms(0));
        let resilience = quick().circuit_breaker(breaker).build().unwrap();
        api.client_with(&resilience).get(&api.url).send().await.unwrap();
        let state = resilience.circuit_state(&api.url.parse().unwrap());
        assert_eq!(state == CircuitState::Open, attempts > 1, "{code}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_503_or_408_is_unknown_unless_it_shows_a_refusal() {
    for code in [503, 408, 529] {
        assert!(!is_resent(quick(), status(code)).await, "{code}");
        for (name, value) in [("retry-after", "1"), ("x-envoy-overloaded", "true")] {
            let refusal = status(code).after(secs(8)).header(name, value);
            assert!(is_resent(quick(), refusal).await, "{code} {name}");
        }
    }
    assert!(is_resent(quick(), status(429).after(secs(8))).await);
    assert!(!is_resent(quick(), status(499)).await);
    assert!(!is_resent(quick(), status(522)).await);
}

#[tokio::test(start_paused = true)]
async fn a_wait_that_only_repeats_the_reset_of_a_quota_with_room_shows_no_refusal() {
    for (remaining, resent) in [("7", false), ("0", true)] {
        let answer = status(503).header("retry-after", "1").header("x-ratelimit-reset", "1");
        let answer = answer.header("x-ratelimit-remaining", remaining);
        assert_eq!(is_resent(quick(), answer).await, resent, "{remaining}");
    }
}

#[tokio::test(start_paused = true)]
async fn envoys_answer_to_a_lost_request_is_unknown() {
    let behind_a_cdn =
        status(503).header("server", "cloudflare").header("content-type", "text/plain");
    let unreadable = status(503).header("server", "istio-envoy").length(95).then_stall();
    for lost in [envoy(LOST), behind_a_cdn.body(LOST), unreadable] {
        assert!(!is_resent(quick(), lost.header("retry-after", "1")).await);
    }
    for body in ["no healthy upstream".into(), LOST.replace("termination", "failure")] {
        assert!(is_resent(quick(), envoy(body.clone())).await, "{body}");
    }
}

#[tokio::test]
async fn the_caller_still_gets_envoys_whole_answer() {
    let api = Api::script([envoy(LOST), ok()]).listen().await;
    let response =
        ours(quick().repeat(Repeat::IfRejected)).post(&api.url).body("pay").send().await.unwrap();
    assert_eq!(ending(&response), (503, StopReason::UnsafeToResend));
    assert_eq!(response.text().await.unwrap(), LOST);
}

#[tokio::test(start_paused = true)]
async fn a_setting_makes_every_503_and_408_unknown() {
    for (code, resent) in [(503, false), (408, false), (529, false), (429, true)] {
        let answer = status(code).header("retry-after", "1");
        assert_eq!(is_resent(quick().strict_rejections(true), answer).await, resent, "{code}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_throttled_answer_is_a_rejection_unless_it_shows_otherwise() {
    let throttled = || {
        let limit = RateLimit::per_second(100)
            .throttled_when(|it| it.status() != Some(StatusCode::BAD_REQUEST));
        quick().strict_rejections(true).rate_limit(limit)
    };
    for code in [200, 403, 500, 503, 529] {
        assert!(is_resent(throttled(), status(code)).await, "{code}");
    }
    assert!(!is_resent(throttled(), envoy(LOST)).await);
    assert!(!is_resent(throttled(), closed()).await);
}

#[tokio::test(start_paused = true)]
async fn a_classifier_can_say_rejected_but_cannot_override_repeat() {
    let knowing = || quick().classifier(|it| (it.status()? != 400).then_some(Verdict::Rejected));
    for answer in [ok(), status(502), status(503).after(secs(8))] {
        assert!(is_resent(knowing(), answer).await);
    }
    let api = Api::script([status(502)]);
    let history = history_of(api.client(knowing()).post(&api.url)).await;
    assert_eq!(
        history.to_string(),
        "1 attempt (502); stopped: unsafe_to_resend (see `repeat`, `idempotency_keys`)"
    );
}

#[tokio::test(start_paused = true)]
async fn a_conflict_after_a_503_or_408_is_returned_and_the_step_is_not_run_again() {
    for (first, expected) in [(503, 412), (408, 412), (429, 200)] {
        let api = Api::script([status(first), status(412), ok()]);
        let client = api.client(quick());
        let step = || async { Ok::<_, reqwest_middleware::Error>(client.put(&api.url)) };
        assert_eq!(ConflictRetry::default().run(step).await.unwrap().status(), expected, "{first}");
    }
}

/// A client whose later middleware adds to the query.
fn signing(is_ours: bool, api: &Api) -> ClientWithMiddleware {
    let auth = Auth::bearer(&api.url, |_| async { Ok(Token::new("t")) });
    let resilience = quick().auth(auth).build().unwrap();
    let sign = Between(|request: &mut reqwest::Request| {
        request.url_mut().query_pairs_mut().append_pair("signature", "1");
        Ok(())
    });
    stack(is_ours, &resilience).with(resilience).with(sign).build()
}

#[tokio::test]
async fn a_query_that_a_later_middleware_adds_is_no_redirect() {
    for path in ["/pay", "/pay?a=b c"] {
        let api = Api::script([status(401), ok()]).listen().await;
        let response = signing(true, &api).post(api.at(path)).body("pay").send().await.unwrap();
        assert_eq!(ending(&response), (200, StopReason::Success), "{path}");
    }
}

#[tokio::test]
async fn a_redirect_that_only_adds_a_query_is_still_seen() {
    let api = Api::script([status(303).header("location", "/pay?done=1"), status(401), ok()])
        .listen()
        .await;
    let response = signing(false, &api).post(api.at("/pay")).body("pay").send().await.unwrap();
    assert_eq!(ending(&response), (401, StopReason::UnsafeToResend));
}

#[tokio::test(start_paused = true)]
async fn the_methods_that_iana_lists_are_retried() {
    for (method, attempts) in
        [("PROPFIND", 3), ("REPORT", 3), ("MKCOL", 3), ("MOVE", 3), ("LOCK", 1)]
    {
        let api = Api::script([closed()]);
        api.client(quick()).request(method.parse().unwrap(), &api.url).send().await.unwrap_err();
        assert_eq!(api.count(), attempts, "{method}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_peer_is_told_how_long_the_attempt_will_wait() {
    let api = Api::script([ok()]);
    let client = api.client(quick().propagate_to(&api.url));
    for request in [
        client.get(&api.url),
        client.get(&api.url).options(CallOptions::new().no_deadline()),
        client.get(&api.url).timeout(secs(60)),
        client.put(&api.url).body(pattern(512 * 1024)),
        client.put(&api.url).body(stream([pattern(10)])),
    ] {
        request.send().await.unwrap();
    }
    assert_eq!(api.headers("x-request-timeout-ms"), ["10000", "10000", "60000", "20000", "-"]);
}
