//! The client as a tower service.

use std::convert::Infallible;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::Request;
use http_body::{Body, Frame, SizeHint};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Empty, Full, StreamBody};
use reqwest_middleware::{ClientBuilder, Extension};
use reqwest_resilience::{
    CallOptions, ClientService, ErrorKind, Hedge, History, HistoryHandle, Resilience, Scope,
    StopReason,
};
use tower::ServiceExt;

use crate::support::*;

const MIB: usize = 1024 * 1024;

/// A body that states a length, and whose chunks each come after a delay.
struct Chunks(UnsyncBoxBody<Bytes, Infallible>, Option<usize>);

fn chunks(data: &[u8], count: usize, delay: u64, length: Option<usize>) -> Chunks {
    let all = Vec::from_iter(data.chunks(data.len() / count).map(Bytes::copy_from_slice));
    let frames = stream::iter(all).enumerate().then(move |(index, data)| async move {
        if index > 0 && delay > 0 {
            tokio::time::sleep(ms(delay)).await;
        }
        Ok(Frame::data(data))
    });
    Chunks(StreamBody::new(frames).boxed_unsync(), length)
}

impl Body for Chunks {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        Pin::new(&mut self.0).poll_frame(cx)
    }

    fn size_hint(&self) -> SizeHint {
        self.1.map_or_else(SizeHint::new, |length| SizeHint::with_exact(length as u64))
    }
}

#[tokio::test]
async fn a_request_is_retried_and_its_response_is_whole() {
    let api = Api::script([status(503), ok().header("etag", "1").body("done")]).listen().await;
    let request = Request::put(api.at("/a")).header("x-many", "1").header("x-many", "2");
    let request = request.body(Full::new(&b"body"[..])).unwrap();
    let response = ClientService::new(ours(quick())).oneshot(request).await.unwrap();

    assert_eq!(response.extensions().get::<History>().unwrap().attempts().len(), 2);
    assert_eq!(response.headers()["etag"], "1");
    assert_eq!(response.collect().await.unwrap().to_bytes(), "done");
    let seen = &api.seen()[1];
    assert_eq!((seen.path.as_str(), &seen.body[..]), ("/a", &b"body"[..]));
    assert_eq!(seen.headers.get_all("x-many").iter().count(), 2);
    assert_eq!(seen.header("content-length"), Some("4"));
}

#[tokio::test(start_paused = true)]
async fn a_body_in_memory_is_sent_again_and_a_long_stream_is_not() {
    for (size, count, delay, states_length, attempts) in [
        (33 * MIB, 1, 0, true, 2),
        (2 * MIB, 8, 0, true, 2),
        (33 * MIB, 3, 0, true, 1),
        (2 * MIB, 8, 5, true, 1),
        (2 * MIB, 8, 0, false, 1),
        (1024, 8, 5, true, 2),
    ] {
        let (api, data) = (Api::script([status(503), ok()]), pattern(251).repeat(size / 251 + 1));
        let body = chunks(&data[..size], count, delay, states_length.then_some(size));
        let request = Request::put(&api.url).body(body).unwrap();
        ClientService::new(api.client(quick())).oneshot(request).await.unwrap();
        assert_eq!(api.count(), attempts, "{size} {count} {delay}");
        assert!(api.seen().iter().all(|seen| seen.body == data[..size]));
    }
}

#[tokio::test]
async fn a_stream_keeps_its_stated_length() {
    let (api, data) = (Api::script([ok()]).listen().await, pattern(1000));
    let request = Request::put(&api.url).body(chunks(&data, 4, 5, Some(1000))).unwrap();
    ClientService::new(ours(quick())).oneshot(request).await.unwrap();
    assert_eq!(api.headers("content-length"), ["1000"]);
    assert_eq!(api.seen()[0].body, data);
}

#[tokio::test]
async fn a_body_that_is_shorter_than_it_states_fails() {
    let api = Api::script([ok()]).listen().await;
    let request = Request::put(&api.url).body(chunks(b"short", 1, 0, Some(10))).unwrap();
    let error = ClientService::new(ours(quick())).oneshot(request).await.unwrap_err();
    assert_eq!((ErrorKind::of(&error), api.count()), (ErrorKind::RequestBody, 0));
}

#[tokio::test(start_paused = true)]
async fn a_body_that_never_comes_does_not_hang_the_call() {
    let (api, body) = (Api::script([ok()]), chunks(b"ab", 2, u32::MAX.into(), Some(2)));
    let request = Request::post(&api.url).body(body).unwrap();
    let error = ClientService::new(api.client(quick())).oneshot(request).await.unwrap_err();
    assert!(error.is_timeout());
    assert!(api.elapsed() <= secs(30));
}

#[tokio::test(start_paused = true)]
async fn a_read_with_an_empty_body_is_hedged() {
    let api = Api::script([silence(), ok()]);
    let service = ClientService::new(api.client(quick().hedge(Hedge::after(ms(50)))));
    service.oneshot(Request::get(&api.url).body(Empty::<Bytes>::new()).unwrap()).await.unwrap();
    assert_eq!(api.times(), [0, 50]);
}

#[tokio::test(start_paused = true)]
async fn options_come_from_the_request_the_client_and_the_scope() {
    let (api, handle) = (Api::script([status(503)]), HistoryHandle::new());
    let client = ClientBuilder::from_client(api.client(quick()))
        .with_init(Extension(CallOptions::new().max_attempts(2)))
        .build();
    let request = Request::post(&api.url).extension(CallOptions::new().idempotency_key("k"));
    let request = request.extension(handle.clone()).body(String::new()).unwrap();
    let backoff = reqwest_resilience::Backoff::exponential(secs(1), secs(1));
    let scope = Scope::new().options(CallOptions::new().backoff(backoff));
    scope.run(ClientService::new(client).oneshot(request)).await.unwrap();

    assert_eq!(api.headers("idempotency-key"), ["k", "k"]);
    assert_eq!(api.times(), [0, 1000]);
    assert_eq!(handle.get().unwrap().stop_reason(), StopReason::AttemptsExhausted);
}

#[tokio::test]
async fn a_relative_uri_is_an_invalid_request() {
    let request = Request::get("/orders?key=secret").body(String::new()).unwrap();
    let error = ClientService::new(plain(quick())).oneshot(request).await.unwrap_err();
    assert_eq!(ErrorKind::of(&error), ErrorKind::InvalidRequest);
    assert!(!full_text(&error).contains("secret"));
}

#[test]
fn debug_shows_no_default_header() {
    let headers = [("x-api-key".parse().unwrap(), "secret".parse().unwrap())];
    let http = http().default_headers(headers.into_iter().collect()).build().unwrap();
    let service = ClientService::new(ClientBuilder::new(http).with(Resilience::default()).build());
    assert_eq!(format!("{service:?}"), "ClientService { .. }");
}

#[tokio::test(start_paused = true)]
async fn a_path_is_sent_as_it_is_or_refused() {
    for (path, is_sent) in [
        ("/bucket/secret/../b", false),
        ("/bucket/secret/%2E%2e/b", false),
        ("/bucket/secret/.%2E", false),
        ("/bucket/./secret", false),
        ("/bucket/secret/%2e?list", false),
        ("/bucket/secret\\b", false),
        ("/bucket//.../..b/.c/%252E%252E/%5C/..%2F", true),
        ("/bucket?prefix=/../\\", true),
    ] {
        let api = Api::script([ok()]);
        let request = Request::delete(api.at(path)).body(String::new()).unwrap();
        let result = ClientService::new(api.client(quick())).oneshot(request).await;
        let sent = Vec::from_iter(api.seen().into_iter().map(|seen| seen.path));
        assert_eq!(sent, Vec::from_iter(path.split('?').take(is_sent.into())));
        if !is_sent {
            let error = result.unwrap_err();
            assert_eq!(ErrorKind::of(&error), ErrorKind::InvalidRequest);
            assert!(!full_text(&error).contains("secret"));
        }
    }
}
