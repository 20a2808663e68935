//! An API's endpoints as the user sets them, and which credentials each one gets.

use std::sync::Arc;

use tokio::time::Instant;
use url::Url;

use super::api::BaseUrl;
use super::{Api, Config, Target};
use crate::auth::Credentials;
use crate::balance::{Balance, Endpoint, EndpointName, EndpointState, Endpoints, MAX_ENDPOINTS};
use crate::report::{ConfigError, require};
use crate::util::origin::{self, Origin};

#[derive(Clone, Debug, Default)]
pub(super) struct EndpointSettings {
    pub(super) urls: Option<Vec<BaseUrl>>,
    pub(super) balance: Option<Balance>,
    pub(super) share_keys: Option<bool>,
}

impl EndpointSettings {
    /// These settings of a `Config`, laid over the `code`'s.
    /// The code's `share_keys` holds only for the endpoints that the code lists.
    pub(super) fn over(&self, code: &Self) -> Self {
        let is_known = |url| code.urls.as_ref().is_some_and(|known| known.contains(url));
        let is_promised = self.urls.iter().flatten().all(is_known);
        Self {
            urls: self.urls.as_ref().or(code.urls.as_ref()).cloned(),
            balance: self.balance.or(code.balance),
            share_keys: self.share_keys.or(code.share_keys.filter(|_| is_promised)),
        }
    }

    pub(super) fn validate(&self) -> Result<(), ConfigError> {
        let urls = self.urls.as_deref().unwrap_or_default();
        let rule = "is over the limit of 64 endpoints";
        require(urls.len() <= MAX_ENDPOINTS, "endpoints", urls.len(), rule)?;
        urls.iter().enumerate().try_for_each(|(index, url)| {
            url.validate("endpoints")?;
            require(!urls[..index].contains(url), "endpoints", url, "is given twice")
        })
    }

    fn valid_urls(&self) -> impl Iterator<Item = &Url> {
        self.urls.iter().flatten().filter_map(BaseUrl::valid)
    }
}

/// Code lets the credentials for one origin go to an endpoint at another.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct AllowedEndpoint {
    pub(crate) origin: Origin,
    pub(crate) endpoint: Origin,
}

impl AllowedEndpoint {
    fn new(url: &Url, endpoint: &Url) -> Self {
        Self { origin: (*origin::of(url)).into(), endpoint: (*origin::of(endpoint)).into() }
    }

    /// The endpoints that the `code` lists itself, and so allows.
    pub(crate) fn implied_by(code: &Config) -> impl Iterator<Item = Self> {
        let apis = code.apis.iter().filter_map(|api| Some((api.url.as_ref()?.valid()?, api)));
        apis.flat_map(|(url, api)| api.endpoints.valid_urls().map(|it| Self::new(url, it)))
    }

    pub(crate) fn validate(&self) -> Result<(), ConfigError> {
        Origin::validate("allow_endpoint", [&self.origin])?;
        Origin::validate("allow_endpoint", [&self.endpoint])
    }
}

/// The endpoints of a valid `api`, if it has any. `origin` is the target of its origin. Each one
/// that is among the `old` keeps its state.
pub(super) fn resolve(
    api: &Api,
    origin: &Target,
    credentials: &Credentials,
    old: Option<&Endpoints>,
) -> Result<Option<Arc<Endpoints>>, ConfigError> {
    let endpoint = |(index, url): (usize, &Url)| {
        let pair = AllowedEndpoint::new(api.base(), url);
        let is_trusted = pair.origin == pair.endpoint || credentials.allowed.contains(&pair);
        let (tokens, signer) = credentials.of(&pair.endpoint);
        let needs_trust = (tokens.is_none() && origin.tokens.is_some())
            || (signer.is_none() && origin.signer.is_some());
        let rule = "would get the token or the signature for the API's own origin; give it an \
                    `Auth` or a signer of its own, or call `allow_endpoint` on the builder";
        require(is_trusted || !needs_trust, "endpoints", &pair.endpoint, rule)?;
        let state = old.and_then(|old| old.find(url)).map(|old| Arc::clone(&old.state));
        Ok(Endpoint {
            name: Arc::new(EndpointName { index, url: url.clone() }),
            state: state.unwrap_or_else(|| Arc::new(EndpointState::new(Instant::now()))),
            has_own_auth: tokens.is_some() && pair.origin != pair.endpoint,
            tokens: tokens.or_else(|| origin.tokens.clone()),
            signer: signer.or_else(|| origin.signer.clone()),
            is_trusted,
        })
    };
    let settings = &api.endpoints;
    let list = settings.valid_urls().enumerate().map(endpoint).collect::<Result<Box<_>, _>>();
    let list = list.map_err(|error| api.locate(error))?;
    Ok((!list.is_empty()).then(|| {
        Arc::new(Endpoints {
            base: api.base().clone(),
            list,
            balance: settings.balance.unwrap_or_default(),
            share_keys: settings.share_keys.unwrap_or(false),
            has_warned: false.into(),
        })
    }))
}

/// What a call says about the endpoint that it goes to.
#[derive(Clone, Debug)]
pub(crate) enum Affinity {
    /// The user's choice. No other will do.
    Only(BaseUrl),
    /// An earlier try may have acted there, or with `None`, at the API's own URL.
    #[cfg_attr(not(any(feature = "outbox-sqlite", feature = "outbox-postgres")), expect(dead_code))]
    Bound(Option<BaseUrl>),
    /// It is tried first, unless it is left out.
    Preferred(Arc<EndpointName>),
}
