//! Why an event stream failed, or has a gap.

use std::error::Error;
use std::fmt;

use http::StatusCode;
use reqwest::Response;

use crate::report::{ConfigError, ErrorKind};

/// A gap in a stream of [`Events`](crate::Events), or the reason why it failed.
pub struct EventsError {
    pub(super) cause: Cause,
    pub(super) stop: Option<Stop>,
}

pub(super) enum Cause {
    Setting(ConfigError),
    Transport(reqwest_middleware::Error),
    Status(Box<Response>),
    ContentType(Box<Response>),
    TooLarge(usize),
    Ended,
    EndedInEvent,
    Gap(Gap),
}

pub(super) enum Gap {
    NoId,
    OtherEndpoint,
    WentBack,
}

/// Why there was no reconnect after a break.
pub(super) enum Stop {
    Delivered,
    NotAllowed,
    Attempts,
    Fruitless,
    WaitTooLong,
    Deadline,
}

impl EventsError {
    /// Whether events may be missing or repeated at this point. The stream goes on after a gap.
    ///
    /// A reconnect has a gap if the last event had no id of its own that fits in a header, if the
    /// server gives several events one id, if the feed moved to another endpoint, or if the server
    /// went back to an earlier id. A mere copy of the last event is dropped, and is no gap.
    pub fn is_gap(&self) -> bool {
        matches!(self.cause, Cause::Gap(_))
    }

    /// The status, if the server answered with an error or with something other than events.
    pub fn status(&self) -> Option<StatusCode> {
        match &self.cause {
            Cause::Status(response) | Cause::ContentType(response) => Some(response.status()),
            _ => None,
        }
    }

    /// The response that had that [`status`](Self::status), with its body still to read.
    pub fn into_response(self) -> Option<Response> {
        match self.cause {
            Cause::Status(response) | Cause::ContentType(response) => Some(*response),
            _ => None,
        }
    }
}

impl From<Cause> for EventsError {
    fn from(cause: Cause) -> Self {
        Self { cause, stop: None }
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the event stream ")?;
        match self {
            Self::Setting(error) => write!(f, "cannot start: {error}"),
            Self::Transport(error) => write!(f, "failed ({})", ErrorKind::of(error)),
            Self::Status(response) => {
                write!(f, "was answered with {} (see `into_response`)", response.status())
            }
            Self::ContentType(_) => f.write_str("lacks `Content-Type: text/event-stream`"),
            Self::TooLarge(limit) => {
                write!(f, "has a line or an event of over {limit} bytes (`max_event_size`)")
            }
            Self::Ended => f.write_str("was closed by the server"),
            Self::EndedInEvent => f.write_str("ended in the middle of an event"),
            Self::Gap(Gap::NoId) => f.write_str("has a gap: no id marks the place of its break"),
            Self::Gap(Gap::OtherEndpoint) => {
                f.write_str("has a gap: it moved to another endpoint, whose ids may differ")
            }
            Self::Gap(Gap::WentBack) => {
                f.write_str("has a gap: the server went back to an earlier id")
            }
        }
    }
}

impl fmt::Display for EventsError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let why = match self.stop {
            None => return self.cause.fmt(f),
            Some(Stop::Delivered) => "events were already delivered, so it is not asked for again",
            Some(Stop::NotAllowed) => {
                "it may not be sent again (`repeat`, `read_only`, `body_factory`)"
            }
            Some(Stop::Attempts) => "no attempt is left (`max_attempts`)",
            Some(Stop::Fruitless) => "reconnects bring no event (`max_fruitless_reconnects`)",
            Some(Stop::WaitTooLong) => "the server asked for a wait of over 5 min",
            Some(Stop::Deadline) => "no time is left to reconnect (`Scope::deadline`)",
        };
        write!(f, "{}; {why}", self.cause)
    }
}

/// A derived `Debug` would show the response's URL and headers.
impl fmt::Debug for EventsError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("EventsError").field(&format_args!("{self}")).finish()
    }
}

impl Error for EventsError {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        let Cause::Transport(error) = &self.cause else { return None };
        Some(error)
    }
}
