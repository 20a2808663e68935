//! The circuit breaker.

pub(crate) mod circuit;
pub(crate) mod settings;
