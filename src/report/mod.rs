//! What the caller is told: errors, and the history of a call.

mod assessment;
mod circuit;
mod config;
mod endpoint;
mod error;
mod failed;
mod history;
mod kind;
mod not_sent;
mod refusal;
mod stop;

pub(crate) use assessment::{Assessment, Class, Effect, ServerState};
pub use circuit::CircuitState;
pub use config::ConfigError;
pub(crate) use config::{Validate, require, require_above_zero, require_origins};
pub(crate) use endpoint::EndpointName;
pub use error::CallError;
pub(crate) use error::{Timeout, chain, find};
pub use failed::FailedAttempt;
pub(crate) use failed::OnRetry;
pub(crate) use history::BodyEnd;
pub use history::{Attempt, History, HistoryHandle};
pub use kind::ErrorKind;
pub use not_sent::NotSent;
pub(crate) use refusal::{Cause, Explanation, LimitKind, Refusal};
pub use stop::StopReason;

/// Any error of yours, as a [`TokenRefresher`](crate::TokenRefresher) or a body factory returns it.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;
