//! `Auth`: the settings for the tokens of one origin.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use http::header::{AUTHORIZATION, HeaderName, HeaderValue};

use super::storage::{RefreshTokenStorage, STORAGE_TIMEOUT, Storage};
use super::token::{RefreshContext, Token, TokenRefresher};
use crate::report::{BoxError, ConfigError, require, require_above_zero};
use crate::util::hook::Hook;
use crate::util::origin::Origin;

const DEFAULT_REFRESH_TIMEOUT: Duration = Duration::from_secs(120);

/// The longest time that sharing adds to a refresh: the wait for the lock, and the round trips to
/// the store at their slowest.
const TIME_FOR_SHARING: Duration = Duration::from_secs(50);

pub(crate) type Refresher =
    dyn Fn(RefreshContext) -> BoxFuture<'static, Result<Token, BoxError>> + Send + Sync;

/// Puts a token on every request to one origin, and refreshes it when it expires or is refused.
///
/// A 401 causes one refresh, shared by all concurrent calls, and one resend, whatever the method.
/// A request that has an `Authorization` header of its own is left alone.
///
/// If refreshes keep failing, or the server keeps refusing fresh tokens, the refreshes are spaced
/// out. The pause starts at 0.5 s and doubles up to 30 s.
///
/// A redirect that would take the token to another origin fails as
/// [`Redirect`](crate::ErrorKind::Redirect).
///
/// ```
/// use reqwest_resilience::{Auth, Resilience, Token};
///
/// let auth = Auth::bearer("https://api.example.com", |_| async {
///     Ok(Token::new(std::env::var("API_TOKEN")?))
/// });
/// let resilience = Resilience::builder().auth(auth).build()?;
/// # Ok::<(), reqwest_resilience::ConfigError>(())
/// ```
///
/// Each [partition](crate::CallOptions::partition) has a token of its own, and the refresher is
/// told whose token it is to fetch:
///
/// ```
/// use reqwest_resilience::{Auth, CallOptions, RefreshContext, RequestBuilderExt, Resilience, Token};
///
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> Result<(), reqwest_resilience::BoxError> {
/// # async fn log_in(tenant: &str) -> String { format!("token-of-{tenant}") }
/// let auth = Auth::bearer("https://api.example.com", |context: RefreshContext| async move {
///     let tenant = context.partition().ok_or("the call names no tenant")?;
///     Ok(Token::new(log_in(tenant).await))
/// });
/// let resilience = Resilience::builder().auth(auth).build()?;
/// # let server = reqwest_resilience::testing::FakeServer::script([200]);
/// # let client = server.client(resilience);
///
/// let acme = CallOptions::new().partition("acme");
/// client.get("https://api.example.com/orders").options(acme).send().await?;
/// # assert_eq!(server.received()[0].headers()["authorization"], "Bearer token-of-acme");
/// # Ok(())
/// # }
/// ```
///
/// # Errors
///
/// `build` fails if `origin` has a path, or if two `Auth`s have the same origin. A call that gets
/// no token returns its 401, or else fails unsent as [`NoToken`](crate::ErrorKind::NoToken).
#[derive(Clone, Debug)]
pub struct Auth {
    pub(crate) origin: Origin,
    pub(crate) header: HeaderName,
    scheme: Option<String>,
    pub(crate) initial: Option<Token>,
    pub(crate) refresh_timeout: Option<Duration>,
    pub(crate) refresher: Hook<Refresher>,
    pub(crate) storage: Option<Hook<dyn Storage>>,
    pub(crate) issuer_allows_reuse: bool,
    /// `Some` if all replicas share the token.
    pub(crate) sharing_key: Option<SecretKey>,
    #[cfg_attr(not(feature = "valkey"), expect(dead_code))]
    pub(crate) refreshes_without_store: bool,
}

impl Auth {
    /// Sends `Authorization: Bearer <token>` to `origin`, such as `https://api.example.com`.
    pub fn bearer(origin: impl AsRef<str>, refresher: impl TokenRefresher) -> Self {
        let refresher = Arc::new(refresher);
        Self {
            origin: origin.as_ref().into(),
            header: AUTHORIZATION,
            scheme: None,
            initial: None,
            refresh_timeout: None,
            storage: None,
            issuer_allows_reuse: false,
            sharing_key: None,
            refreshes_without_store: false,
            refresher: Hook(Arc::new(move |context| {
                let refresher = Arc::clone(&refresher);
                Box::pin(async move { refresher.refresh(context).await })
            })),
        }
    }

    /// Sends the token in another header, such as `X-Api-Key`, and without `Bearer` before it.
    ///
    /// A redirect to another origin then becomes an error, unless the header is `Cookie` or
    /// `Proxy-Authorization`, which reqwest strips.
    #[must_use]
    pub fn header(mut self, name: HeaderName) -> Self {
        self.header = name;
        self
    }

    /// The word before the token, such as `Token`. Empty means none. The default is `Bearer` in
    /// `Authorization`, and none in another header.
    #[must_use]
    pub fn scheme(mut self, scheme: impl Into<String>) -> Self {
        self.scheme = Some(scheme.into());
        self
    }

    /// Starts from a known token instead of fetching one. Calls that name a partition never get it.
    #[must_use]
    pub fn initial_token(mut self, token: Token) -> Self {
        self.initial = Some(token);
        self
    }

    /// The limit on one refresh. The default is 2 minutes, after which the waiting calls fail.
    ///
    /// If you set it, a refresh that is cut off counts as a
    /// [transient](crate::RefreshError::transient) failure, so the waiting calls try again. Do not
    /// set a short one if the refresher spends a refresh token that works only once.
    #[must_use]
    pub fn refresh_timeout(mut self, timeout: Duration) -> Self {
        self.refresh_timeout = Some(timeout);
        self
    }

    /// Keeps a refresh token that the issuer replaces with each use, in `storage` of your own.
    ///
    /// Before each refresh the token is loaded, and the refresher gets it from
    /// [`RefreshContext::refresh_token`]. The refresher returns the next one with
    /// [`Token::refresh_token`], and that is stored before the refresh ends. If storing fails, it
    /// is kept in memory, used from there, and stored again until that works.
    ///
    /// A refresh token whose reply was lost is not sent again, since many issuers then revoke the
    /// whole grant. Calls without a live token then fail until your storage has another refresh
    /// token, or you call [`forget_token`](crate::Resilience::forget_token) or
    /// [`forget_partition_tokens`](crate::Resilience::forget_partition_tokens).
    ///
    /// Any failed refresh counts as such a loss, unless its error shows that nothing was issued.
    /// Those errors are a failure to connect, a [`NotSent`](crate::NotSent), a
    /// [rejected](crate::RefreshError::rejected) or [permanent](crate::RefreshError::permanent)
    /// error, and from `error_for_status` a 503 or any 4xx except 408 and 499.
    ///
    /// Await [`Resilience::shutdown`](crate::Resilience::shutdown) before your process ends, so
    /// that no reply is lost with it.
    #[must_use]
    pub fn refresh_token_storage(mut self, storage: impl RefreshTokenStorage) -> Self {
        self.storage = Some(Hook(Arc::new(storage)));
        self
    }

    /// States that a [refresh token](Self::refresh_token_storage) may be sent again after a lost
    /// reply, as with an issuer that has a grace period or never replaces them. The default is
    /// `false`. It is then sent again only if this process has seen the issuer keep it twice, and
    /// has never seen it replace one.
    #[must_use]
    pub fn issuer_allows_reuse(mut self, allows: bool) -> Self {
        self.issuer_allows_reuse = allows;
        self
    }

    pub(crate) fn validate(&self) -> Result<(), ConfigError> {
        require_above_zero("auth.refresh_timeout", self.refresh_timeout)?;
        let rule = "is not valid in a header";
        require(self.header_value(&Token::new("-")).is_some(), "auth.scheme", &self.scheme, rule)?;
        let is_usable = self.initial.iter().all(|token| self.header_value(token).is_some());
        let rule = "is empty or is not valid in a header";
        require(is_usable, "auth.initial_token", format_args!("the token"), rule)
    }

    /// The time limit on one call of the refresher.
    pub(crate) fn refresher_limit(&self) -> Duration {
        self.refresh_timeout.unwrap_or(DEFAULT_REFRESH_TIMEOUT)
    }

    /// The time limit on a whole refresh, with all that comes before and after the refresher.
    pub(crate) fn longest_refresh(&self) -> Duration {
        // The five calls: the load and the store of an earlier refresh, a load before the
        // refresher, and a load and a store after it.
        let for_storage = if self.storage.is_some() { STORAGE_TIMEOUT * 5 } else { Duration::ZERO };
        let for_sharing =
            if self.sharing_key.is_some() { TIME_FOR_SHARING } else { Duration::ZERO };
        self.refresher_limit().saturating_add(for_storage + for_sharing)
    }

    pub(crate) fn header_value(&self, token: &Token) -> Option<HeaderValue> {
        let default = if self.header == AUTHORIZATION { "Bearer" } else { "" };
        let scheme = self.scheme.as_deref().unwrap_or(default);
        let mut value =
            HeaderValue::from_str(format!("{scheme} {}", token.secret).trim_start()).ok()?;
        value.set_sensitive(true);
        (!token.secret.is_empty()).then_some(value)
    }
}

/// The key that encrypts a shared token in the store.
#[derive(Clone)]
#[cfg_attr(not(feature = "valkey"), expect(dead_code))]
pub(crate) struct SecretKey(pub(crate) [u8; 32]);

impl fmt::Debug for SecretKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}
