//! Building a `Resilience`. The methods that other levels have too are in `config::setters`.

use std::sync::Arc;

use reqwest::Request;

use super::{Resilience, Shared};
use crate::auth::{Auth, Credentials, SignContext, Signer, TokenStore};
use crate::config::{
    AllowedEndpoint, Config, Layer, Provided, api_setters, client_setters, route_setters,
};
#[cfg(feature = "valkey")]
use crate::limit::Quotas;
use crate::report::{BoxError, ConfigError};
#[cfg(feature = "valkey")]
use crate::state::valkey::{Store, Valkey};
use crate::telemetry::Telemetry;
use crate::util::origin::Origin;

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
    code: Config,
    config: Config,
    auths: Vec<Auth>,
    signers: Vec<Arc<Signer>>,
    allowed: Vec<AllowedEndpoint>,
    #[cfg(feature = "valkey")]
    valkey: Option<Valkey>,
}

impl ResilienceBuilder {
    route_setters!();
    api_setters!();
    client_setters!();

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

    /// Gives the store for the [limits](crate::RateLimit::shared) and the [tokens](Auth::shared)
    /// that all replicas of your service share. Circuits and retry budgets stay in each replica.
    ///
    /// [`build`](Self::build) then starts one thread for the store, which ends when the middleware
    /// and all its clones are gone. Each `Resilience` that is built counts as one replica.
    ///
    /// Needs the feature `valkey`.
    #[cfg(feature = "valkey")]
    pub fn shared_state(self, valkey: Valkey) -> Self {
        Self { valkey: Some(valkey), ..self }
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
    pub fn build(self) -> Result<Resilience, ConfigError> {
        Origin::validate("auth", self.auths.iter().map(|auth| &auth.origin))?;
        Origin::validate("signer", self.signers.iter().flat_map(|signer| &signer.origin))?;
        self.auths.iter().try_for_each(Auth::validate)?;
        self.allowed.iter().try_for_each(AllowedEndpoint::validate)?;
        // A bad value in code is an error even while a `Config` hides it.
        self.code.validate()?;

        let (auths, telemetry) = (self.auths, Telemetry::default());
        #[cfg(feature = "valkey")]
        let store = self.valkey.as_ref().map(Store::start).transpose()?;
        #[cfg(feature = "valkey")]
        let auths = auths.into_iter().map(|auth| auth.with_store(store.as_ref()));
        #[cfg(feature = "valkey")]
        let auths = auths.collect::<Result<Vec<_>, _>>()?;

        let tokens = auths.into_iter().map(|it| Arc::new(TokenStore::new(it, telemetry.clone())));
        let credentials = Credentials {
            tokens: tokens.collect(),
            signers: self.signers,
            allowed: self
                .allowed
                .into_iter()
                .chain(AllowedEndpoint::implied_by(&self.code))
                .collect(),
        };
        let provided = Provided {
            credentials,
            #[cfg(feature = "valkey")]
            quotas: store.as_ref().map(Quotas::new),
        };
        Ok(Resilience(Arc::new(Shared::new(self.code, provided, telemetry, &self.config)?)))
    }

    #[cfg(feature = "webhooks")]
    pub(crate) fn default_read_timeout(mut self, timeout: std::time::Duration) -> Self {
        self.layer().read_timeout.get_or_insert(timeout);
        self
    }

    fn client(&mut self) -> &mut Config {
        &mut self.code
    }

    fn layer(&mut self) -> &mut Layer {
        &mut self.code.layer
    }
}
