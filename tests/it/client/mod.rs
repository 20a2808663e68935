//! The client in its surroundings: existing code, other middleware and tower.

mod built_requests;
mod caches;
mod compatibility;
mod service;
