//! Sending a stream more than once.
//!
//! The stream is recorded as it is sent, never collected first. A replay yields the recorded chunks
//! and then the unread part of the stream, so it is complete even if the last attempt stopped in
//! the middle.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::HeaderMap;
use http_body::{Body, Frame, SizeHint};

use crate::report::BoxError;
use crate::util::sync::Lock;

#[derive(Debug)]
pub(crate) struct Recording(Arc<Lock<Recorded>>);

#[derive(Debug)]
struct Recorded {
    /// `None` once it has ended.
    source: Option<reqwest::Body>,
    /// The source stated its length. If not, no replay does, so that each has the same framing.
    has_length: bool,
    /// Shared with what was sent, not copied.
    chunks: Vec<Bytes>,
    trailers: Option<HeaderMap>,
    /// How many more bytes may be recorded.
    room: usize,
    /// A chunk was read but not recorded, or the source failed.
    is_incomplete: bool,
    /// The number of the newest replay. Only that one may read the source, although hyper can hold
    /// an older one for a while.
    reader: u32,
}

impl Recording {
    /// `declared` is the request's `Content-Length`. A body known to be too large is not recorded.
    pub(crate) fn new(source: reqwest::Body, declared: Option<u64>, limit: usize) -> Self {
        let fits = source.size_hint().lower().max(declared.unwrap_or(0)) <= limit as u64;
        let room = if fits { limit } else { 0 };
        let shared = Recorded {
            has_length: source.size_hint().exact().is_some(),
            source: Some(source),
            chunks: Vec::new(),
            trailers: None,
            room,
            is_incomplete: false,
            reader: 0,
        };
        Self(Arc::new(Lock::new(shared)))
    }

    pub(crate) fn is_whole(&self) -> bool {
        !self.0.lock().is_incomplete
    }

    /// The body from its start, or `None` if the recording is incomplete.
    pub(crate) fn replay(&self) -> Option<reqwest::Body> {
        let mut shared = self.0.lock();
        if shared.is_incomplete {
            return None;
        }
        shared.reader += 1;
        Some(reqwest::Body::wrap(Replay {
            shared: Arc::clone(&self.0),
            reader: shared.reader,
            recorded: shared.chunks.clone().into_iter(),
            trailers: shared.trailers.clone(),
        }))
    }
}

impl Recorded {
    fn record(&mut self, frame: &Frame<Bytes>) {
        let Some(data) = frame.data_ref() else {
            self.trailers = frame.trailers_ref().cloned();
            return;
        };
        // Count at least the size of a `Bytes`, so that a stream of tiny chunks is bounded too.
        match self.room.checked_sub(data.len().max(size_of::<Bytes>())) {
            Some(room) if !self.is_incomplete => {
                self.room = room;
                self.chunks.push(data.clone());
            }
            _ => self.discard(),
        }
    }

    fn discard(&mut self) {
        self.is_incomplete = true;
        self.chunks = Vec::new();
    }
}

struct Replay {
    shared: Arc<Lock<Recorded>>,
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
        let mut shared = self.shared.lock();
        if shared.reader != self.reader {
            // Ending without an error would make a truncated body look complete to the server.
            return Poll::Ready(Some(Err("a later attempt has taken the body over".into())));
        }
        let Some(source) = &mut shared.source else {
            return Poll::Ready(None);
        };
        let frame = ready!(Pin::new(source).poll_frame(cx));
        match &frame {
            Some(Ok(frame)) => shared.record(frame),
            Some(Err(_)) => shared.discard(),
            None => shared.source = None,
        }
        Poll::Ready(frame.map(|frame| Ok(frame?)))
    }

    fn is_end_stream(&self) -> bool {
        let shared = self.shared.lock();
        let replayed = self.recorded.len() == 0 && self.trailers.is_none();
        replayed
            && shared.reader == self.reader
            && shared.source.as_ref().map_or(shared.has_length, Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        let recorded = self.recorded.as_slice().iter().map(|chunk| chunk.len() as u64).sum();
        let shared = self.shared.lock();
        let unread = match &shared.source {
            Some(source) => source.size_hint(),
            None if shared.has_length => SizeHint::with_exact(0),
            None => SizeHint::new(),
        };
        unread + SizeHint::with_exact(recorded)
    }
}
