//! The reasons for which a call ends.

use std::fmt;

/// Why a call made no further attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum StopReason {
    /// The response was not a failure.
    Success,
    /// Trying again cannot help, as with a 404 or an untrusted certificate.
    Permanent,
    /// The response was 401, and a fresh token did not help or there is no [`Auth`](crate::Auth).
    Unauthorized,
    /// Another attempt might help, but [`Repeat`](crate::Repeat) does not allow one.
    UnsafeToResend,
    /// The request's body cannot be sent again: it is a stream over the replay limit without a body
    /// factory, or the factory failed.
    BodyNotReplayable,
    /// The call used all its attempts, or all its retries of a 500 or of an answer that is not HTTP.
    AttemptsExhausted,
    /// The status was transient, but the server said not to retry, as with `x-should-retry: false`.
    ServerDeclined,
    /// The server asked for a wait that is longer than `max_retry_after`.
    /// [`History::retry_after`](crate::History::retry_after) has it.
    RetryAfterTooLong,
    /// The deadline passed, or the next wait would have left an attempt no time to finish.
    Deadline,
    /// Too many retries have failed lately; see [`RetryBudget`](crate::RetryBudget).
    BudgetSpent,
    /// The circuit breaker is open, or the kill switch is on.
    CircuitOpen,
    /// A limit on rate, concurrency or cost allowed no request in time.
    RateLimited,
    /// There is no valid token. [`History::cause`](crate::History::cause) has the refresher's
    /// error.
    NoToken,
    /// The caller dropped the call.
    Cancelled,
    /// The signer failed, or a hook gave a [`NotSent`](crate::NotSent) and the call could not wait.
    /// [`History::cause`](crate::History::cause) has the error.
    NotSent,
    /// The response's body broke or stalled after `send()` had returned, when it was too late for a
    /// retry.
    BodyBroke,
}

impl StopReason {
    /// The name that logs and metrics give as `stop_reason`, such as `budget_spent`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Success => "success",
            Self::Permanent => "permanent",
            Self::Unauthorized => "unauthorized",
            Self::UnsafeToResend => "unsafe_to_resend",
            Self::BodyNotReplayable => "body_not_replayable",
            Self::AttemptsExhausted => "attempts_exhausted",
            Self::ServerDeclined => "server_declined",
            Self::RetryAfterTooLong => "retry_after_too_long",
            Self::Deadline => "deadline",
            Self::BudgetSpent => "budget_spent",
            Self::CircuitOpen => "circuit_open",
            Self::RateLimited => "rate_limited",
            Self::NoToken => "no_token",
            Self::Cancelled => "cancelled",
            Self::NotSent => "not_sent",
            Self::BodyBroke => "body_broke",
        }
    }

    /// Whether the call gave up on a failure that may be temporary.
    pub(crate) fn is_give_up(self) -> bool {
        !matches!(self, Self::Success | Self::Permanent | Self::Unauthorized | Self::Cancelled)
    }
}

impl fmt::Display for StopReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}
