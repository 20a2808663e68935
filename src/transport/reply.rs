//! A response split into head and body, so that the body can be read ahead and given timeouts. It
//! is reassembled once, for the caller.

use std::future::poll_fn;
use std::mem;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::response::Parts;
use hyper_util::client::legacy::connect::HttpInfo;
use reqwest::{Response, ResponseBuilderExt};
use tokio::task::unconstrained;
use tokio::time::{Instant, sleep_until};
use url::Url;

use super::grace::Grace;
use super::guarded_body::GuardedBody;
use super::media_type::{Framing, PartCounter, is_stream};
use super::reader::{BodyReader, HeldByBody};
use super::{AttemptProgress, ReadAhead, Timeouts};
use crate::report::{BodyEnd, ErrorKind, History};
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
    guard: Option<(Arc<BodyEnd>, Box<dyn Send + Sync>)>,
}

impl Reply {
    #[inline(always)]
    pub(crate) fn new(response: Response, timeouts: &Timeouts, may_ping: bool) -> Box<Self> {
        // With the room allocated first, the large value is built in place and not copied.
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
        Box::write(room, Self { head, url, length, body, guard: None })
    }

    /// Lets the progress of a streamed upload reset the body's idle timeout.
    pub(crate) fn follow_upload(&mut self, upload: &Arc<AttemptProgress>) {
        self.body.upload = Some(Arc::clone(upload));
    }

    /// Whether it came over a connection, and not from a later middleware.
    pub(crate) fn has_peer(&self) -> bool {
        self.head.extensions.get::<HttpInfo>().is_some()
    }

    /// Reads the start of the body, for as long as the timeouts allow. The caller still gets it all.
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

    /// Reads on until the body has more than `seen` whole parts, as far as `extent` allows. Returns
    /// false if the time ran out or the body broke.
    pub(crate) async fn read_part(
        &mut self,
        parts: &mut PartCounter,
        seen: usize,
        extent: ReadAhead,
        timeouts: &Timeouts,
    ) -> bool {
        let framing = Framing::of(&self.head.headers);
        let mut timer = unconstrained(time_limit(extent, timeouts));
        poll_fn(|cx| {
            while parts.count(framing, &self.body.ahead) <= seen && self.can_read_more(extent.bytes)
            {
                if self.body.poll_ahead(self.body.ahead.len() + 1, cx).is_pending() {
                    return timer.poll_unpin(cx).map(|()| false);
                }
            }
            Poll::Ready(self.body_failure().is_none())
        })
        .await
    }

    /// Whether the body goes on, and less than `limit` bytes of it have been read.
    pub(crate) fn can_read_more(&self, limit: usize) -> bool {
        self.body.live.is_some() && self.body.last.is_none() && self.body.ahead.len() < limit
    }

    /// Whether all of the body has been read ahead.
    pub(crate) fn is_whole(&self) -> bool {
        self.body.last.as_deref().map_or(self.body.live.is_none(), Result::is_ok)
    }

    pub(crate) fn has_live_body(&self) -> bool {
        self.body.live.is_some()
    }

    /// Holds the attempt's `slots` until the body ends.
    pub(crate) fn hold(&mut self, slots: Option<Box<dyn HeldByBody>>) {
        self.body.slots = slots;
        self.body.keep_slots();
    }

    /// Keeps `guard` until the body breaks or is dropped. A break is first written to `end`.
    pub(crate) fn guard(&mut self, end: Arc<BodyEnd>, guard: Box<dyn Send + Sync>) {
        self.guard = Some((end, guard));
    }

    pub(crate) fn body_end(&self) -> Option<&Arc<BodyEnd>> {
        Some(&self.guard.as_ref()?.0)
    }

    pub(crate) fn release_slots(&mut self) {
        self.body.slots = None;
    }

    pub(crate) fn start_of_body(&self) -> &[u8] {
        &self.body.ahead
    }

    /// Whether reading ahead got as far as `extent`, or to the end of the body.
    pub(crate) fn has_read(&self, extent: ReadAhead) -> bool {
        self.is_whole() || self.body.ahead.len() >= extent.bytes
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
            _ => {
                let guard = self.guard.map(|(_, guard)| guard);
                GuardedBody::wrap(self.body, self.length, &history, guard)
            }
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
