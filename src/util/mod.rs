//! Small helpers that belong to no one mechanism.

pub(crate) mod headers;
pub(crate) mod hook;
pub(crate) mod jitter;
pub(crate) mod origin;
pub(crate) mod poll_watch;
pub(crate) mod secrets;
pub(crate) mod sync;
#[cfg(test)]
pub(crate) mod testing;
pub(crate) mod text;
pub(crate) mod time;
