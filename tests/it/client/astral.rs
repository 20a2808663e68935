//! The middleware in a stack of astral-reqwest-middleware, against loopback servers.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::{fmt, io};

use astral_reqwest_middleware::{ClientBuilder, Error, Middleware, Next, Result};
use http::Extensions;
use reqwest::{Request, Response};
use reqwest_resilience::{
    CallOptions, Download, ErrorKind, History, HistoryHandle, NotSent, RequestBuilderExt,
    ResilienceBuilder, StopReason, astral,
};

use crate::support::*;

/// The fork's builder over a client from `client_builder`, with the middleware in it.
fn on_fork(builder: ResilienceBuilder) -> ClientBuilder {
    let resilience = builder.build().unwrap();
    let http = resilience.client_builder().no_proxy().tls_certs_only([]).build().unwrap();
    ClientBuilder::new(http).with(resilience)
}

/// Writes into a header how many requests it has seen. Like uv's own middleware, it needs a clone.
struct Numbering(&'static str, AtomicUsize);

fn numbering(header: &'static str) -> Numbering {
    Numbering(header, AtomicUsize::new(1))
}

#[async_trait::async_trait]
impl Middleware for Numbering {
    async fn handle(
        &self,
        request: Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> Result<Response> {
        let mut copy = request.try_clone().ok_or_else(|| Error::middleware(fmt::Error))?;
        copy.headers_mut().insert(self.0, self.1.fetch_add(1, SeqCst).into());
        next.run(copy, extensions).await
    }
}

/// Fails every request, and counts them.
struct Failing(fn() -> Error, AtomicUsize);

#[async_trait::async_trait]
impl Middleware for Failing {
    async fn handle(&self, _: Request, _: &mut Extensions, _: Next<'_>) -> Result<Response> {
        self.1.fetch_add(1, SeqCst);
        Err(self.0())
    }
}

#[tokio::test]
async fn a_read_is_retried_and_only_a_later_middleware_sees_each_attempt() {
    let api = Api::script([status(503), closed(), ok().body("wheel")]).listen().await;
    let client = ClientBuilder::new(http().build().unwrap())
        .with(numbering("before"))
        .with(quick().build().unwrap())
        .with(numbering("after"))
        .build();

    let response = client.get(&api.url).send().await.unwrap();
    assert_eq!(history(&response).attempts().len(), 3);
    assert_eq!(response.text().await.unwrap(), "wheel");
    assert_eq!(api.headers("before"), ["1", "1", "1"]);
    assert_eq!(api.headers("after"), ["1", "2", "3"]);
}

#[tokio::test]
async fn a_write_whose_answer_is_lost_is_not_sent_again() {
    let api = Api::script([closed(), ok()]).listen().await;
    let (client, handle) = (on_fork(quick()).build(), HistoryHandle::new());
    let request = client.post(api.at("/upload?token=secret")).body("wheel");

    let error = request.with_extension(handle.clone()).send().await.unwrap_err();
    assert_eq!(api.count(), 1);
    assert!(error.is_request());
    assert!(!full_text(&error).contains("secret"));
    assert_eq!(handle.get().unwrap().stop_reason(), StopReason::UnsafeToResend);
    assert!(handle.get().unwrap().may_have_acted());
}

#[tokio::test]
async fn a_write_is_sent_again_only_if_no_redirect_came_before_its_failed_connect() {
    let (refusing, _socket) = net::refusing();
    let api = Api::script([status(303).header("location", &refusing)]).listen().await;
    let client = ClientBuilder::new(http().build().unwrap()).with(quick().build().unwrap()).build();
    for (url, attempts) in [(&refusing, 3), (&api.url, 1)] {
        let handle = HistoryHandle::new();
        let error = client.post(url).with_extension(handle.clone()).send().await.unwrap_err();
        assert!(error.is_connect());
        assert_eq!(handle.get().unwrap().attempts().len(), attempts);
    }
}

#[tokio::test]
async fn an_error_of_the_fork_has_its_kind_and_its_history() {
    let (api, (refusing, _socket)) = (Api::script([silence()]).listen().await, net::refusing());
    let client = on_fork(quick().read_timeout(ms(50))).build();

    let timeout = client.get(&api.url).send().await.unwrap_err();
    assert!(timeout.is_timeout());
    assert_eq!(ErrorKind::of(&timeout), ErrorKind::ReadTimeout);
    assert_eq!(History::of_error(&timeout).unwrap().attempts().len(), 3);

    let refusal = on_fork(quick().kill_switch(true)).build().get(&api.url).send().await;
    // A program usually has the fork's error inside one of its own.
    let refusal = io::Error::other(refusal.unwrap_err());
    assert_eq!(ErrorKind::of(&refusal), ErrorKind::CircuitOpen);
    assert!(History::of_error(&refusal).unwrap().attempts().is_empty());

    let of_reqwest = client.get(refusing).send().await.unwrap_err();
    assert_eq!(ErrorKind::of(&of_reqwest), ErrorKind::Connect);
}

#[tokio::test]
async fn an_error_of_a_later_middleware_keeps_its_type_and_is_final_unless_it_is_not_sent() {
    let (url, _socket) = net::refusing();
    let fail = async |error| {
        let failing = Arc::new(Failing(error, AtomicUsize::new(0)));
        let client = on_fork(quick()).with_arc(failing.clone()).build();
        (client.post(&url).send().await.unwrap_err(), failing.1.load(SeqCst))
    };

    let (error, attempts) = fail(|| Error::middleware(fmt::Error)).await;
    assert_eq!((ErrorKind::of(&error), attempts), (ErrorKind::Other, 1));
    assert!(matches!(error, Error::Middleware(inner) if inner.is::<fmt::Error>()));

    let (error, attempts) = fail(|| Error::middleware(NotSent::retry_after(ms(1)))).await;
    assert_eq!((ErrorKind::of(&error), attempts), (ErrorKind::NotSent, 3));
}

#[tokio::test]
async fn options_apply_to_one_call_and_stay_through_build() {
    let api = Api::script([status(503)]).listen().await;
    let client = on_fork(quick()).build();
    let once = || CallOptions::new().max_attempts(1);
    let attempts = |result: Result<Response>| history(&result.unwrap()).attempts().len();

    assert_eq!(attempts(client.get(&api.url).options(once()).send().await), 1);
    assert_eq!(attempts(client.get(&api.url).with_extension(once()).send().await), 1);
    let built = client.get(&api.url).options(once()).build().unwrap();
    assert_eq!(attempts(client.execute(built).await), 1);
    assert_eq!(attempts(client.get(&api.url).send().await), 3);
    assert!(client.get("no URL").options(once()).send().await.unwrap_err().is_builder());
}

#[tokio::test]
async fn a_body_factory_makes_the_body_of_each_attempt() {
    let api = Api::script([status(502), ok()]).listen().await;
    let request = on_fork(quick().replay_limit(0)).build().put(&api.url);
    request.body_factory(|| async { Ok(stream([pattern(9)])) }).send().await.unwrap();
    assert_eq!(Vec::from_iter(api.seen().into_iter().map(|seen| seen.body)), vec![pattern(9); 2]);
}

#[tokio::test]
async fn a_bridged_download_resumes_through_the_forks_stack_with_its_extensions() {
    let start = ok().length(1000).chunk(ms(0), pattern(400)).then_cut();
    let rest = status(206).header("content-range", "bytes 400-999/1000");
    let steps = [start, rest.body(pattern(1000).split_off(400))];
    let api = Api::script(steps.map(|step| step.header("etag", "\"v1\""))).listen().await;
    let client = on_fork(quick().read_ahead_limit(0)).with(numbering("after")).build();
    let (handle, folder) = (HistoryHandle::new(), tempfile::tempdir().unwrap());
    let (http, path) = (http().build().unwrap(), folder.path().join("numpy.whl"));

    let request = astral::bridge(client.get(&api.url).with_extension(handle.clone()), &http);
    Download::new(request.unwrap()).to_file(&path).await.unwrap();
    assert_eq!(std::fs::read(path).unwrap(), pattern(1000));
    assert_eq!(api.headers("range"), ["-", "bytes=400-999"]);
    assert_eq!(api.headers("after"), ["1", "2"]);
    assert_eq!(handle.get().unwrap().attempts()[0].status().unwrap(), 206);
    assert!(astral::bridge(client.get("no URL"), &http).unwrap_err().is_builder());
}

#[cfg(feature = "outbox-sqlite")]
#[tokio::test]
async fn an_outbox_sends_nothing_through_a_bridge() {
    use reqwest_resilience::outbox::{Message, Outbox, Sent};

    let (api, folder) = (Api::script([ok()]).listen().await, tempfile::tempdir().unwrap());
    let request = on_fork(quick()).build().post(&api.url).body("999");
    let (client, request) =
        astral::bridge(request, &http().build().unwrap()).unwrap().build_split();
    let url = format!("sqlite://{}", folder.path().join("outbox.db").display());
    let worker = Outbox::connect(&url).await.unwrap().worker(client);

    let sent = worker.send_now(Message::new(request.unwrap())).await.unwrap();
    assert!(matches!(sent, Sent::Saved { .. }), "{sent:?}");
    assert_eq!(api.count(), 0);
}
