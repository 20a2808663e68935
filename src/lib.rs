//! One reqwest middleware for flaky APIs.

mod auth;
mod builder;
mod call;
mod conflict;
mod download;
mod hook;
mod jitter;
mod middleware;
mod options;
mod origin;
mod partition;
mod policy;
mod report;
mod request_ext;
mod scope;
mod settings;
#[cfg(test)]
mod simulation;
mod sync;
mod telemetry;
mod time;
mod transport;

pub use auth::{Auth, RefreshContext, RefreshReason, Token, TokenRefresher};
pub use builder::ResilienceBuilder;
pub use conflict::ConflictRetry;
pub use download::{Download, DownloadError, Progress};
pub use middleware::Resilience;
pub use options::CallOptions;
pub use policy::backoff::Backoff;
pub use policy::breaker::{CircuitBreaker, CircuitChange, CircuitState};
pub use policy::budget::RetryBudget;
pub use policy::classify::{Outcome, Verdict};
pub use policy::hedge::Hedge;
pub use policy::rate_limit::RateLimit;
pub use policy::resend::Repeat;
pub use report::{
    Attempt, BoxError, CallError, ConfigError, ErrorKind, History, HistoryHandle, StopReason,
};
pub use request_ext::RequestBuilderExt;
pub use scope::Scope;
#[cfg(feature = "server")]
pub use scope::{ScopeLayer, ScopeService};
pub use transport::Upload;
