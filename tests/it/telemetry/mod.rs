//! The history, logs and metrics.

#[cfg(feature = "metrics")]
mod metrics;
mod reports;
mod secrets;
