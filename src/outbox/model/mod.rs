//! What the outbox stores, as Rust types.

pub(super) mod message;
pub(super) mod record;
pub(super) mod request;
pub(super) mod status;
