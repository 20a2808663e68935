//! Settings for all calls inside a future.

mod ambient;
#[cfg(feature = "server")]
mod tiers;
