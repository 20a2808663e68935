//! A response split into head and body, so that the body can be read ahead and given timeouts. It
//! is reassembled once, for the caller.

use std::future::poll_fn;
use std::mem;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::response::Parts;
use http_body::{Body, Frame, SizeHint};
use hyper_util::client::legacy::connect::HttpInfo;
use reqwest::{Response, ResponseBuilderExt};
use tokio::task::unconstrained;
use tokio::time::{Instant, sleep_until};
use url::Url;

use super::AttemptProgress;
use super::grace::Grace;
use super::read_ahead::is_stream;
use super::reader::{BodyReader, HeldByBody};
use crate::report::{BoxError, CallError, ErrorKind, History};
use crate::transport::{ReadAhead, Timeouts};
use crate::util::time::after;

/// The idle timeout of an event stream or the like, if the user has set neither that nor the read
/// timeout. Such a stream is quiet for as long as nothing happens.
const STREAM_IDLE_TIMEOUT: Duration = Duration::from_secs(5 * 60);

pub(crate) struct Reply {
    pub(crate) head: Parts,
    pub(crate) url: Url,
    /// What `content_length()` said.
    pub(crate) length: Option<u64>,
    body: BodyReader,
}

impl Reply {
    #[inline(always)]
    pub(crate) fn new(response: Response, timeouts: &Timeouts, may_ping: bool) -> Box<Self> {
        let (room, url) = (Box::new_uninit(), response.url().clone());
        let length = response.content_length();
        let (head, body) = http::Response::from(response).into_parts();
        // A 304 may state the length of the body that it does not have.
        let expected = length.filter(|_| !matches!(head.status.as_u16(), 204 | 304));
        let idle = timeouts.idle.unwrap_or_else(|| match length {
            None if is_stream(&head.headers) => STREAM_IDLE_TIMEOUT,
            _ => timeouts.read,
        });
        let body = BodyReader::new(body, expected, timeouts, idle, may_ping);
        Box::write(room, Self { head, url, length, body })
    }

    /// Lets the progress of a streamed `upload` reset the body's idle timeout.
    pub(crate) fn follow_upload(&mut self, upload: &Arc<AttemptProgress>) {
        self.body.upload = Some(Arc::clone(upload));
    }

    /// Whether it came over a connection, and not from a later middleware.
    pub(crate) fn has_peer(&self) -> bool {
        self.head.extensions.get::<HttpInfo>().is_some()
    }

    /// Reads the start of the body, for as long as `timeouts` allow. What is read stays in the
    /// body.
    pub(crate) fn read_ahead(
        &mut self,
        extent: ReadAhead,
        timeouts: &Timeouts,
    ) -> impl Future<Output = ()> {
        // A small body has usually arrived with the head, and then needs no timer.
        let mut timer = None;
        poll_fn(move |cx| match self.body.poll_ahead(extent.bytes, cx) {
            Poll::Ready(()) => Poll::Ready(()),
            Poll::Pending => {
                let timer = timer.get_or_insert_with(|| time_limit(extent, timeouts));
                unconstrained(timer).poll_unpin(cx)
            }
        })
    }

    pub(crate) fn has_live_body(&self) -> bool {
        self.body.live.is_some()
    }

    /// Holds the attempt's `slots` until the body ends.
    pub(crate) fn hold(&mut self, slots: Option<Box<dyn HeldByBody>>) {
        self.body.slots = slots;
        self.body.keep_slots();
    }

    pub(crate) fn release_slots(&mut self) {
        self.body.slots = None;
    }

    pub(crate) fn start_of_body(&self) -> &[u8] {
        &self.body.ahead
    }

    /// Whether reading ahead got as far as `extent`, or to the end of the body.
    pub(crate) fn has_read(&self, extent: ReadAhead) -> bool {
        (self.body.live.is_none() && self.body_failure().is_none())
            || self.body.ahead.len() >= extent.bytes
    }

    /// Whether `error_for_status` or reading the body will give an error, which quotes the URL.
    pub(crate) fn will_fail(&self) -> bool {
        self.head.status.as_u16() >= 400 || self.body_failure().is_some()
    }

    /// How the body broke while it was read ahead, if it did.
    pub(crate) fn body_failure(&self) -> Option<ErrorKind> {
        let error = self.body.last.as_deref()?.as_ref().err()?;
        Some(ErrorKind::of(error.as_ref()))
    }

    #[inline(always)]
    pub(crate) fn into_response(mut self: Box<Self>, history: History) -> Response {
        let body = match &mut self.body {
            BodyReader { ahead, last: None, live: None, .. } if self.length.is_some() => {
                mem::take(ahead).into()
            }
            _ => GuardedBody::wrap(self.body, self.length, &history),
        };
        // A response keeps its URL in a private extension, which only a builder can add.
        let mut carrier = http::Response::builder();
        if let Some(extensions) = carrier.extensions_mut() {
            mem::swap(extensions, &mut self.head.extensions);
        }
        if let Some(extensions) = carrier.url(self.url).extensions_mut() {
            mem::swap(extensions, &mut self.head.extensions);
        }
        let mut response = Response::from(http::Response::from_parts(self.head, body));
        response.extensions_mut().insert(history);
        response
    }
}

/// Completes when reading ahead must stop.
#[cold]
fn time_limit(extent: ReadAhead, timeouts: &Timeouts) -> BoxFuture<'_, ()> {
    Box::pin(async move {
        let (mut wait, grace) = (extent.time, Grace::default());
        loop {
            let now = Instant::now();
            let limit = timeouts.wait_limit(now).at;
            let due = wait.map_or(limit, |wait| after(now, wait).min(limit));
            sleep_until(due).await;
            wait = grace.extend(due.elapsed(), extent.time.unwrap_or(timeouts.read_or_default()));
            if wait.is_none() || limit <= now {
                return;
            }
        }
    })
}

/// The body as the caller gets it.
struct GuardedBody {
    reader: BodyReader,
    remaining: Option<u64>,
    history: History,
}

impl GuardedBody {
    #[inline(never)]
    fn wrap(mut reader: BodyReader, length: Option<u64>, history: &History) -> reqwest::Body {
        reader.hand_over();
        reqwest::Body::wrap(Self { reader, remaining: length, history: history.clone() })
    }
}

impl Body for GuardedBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let polled = self.reader.poll_next(cx);
        match &polled {
            Poll::Ready(Some(Ok(frame))) => {
                let read = frame.data_ref().map_or(0, Bytes::len) as u64;
                self.remaining = self.remaining.map(|remaining| remaining.saturating_sub(read));
            }
            Poll::Ready(Some(Err(error))) => CallError::explain(error.as_ref(), &self.history),
            Poll::Ready(None) | Poll::Pending => {}
        }
        polled
    }

    fn is_end_stream(&self) -> bool {
        matches!(&self.reader, BodyReader { ahead, last: None, live: None, .. } if ahead.is_empty())
    }

    fn size_hint(&self) -> SizeHint {
        self.remaining.map(SizeHint::with_exact).unwrap_or_default()
    }
}
