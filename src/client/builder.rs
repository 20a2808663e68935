//! Building a `Resilience`. The methods that other levels have too come from `config::table`.

use std::sync::Arc;

use reqwest::Request;

use super::Resilience;
use crate::auth::{AllowedEndpoint, Auth, Credentials, JoinToken, SignContext, Signer, TokenStore};
use crate::config::{Config, Layer, origin_setters, table};
use crate::limit::Quotas;
use crate::report::{BoxError, ConfigError, require_origins};
use crate::target::{Provided, Shared};
use crate::telemetry::Telemetry;
use crate::util::hook::Hook;

/// Connects to the store that replicas share.
type StartStore = dyn Fn() -> Result<(Quotas, Hook<JoinToken>), ConfigError> + Send + Sync;

/// Configures a [`Resilience`].
///
/// An [`Api`](crate::Api) or a [`Route`](crate::Route) overrides these settings for some URLs, and
/// [`CallOptions`](crate::CallOptions) for one call.
///
/// ```
/// use std::time::Duration;
/// use reqwest_resilience::{CircuitBreaker, RateLimit, Resilience};
///
/// let resilience = Resilience::builder()
///     .deadline(Duration::from_secs(10))
///     .idempotency_keys(true)
///     .circuit_breaker(CircuitBreaker::default())
///     .rate_limit(RateLimit::per_second(50))
///     .build()?;
/// # Ok::<(), reqwest_resilience::ConfigError>(())
/// ```
///
/// # Errors
///
/// No setter fails or panics. [`build`](Self::build) checks all the values, and its error names the
/// first that cannot work.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ResilienceBuilder {
    /// What the setters have set.
    code: Config,
    /// The config that overrides the setters, until a reload replaces it.
    config: Config,
    auths: Vec<Auth>,
    signers: Vec<Arc<Signer>>,
    allowed: Vec<AllowedEndpoint>,
    pub(crate) start_store: Option<Hook<StartStore>>,
}

impl ResilienceBuilder {
    origin_setters!();

    /// Adds tokens for one origin. Call it once for each.
    pub fn auth(mut self, auth: Auth) -> Self {
        self.auths.push(auth);
        self
    }

    /// Signs each attempt to one origin, such as `https://api.example.com`. Call it once for each.
    ///
    /// `sign` runs after all waiting, so a timestamp in the signature is fresh. It runs under the
    /// call's deadline. If it fails, nothing is sent and the call stops, unless its error is a
    /// [`NotSent`](crate::NotSent). Its own calls to that origin are not signed.
    ///
    /// ```
    /// use std::time::SystemTime;
    /// use reqwest_resilience::Resilience;
    ///
    /// # fn hmac(_: u64, _: &[u8]) -> String { String::new() }
    /// let builder = Resilience::builder().signer("https://api.example.com", |context| async {
    ///     let mut request = context.into_request();
    ///     let now = SystemTime::UNIX_EPOCH.elapsed()?.as_secs();
    ///     let signature = hmac(now, request.body().and_then(|body| body.as_bytes()).unwrap_or_default());
    ///     request.headers_mut().insert("x-signature", format!("t={now},v1={signature}").parse()?);
    ///     Ok(request)
    /// });
    /// ```
    pub fn signer<F, Fut>(mut self, origin: impl AsRef<str>, sign: F) -> Self
    where
        F: Fn(SignContext) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<Request, BoxError>> + Send + 'static,
    {
        self.signers.push(Arc::new(Signer::new(Some(origin.as_ref().into()), sign)));
        self
    }

    /// Lets the credentials for `origin` go to an [endpoint](crate::Api::endpoints) at the origin
    /// `endpoint`, which a [`Config`] may list. The builder's own endpoints are allowed already.
    ///
    /// Without it, a `Config` that would send a token or a signature there is refused, and a
    /// request with credentials of its own goes only to the other endpoints.
    ///
    /// ```
    /// let builder = reqwest_resilience::Resilience::builder()
    ///     .allow_endpoint("https://crm.example.com", "https://eu.example.com");
    /// ```
    pub fn allow_endpoint(mut self, origin: impl AsRef<str>, endpoint: impl AsRef<str>) -> Self {
        let origin = origin.as_ref().into();
        let endpoint = endpoint.as_ref().into();
        self.allowed.push(AllowedEndpoint { origin, endpoint });
        self
    }

    /// Lays `config` over the builder's other settings, whatever the order of the calls.
    ///
    /// [`Resilience::reload`] can replace it later, and so does a second call of this method.
    pub fn config(self, config: Config) -> Self {
        Self { config, ..self }
    }

    /// Checks the settings and makes the middleware.
    ///
    /// # Errors
    ///
    /// If a setting cannot work. The error names it and its value.
    pub fn build(mut self) -> Result<Resilience, ConfigError> {
        require_origins("auth", self.auths.iter().map(|auth| &auth.origin))?;
        require_origins("signer", self.signers.iter().flat_map(|signer| &signer.origin))?;
        self.auths.iter().try_for_each(Auth::validate)?;
        self.allowed.iter().try_for_each(AllowedEndpoint::validate)?;
        // A bad value in code is an error even while a `Config` hides it.
        self.code.validate()?;
        self.code.layer.refresh_timeout =
            self.auths.iter().filter_map(|auth| auth.refresh_timeout).max();

        let telemetry = Telemetry::default();
        let (quotas, join_token) = self.start_store.map(|Hook(start)| start()).transpose()?.unzip();
        let tokens = self.auths.into_iter().map(|auth| {
            let store = TokenStore::new(auth, join_token.clone(), telemetry.clone())?;
            Ok((store.origin().clone(), Arc::new(store)))
        });
        self.allowed.extend(AllowedEndpoint::implied_by(&self.code));
        let signers = self.signers.into_iter();
        let credentials = Credentials {
            tokens: tokens.collect::<Result<_, ConfigError>>()?,
            signers: signers.filter_map(|signer| Some((signer.origin.clone()?, signer))).collect(),
            allowed: self.allowed.into_iter().collect(),
        };
        let provided = Provided { credentials, quotas };
        Ok(Resilience(Arc::new(Shared::new(self.code, provided, telemetry, &self.config)?)))
    }

    #[cfg(feature = "webhooks")]
    pub(crate) fn default_read_timeout(mut self, timeout: std::time::Duration) -> Self {
        self.layer().default_read_timeout = Some(timeout);
        self
    }

    fn client(&mut self) -> &mut Config {
        &mut self.code
    }

    fn layer(&mut self) -> &mut Layer {
        &mut self.code.layer
    }
}

table::call_settings!(ResilienceBuilder);
table::route_settings!(ResilienceBuilder);
table::code_settings!(ResilienceBuilder);
table::hook_settings!(ResilienceBuilder);
table::api_settings!(ResilienceBuilder);
table::client_settings!(ResilienceBuilder);
