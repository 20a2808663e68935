//! The error with which a user's hook asks for a later try.

use std::error::Error;
use std::fmt;
use std::time::Duration;

use super::{BoxError, find};

/// An error of yours that says: nothing was sent, so try again after this long.
///
/// A [signer](crate::ResilienceBuilder::signer), a body factory, a token refresher or a middleware
/// that comes after `Resilience` can fail with it. The call then waits and tries again, whatever
/// its method, if it has attempts and time left. Otherwise it fails as
/// [`ErrorKind::NotSent`](crate::ErrorKind::NotSent), with the wait in its history. The breaker and
/// the retry budget ignore it, and an outbox message waits without spending a try.
///
/// A middleware must not return it after `next.run`, since the request may then be applied twice.
///
/// ```
/// use std::time::Duration;
/// use reqwest_resilience::NotSent;
///
/// fn vault_is_sealed(error: std::io::Error) -> reqwest_middleware::Error {
///     reqwest_middleware::Error::middleware(NotSent::retry_after(Duration::from_secs(2)).because(error))
/// }
/// ```
#[derive(Debug)]
pub struct NotSent {
    wait: Duration,
    source: Option<BoxError>,
}

impl NotSent {
    /// Asks for another try after `wait`, or after the backoff if that is longer.
    pub fn retry_after(wait: Duration) -> Self {
        Self { wait, source: None }
    }

    /// Adds the reason, as this error's source. [`History::cause`](crate::History::cause) leads to
    /// it.
    #[must_use]
    pub fn because(self, error: impl Into<BoxError>) -> Self {
        Self { source: Some(error.into()), ..self }
    }

    pub(crate) fn find<'a>(error: &'a (dyn Error + 'static)) -> Option<&'a Self> {
        find(error)
    }

    pub(crate) fn wait(&self) -> Duration {
        self.wait
    }
}

impl fmt::Display for NotSent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "nothing was sent; try again in {:?}", self.wait)
    }
}

impl Error for NotSent {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(self.source.as_deref()?)
    }
}
