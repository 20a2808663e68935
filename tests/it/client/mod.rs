//! The client in its surroundings: existing code, other middleware and tower.

#[cfg(feature = "astral")]
mod astral;
mod built_requests;
mod caches;
mod compatibility;
mod service;
