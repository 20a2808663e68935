//! A response's body as the caller gets it. It reports how it ends.

use std::pin::Pin;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};

use super::reader::BodyReader;
use crate::report::{BoxError, CallError, ErrorKind, History};

pub(super) struct GuardedBody {
    reader: BodyReader,
    length: Option<u64>,
    delivered: u64,
    history: History,
    /// Dropped at a break, or else with the body. It outlasts the last byte, since a parser may yet
    /// find that the body ended too early.
    guard: Option<Box<dyn Send + Sync>>,
}

impl GuardedBody {
    #[inline(never)]
    pub(super) fn wrap(
        mut reader: BodyReader,
        length: Option<u64>,
        history: &History,
        guard: Option<Box<dyn Send + Sync>>,
    ) -> reqwest::Body {
        reader.hand_over();
        reqwest::Body::wrap(Self { reader, length, delivered: 0, history: history.clone(), guard })
    }

    /// Records the break, and gives `error` the history.
    #[cold]
    fn broke(&mut self, mut error: BoxError) -> BoxError {
        let kind = match &self.reader.upload {
            Some(upload) if upload.upload_failed() => ErrorKind::RequestBody,
            _ => ErrorKind::of(error.as_ref()),
        };
        self.history.note_break(kind);
        if CallError::find(error.as_ref()).is_none() {
            // A timeout here is reqwest's own, which may cut a moving body. So it blames no server.
            self.history.body_end.as_ref().inspect(|end| end.is_impatient.store(true, Relaxed));
            let text = format!("the response body broke after {} bytes", self.delivered);
            error = CallError::caused(kind, text, error).into();
        }
        self.guard = None;
        CallError::explain(error.as_ref(), self.history.up_to_date());
        error
    }
}

impl Body for GuardedBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let item = ready!(self.reader.poll_next(cx));
        let item = item.map(|item| item.map_err(|error| self.broke(error)));
        if let Some(Ok(frame)) = &item {
            self.delivered += frame.data_ref().map_or(0, Bytes::len) as u64;
        }
        Poll::Ready(item)
    }

    fn is_end_stream(&self) -> bool {
        matches!(&self.reader, BodyReader { ahead, last: None, live: None, .. } if ahead.is_empty())
    }

    fn size_hint(&self) -> SizeHint {
        let remaining = self.length.map(|length| length.saturating_sub(self.delivered));
        remaining.map(SizeHint::with_exact).unwrap_or_default()
    }
}
