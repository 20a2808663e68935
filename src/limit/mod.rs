//! The rate limiter.

pub(crate) mod adaptive;
pub(crate) mod limiter;
pub(crate) mod pacer;
pub(crate) mod quota;
pub(crate) mod settings;
