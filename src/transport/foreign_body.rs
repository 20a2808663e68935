//! Making a `reqwest::Body` from another library's body.
//!
//! To reqwest a wrapped body is a stream, even if all of it is in memory, as most SDKs' bodies are.
//! A stream cannot be hedged, signed or redirected, and only a short one can be sent again. So the
//! chunks that are ready are taken out first, and if that is all of them, nothing is wrapped.

use std::collections::VecDeque;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use bytes::{Buf, Bytes};
use http_body::{Body, Frame, SizeHint};
use http_body_util::BodyExt;
use http_body_util::combinators::UnsyncBoxBody;

use crate::report::BoxError;
use crate::util::sync::Lock;

/// The most bytes that are copied to join a body's chunks.
const JOIN_LIMIT: u64 = 32 * 1024 * 1024;

type NextFrame = Option<Result<Frame<Bytes>, BoxError>>;

/// Gives `None` for an empty body. It never waits, since the call's deadline has not begun.
pub(crate) fn convert_body<B>(body: B) -> Option<reqwest::Body>
where
    B: Body<Error: Into<BoxError>> + Send + 'static,
{
    if body.is_end_stream() {
        return None;
    }
    // `map_frame` hides the length.
    let length = body.size_hint().exact();
    let to_bytes = |mut data: B::Data| data.copy_to_bytes(data.remaining());
    let mut body = BoxedBody::new(body.map_frame(move |frame| frame.map_data(to_bytes)), length);
    match length.and_then(|length| body.take_whole(length)) {
        Some(whole) => (!whole.is_empty()).then(|| whole.into()),
        None => Some(reqwest::Body::wrap(body)),
    }
}

/// A body that reqwest can wrap, and that may state a length.
pub(crate) struct BoxedBody {
    /// What `take_whole` has read.
    taken: VecDeque<NextFrame>,
    /// The lock makes it `Sync`, which reqwest asks for.
    rest: Lock<UnsyncBoxBody<Bytes, BoxError>>,
    /// The bytes that are still to be sent, if the body has stated its length.
    left: Option<u64>,
}

impl BoxedBody {
    pub(crate) fn new<B>(body: B, length: Option<u64>) -> Self
    where
        B: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    {
        let rest = Lock::new(body.map_err(Into::into).boxed_unsync());
        Self { taken: VecDeque::new(), rest, left: length }
    }

    /// All the data, if it is ready and has the stated `length`, and no trailers follow.
    fn take_whole(&mut self, length: u64) -> Option<Bytes> {
        let mut chunks = Vec::new();
        let mut total = 0;
        let mut cx = Context::from_waker(Waker::noop());
        let last = loop {
            match Pin::new(&mut *self.rest.lock()).poll_frame(&mut cx) {
                Poll::Ready(Some(Ok(frame))) if frame.is_data() => {
                    total += data_length(&frame);
                    chunks.extend(frame.into_data());
                    if total > length || (total < length && length > JOIN_LIMIT) {
                        // Leave the rest unread, as if it were not ready.
                        break Poll::Pending;
                    }
                }
                last => break last,
            }
        };
        if matches!(last, Poll::Ready(None)) && total == length {
            return if chunks.len() == 1 { chunks.pop() } else { Some(chunks.concat().into()) };
        }
        self.taken.extend(chunks.into_iter().map(|data| Some(Ok(Frame::data(data)))));
        if let Poll::Ready(last) = last {
            self.taken.push_back(last);
        }
        None
    }
}

impl Body for BoxedBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<NextFrame> {
        let polled = match self.taken.pop_front() {
            Some(frame) => Poll::Ready(frame),
            None => Pin::new(&mut *self.rest.lock()).poll_frame(cx),
        };
        if let (Poll::Ready(Some(Ok(frame))), Some(left)) = (&polled, &mut self.left) {
            *left = left.saturating_sub(data_length(frame));
        }
        polled
    }

    fn is_end_stream(&self) -> bool {
        self.taken.is_empty() && self.rest.lock().is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.left.map_or_else(SizeHint::new, SizeHint::with_exact)
    }
}

fn data_length(frame: &Frame<Bytes>) -> u64 {
    frame.data_ref().map_or(0, Bytes::len) as u64
}
