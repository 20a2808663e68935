//! Helpers that make several calls through a client: whole operations, retries after a conflict,
//! downloads and event streams.

pub(crate) mod conflict;
pub(crate) mod download;
#[cfg(feature = "sse")]
pub(crate) mod events;
pub(crate) mod operation;
