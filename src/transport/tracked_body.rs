//! A request body that reports to its attempt when hyper accesses it.
//!
//! Wrapping a body has side effects, since a wrapped body cannot be cloned. reqwest then neither
//! resends it after a refused stream, nor follows a 307 or a 308 with it. And a later middleware
//! can neither clone the request nor read the body to sign it.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};

use super::progress::CURRENT_ATTEMPT;
use super::{AttemptProgress, Sign, in_memory};

/// hyper would take one huge frame at once and show no more progress, so frames are split to this
/// size.
const MAX_FRAME: usize = 256 * 1024;

/// How a body in memory is wrapped. Wrapping stops reqwest from cloning a body. A stream cannot be
/// cloned anyway, so it is always wrapped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Wrapping {
    None,
    /// For an empty body. reqwest still follows redirects with it, since it needs no copy.
    Tracked,
    /// reqwest follows no redirect that keeps the body, even if that is empty.
    Sealed,
}

impl Wrapping {
    /// Wraps the body, or else returns its length.
    #[inline]
    pub(crate) fn apply(
        self,
        body: &mut Option<reqwest::Body>,
        progress: &Arc<AttemptProgress>,
    ) -> Option<usize> {
        if let (Self::None, Some(bytes)) = (self, in_memory(body.as_ref())) {
            return Some(bytes.len());
        }
        *body = Some(reqwest::Body::wrap(TrackedBody {
            inner: body.take().unwrap_or_default(),
            rest: Bytes::new(),
            is_sealed: self == Self::Sealed,
            progress: Arc::clone(progress),
        }));
        None
    }
}

struct TrackedBody {
    inner: reqwest::Body,
    /// The remainder of a frame that was split.
    rest: Bytes,
    is_sealed: bool,
    progress: Arc<AttemptProgress>,
}

impl Body for TrackedBody {
    type Data = Bytes;
    type Error = reqwest::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<reqwest::Result<Frame<Bytes>>>> {
        self.progress.body_polled();
        if self.rest.is_empty() {
            let Poll::Ready(frame) = Pin::new(&mut self.inner).poll_frame(cx) else {
                self.progress.body_pending();
                return Poll::Pending;
            };
            match frame.map(|frame| frame.map(Frame::into_data)) {
                Some(Ok(Ok(data))) => self.rest = data,
                Some(Ok(Err(trailers))) => {
                    self.progress.body_touched(0);
                    return Poll::Ready(Some(Ok(trailers)));
                }
                Some(Err(error)) => {
                    self.progress.body_failed();
                    return Poll::Ready(Some(Err(error)));
                }
                None => {
                    self.progress.body_touched(0);
                    return Poll::Ready(None);
                }
            }
        }
        let length = self.rest.len().min(MAX_FRAME);
        self.progress.body_touched(length);
        Poll::Ready(Some(Ok(Frame::data(self.rest.split_to(length)))))
    }

    /// hyper asks this before it writes the head, over HTTP/1 and HTTP/2 alike.
    fn is_end_stream(&self) -> bool {
        let is_empty = self.rest.is_empty() && self.inner.is_end_stream();
        self.progress.body_end_checked(is_empty);
        is_empty
    }

    /// This is not progress: the redirect layer calls it in the caller's task, before there is a
    /// connection. hyper calls it again in the connection's task, to write the length.
    fn size_hint(&self) -> SizeHint {
        let hint = self.inner.size_hint() + SizeHint::with_exact(self.rest.len() as u64);
        let is_own = CURRENT_ATTEMPT.try_with(|attempt| Arc::ptr_eq(attempt, &self.progress));
        if matches!(is_own, Ok(true)) {
            self.progress.signs.note(Sign::InSight);
        }
        // reqwest would follow a 307 or a 308 with a body that it knows to be empty.
        let hides_length = self.is_sealed && is_own.is_ok() && hint.exact() == Some(0);
        if hides_length { SizeHint::new() } else { hint }
    }
}

impl Drop for TrackedBody {
    fn drop(&mut self) {
        self.progress.body_dropped();
    }
}
