//! What the outbox stores, as Rust types.

mod call_options;
pub(super) mod destination;
pub(super) mod filter;
pub(super) mod health;
pub(super) mod message;
pub(super) mod record;
pub(super) mod request;
pub(super) mod status;
pub(super) mod try_log;
