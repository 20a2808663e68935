//! Settings as the user gives them. This folder holds no state.
//!
//! [`table`] declares each setting once. Each level, from [`Config`] down to [`CallOptions`], holds
//! a [`Layer`] of optional values. `target` combines the layers into the [`Settings`] of a request.

mod api;
mod checkpoint;
mod endpoints;
mod expand;
#[cfg(feature = "serde")]
mod file;
mod layer;
pub(crate) mod merge;
mod options;
pub(crate) mod pattern;
mod route;
mod setters;
pub(crate) mod sharing;
pub(crate) mod table;
mod times;

use std::collections::BTreeMap;

use http::HeaderName;

pub use self::api::Api;
pub(crate) use self::api::BaseUrl;
pub(crate) use self::checkpoint::{Checkpoint, Placement};
pub(crate) use self::endpoints::Affinity;
use self::merge::merge;
pub use self::options::CallOptions;
pub use self::route::Route;
pub(crate) use self::setters::origin_setters;
pub(crate) use self::table::{Layer, Settings};
use crate::limit::RateLimit;
use crate::report::{ConfigError, Validate, require, require_origins};
use crate::util::origin::Origin;

/// Settings that can change while the program runs.
///
/// Give it to [`ResilienceBuilder::config`](crate::ResilienceBuilder::config) at the start, and to
/// [`Resilience::reload`](crate::Resilience::reload) later. Each value in it replaces the builder's
/// value for the same setting at the same level: the client, an [`Api`] or a [`Route`]. A limit or
/// a breaker is replaced whole, but keeps the builder's hooks, and its `across_partitions` and
/// `shared` unless you give those. A `Config` holds no tokens or other secrets.
///
/// With the feature `serde` it is read from any self-describing format, such as TOML, YAML or JSON.
/// Most keys have the name of a method, here or on `Api` or `Route`. `"off"` stands for a method
/// such as `no_rate_limit`, and a duration needs a unit. A number, a boolean or a list with commas
/// can be text, so it can come from the environment. The manual's page on settings lists every
/// form.
///
/// ```
/// # #[cfg(feature = "serde")] {
/// use reqwest_resilience::{Config, Resilience};
///
/// let config: Config = toml::from_str(r#"
///     read_timeout = "5s"
///
///     [apis.crm]
///     url = "https://crm.example.com/v2"
///     backoff = { base = "200ms", cap = "10s" }
///     rate_limit = { requests = 20, per = "1s" }  # or "adaptive"; add `shared = true` for replicas
///     concurrency = 10                            # or "adaptive"
///     circuit_breaker = { open_for = "5s" }       # or "on"
///
///     [[apis.crm.routes]]
///     path = "/leads/{id}/report"                 # below the API's URL
///     methods = ["POST"]
///     read_only = true
///     deadline = "off"
/// "#)?;
/// let resilience = Resilience::builder().config(config).build()?;
/// # }
/// # Ok::<(), reqwest_resilience::BoxError>(())
/// ```
///
/// A `Config` can also be made in code, with no feature:
///
/// ```
/// use std::time::Duration;
/// use reqwest_resilience::{Api, Config, RateLimit};
///
/// let crm = Api::new("crm", "https://crm.example.com/v2").rate_limit(RateLimit::per_second(20));
/// let config = Config::new().read_timeout(Duration::from_secs(5)).api(crm);
/// ```
///
/// # Errors
///
/// Reading fails on an unknown key or a value of the wrong form. A value that cannot work, such as
/// a rate of zero, fails `build` or `reload`. Each error names the key, such as
/// `apis.crm.rate_limit.requests`.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Config {
    pub(crate) layer: Layer,
    pub(crate) idempotency_keys_for: Vec<(Origin, HeaderName)>,
    pub(crate) rate_limit_for: Vec<(Origin, RateLimit)>,
    pub(crate) propagate_to: Option<Vec<Origin>>,
    pub(crate) apis: Vec<Api>,
}

impl Config {
    /// A config that changes nothing.
    pub fn new() -> Self {
        Self::default()
    }

    origin_setters!();

    fn client(&mut self) -> &mut Self {
        self
    }

    fn layer(&mut self) -> &mut Layer {
        &mut self.layer
    }

    /// This config laid over `code`, the builder's valid settings. The result is valid and
    /// complete. Its lists of origins are sorted, which the methods that look for an origin rely
    /// on.
    pub(crate) fn over(&self, code: &Self) -> Result<Self, ConfigError> {
        self.validate()?;
        api::validate_over(&self.apis, &code.apis)?;
        let general_limit = code.layer.rate_limit.as_ref().and_then(Option::as_ref);
        let mut propagate_to = self.propagate_to.as_ref().or(code.propagate_to.as_ref()).cloned();
        propagate_to.iter_mut().for_each(|origins| origins.sort());
        let merged = Self {
            layer: self.layer.over(&code.layer),
            idempotency_keys_for: merge_by_origin(
                &self.idempotency_keys_for,
                &code.idempotency_keys_for,
                |header, _| header,
            ),
            rate_limit_for: merge_by_origin(
                &self.rate_limit_for,
                &code.rate_limit_for,
                |own, code| own.replacing(code.or(general_limit)),
            ),
            propagate_to,
            apis: merge(&self.apis, &code.apis, &[Api::has_same_name], Api::over),
        };
        api::validate_together(&merged.apis)?;
        Ok(merged)
    }

    pub(crate) fn rate_limit_of(&self, origin: &Origin) -> Option<&RateLimit> {
        find_by_origin(&self.rate_limit_for, origin)
    }

    pub(crate) fn propagates_to(&self, origin: &Origin) -> bool {
        self.propagate_to.as_ref().is_some_and(|peers| peers.binary_search(origin).is_ok())
    }

    /// The client's layer, with the settings that name `origin` applied.
    pub(crate) fn layer_of(&self, origin: &Origin) -> Layer {
        let mut layer = self.layer.clone();
        if let Some(header) = find_by_origin(&self.idempotency_keys_for, origin) {
            layer.idempotency_keys = Some(true);
            layer.idempotency_header = Some(header.clone());
        }
        if let Some(limit) = self.rate_limit_of(origin) {
            layer.rate_limit = Some(Some(limit.clone()));
            layer.keep_hooks();
        }
        layer
    }

    pub(crate) fn validate(&self) -> Result<(), ConfigError> {
        self.layer.validate()?;
        let with_keys = self.idempotency_keys_for.iter().map(|(origin, _)| origin);
        require_origins("idempotency_keys_for", with_keys)?;
        require_origins("rate_limit_for", self.rate_limit_for.iter().map(|(origin, _)| origin))?;
        require_origins("propagate_to", self.propagate_to.iter().flatten())?;
        for (origin, limit) in &self.rate_limit_for {
            limit
                .validate()
                .map_err(|error| error.note(format_args!("in `rate_limit_for` {origin:?}")))?;
        }
        api::validate_each(&self.apis)
    }
}

table::call_settings!(Config);
table::route_settings!(Config);
table::code_settings!(Config);
table::hook_settings!(Config);
table::api_settings!(Config);
table::client_settings!(Config);

/// The entries of both lists, sorted by origin. `combine` gets each entry of `own`, and the entry
/// of `code` for the same origin.
fn merge_by_origin<T: Clone>(
    own: &[(Origin, T)],
    code: &[(Origin, T)],
    combine: impl Fn(T, Option<&T>) -> T,
) -> Vec<(Origin, T)> {
    let mut merged = BTreeMap::from_iter(code.iter().cloned());
    for (origin, value) in own.iter().cloned() {
        let value = combine(value, merged.get(&origin));
        merged.insert(origin, value);
    }
    merged.into_iter().collect()
}

fn find_by_origin<'a, T>(sorted: &'a [(Origin, T)], origin: &Origin) -> Option<&'a T> {
    let index = sorted.binary_search_by_key(&origin, |(key, _)| key).ok()?;
    Some(&sorted[index].1)
}

/// Checks a name that logs and metrics will show.
fn validate_name(setting: &'static str, name: &str) -> Result<(), ConfigError> {
    let is_valid = !name.trim().is_empty() && name.len() <= 128 && !name.contains(char::is_control);
    require(is_valid, setting, name, "must have 1 to 128 bytes, and no control character")
}
