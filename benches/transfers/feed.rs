//! An event stream as a model sends it: many small events, each in a chunk of its own.

use std::convert::Infallible;
use std::future::ready;
use std::iter;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use http::Response;
use http::header::CONTENT_TYPE;
use reqwest::Body;
use reqwest_middleware::RequestBuilder;
use reqwest_resilience::Events;
use serde::{Deserialize, Serialize};
use sse_core::SseStream;

const EVENT_SIZE: usize = 256;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum Feed {
    /// The server writes each event to its socket alone, as soon as it can.
    Live,
    /// The server writes many chunks at once, so only the client's work limits the rate.
    Backlog,
}

impl Feed {
    pub(crate) fn path(self) -> &'static str {
        match self {
            Self::Live => "/live",
            Self::Backlog => "/backlog",
        }
    }

    pub(crate) fn at(path: &str) -> Option<Self> {
        [Self::Live, Self::Backlog].into_iter().find(|feed| feed.path() == path)
    }

    pub(crate) fn response(self, size: u64) -> Response<Body> {
        let event = Bytes::from(format!("data: {}\n\n", "x".repeat(EVENT_SIZE - 8)));
        let events = stream::iter(iter::repeat_n(event, size as usize / EVENT_SIZE));
        let body = Body::wrap_stream(events.then(move |event| async move {
            if let Self::Live = self {
                tokio::task::yield_now().await;
            }
            Ok::<_, Infallible>(event)
        }));
        Response::builder().header(CONTENT_TYPE, "text/event-stream").body(body).unwrap()
    }
}

pub(crate) async fn length_through_events(request: RequestBuilder) -> Option<u64> {
    length_of(Events::new(request).into_stream()).await
}

/// The same parser, straight on the response.
pub(crate) async fn length_through_parser(request: RequestBuilder) -> Option<u64> {
    length_of(SseStream::new(request.send().await.ok()?.bytes_stream())).await
}

async fn length_of(events: impl TryStreamExt) -> Option<u64> {
    events.try_fold(0, |length, _| ready(Ok(length + EVENT_SIZE as u64))).await.ok()
}
