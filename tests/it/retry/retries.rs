//! Which failures are retried.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use http::Extensions;
use reqwest::{Request, Response};
use reqwest_middleware::{ClientBuilder, Error, Middleware, Next};
use reqwest_resilience::{
    CallOptions, ErrorKind, HistoryHandle, Repeat, RequestBuilderExt, Resilience, StopReason,
    Verdict,
};

use crate::support::*;

async fn always(step: Step) -> Api {
    Api::script([step]).listen().await
}

#[tokio::test]
async fn each_status_gets_its_attempts_and_is_returned_whole() {
    let transient =
        [408, 429, 502, 503, 504].map(|status| (status, 3, StopReason::AttemptsExhausted));
    let permanent = [400, 403, 404, 405, 409, 410, 412, 415, 422, 501, 505]
        .map(|status| (status, 1, StopReason::Permanent));
    let others = [
        (500, 2, StopReason::AttemptsExhausted),
        (401, 1, StopReason::Unauthorized),
        (200, 1, StopReason::Success),
    ];
    for (status, attempts, reason) in transient.into_iter().chain(permanent).chain(others) {
        let server = always(Step::status(status).body("the body")).await;
        let response = plain(quick()).get(&server.url).send().await.unwrap();
        assert_eq!(ending(&response), (status, reason));
        assert_eq!(history(&response).attempts().len(), attempts, "{status}");
        assert_eq!(response.text().await.unwrap(), "the body");
        assert_eq!(server.count(), attempts, "{status}");
    }
}

#[tokio::test]
async fn the_retries_of_a_500_are_a_setting() {
    for (retries, attempts) in [(0, 1), (3, 4)] {
        let server = always(Step::status(500)).await;
        plain(quick().max_attempts(9).max_retries_on_500(retries))
            .get(&server.url)
            .send()
            .await
            .unwrap();
        assert_eq!(server.count(), attempts);
    }
}

#[tokio::test]
async fn the_server_overrides_the_table() {
    for header in ["x-should-retry", "stripe-should-retry", "transient-error"] {
        for (status, value, attempts, reason) in [
            (400, "true", 3, StopReason::AttemptsExhausted),
            (500, "true", 3, StopReason::AttemptsExhausted),
            (503, "false", 1, StopReason::ServerDeclined),
            (200, "true", 1, StopReason::Success),
        ] {
            let server = always(Step::status(status).header(header, value)).await;
            let response = plain(quick()).get(&server.url).send().await.unwrap();
            assert_eq!((ending(&response), server.count()), ((status, reason), attempts));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_classifier_has_the_first_word() {
    let builder = quick().classifier(|outcome| match outcome.status()?.as_u16() {
        202 => Some(Verdict::TransientAfter(secs(7))),
        404 => Some(Verdict::Transient),
        502 => Some(Verdict::Success),
        503 => Some(Verdict::Permanent),
        _ => None,
    });
    for (step, attempts, expected) in [
        (status(202), 3, (202, StopReason::AttemptsExhausted)),
        (status(404).header("x-should-retry", "false"), 3, (404, StopReason::AttemptsExhausted)),
        (status(502), 1, (502, StopReason::Success)),
        (status(503), 1, (503, StopReason::Permanent)),
        (status(504), 3, (504, StopReason::AttemptsExhausted)),
    ] {
        let api = Api::script([step]);
        let response = api.client(builder.clone()).get(&api.url).send().await.unwrap();
        assert_eq!((ending(&response), api.count()), (expected, attempts));
        assert_eq!(api.elapsed() >= secs(14), expected.0 == 202);
    }
}

#[tokio::test(start_paused = true)]
async fn a_classifier_sees_errors() {
    let api = Api::script([closed()]);
    let lost = |outcome: &reqwest_resilience::Outcome<'_>| {
        let is_ours =
            outcome.method() == "PUT" && outcome.url().path() == "/x" && outcome.error().is_some();
        (is_ours && outcome.error_kind() == Some(ErrorKind::ConnectionLost))
            .then_some(Verdict::Permanent)
    };
    api.client(quick().classifier(lost)).put(api.at("/x")).send().await.unwrap_err();
    assert_eq!(api.count(), 1);
}

#[tokio::test(start_paused = true)]
async fn neither_server_nor_classifier_makes_a_resend_safe() {
    let api = Api::script([status(503).header("x-should-retry", "true")]);
    let client = api.client(quick().classifier(|_| Some(Verdict::Transient)));
    let response = client.post(&api.url).send().await.unwrap();
    assert_eq!((ending(&response), api.count()), ((503, StopReason::UnsafeToResend), 1));
}

#[derive(Clone, Default)]
struct Counter {
    calls: Arc<AtomicUsize>,
    fails: bool,
}

#[async_trait::async_trait]
impl Middleware for Counter {
    async fn handle(
        &self,
        request: Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> Result<Response, Error> {
        self.calls.fetch_add(1, SeqCst);
        if self.fails {
            return Err(Error::middleware(std::io::Error::from(std::io::ErrorKind::TimedOut)));
        }
        next.run(request, extensions).await
    }
}

#[tokio::test(start_paused = true)]
async fn middleware_runs_once_a_call_before_ours_and_once_an_attempt_after() {
    let (api, before, after) = (Api::script([status(503)]), Counter::default(), Counter::default());
    let stack = ClientBuilder::new(http().build().unwrap())
        .with(before.clone())
        .with(Resilience::default());
    stack.with(after.clone()).with(api.clone()).build().get(&api.url).send().await.unwrap();
    assert_eq!((before.calls.load(SeqCst), after.calls.load(SeqCst), api.count()), (1, 3, 3));
}

#[tokio::test(start_paused = true)]
async fn the_error_of_a_later_middleware_is_final() {
    let later = Counter { fails: true, ..Counter::default() };
    let client = ClientBuilder::new(http().build().unwrap())
        .with(Resilience::default())
        .with(later.clone())
        .build();
    let error = client.put("http://127.0.0.1:1").body("data").send().await.unwrap_err();
    assert_eq!((error.is_middleware(), ErrorKind::of(&error)), (true, ErrorKind::Other));
    assert_eq!(later.calls.load(SeqCst), 1);
}

#[tokio::test(start_paused = true)]
async fn a_second_resilience_in_the_stack_adds_no_retries_and_no_keys() {
    let api = Api::script([status(503)]);
    let inner = quick().idempotency_keys(true).repeat(Repeat::Always).build().unwrap();
    let stack = ClientBuilder::new(http().build().unwrap()).with(Resilience::default()).with(inner);
    let (client, handle) = (stack.with(api.clone()).build(), HistoryHandle::new());

    let options = CallOptions::new().max_attempts(4);
    let response =
        client.get(&api.url).options(options).with_extension(handle.clone()).send().await.unwrap();
    assert_eq!(
        (history(&response).attempts().len(), handle.get().unwrap().attempts().len()),
        (4, 4)
    );
    client.post(&api.url).send().await.unwrap();
    assert_eq!(api.headers("idempotency-key"), ["-"; 5]);
}

#[tokio::test(start_paused = true)]
async fn a_call_that_a_later_middleware_makes_for_itself_is_retried() {
    struct Lookup(reqwest_middleware::ClientWithMiddleware);

    #[async_trait::async_trait]
    impl Middleware for Lookup {
        async fn handle(
            &self,
            request: Request,
            _: &mut Extensions,
            _: Next<'_>,
        ) -> Result<Response, Error> {
            self.0.get(request.url().clone()).send().await
        }
    }

    let api = Api::script([status(503), ok()]);
    let stack =
        ClientBuilder::new(http().build().unwrap()).with(quick().max_attempts(1).build().unwrap());
    let response =
        stack.with(Lookup(api.client(quick()))).build().get(&api.url).send().await.unwrap();
    assert_eq!((response.status().as_u16(), api.count()), (200, 2));
}

#[tokio::test]
async fn a_retried_response_frees_its_connection() {
    let busy = status(503).chunk(ms(0), pattern(20_000)).chunk(ms(5), pattern(20_000));
    let api = Api::script([busy.clone(), busy, ok()]).listen().await;
    plain(Resilience::builder()).get(&api.url).send().await.unwrap();
    assert_eq!((api.count(), api.connections()), (3, 1));
}
