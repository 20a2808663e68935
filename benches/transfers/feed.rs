//! An event stream as a model sends it: many small events, each in a chunk of its own.

use std::convert::Infallible;
use std::iter;

use bytes::Bytes;
use futures_util::{TryStreamExt, stream};
use http::Response;
use http::header::CONTENT_TYPE;
use reqwest::Body;
use reqwest_middleware::RequestBuilder;
use reqwest_resilience::Events;
use sse_core::SseStream;

pub(crate) const PATH: &str = "/events";
const EVENT_SIZE: usize = 256;

pub(crate) fn response(size: u64) -> Response<Body> {
    let event = Bytes::from(format!("data: {}\n\n", "x".repeat(EVENT_SIZE - 8)));
    let events = iter::repeat_n(event, size as usize / EVENT_SIZE).map(Ok::<_, Infallible>);
    let body = Body::wrap_stream(stream::iter(events));
    Response::builder().header(CONTENT_TYPE, "text/event-stream").body(body).unwrap()
}

pub(crate) async fn length_through_events(request: RequestBuilder) -> Option<u64> {
    length_of(Events::new(request).into_stream()).await
}

/// The same parser, straight on the response.
pub(crate) async fn length_through_parser(request: RequestBuilder) -> Option<u64> {
    length_of(SseStream::new(request.send().await.ok()?.bytes_stream())).await
}

async fn length_of(events: impl TryStreamExt) -> Option<u64> {
    events.try_fold(0, async |length, _| Ok(length + EVENT_SIZE as u64)).await.ok()
}
