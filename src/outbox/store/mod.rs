//! The outbox's SQL, written once for both databases.
//!
//! ```text
//! insert ─▶ new ─┬─ claim ─▶ processing ─ report ─▶ success or failed
//!                │               │
//!              retry ◀───────────┘ report, or the lease expires
//! ```
//!
//! A message can be claimed only while it has a `due_at`. Claims read an index of only those rows,
//! by *destination*: the origin that the message goes to. So a claim is not slowed by finished
//! messages, by ordered ones that wait for their turn, or by the backlog of another API.
//!
//! The stored format has its own names for three things. The column `lane` is the destination, the
//! column `line` is the ordering key, and the table `resilience_outbox_bells` holds the wake-ups.

pub(super) mod claim;
pub(super) mod db;
pub(super) mod insert;
mod inspect;
pub(super) mod lease;
pub(super) mod ordering;
mod repair;
pub(super) mod report;
pub(super) mod schema;

use bytes::Bytes;
use url::Url;

use self::db::Row;
use super::error::Error;
use crate::Repeat;
use crate::util::origin;

/// The origin that a message goes to. It is stored as bytes, so that even a damaged value can be
/// read and then used in a query.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Destination(pub(super) Bytes);

impl Destination {
    pub(super) fn of(url: &Url) -> Self {
        Self(origin::of(url).into_owned().into())
    }

    pub(super) fn read(row: &Row) -> Result<Self, Error> {
        row.get("lane").map(Self)
    }
}

fn repeat_from_name(name: Bytes) -> Option<Repeat> {
    Repeat::ALL.into_iter().find(|repeat| repeat.as_str() == name)
}
