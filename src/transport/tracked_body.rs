//! A request body that reports to its attempt when hyper accesses it.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};

use super::AttemptProgress;

/// hyper would take one huge frame at once and show no more progress, so frames are split to this
/// size.
const MAX_FRAME: usize = 256 * 1024;

pub(super) struct TrackedBody {
    inner: reqwest::Body,
    /// The remainder of a frame that was split.
    rest: Bytes,
    progress: Arc<AttemptProgress>,
}

impl TrackedBody {
    #[inline]
    pub(super) fn wrap(inner: reqwest::Body, progress: &Arc<AttemptProgress>) -> reqwest::Body {
        reqwest::Body::wrap(Self { inner, rest: Bytes::new(), progress: Arc::clone(progress) })
    }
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
            match ready!(Pin::new(&mut self.inner).poll_frame(cx))
                .map(|frame| frame.map(Frame::into_data))
            {
                Some(Ok(Ok(data))) => self.rest = data,
                Some(Ok(Err(trailers))) => return Poll::Ready(Some(Ok(trailers))),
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
        if !self.progress.has_connected() {
            self.progress.body_touched(0);
        }
        self.rest.is_empty() && self.inner.is_end_stream()
    }

    /// This is not progress: the redirect layer calls it before there is a connection.
    fn size_hint(&self) -> SizeHint {
        self.inner.size_hint() + SizeHint::with_exact(self.rest.len() as u64)
    }
}

impl Drop for TrackedBody {
    fn drop(&mut self) {
        self.progress.body_dropped();
    }
}
