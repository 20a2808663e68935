//! Where a feed is, and whether a new connection goes on from exactly there.
//!
//! An event is dropped only if it is the first of a connection and a copy of the last event. Any
//! other old id is a gap. Its event is still delivered, since the server may count from 1 again.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::mem;

use http::HeaderValue;

use super::{Event, Id};

/// How many ids are remembered: the very first, and the latest ones. If ids are not numbers and the
/// server goes back further, the gap shows only when the last id comes again.
const MAX_IDS: usize = 1024;

pub(super) enum Arrival {
    New,
    Copy,
    WentBack,
}

#[derive(Default)]
pub(super) struct Position {
    pub(super) id: Option<Id>,
    /// An event was delivered after the last id.
    pub(super) is_past_id: bool,
    /// The server has given two events the same id, so an id does not say which of them came last.
    shares_ids: bool,
    /// The id after which this connection should start. If it comes again, the server went back.
    pub(super) resumed_at: Option<Id>,
    /// This connection has given no id yet.
    is_resuming: bool,
    hasher: RandomState,
    seen_ids: VecDeque<u64>,
    last_event_hash: Option<u64>,
}

impl Position {
    pub(super) fn at(header: Option<&HeaderValue>) -> Self {
        let header = header.filter(|id| !id.is_empty());
        let id = header.map(|id| Id::from(String::from_utf8_lossy(id.as_bytes())));
        Self { resumed_at: id.clone(), id, ..Self::default() }
    }

    /// The id as a header, unless the server would get other bytes than it sent.
    pub(super) fn header(&self) -> Option<HeaderValue> {
        let id = self.id.as_deref()?;
        let is_intact = id.trim_ascii() == id && !id.contains(char::REPLACEMENT_CHARACTER);
        HeaderValue::from_bytes(id.as_bytes()).ok().filter(|_| is_intact)
    }

    /// Notes a new connection, and tells whether `Last-Event-ID` gave the exact place.
    pub(super) fn resume(&mut self) -> bool {
        (self.resumed_at, self.is_resuming) = (self.id.clone(), true);
        self.header().is_some() && !self.is_past_id && !self.shares_ids
    }

    pub(super) fn move_to(&mut self, id: Option<Id>, event: Option<&Event>) -> Arrival {
        if event.is_none() && id == self.id {
            return Arrival::New;
        }
        let hash = |event: &Event| self.hasher.hash_one((&id, event.event_type(), event.data()));
        let (event_hash, id_hash) = (event.map(hash), self.hasher.hash_one(&id));
        let is_first = mem::take(&mut self.is_resuming) && id.is_some();
        if is_first && event.is_some() && event_hash == self.last_event_hash {
            return Arrival::Copy;
        }
        let is_old = id == self.resumed_at || (is_first && self.has_seen(&id, id_hash));
        let follows_event = self.last_event_hash.is_some() && id.is_some() && id == self.id;
        self.shares_ids |= follows_event && !is_first;
        if self.seen_ids.len() == MAX_IDS {
            self.seen_ids.remove(1);
        }
        self.seen_ids.push_back(id_hash);
        (self.id, self.is_past_id, self.last_event_hash) = (id, false, event_hash);
        // One gap is enough for a connection.
        match self.resumed_at.take_if(|_| is_old) {
            Some(_) => Arrival::WentBack,
            None => Arrival::New,
        }
    }

    /// Once ids have been forgotten, a number below the last one counts as seen.
    fn has_seen(&self, id: &Option<Id>, hash: u64) -> bool {
        let number = |id: &Option<Id>| id.as_deref()?.parse::<u128>().ok();
        let is_lower = number(id).zip(number(&self.id)).is_some_and(|(new, last)| new < last);
        self.seen_ids.contains(&hash) || (is_lower && self.seen_ids.len() == MAX_IDS)
    }
}
