//! The circuit breaker.

mod circuit;
mod impatience;
