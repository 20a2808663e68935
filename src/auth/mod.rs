//! Credentials, each bound to an origin: tokens, which all calls share and refresh once, and
//! signers.

mod cache;
mod call;
mod error;
pub(crate) mod isolation;
#[cfg(feature = "oauth2")]
mod oauth2;
mod refresh;
mod renewal;
mod rotation;
#[cfg(feature = "valkey")]
mod shared;
mod shutdown;
mod signer;
mod source;
mod state;
mod storage;
mod store;
mod token;

use std::sync::Arc;
use std::time::Duration;

use cache::TokenCache;
pub(crate) use call::CallTokens;
pub use error::RefreshError;
use futures_util::future::{BoxFuture, join_all};
use http::header::{AUTHORIZATION, HeaderName, HeaderValue};
#[cfg(feature = "oauth2")]
pub use oauth2::OAuth2;
pub(crate) use refresh::in_refresher;
pub use signer::SignContext;
pub(crate) use signer::{Signed, Signer};
pub(crate) use state::Credential;
pub use storage::RefreshTokenStorage;
pub(crate) use store::TokenStore;
pub use token::{RefreshContext, RefreshReason, Token, TokenRefresher};

use crate::config::AllowedEndpoint;
use crate::report::{BoxError, ConfigError, require, require_above_zero};
use crate::util::hook::Hook;
use crate::util::origin::Origin;
use crate::util::secrets;

/// What the builder was given that may hold a secret. No `Config` can change where it goes.
pub(crate) struct Credentials {
    pub(crate) tokens: Vec<Arc<TokenStore>>,
    pub(crate) signers: Vec<Arc<Signer>>,
    pub(crate) allowed: Vec<AllowedEndpoint>,
}

impl Credentials {
    /// A storage for refresh tokens may itself need a token, so the `Auth`s without one stop last.
    pub(crate) async fn shut_down(&self) {
        for has_storage in [true, false] {
            let stores = self.tokens.iter().filter(|it| it.has_storage() == has_storage);
            join_all(stores.map(|store| store.shut_down())).await;
        }
    }

    /// The origins whose requests may get a credential that reqwest would send on with a redirect.
    pub(crate) fn exposed_origins(&self) -> Vec<Origin> {
        let tokens = self.tokens.iter().filter(|store| secrets::is_forwarded(store.header()));
        let signed = self.signers.iter().filter_map(|signer| signer.origin.as_ref());
        let own = Vec::from_iter(tokens.map(|store| store.origin()).chain(signed));
        let endpoints = self.allowed.iter().filter(|it| own.contains(&&it.origin));
        endpoints.map(|it| &it.endpoint).chain(own.iter().copied()).cloned().collect()
    }

    pub(crate) fn of(&self, origin: &Origin) -> (Option<Arc<TokenStore>>, Option<Arc<Signer>>) {
        let tokens = self.tokens.iter().find(|store| store.origin() == origin);
        let signer = self.signers.iter().find(|signer| signer.origin.as_ref() == Some(origin));
        (tokens.cloned(), signer.cloned())
    }
}

type Refresher =
    dyn Fn(RefreshContext) -> BoxFuture<'static, Result<Token, BoxError>> + Send + Sync;

/// Puts a token on every request to one origin, and refreshes it when it expires or is refused.
///
/// A 401 causes one refresh, shared by all concurrent calls, and one resend, whatever the method.
/// A request that has an `Authorization` header of its own is left alone.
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
/// no token fails unsent, as [`NoToken`](crate::ErrorKind::NoToken).
#[derive(Clone, Debug)]
pub struct Auth {
    pub(crate) origin: Origin,
    header: HeaderName,
    scheme: Option<String>,
    initial: Option<Token>,
    refresh_timeout: Option<Duration>,
    refresher: Hook<Refresher>,
    storage: Option<Hook<dyn storage::Storage>>,
    issuer_allows_reuse: bool,
    #[cfg(feature = "valkey")]
    sharing: shared::Sharing,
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
            #[cfg(feature = "valkey")]
            sharing: shared::Sharing::default(),
            refresher: Hook(Arc::new(move |context| {
                let refresher = Arc::clone(&refresher);
                Box::pin(async move { refresher.refresh(context).await })
            })),
        }
    }

    /// Sends the token in another header, such as `X-Api-Key`, and without `Bearer` before it.
    ///
    /// reqwest would send such a header on to another origin, so such a redirect is an error.
    #[must_use]
    pub fn header(mut self, name: HeaderName) -> Self {
        self.header = name;
        self
    }

    /// The word before the token, such as `Token` or `Zoho-oauthtoken`. Empty means none.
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
    /// A refresh that is cut off by a limit of yours counts as a
    /// [transient](RefreshError::transient) failure, so the waiting calls try again. Do not set a
    /// short one if the refresher spends a refresh token that works only once.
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
    /// whole grant. A failed refresh counts as such a loss, unless its error shows that nothing was
    /// issued: a failure to connect, a 4xx or a 503 from `error_for_status`, a
    /// [`NotSent`](crate::NotSent), or a [rejected](RefreshError::rejected) or
    /// [permanent](RefreshError::permanent) error. Calls without a live token then fail until your
    /// storage has another refresh token, or you call
    /// [`forget_token`](crate::Resilience::forget_token) or
    /// [`forget_partition_tokens`](crate::Resilience::forget_partition_tokens).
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
    /// `false`.
    #[must_use]
    pub fn issuer_allows_reuse(mut self, allows: bool) -> Self {
        self.issuer_allows_reuse = allows;
        self
    }

    pub(crate) fn validate(&self) -> Result<(), ConfigError> {
        require_above_zero("auth.refresh_timeout", self.refresh_timeout)?;
        let rule = "cannot stand in a header";
        require(self.header_value(&Token::new("-")).is_some(), "auth.scheme", &self.scheme, rule)?;
        let usable = self.initial.iter().all(|token| self.header_value(token).is_some());
        require(
            usable,
            "auth.initial_token",
            format_args!("the token"),
            "is empty or cannot stand in a header",
        )
    }

    fn header_value(&self, token: &Token) -> Option<HeaderValue> {
        let default = if self.header == AUTHORIZATION { "Bearer" } else { "" };
        let scheme = self.scheme.as_deref().unwrap_or(default);
        let mut value =
            HeaderValue::from_str(format!("{scheme} {}", token.secret).trim_start()).ok()?;
        value.set_sensitive(true);
        (!token.secret.is_empty()).then_some(value)
    }
}
