//! Where messages go, and the queues that they wait in.

use std::borrow::Cow;
use std::sync::Arc;

use bytes::Bytes;

/// The queue of a message that names none. It is stored as null.
pub(crate) const DEFAULT_QUEUE: &str = "default";
pub(crate) const QUEUE_RULE: &str = "must have 1 to 64 bytes, and no control character";

/// The index of due messages holds this many bytes of an origin. No real host name is so long.
const INDEXED_ORIGIN: usize = 512;

pub(crate) fn is_queue_name(name: &str) -> bool {
    (1..=64).contains(&name.len()) && !name.contains(char::is_control)
}

/// An origin and a partition. The outbox tracks the health of each such pair.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Destination {
    /// It is bytes, so that even a damaged value can be read and then used in a query.
    pub(crate) origin: Bytes,
    /// Empty if the message names none.
    pub(crate) partition: Arc<str>,
}

impl Destination {
    pub(crate) fn new(origin: &[u8], partition: &str) -> Self {
        let origin = Bytes::copy_from_slice(&origin[..origin.len().min(INDEXED_ORIGIN)]);
        Self { origin, partition: partition.into() }
    }

    pub(crate) fn origin(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(&self.origin)
    }
}

/// The messages of one queue for one destination. A worker claims from each backlog in turn.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Backlog {
    pub(crate) queue: Arc<str>,
    pub(crate) destination: Destination,
}
