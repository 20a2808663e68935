//! Ready refreshers for OAuth 2 (RFC 6749).
//!
//! A refresh is one request. Whether another follows, and when, is decided as for any refresher: by
//! the kind of its error. So a refresh token is resent only if `auth::rotation` allows it.
//!
//! This does not use the `oauth2` crate. A grant is one form, and a strict parser would turn a
//! reply that breaks the RFC into an error, and lose the new refresh token in it.

mod exchange;
mod reply;

use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use http::header::{ACCEPT, CONTENT_TYPE};
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware, RequestBuilder};
use url::{Url, form_urlencoded};

use self::exchange::GrantType;
use crate::auth::{RefreshContext, RefreshError, Token, TokenRefresher};
use crate::client::Resilience;
use crate::report::{BoxError, ConfigError, Explanation, require};
use crate::retry::Outcome;
use crate::util::hook::Hook;
use crate::util::origin;

type Classifier = dyn Fn(&Outcome<'_>) -> Option<RefreshError> + Send + Sync;

/// A [`TokenRefresher`] for an OAuth 2 token endpoint. Needs the feature `oauth2`.
///
/// ```
/// use reqwest_resilience::{Auth, OAuth2, Resilience};
///
/// let issuer = OAuth2::client_credentials("https://auth.example.com/token", "shop", "s3cr3t")?
///     .scopes(["orders:read"]);
/// let resilience = Resilience::builder().auth(Auth::bearer("https://api.example.com", issuer)).build()?;
/// # Ok::<(), reqwest_resilience::ConfigError>(())
/// ```
///
/// One `OAuth2` has one client id, and uses it for every partition. If each tenant has client
/// credentials of its own, choose among them in a closure:
///
/// ```
/// use std::collections::HashMap;
/// use reqwest_resilience::{Auth, OAuth2, RefreshContext, RefreshError, TokenRefresher};
///
/// let acme = OAuth2::client_credentials("https://auth.example.com/token", "acme", "s3cr3t")?;
/// let issuers = HashMap::from([("acme", acme)]);
/// let auth = Auth::bearer("https://api.example.com", move |context: RefreshContext| {
///     let issuer = context.partition().and_then(|tenant| issuers.get(tenant)).cloned();
///     async { issuer.ok_or(RefreshError::permanent("unknown tenant"))?.refresh(context).await }
/// });
/// # Ok::<(), reqwest_resilience::ConfigError>(())
/// ```
///
/// White space around an id, a secret or a refresh token is ignored, such as a file's last line
/// break. A reply is read as JSON, up to 1 MiB, whatever its `Content-Type` and `token_type`. A
/// token without a positive `expires_in` is used until it gets a 401.
///
/// # Errors
///
/// A refresh fails with a [`RefreshError`]. It is permanent for a dead grant, for the other errors
/// of RFC 6749, and for an issuer at [`http://`](Self::allow_http). After a timeout, a lost
/// connection, a 429 or a 5xx, the waiting calls try again and obey a `Retry-After` of up to
/// 5 minutes. But a refresh token that may have been spent is
/// [not sent again](crate::Auth::refresh_token_storage).
///
/// The issuer's own words may quote a credential. So their first 300 characters are only in
/// [`History::cause`](crate::History::cause).
#[derive(Clone)]
#[must_use]
pub struct OAuth2 {
    grant: GrantType,
    url: Url,
    client_id: String,
    client_secret: Option<String>,
    is_secret_in_body: bool,
    scope: String,
    parameters: Vec<(String, String)>,
    timeout: Duration,
    allows_http: bool,
    classifier: Option<Hook<Classifier>>,
    /// If the user gives no client, the first refresh builds one.
    client: Arc<OnceLock<ClientWithMiddleware>>,
}

impl OAuth2 {
    /// The client credentials grant, for a service that acts for itself.
    ///
    /// # Errors
    ///
    /// If `token_url` is not an HTTP or HTTPS URL without credentials, or if the id or the secret
    /// is empty.
    pub fn client_credentials(
        token_url: impl AsRef<str>,
        client_id: impl AsRef<str>,
        client_secret: impl AsRef<str>,
    ) -> Result<Self, ConfigError> {
        let secret = Some(client_secret.as_ref());
        Self::new(GrantType::ClientCredentials, token_url.as_ref(), client_id.as_ref(), secret)
    }

    /// The refresh token grant, for a service that acts for a user who has signed in. A public
    /// client has no secret.
    ///
    /// The refresh tokens live in the [storage](crate::Auth::refresh_token_storage) of the `Auth`.
    ///
    /// ```
    /// use reqwest_resilience::{Auth, ConfigError, OAuth2, RefreshTokenStorage};
    ///
    /// fn auth(storage: impl RefreshTokenStorage) -> Result<Auth, ConfigError> {
    ///     let issuer = OAuth2::refresh_token("https://auth.example.com/token", "shop", Some("s3cr3t"))?;
    ///     Ok(Auth::bearer("https://api.example.com", issuer).refresh_token_storage(storage))
    /// }
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`client_credentials`](Self::client_credentials).
    pub fn refresh_token(
        token_url: impl AsRef<str>,
        client_id: impl AsRef<str>,
        client_secret: Option<&str>,
    ) -> Result<Self, ConfigError> {
        Self::new(GrantType::RefreshToken, token_url.as_ref(), client_id.as_ref(), client_secret)
    }

    fn new(
        grant: GrantType,
        url: &str,
        id: &str,
        secret: Option<&str>,
    ) -> Result<Self, ConfigError> {
        let is_plain = |url: &Url| origin::is_http(url) && !origin::has_credentials(url);
        let url = Url::parse(url).ok().filter(is_plain).ok_or_else(|| {
            let rule = "must be a URL such as https://auth.example.com/token, without credentials";
            ConfigError::new("oauth2.token_url", origin::without_secrets(url), rule)
        })?;
        let (id, secret) = (id.trim(), secret.map(str::trim));
        require(!id.is_empty(), "oauth2.client_id", id, "is empty")?;
        require(secret != Some(""), "oauth2.client_secret", "", "is empty")?;
        Ok(Self {
            grant,
            url,
            client_id: id.to_owned(),
            client_secret: secret.map(str::to_owned),
            is_secret_in_body: false,
            scope: String::new(),
            parameters: Vec::new(),
            timeout: Duration::from_secs(match grant {
                GrantType::ClientCredentials => 10,
                // A timeout would lose the new refresh token in the reply.
                GrantType::RefreshToken => 60,
            }),
            allows_http: false,
            classifier: None,
            client: Arc::default(),
        })
    }

    /// The scopes to ask for. Without any, the issuer chooses.
    pub fn scopes(self, scopes: impl IntoIterator<Item: Into<String>>) -> Self {
        Self { scope: Vec::from_iter(scopes.into_iter().map(Into::into)).join(" "), ..self }
    }

    /// Adds a field to the form, such as `audience` or `resource`. It replaces a field of this name
    /// that the grant would send, such as `grant_type`. A name that you give twice is sent twice.
    pub fn parameter(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.parameters.push((name.into(), value.into()));
        self
    }

    /// Sends the id and the secret in the form (`client_secret_post`). The default is HTTP Basic
    /// (`client_secret_basic`), with both values URL-encoded as the RFC asks.
    ///
    /// Try this if a correct secret gets `invalid_client`: some issuers do not decode the header.
    pub fn secret_in_body(self) -> Self {
        Self { is_secret_in_body: true, ..self }
    }

    /// The limit on the request and its reply. The default is 10 s for client credentials, and 60 s
    /// for a refresh token. [`Auth::refresh_timeout`](crate::Auth::refresh_timeout) applies too.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Allows an issuer at `http://` on another machine, as behind a service mesh that adds TLS.
    ///
    /// Without this, only a loopback issuer may use `http://`. With any other, each refresh fails
    /// unsent, since the network could read the secret and the tokens.
    pub fn allow_http(self) -> Self {
        Self { allows_http: true, ..self }
    }

    /// Says what a reply without a token means, for an issuer with errors of its own. `classify`
    /// sees the reply's body, and `None` leaves the reply to the usual rules.
    ///
    /// ```
    /// use reqwest_resilience::{OAuth2, RefreshError};
    ///
    /// let issuer = OAuth2::refresh_token("https://auth.example.com/token", "shop", None)?
    ///     .classifier(|reply| {
    ///         let has_ended = String::from_utf8_lossy(reply.body()).contains("SESSION_ENDED");
    ///         has_ended.then(|| RefreshError::sign_in_required("the session has ended"))
    ///     });
    /// # Ok::<(), reqwest_resilience::ConfigError>(())
    /// ```
    pub fn classifier(
        self,
        classify: impl Fn(&Outcome<'_>) -> Option<RefreshError> + Send + Sync + 'static,
    ) -> Self {
        Self { classifier: Some(Hook(Arc::new(classify))), ..self }
    }

    /// Sends the requests through a client of your own, as for a private certificate authority. The
    /// default client follows no redirect, and opens a new connection for each refresh.
    ///
    /// Add no middleware that retries, except `Resilience`, since a refresh token may work only
    /// once. With refresh tokens, also set `pool_max_idle_per_host(0)`: a request on a connection
    /// that the issuer is just closing looks like a lost reply.
    pub fn client(self, client: impl Into<ClientWithMiddleware>) -> Self {
        // `Resilience` keeps reqwest from resending the request, or from taking it to another
        // origin.
        let client = ClientBuilder::from_client(client.into()).with(Resilience::default()).build();
        Self { client: Arc::new(client.into()), ..self }
    }

    fn request(&self, context: &RefreshContext) -> Result<RequestBuilder, BoxError> {
        if self.url.scheme() == "http" && !self.allows_http && !exchange::is_loopback(&self.url) {
            let text = "the issuer's URL is `http://`, so the network could read the secret and \
                        the tokens; use `https://`, or call `OAuth2::allow_http`";
            return Err(RefreshError::permanent(Explanation::new(text)).into());
        }
        let client = match self.client.get() {
            Some(client) => client,
            None => {
                let built = exchange::default_client(&self.url)?;
                self.client.get_or_init(|| built)
            }
        };
        let mut request = client.post(self.url.clone());
        let mut form = match self.grant {
            GrantType::ClientCredentials => vec![("grant_type", "client_credentials")],
            GrantType::RefreshToken => {
                vec![("grant_type", "refresh_token"), ("refresh_token", stored_token(context)?)]
            }
        };
        match &self.client_secret {
            Some(secret) if !self.is_secret_in_body => {
                let encode = |text: &str| {
                    String::from_iter(form_urlencoded::byte_serialize(text.as_bytes()))
                };
                request = request.basic_auth(encode(&self.client_id), Some(encode(secret)));
            }
            secret => {
                form.push(("client_id", &self.client_id));
                form.extend(secret.as_deref().map(|secret| ("client_secret", secret)));
            }
        }
        if !self.scope.is_empty() {
            form.push(("scope", &self.scope));
        }
        form.retain(|(name, _)| self.parameters.iter().all(|(given, _)| given != name));
        let mut body = form_urlencoded::Serializer::new(String::new());
        Ok(request
            .header(ACCEPT, "application/json")
            .header(CONTENT_TYPE, "application/x-www-form-urlencoded")
            .body(body.extend_pairs(form).extend_pairs(&self.parameters).finish()))
    }
}

fn stored_token(context: &RefreshContext) -> Result<&str, RefreshError> {
    match context.refresh_token().map(str::trim) {
        None => {
            let text =
                "`OAuth2::refresh_token` needs a storage: call `Auth::refresh_token_storage`";
            Err(RefreshError::permanent(Explanation::new(text)))
        }
        Some("") => Err(RefreshError::blocked("the stored refresh token is empty")),
        Some(token) => Ok(token),
    }
}

impl TokenRefresher for OAuth2 {
    async fn refresh(&self, context: RefreshContext) -> Result<Token, BoxError> {
        Ok(exchange::run(self.request(&context)?, self).await?)
    }
}

/// Leaves out the secret and the parameters.
impl fmt::Debug for OAuth2 {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OAuth2")
            .field("grant", &self.grant)
            .field("issuer", &origin::of(&self.url))
            .field("client_id", &self.client_id)
            .field("scope", &self.scope)
            .finish_non_exhaustive()
    }
}
