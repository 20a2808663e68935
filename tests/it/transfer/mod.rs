//! Downloads and conflicts.

mod conflicts;
mod download_cases;
mod downloads;
#[cfg(feature = "sse")]
mod events;
mod operations;
mod polling;
