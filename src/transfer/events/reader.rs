//! Reading the events of one response.
//!
//! sse-core parses them. It gets one line at a time, so that we can limit the lines that it would
//! skip, and see at which line the id changes.

use std::borrow::Cow;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, Bytes};
use reqwest::Response;
use sse_core::{SseDecoder, SseEvent};

use super::error::Cause;
use super::{Event, Id};
use crate::report::{ErrorKind, History};

/// The parser gives each event the capacity of the largest so far. Past this, it is replaced.
const MAX_KEPT_CAPACITY: usize = 64 * 1024;

pub(super) enum Item {
    Retry(Duration),
    /// An event that has no id of its own.
    WithoutId(Event),
    /// A new id, and its event if it has one.
    NewId(Option<Id>, Option<Event>),
}

pub(super) struct Reader {
    response: Response,
    decoder: SseDecoder,
    limit: NonZeroUsize,
    /// The part of the latest chunk that the parser has not seen.
    rest: Bytes,
    line_length: usize,
    id: Option<Id>,
}

impl Reader {
    pub(super) fn new(response: Response, limit: usize, id: Option<Id>) -> Self {
        let limit = NonZeroUsize::new(limit).unwrap_or(NonZeroUsize::MIN);
        let decoder = decoder(limit, id.clone());
        Self { response, decoder, limit, rest: Bytes::new(), line_length: 0, id }
    }

    /// The next item, or `None` if the body has ended between two events.
    pub(super) async fn next(&mut self) -> Result<Option<Item>, Cause> {
        loop {
            while !self.rest.is_empty() {
                if let Some(item) = self.read_line()? {
                    return Ok(Some(item));
                }
            }
            match self.response.chunk().await {
                Ok(Some(chunk)) => self.rest = chunk,
                Ok(None) if self.is_in_event() => {
                    let history = History::of(&self.response);
                    history.inspect(|history| history.note_break(ErrorKind::ConnectionLost));
                    return Err(Cause::EndedInEvent);
                }
                Ok(None) => return Ok(None),
                Err(error) => return Err(Cause::Transport(error.without_url().into())),
            }
        }
    }

    /// Parses up to the end of a line, or else of the chunk.
    fn read_line(&mut self) -> Result<Option<Item>, Cause> {
        let end = memchr::memchr2(b'\r', b'\n', &self.rest);
        let length = self.line_length.saturating_add(end.unwrap_or(self.rest.len()));
        self.line_length = if end.is_some() { 0 } else { length };
        let taken = end.map_or(self.rest.len(), |end| end + 1);
        let parsed = self.decoder.next(&mut &self.rest[..taken]);
        self.rest.advance(taken);
        let event = match parsed {
            _ if length > self.limit.get() => return Err(Cause::TooLarge(self.limit.get())),
            Some(Err(_)) => return Err(Cause::TooLarge(self.limit.get())),
            Some(Ok(SseEvent::Retry(millis))) => {
                return Ok(Some(Item::Retry(Duration::from_millis(millis.into()))));
            }
            Some(Ok(SseEvent::Message(message))) => Some(self.release_memory(Event(message))),
            None => None,
        };
        if is_same_line(self.decoder.last_event_id(), self.id.as_ref()) {
            return Ok(event.map(Item::WithoutId));
        }
        self.id = self.decoder.last_event_id().cloned();
        Ok(Some(Item::NewId(self.id.clone(), event)))
    }

    fn release_memory(&mut self, mut event: Event) -> Event {
        if event.0.data.capacity() > MAX_KEPT_CAPACITY {
            self.decoder = decoder(self.limit, event.0.last_event_id.clone());
            // An empty line keeps the new parser from looking for a byte order mark.
            self.decoder.next(&mut &b"\n"[..]);
        }
        event.0.data.shrink_to(event.0.data.len().saturating_mul(4));
        event
    }

    /// Whether the parser holds a part of an event. It has no method for that, so a clone of it is
    /// fed an empty event. That comes out empty only if no part of another was waiting.
    pub(super) fn is_in_event(&self) -> bool {
        let Some(Ok(SseEvent::Message(probe))) = self.decoder.clone().next(&mut &b"data\n\n"[..])
        else {
            return true;
        };
        let has_type = matches!(probe.event, Cow::Owned(_));
        let has_id = !is_same_line(probe.last_event_id.as_ref(), self.id.as_ref());
        has_type || has_id || !probe.data.is_empty()
    }
}

fn decoder(limit: NonZeroUsize, id: Option<Id>) -> SseDecoder {
    let mut decoder = SseDecoder::with_limit(limit);
    decoder.reconnect_with_id(id);
    decoder
}

/// Whether both come from the same `id` line. Equal text is not enough.
fn is_same_line(a: Option<&Id>, b: Option<&Id>) -> bool {
    a.map(Arc::as_ptr) == b.map(Arc::as_ptr)
}
