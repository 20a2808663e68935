//! What the `on_retry` hook is told.

use std::fmt;
use std::time::Duration;

use http::{Method, StatusCode};
use url::Url;

use super::{Attempt, ErrorKind};
use crate::util::origin;
use crate::util::text::excerpt;

pub(crate) type OnRetry = dyn Fn(&FailedAttempt<'_>) + Send + Sync;

/// An attempt that has failed and is to be retried, as your
/// [`on_retry`](crate::ResilienceBuilder::on_retry) hook sees it.
///
/// It prints as one line, with only the origin of the URL:
/// `attempt 1 at https://api.example.com failed (503); retrying in 312ms or later`.
pub struct FailedAttempt<'a> {
    pub(crate) method: &'a Method,
    pub(crate) url: &'a Url,
    pub(crate) attempt: &'a Attempt,
    pub(crate) error: Option<&'a reqwest_middleware::Error>,
    pub(crate) cause: &'a dyn fmt::Display,
    /// The cause is the user's own error. That may quote a secret, so `Display` leaves it out.
    pub(crate) is_users_cause: bool,
    pub(crate) number: u32,
    pub(crate) wait: Duration,
}

impl FailedAttempt<'_> {
    /// The request's method.
    pub fn method(&self) -> &Method {
        self.method
    }

    /// The whole URL, at the endpoint that the attempt went to. It may hold secrets.
    pub fn url(&self) -> &Url {
        self.url
    }

    /// What went wrong, such as `503` or `read_timeout`. For an [`Operation`](crate::Operation) it
    /// is your own error, which may quote the whole URL.
    pub fn cause(&self) -> &dyn fmt::Display {
        self.cause
    }

    /// The response's status, if a response came.
    pub fn status(&self) -> Option<StatusCode> {
        self.attempt.status
    }

    /// What went wrong in transport, if anything did.
    pub fn error_kind(&self) -> Option<ErrorKind> {
        self.attempt.error_kind
    }

    /// The error, if a call retries because no response came. It may quote the whole URL.
    pub fn error(&self) -> Option<&reqwest_middleware::Error> {
        self.error
    }

    /// Which attempt this was, from 1.
    pub fn number(&self) -> u32 {
        self.number
    }

    /// The shortest wait before the next attempt. The retry budget or a limit can make it longer.
    /// While the server is down, a call also saves its last attempt until about 5 s have passed.
    pub fn wait(&self) -> Duration {
        self.wait
    }
}

impl fmt::Display for FailedAttempt<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "attempt {} at {} failed (", self.number, excerpt(&origin::of(self.url)))?;
        if !self.is_users_cause {
            self.cause.fmt(f)?;
        } else if self.attempt.error_kind.is_some() {
            self.attempt.fmt(f)?;
        } else {
            write!(f, "{} then an error in the operation", self.attempt)?;
        }
        write!(f, "); retrying in {}ms or later", self.wait.as_millis())
    }
}

impl fmt::Debug for FailedAttempt<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FailedAttempt")
            .field("number", &self.number)
            .field("attempt", self.attempt)
            .finish_non_exhaustive()
    }
}
