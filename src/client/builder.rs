use std::sync::Arc;

use super::{Resilience, Shared};
use crate::auth::Auth;
use crate::config::{Config, Layer, api_setters, client_setters, route_setters};
use crate::report::ConfigError;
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
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ResilienceBuilder {
    code: Config,
    config: Config,
    auths: Vec<Auth>,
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
        self.auths.iter().try_for_each(Auth::validate)?;
        Ok(Resilience(Arc::new(Shared::new(self.code, self.auths, &self.config)?)))
    }

    fn client(&mut self) -> &mut Config {
        &mut self.code
    }

    fn layer(&mut self) -> &mut Layer {
        &mut self.code.layer
    }
}
