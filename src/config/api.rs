//! A named API, and its base URL.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use url::{Position, Url};

use super::endpoints::EndpointSettings;
use super::merge::merge;
use super::route::{self, Route};
use super::{Layer, pattern, table, validate_name};
use crate::balance::Balance;
use crate::report::{ConfigError, require};
use crate::util::origin::{self, Origin};

const MAX_APIS: usize = 1000;

/// Settings for all requests below one base URL.
///
/// A request belongs to the API with the longest URL that matches its origin and whole segments of
/// its path. What the API leaves unset comes from the client. It has its own retry budget, circuit
/// and rate limit for each partition, even if it takes their settings from the client. Its name is
/// the `service` label in logs and metrics. Tokens belong to an origin, and not to an API: see
/// [`Auth`](crate::Auth).
///
/// ```
/// use reqwest_resilience::{Api, CircuitBreaker, RateLimit, Resilience};
///
/// let crm = Api::new("crm", "https://crm.example.com/v2")
///     .rate_limit(RateLimit::per_second(20))
///     .circuit_breaker(CircuitBreaker::default());
/// let resilience = Resilience::builder().api(crm).build()?;
/// # Ok::<(), reqwest_resilience::ConfigError>(())
/// ```
///
/// # Errors
///
/// `build` and `reload` fail if two APIs have the same name or the same URL, or if a URL has
/// credentials, a query or a fragment. A name can have 128 bytes, and a URL's path 64 segments and
/// 8,192 bytes. The builder and a [`Config`](crate::Config) can each have 1,000 APIs.
#[derive(Clone, Debug)]
#[must_use]
pub struct Api {
    pub(crate) name: Arc<str>,
    /// A file may omit the URL if the builder has an API of the same name.
    pub(crate) url: Option<BaseUrl>,
    pub(crate) layer: Layer,
    pub(crate) routes: Vec<Route>,
    pub(crate) endpoints: EndpointSettings,
}

impl Api {
    /// An API at a `url` such as `https://crm.example.com/v2`. A last slash makes no difference.
    pub fn new(name: impl AsRef<str>, url: impl AsRef<str>) -> Self {
        let name = name.as_ref().into();
        let url = Some(url.as_ref().into());
        let (layer, routes, endpoints) = Default::default();
        Self { name, url, layer, routes, endpoints }
    }

    /// Adds settings for some of the API's paths. The order of routes makes no difference.
    pub fn route(mut self, route: Route) -> Self {
        self.routes.push(route);
        self
    }

    /// Sends the API's requests to these base URLs in place of its own. There can be up to 64.
    ///
    /// Calls still address the API's URL, which need not be in the list. Each attempt goes to one
    /// endpoint, and a retry or a hedge prefers one that the call has not tried. Each endpoint has
    /// its own circuit. A write that may have acted stays with its endpoint, unless its method is
    /// idempotent. Behind an outer `Resilience`, such a write always goes to one endpoint: the API's
    /// own URL if it is listed, and otherwise the first. An empty list turns endpoints off.
    ///
    /// An endpoint gets the token and the signature for its own origin. If there are none, it gets
    /// the API's. An endpoint that only a [`Config`](crate::Config) lists gets no credential that
    /// was meant for another origin, unless the builder
    /// [allows](crate::ResilienceBuilder::allow_endpoint) it.
    ///
    /// ```
    /// use reqwest_resilience::Api;
    ///
    /// let crm = Api::new("crm", "https://crm.example.com/v2")
    ///     .endpoints(["https://eu.example.com/v2", "https://us.example.com/v2"]);
    /// ```
    pub fn endpoints(mut self, urls: impl IntoIterator<Item: AsRef<str>>) -> Self {
        self.endpoints.urls = Some(urls.into_iter().map(|url| url.as_ref().into()).collect());
        self
    }

    /// How calls are spread over the [endpoints](Self::endpoints). The default is
    /// [`Balance::Ordered`].
    pub fn balance(mut self, balance: Balance) -> Self {
        self.endpoints.balance = Some(balance);
        self
    }

    /// States that an idempotency key used at one [endpoint](Self::endpoints) is known at all of
    /// them. A keyed write that may have acted can then move to another. Off by default. A
    /// [`Config`](crate::Config) that adds an endpoint must set this again.
    pub fn endpoints_share_keys(mut self, share: bool) -> Self {
        self.endpoints.share_keys = Some(share);
        self
    }

    fn layer(&mut self) -> &mut Layer {
        &mut self.layer
    }

    /// The URL of an API that has passed [`validate_together`].
    pub(crate) fn base(&self) -> &Url {
        self.url.as_ref().and_then(BaseUrl::valid).expect("the API was validated")
    }

    pub(crate) fn origin(&self) -> Origin {
        (*origin::of(self.base())).into()
    }

    pub(crate) fn has_same_name(&self, other: &Self) -> bool {
        self.name == other.name
    }

    /// This API laid over the builder's API of the same name.
    pub(crate) fn over(&self, code: &Self) -> Self {
        Self {
            name: Arc::clone(&self.name),
            url: self.url.as_ref().or(code.url.as_ref()).cloned(),
            layer: self.layer.over(&code.layer),
            routes: merge(&self.routes, &code.routes, &Route::IS_SAME, Route::over),
            endpoints: self.endpoints.over(&code.endpoints),
        }
    }

    fn validate(&self) -> Result<(), ConfigError> {
        self.url.iter().try_for_each(|url| url.validate("url"))?;
        self.endpoints.validate()?;
        self.layer.validate()?;
        route::validate_each(&self.routes)
    }

    /// Adds this API's place to the setting that `error` names.
    pub(crate) fn locate(&self, error: ConfigError) -> ConfigError {
        error.within(format_args!("apis.{}", self.name))
    }
}

table::call_settings!(Api);
table::route_settings!(Api);
table::code_settings!(Api);
table::hook_settings!(Api);
table::path_settings!(Api);
table::api_settings!(Api);

/// Checks the APIs of the builder or of a `Config` alone. They may still be incomplete.
pub(crate) fn validate_each(apis: &[Api]) -> Result<(), ConfigError> {
    require(apis.len() <= MAX_APIS, "apis", apis.len(), "is over the limit of 1000 APIs")?;
    for (index, api) in apis.iter().enumerate() {
        validate_name("apis", &api.name)?;
        let is_repeated = apis[..index].iter().any(|other| api.has_same_name(other));
        require(!is_repeated, "apis", &api.name, "is given twice")?;
        api.validate().map_err(|error| api.locate(error))?;
    }
    Ok(())
}

/// Checks each API against the builder's API of the same name.
pub(crate) fn validate_over(apis: &[Api], code: &[Api]) -> Result<(), ConfigError> {
    for api in apis {
        if let Some(code) = code.iter().find(|other| other.has_same_name(api)) {
            route::validate_over(&api.routes, &code.routes).map_err(|error| api.locate(error))?;
        }
    }
    Ok(())
}

/// Checks that the APIs of the builder and the `Config` together are complete, and do not conflict.
pub(crate) fn validate_together(apis: &[Api]) -> Result<(), ConfigError> {
    let mut names_by_url = HashMap::new();
    for api in apis {
        if api.url.is_none() {
            let rule = "is missing, and the code has no API of this name";
            return Err(api.locate(ConfigError::new("url", format_args!("the URL"), rule)));
        }
        if let Some(other) = names_by_url.insert(api.base(), &api.name) {
            let rule = format!("is the same as `apis.{other}.url`");
            return Err(api.locate(ConfigError::new("url", format_args!("the URL"), rule)));
        }
        route::validate_together(&api.routes).map_err(|error| api.locate(error))?;
    }
    Ok(())
}

/// The URL of an API or an endpoint. A bad one is kept, without its secrets, for validation to
/// report.
#[derive(Clone, PartialEq)]
pub(crate) enum BaseUrl {
    /// The path has no empty segment, so equal URLs match the same requests.
    Valid(Url),
    Invalid(String),
}

impl BaseUrl {
    pub(crate) fn valid(&self) -> Option<&Url> {
        match self {
            Self::Valid(url) => Some(url),
            Self::Invalid(_) => None,
        }
    }

    pub(crate) fn validate(&self, setting: &'static str) -> Result<(), ConfigError> {
        let rule = "must be a URL such as https://api.example.com/v2, \
                    without credentials, query, fragment or placeholder, \
                    and with a path of at most 64 segments and 8192 bytes";
        require(self.valid().is_some(), setting, self, rule)
    }
}

impl From<&str> for BaseUrl {
    fn from(text: &str) -> Self {
        let is_plain = |url: &Url| {
            origin::is_http(url)
                && !origin::has_credentials(url)
                && url[Position::AfterPath..].is_empty()
                && pattern::is_short_enough(url.path())
        };
        match Url::parse(text) {
            Ok(mut url) if is_plain(&url) && !text.contains(['{', '}']) => {
                let segments = url.path().split('/').filter(|segment| !segment.is_empty());
                url.set_path(&Vec::from_iter(segments).join("/"));
                Self::Valid(url)
            }
            _ => Self::Invalid(origin::without_secrets(text)),
        }
    }
}

/// Shows only the origin, since some APIs have a secret in their path.
impl fmt::Debug for BaseUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Valid(url) => origin::of(url).fmt(f),
            Self::Invalid(text) => text.fmt(f),
        }
    }
}
