use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use url::Url;

use crate::auth::NoToken;
use crate::report::{CallError, ConfigError, ErrorKind, StopReason, Timeout};
use crate::transport::{NoBody, timeout_error};

/// Why a call goes no further.
pub(super) enum Stop {
    /// By the retry rules, after an attempt.
    Rules(StopReason),
    BadOptions(Box<ConfigError>),
    Deadline(Timeout),
    CircuitOpen(Duration),
    RateLimited(Duration),
    NoToken(NoToken),
    NoBody(NoBody),
}

impl Stop {
    pub(super) fn stop_reason(&self) -> StopReason {
        match self {
            Self::Rules(reason) => *reason,
            Self::BadOptions(_) => StopReason::Permanent,
            Self::Deadline(_) => StopReason::Deadline,
            Self::CircuitOpen(_) => StopReason::CircuitOpen,
            Self::RateLimited(_) => StopReason::RateLimited,
            Self::NoToken(_) => StopReason::NoToken,
            Self::NoBody(_) => StopReason::BodyNotReplayable,
        }
    }

    pub(super) fn retry_after(&self) -> Option<Duration> {
        match self {
            Self::CircuitOpen(wait) | Self::RateLimited(wait) => Some(*wait),
            Self::NoToken(no_token) => no_token.retry_after,
            _ => None,
        }
    }

    /// The error of a call that ended so before any attempt.
    pub(super) fn error(&self, url: &Url) -> reqwest_middleware::Error {
        let kind = match self {
            Self::Deadline(timeout) => return timeout_error(*timeout, url),
            Self::BadOptions(error) => {
                return reqwest_middleware::Error::middleware(CallError::options(*error.clone()));
            }
            Self::CircuitOpen(_) => ErrorKind::CircuitOpen,
            Self::RateLimited(_) => ErrorKind::RateLimited,
            Self::NoToken(_) => ErrorKind::NoToken,
            Self::NoBody(_) => ErrorKind::RequestBody,
            Self::Rules(_) => ErrorKind::Other,
        };
        reqwest_middleware::Error::middleware(CallError::refused(kind, self.retry_after()))
    }

    pub(super) fn into_cause(self) -> Option<Arc<dyn Error + Send + Sync>> {
        match self {
            Self::NoToken(no_token) => Some(no_token.cause),
            Self::NoBody(NoBody::FactoryFailed(error)) => Some(error.into()),
            _ => None,
        }
    }
}
