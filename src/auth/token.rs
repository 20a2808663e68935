//! An access token, and the hook that fetches one.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use http::HeaderValue;
use tokio::time::Instant;

use super::lifetime::{Lifetime, TimeLeft};
use super::storage::RefreshToken;
use crate::report::BoxError;
use crate::state::PartitionName;

/// An access token. Its `Debug` output hides the secret.
///
/// ```
/// use std::time::Duration;
/// use reqwest_resilience::Token;
///
/// let token = Token::new("s3cr3t").expires_in(Duration::from_secs(3600));
/// assert_eq!(format!("{token:?}"), "Token { .. }");
/// ```
///
/// # Errors
///
/// If a refresher gives a token that is empty or is not a valid header value, the refresh fails.
#[derive(Clone)]
pub struct Token {
    pub(crate) secret: String,
    pub(crate) lifetime: Option<Lifetime>,
    pub(crate) refresh_token: Option<RefreshToken>,
}

impl Token {
    /// A token that is used until the server refuses it.
    pub fn new(secret: impl Into<String>) -> Self {
        Self { secret: secret.into(), lifetime: None, refresh_token: None }
    }

    /// Says that the token expires `life` from now. It is renewed in the last tenth of that time.
    ///
    /// The time counts on the wall clock too, so it goes on while the machine sleeps. A token that
    /// arrives expired is still tried, since clocks can disagree.
    #[must_use]
    pub fn expires_in(mut self, life: Duration) -> Self {
        self.lifetime = Some(Lifetime::new(Instant::now(), life));
        self
    }

    /// Gives the refresh token that came with it, for the
    /// [storage](crate::Auth::refresh_token_storage).
    ///
    /// Leave it out if the issuer sent none. The old one is then used again.
    #[must_use]
    pub fn refresh_token(mut self, secret: impl Into<String>) -> Self {
        self.refresh_token = Some(RefreshToken(secret.into()));
        self
    }

    pub(crate) fn time_left(&self, now: Instant) -> TimeLeft {
        self.lifetime.map_or(TimeLeft::UNLIMITED, |lifetime| lifetime.left(now))
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Token").finish_non_exhaustive()
    }
}

/// Fetches tokens for an [`Auth`](crate::Auth). A closure that returns a future is one too. If it
/// uses its argument, give the type: `|context: RefreshContext|`.
///
/// A refresh runs in its own task until it ends or [times out](crate::Auth::refresh_timeout), even
/// if every caller has been cancelled, because a refresh token may be valid for one use only. It
/// may call through the same client. Those calls carry no token of this `Auth`, and get no
/// generated idempotency key unless their own options ask for one. In a task that it spawns, give
/// them [`skip_auth`](crate::CallOptions::skip_auth) and `idempotency_keys(false)` yourself.
///
/// A [`RefreshError`](crate::RefreshError) tells the waiting calls whether a failure is temporary.
///
/// ```
/// use std::time::Duration;
/// use reqwest_resilience::{BoxError, RefreshContext, Token, TokenRefresher};
///
/// struct Login(reqwest::Client);
///
/// impl TokenRefresher for Login {
///     async fn refresh(&self, _: RefreshContext) -> Result<Token, BoxError> {
///         let response = self.0.post("https://auth.example.com/token").send().await?;
///         let secret = response.error_for_status()?.text().await?;
///         Ok(Token::new(secret).expires_in(Duration::from_secs(3600)))
///     }
/// }
/// ```
pub trait TokenRefresher: Send + Sync + 'static {
    /// Fetches a new token. Only one refresh runs at a time for each partition.
    fn refresh(
        &self,
        context: RefreshContext,
    ) -> impl Future<Output = Result<Token, BoxError>> + Send;
}

impl<F, Fut> TokenRefresher for F
where
    F: Fn(RefreshContext) -> Fut + Send + Sync + 'static,
    Fut: Future<Output = Result<Token, BoxError>> + Send,
{
    fn refresh(
        &self,
        context: RefreshContext,
    ) -> impl Future<Output = Result<Token, BoxError>> + Send {
        self(context)
    }
}

impl<R: TokenRefresher> TokenRefresher for Arc<R> {
    fn refresh(
        &self,
        context: RefreshContext,
    ) -> impl Future<Output = Result<Token, BoxError>> + Send {
        R::refresh(self, context)
    }
}

/// Why a token is wanted, and for whom.
#[derive(Clone, Debug)]
pub struct RefreshContext {
    pub(crate) reason: RefreshReason,
    pub(crate) refused: Option<Token>,
    pub(crate) challenge: Option<HeaderValue>,
    pub(crate) partition: Option<PartitionName>,
    pub(crate) refresh_token: Option<RefreshToken>,
}

impl RefreshContext {
    /// Why the refresh was started.
    pub fn reason(&self) -> RefreshReason {
        self.reason
    }

    /// The secret that the server refused, so that a refresher with a cache of its own can tell
    /// whether it holds a newer one.
    pub fn refused_token(&self) -> Option<&str> {
        self.refused.as_ref().map(|token| token.secret.as_str())
    }

    /// The `WWW-Authenticate` header of the answer that refused the current token. It may name a
    /// scope, a realm or claims that the next token needs. Several headers are joined by commas.
    pub fn challenge(&self) -> Option<&str> {
        str::from_utf8(self.challenge.as_ref()?.as_bytes()).ok()
    }

    /// The refresh token to send, if the `Auth` has [storage](crate::Auth::refresh_token_storage)
    /// for them.
    pub fn refresh_token(&self) -> Option<&str> {
        self.refresh_token.as_ref().map(|token| token.0.as_str())
    }

    /// The partition that the call named with
    /// [`CallOptions::partition`](crate::CallOptions::partition).
    pub fn partition(&self) -> Option<&str> {
        self.partition.as_ref().map(PartitionName::as_str)
    }
}

/// # For tests
///
/// These need the feature `testing`.
#[cfg(feature = "testing")]
impl RefreshContext {
    /// A context with only a `reason`.
    ///
    /// ```
    /// use reqwest_resilience::{RefreshContext, RefreshReason};
    ///
    /// let context = RefreshContext::fake(RefreshReason::Expiring).with_partition("acme");
    /// assert_eq!(context.partition(), Some("acme"));
    /// ```
    pub fn fake(reason: RefreshReason) -> Self {
        Self { reason, refused: None, challenge: None, partition: None, refresh_token: None }
    }

    /// Sets what [`refused_token`](Self::refused_token) gives.
    #[must_use]
    pub fn with_refused_token(self, secret: impl Into<String>) -> Self {
        Self { refused: Some(Token::new(secret)), ..self }
    }

    /// Sets what [`challenge`](Self::challenge) gives.
    #[must_use]
    pub fn with_challenge(self, mut challenge: HeaderValue) -> Self {
        challenge.set_sensitive(true);
        Self { challenge: Some(challenge), ..self }
    }

    /// Sets what [`refresh_token`](Self::refresh_token) gives.
    #[must_use]
    pub fn with_refresh_token(self, secret: impl Into<String>) -> Self {
        Self { refresh_token: Some(RefreshToken(secret.into())), ..self }
    }

    /// Sets what [`partition`](Self::partition) gives.
    #[must_use]
    pub fn with_partition(self, name: impl AsRef<str>) -> Self {
        Self { partition: Some(PartitionName::new(name.as_ref())), ..self }
    }
}

/// # For tests
///
/// These need the feature `testing`.
#[cfg(feature = "testing")]
impl Token {
    /// The access token itself.
    pub fn expose_secret(&self) -> &str {
        &self.secret
    }

    /// The [refresh token](Self::refresh_token) that came with it.
    pub fn expose_refresh_token(&self) -> Option<&str> {
        self.refresh_token.as_ref().map(|token| token.0.as_str())
    }

    /// The time until it [expires](Self::expires_in), if it does.
    pub fn remaining_life(&self) -> Option<Duration> {
        Some(self.lifetime?.left(Instant::now()).to_expiry)
    }
}

/// Why a token is wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum RefreshReason {
    /// There is none yet.
    Missing,
    /// The current one has expired, or soon will.
    Expiring,
    /// The server answered the current one with 401, or your classifier asked for a refresh.
    Refused,
}

impl RefreshReason {
    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::Missing => "missing",
            Self::Expiring => "expiring",
            Self::Refused => "refused",
        }
    }
}
