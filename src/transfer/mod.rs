//! Helpers that make several calls through a client: resumed downloads, and retries after a
//! conflict.

pub(crate) mod conflict;
pub(crate) mod download;
