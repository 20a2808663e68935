//! What the error of a token refresher says about the next refresh.

use std::error::Error;
use std::fmt;
use std::time::Duration;

use http::StatusCode;

use crate::report::{BoxError, ErrorKind, Explanation, History, NotSent, chain, find};
use crate::retry::proves_rejection;

/// The pause after a permanent error. The refresher is called again after it, since its credentials
/// may have been replaced from outside.
const PAUSE_WHEN_PERMANENT: Duration = Duration::from_secs(5 * 60);

/// An error of a [`TokenRefresher`](crate::TokenRefresher) that says whether it is temporary.
///
/// After an error of any other type, the waiting calls fail at once, and a later call tries again.
/// [`History::cause`](crate::History::cause) gives a call's `RefreshError`, and the error inside it
/// is its `source()`.
///
/// ```
/// use reqwest::StatusCode;
/// use reqwest_resilience::{BoxError, RefreshError, Token};
///
/// async fn log_in(request: reqwest::RequestBuilder) -> Result<Token, BoxError> {
///     let response = request.send().await.map_err(RefreshError::transient)?;
///     match response.status() {
///         StatusCode::OK => Ok(Token::new(response.text().await.map_err(RefreshError::transient)?)),
///         StatusCode::BAD_REQUEST => Err(RefreshError::permanent("the grant was revoked").into()),
///         status => Err(RefreshError::transient(format!("the issuer answered {status}")).into()),
///     }
/// }
/// ```
#[derive(Debug)]
pub struct RefreshError {
    pub(crate) kind: FailureKind,
    /// What the issuer asked for with `Retry-After`, up to [`PAUSE_WHEN_PERMANENT`].
    wait: Duration,
    needs_sign_in: bool,
    source: BoxError,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum FailureKind {
    /// The failure may be temporary, and the issuer may have made a token.
    Transient,
    /// The failure may be temporary, and nothing was issued.
    Rejected,
    /// Nothing was issued, and the waiting calls fail at once. But a later call may try again.
    Blocked,
    Permanent,
}

impl RefreshError {
    pub(crate) fn new(kind: FailureKind, wait: Duration, error: impl Into<BoxError>) -> Self {
        let wait = wait.min(PAUSE_WHEN_PERMANENT);
        Self { kind, wait, needs_sign_in: false, source: error.into() }
    }

    pub(crate) fn blocked(reason: &'static str) -> Self {
        Self::new(FailureKind::Blocked, Duration::ZERO, Explanation::new(reason))
    }

    pub(crate) fn asking_for_sign_in(self, needs_sign_in: bool) -> Self {
        Self { needs_sign_in, ..self }
    }

    /// The failure may be temporary. Waiting calls try again within their deadlines, after a pause
    /// that starts at 0.5 s and doubles up to 30 s.
    pub fn transient(error: impl Into<BoxError>) -> Self {
        Self::new(FailureKind::Transient, Duration::ZERO, error)
    }

    /// Like [`transient`](Self::transient), but the issuer has answered that it did nothing, as
    /// with a 429. So a [rotating refresh token](crate::Auth::refresh_token_storage) may be sent
    /// again.
    pub fn rejected(error: impl Into<BoxError>) -> Self {
        Self::new(FailureKind::Rejected, Duration::ZERO, error)
    }

    /// Another refresh cannot help, as when the grant was revoked.
    ///
    /// Calls that have no live token fail at once. The refresher is not asked again for 5 minutes,
    /// unless you call [`forget_token`](crate::Resilience::forget_token), or for a tenant
    /// [`forget_partition_tokens`](crate::Resilience::forget_partition_tokens). With a shared
    /// token, one such call in any replica is enough.
    pub fn permanent(error: impl Into<BoxError>) -> Self {
        Self::new(FailureKind::Permanent, Duration::ZERO, error)
    }

    /// Like [`permanent`](Self::permanent), and the user must [sign in again](Self::needs_sign_in).
    pub fn sign_in_required(error: impl Into<BoxError>) -> Self {
        Self::permanent(error).asking_for_sign_in(true)
    }

    /// Whether it is [`permanent`](Self::permanent). Find it in
    /// [`History::cause`](crate::History::cause).
    pub fn is_permanent(&self) -> bool {
        self.kind == FailureKind::Permanent
    }

    /// Whether only a new [refresh token](crate::Auth::refresh_token_storage) can help, so that the
    /// user must sign in again. Either the issuer has refused the stored one for good, or this
    /// process has sent it and lost the reply.
    ///
    /// ```
    /// use reqwest_resilience::{History, RefreshError};
    ///
    /// fn must_sign_in(error: &reqwest_middleware::Error) -> bool {
    ///     let cause = History::of_error(error).and_then(History::cause);
    ///     cause.and_then(|cause| cause.downcast_ref()).is_some_and(RefreshError::needs_sign_in)
    /// }
    /// ```
    pub fn needs_sign_in(&self) -> bool {
        self.needs_sign_in
    }
}

impl fmt::Display for RefreshError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let when = if self.is_permanent() { "" } else { " now" };
        write!(f, "the token cannot be refreshed{when}")
    }
}

impl Error for RefreshError {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(&*self.source)
    }
}

/// What a refresher's error means for the next refresh.
pub(crate) struct RetryHint {
    /// Calls should wait for the next refresh.
    pub(crate) is_transient: bool,
    pub(crate) shortest_pause: Duration,
}

impl RetryHint {
    pub(crate) fn of(error: &(dyn Error + 'static)) -> Self {
        let not_sent = NotSent::find(error).map(NotSent::wait);
        let marked = find::<RefreshError>(error);
        let asked = not_sent.max(marked.map(|error| error.wait));
        let (is_transient, shortest_pause) = match marked.map(|error| error.kind) {
            Some(FailureKind::Permanent) => (false, PAUSE_WHEN_PERMANENT),
            Some(FailureKind::Blocked) => (false, asked.unwrap_or_default()),
            _ => (asked.is_some(), asked.unwrap_or_default()),
        };
        Self { is_transient, shortest_pause }
    }
}

/// Whether a refresher's `error` shows that the issuer has made no new token.
pub(crate) fn shows_nothing_issued(error: &(dyn Error + 'static)) -> bool {
    use ErrorKind::{Connect, ConnectTimeout, Dns, InvalidRequest, Tls};
    let mut marked = chain(error).filter_map(|link| link.downcast_ref::<RefreshError>());
    if marked.any(|error| error.kind != FailureKind::Transient) || NotSent::find(error).is_some() {
        return true;
    }
    if let Some(history) = History::of_error(error) {
        return !history.may_have_acted();
    }
    let status = chain(error).find_map(|link| link.downcast_ref::<reqwest::Error>()?.status());
    // A 503 is no proof. But if it made the refresh token unusable, an outage of the issuer would
    // sign out every tenant.
    status == Some(StatusCode::SERVICE_UNAVAILABLE)
        || status.is_some_and(proves_rejection)
        || matches!(ErrorKind::of(error), Connect | ConnectTimeout | Dns | InvalidRequest | Tls)
}
