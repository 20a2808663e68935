//! Where messages go, and the queues that they wait in.

use std::borrow::Cow;
use std::sync::Arc;

use bytes::Bytes;

use crate::outbox::error::Error;
use crate::outbox::store::db::{Arg, Row};

/// The queue of a message that names none. It is stored as null, as the first release does.
pub(in crate::outbox) const DEFAULT_QUEUE: &str = "default";
pub(in crate::outbox) const QUEUE_RULE: &str = "must have 1 to 64 bytes, and no control character";

/// The index of due messages holds this much of an origin. No real host name is so long.
const INDEXED_ORIGIN: usize = 512;

pub(in crate::outbox) fn is_queue_name(name: &str) -> bool {
    (1..=64).contains(&name.len()) && !name.contains(char::is_control)
}

/// An origin and a partition: what is healthy or not as a whole.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(in crate::outbox) struct Destination {
    /// Bytes, so that even a damaged value can be read and then used in a query.
    pub(in crate::outbox) origin: Bytes,
    /// Empty if the message names none.
    pub(in crate::outbox) partition: Arc<str>,
}

impl Destination {
    pub(in crate::outbox) fn new(origin: &[u8], partition: &str) -> Self {
        let origin = Bytes::copy_from_slice(&origin[..origin.len().min(INDEXED_ORIGIN)]);
        Self { origin, partition: partition.into() }
    }

    pub(in crate::outbox) fn read(row: &Row) -> Result<Self, Error> {
        let partition = row.optional::<String>("partition_name")?.unwrap_or_default();
        Ok(Self::new(&row.get::<Bytes>("lane")?, &partition))
    }

    pub(in crate::outbox) fn origin(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(&self.origin)
    }

    pub(in crate::outbox) fn args(&self) -> [Arg; 2] {
        [self.origin.clone().into(), (&*self.partition).into()]
    }
}

/// The messages of one queue for one destination: what a claim takes from.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(in crate::outbox) struct Backlog {
    pub(in crate::outbox) queue: Arc<str>,
    pub(in crate::outbox) destination: Destination,
}

impl Backlog {
    pub(in crate::outbox) const COLUMNS: &str = "queue, lane, partition_name";

    pub(in crate::outbox) fn read(row: &Row) -> Result<Self, Error> {
        let queue = row.optional::<String>("queue")?;
        let queue = queue.as_deref().unwrap_or(DEFAULT_QUEUE).into();
        Ok(Self { queue, destination: Destination::read(row)? })
    }

    /// The values of `w_queue`, `w_origin` and `w_partition`, as statements call them.
    pub(in crate::outbox) fn args(&self) -> [Arg; 3] {
        let [origin, partition] = self.destination.args();
        [(&*self.queue).into(), origin, partition]
    }
}
