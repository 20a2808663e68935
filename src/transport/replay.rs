//! Sending a stream more than once.
//!
//! The stream is recorded as it is sent, never collected first. A replay is the recorded start and
//! then the unread rest, so it is whole even if the last attempt broke off in the middle.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::HeaderMap;
use http_body::{Body, Frame, SizeHint};

use crate::report::BoxError;
use crate::util::sync::Lock;

#[derive(Debug)]
pub(super) struct Recording(Arc<Lock<Tape>>);

#[derive(Debug)]
struct Tape {
    /// `None` once it has ended.
    source: Option<reqwest::Body>,
    /// Shared with what was sent, not copied.
    chunks: Vec<Bytes>,
    trailers: Option<HeaderMap>,
    room: usize,
    /// Something was read that is not on the tape, or the source failed.
    torn: bool,
    /// The newest replay, which alone may read. hyper can hold an older one for a while.
    reader: u32,
}

impl Recording {
    /// `declared` is the request's `Content-Length`. A body known to be too large is not recorded.
    pub(super) fn new(source: reqwest::Body, declared: Option<u64>, limit: usize) -> Self {
        let fits = source.size_hint().lower().max(declared.unwrap_or(0)) <= limit as u64;
        let room = if fits { limit } else { 0 };
        let tape = Tape {
            source: Some(source),
            chunks: Vec::new(),
            trailers: None,
            room,
            torn: false,
            reader: 0,
        };
        Self(Arc::new(Lock::new(tape)))
    }

    pub(super) fn is_whole(&self) -> bool {
        !self.0.lock().torn
    }

    /// The body from its start, if that can still be had.
    pub(super) fn replay(&self) -> Option<reqwest::Body> {
        let mut tape = self.0.lock();
        if tape.torn {
            return None;
        }
        tape.reader += 1;
        Some(reqwest::Body::wrap(Replay {
            tape: Arc::clone(&self.0),
            reader: tape.reader,
            recorded: tape.chunks.clone().into_iter(),
            trailers: tape.trailers.clone(),
        }))
    }
}

impl Tape {
    fn record(&mut self, frame: &Frame<Bytes>) {
        let Some(data) = frame.data_ref() else {
            self.trailers = frame.trailers_ref().cloned();
            return;
        };
        // A chunk costs at least its handle, so that a stream of single bytes is bounded too.
        match self.room.checked_sub(data.len().max(size_of::<Bytes>())) {
            Some(room) if !self.torn => {
                self.room = room;
                self.chunks.push(data.clone());
            }
            _ => self.tear(),
        }
    }

    fn tear(&mut self) {
        (self.torn, self.chunks) = (true, Vec::new());
    }
}

struct Replay {
    tape: Arc<Lock<Tape>>,
    reader: u32,
    recorded: std::vec::IntoIter<Bytes>,
    trailers: Option<HeaderMap>,
}

impl Body for Replay {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let recorded = self.recorded.next().map(Frame::data);
        if let Some(frame) = recorded.or_else(|| self.trailers.take().map(Frame::trailers)) {
            return Poll::Ready(Some(Ok(frame)));
        }
        let mut tape = self.tape.lock();
        if tape.reader != self.reader {
            // To end quietly would hand the server a short body as a whole one.
            return Poll::Ready(Some(Err("a later attempt has taken the body over".into())));
        }
        let Some(source) = &mut tape.source else {
            return Poll::Ready(None);
        };
        let frame = ready!(Pin::new(source).poll_frame(cx));
        match &frame {
            Some(Ok(frame)) => tape.record(frame),
            Some(Err(_)) => tape.tear(),
            None => tape.source = None,
        }
        Poll::Ready(frame.map(|frame| Ok(frame?)))
    }

    fn is_end_stream(&self) -> bool {
        let tape = self.tape.lock();
        let replayed = self.recorded.len() == 0 && self.trailers.is_none();
        replayed
            && tape.reader == self.reader
            && tape.source.as_ref().is_none_or(Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        let recorded = self.recorded.as_slice().iter().map(|chunk| chunk.len() as u64).sum();
        let unread =
            self.tape.lock().source.as_ref().map_or(SizeHint::with_exact(0), Body::size_hint);
        unread + SizeHint::with_exact(recorded)
    }
}
