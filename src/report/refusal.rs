//! Why the client itself did not send an attempt.
//!
//! No `match` on a refusal has a catch-all arm, so a new variant cannot be added without deciding
//! what it means in each place.

use std::borrow::Cow;
use std::error::Error;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::{BoxError, ConfigError, ErrorKind, NotSent, StopReason, Timeout, find};

/// The wait to report while the kill switch is on, since nobody knows when it will be turned off.
const WAIT_WHEN_KILLED: Duration = Duration::from_secs(5);

#[derive(Clone, Debug)]
pub(crate) enum Refusal {
    BadOptions(Box<ConfigError>),
    /// The time ran out before the attempt could be sent.
    Deadline(Timeout),
    CircuitOpen {
        retry_after: Duration,
    },
    KillSwitch,
    Limited {
        by: LimitKind,
        retry_after: Duration,
        /// True if `max_queue_wait` limited the wait, and false if the deadline did.
        is_max_wait: bool,
    },
    NoToken {
        cause: Cause,
        retry_after: Duration,
    },
    /// The body is a stream that was too long to keep, and a part of it has been sent.
    BodyConsumed,
    BodyFactoryFailed(Cause),
    SignerFailed(Cause),
    /// A hook or a later middleware failed with a [`NotSent`].
    Postponed {
        cause: Cause,
        retry_after: Duration,
    },
}

/// The kinds of limit, in the order in which a call passes those of one level.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum LimitKind {
    Cost,
    Rate,
    Concurrency,
}

impl LimitKind {
    pub(crate) const ALL: [Self; 3] = [Self::Cost, Self::Rate, Self::Concurrency];

    /// The limit's name in an error's text, and the name of its setting.
    pub(crate) fn names(self) -> (&'static str, &'static str) {
        match self {
            Self::Cost => ("cost limit", "cost_limit"),
            Self::Rate => ("rate limit", "rate_limit"),
            Self::Concurrency => ("concurrency limit", "concurrency"),
        }
    }
}

/// The error of a user's hook. Such errors often quote a credential, so it is never printed.
#[derive(Clone)]
pub(crate) struct Cause(pub(crate) Arc<dyn Error + Send + Sync>);

/// An error whose text this crate wrote. The text holds no secret, so a refusal or a log line may
/// print it. The source may hold one.
#[derive(Debug)]
pub(crate) struct Explanation {
    text: Cow<'static, str>,
    source: Option<BoxError>,
}

impl Explanation {
    pub(crate) fn new(text: impl Into<Cow<'static, str>>) -> Self {
        Self { text: text.into(), source: None }
    }

    /// The text of the explanation among `error` and its sources, if there is one.
    pub(crate) fn text_in<'a>(error: &'a (dyn Error + 'static)) -> Option<&'a str> {
        Some(&find::<Self>(error)?.text)
    }

    pub(crate) fn because(self, source: impl Into<BoxError>) -> Self {
        Self { source: Some(source.into()), ..self }
    }
}

impl Refusal {
    pub(crate) fn circuit_open(retry_after: Duration) -> Self {
        Self::CircuitOpen { retry_after }
    }

    /// The refusal for a hook's error: `Postponed` for a [`NotSent`], and otherwise `variant`.
    pub(crate) fn of_hook(error: BoxError, variant: fn(Cause) -> Self) -> Self {
        let wait = NotSent::find(&*error).map(NotSent::wait);
        let cause = Cause(error.into());
        match wait {
            Some(retry_after) => Self::Postponed { cause, retry_after },
            None => variant(cause),
        }
    }

    pub(crate) fn kind(&self) -> ErrorKind {
        match self {
            Self::BadOptions(_) => ErrorKind::InvalidRequest,
            Self::Deadline(_) => ErrorKind::Deadline,
            Self::CircuitOpen { .. } | Self::KillSwitch => ErrorKind::CircuitOpen,
            Self::Limited { .. } => ErrorKind::RateLimited,
            Self::NoToken { .. } => ErrorKind::NoToken,
            Self::BodyConsumed | Self::BodyFactoryFailed(_) => ErrorKind::RequestBody,
            Self::SignerFailed(_) | Self::Postponed { .. } => ErrorKind::NotSent,
        }
    }

    pub(crate) fn stop_reason(&self) -> StopReason {
        match self {
            Self::BadOptions(_) => StopReason::Permanent,
            Self::Deadline(_) => StopReason::Deadline,
            Self::CircuitOpen { .. } | Self::KillSwitch => StopReason::CircuitOpen,
            Self::Limited { .. } => StopReason::RateLimited,
            Self::NoToken { .. } => StopReason::NoToken,
            Self::BodyConsumed | Self::BodyFactoryFailed(_) => StopReason::BodyNotReplayable,
            Self::SignerFailed(_) | Self::Postponed { .. } => StopReason::NotSent,
        }
    }

    /// How long the caller should wait before it calls again, if that is known.
    pub(crate) fn retry_after(&self) -> Option<Duration> {
        match *self {
            Self::CircuitOpen { retry_after }
            | Self::Limited { retry_after, .. }
            | Self::NoToken { retry_after, .. }
            | Self::Postponed { retry_after, .. } => Some(retry_after),
            Self::KillSwitch => Some(WAIT_WHEN_KILLED),
            Self::BadOptions(_)
            | Self::Deadline(_)
            | Self::BodyConsumed
            | Self::BodyFactoryFailed(_)
            | Self::SignerFailed(_) => None,
        }
    }

    pub(crate) fn cause(&self) -> Option<&Cause> {
        match self {
            Self::NoToken { cause, .. }
            | Self::BodyFactoryFailed(cause)
            | Self::SignerFailed(cause)
            | Self::Postponed { cause, .. } => Some(cause),
            Self::BadOptions(_)
            | Self::Deadline(_)
            | Self::CircuitOpen { .. }
            | Self::KillSwitch
            | Self::Limited { .. }
            | Self::BodyConsumed => None,
        }
    }
}

impl From<ConfigError> for Refusal {
    fn from(error: ConfigError) -> Self {
        Self::BadOptions(Box::new(error))
    }
}

/// The text names a time to come back only if waiting is all that the caller must do.
impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SEE_CAUSE: &str = "(`History::cause` has its error)";
        let failed = |f: &mut fmt::Formatter<'_>, hook, Cause(error): &Cause| {
            write!(f, "the {hook} failed {SEE_CAUSE}")?;
            Explanation::text_in(&**error).map_or(Ok(()), |reason| write!(f, ": {reason}"))
        };
        match self {
            Self::BadOptions(error) => error.fmt(f),
            Self::Deadline(timeout) => timeout.fmt(f),
            Self::CircuitOpen { retry_after } => {
                write!(f, "the circuit is open (`circuit_breaker`), try again in {retry_after:.1?}")
            }
            Self::KillSwitch => f.write_str("the circuit is held open (`kill_switch`)"),
            Self::Limited { by, retry_after, is_max_wait } => {
                let (limit, setting) = by.names();
                let (when, time) = match is_max_wait {
                    true => ("within the longest wait", "max_queue_wait"),
                    false => ("before the deadline", "deadline"),
                };
                write!(f, "the {limit} allows no request {when} (`{setting}`, `{time}`)")?;
                write!(f, ", try again in {retry_after:.1?}")
            }
            Self::NoToken { cause, .. } => failed(f, "token refresher", cause),
            Self::BodyConsumed => {
                f.write_str("the body is too long to send again (`replay_limit`)")
            }
            Self::BodyFactoryFailed(cause) => failed(f, "body factory", cause),
            Self::SignerFailed(cause) => failed(f, "signer", cause),
            Self::Postponed { retry_after, .. } => write!(
                f,
                "a hook or a middleware gave `NotSent` {SEE_CAUSE}, try again in {retry_after:.1?}"
            ),
        }
    }
}

impl fmt::Debug for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl Error for Explanation {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(self.source.as_deref()?)
    }
}
