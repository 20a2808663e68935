//! An API's endpoints as the user sets them, and what a call may say about them.

use std::sync::Arc;

use url::Url;

use super::Config;
use super::api::BaseUrl;
use crate::auth::AllowedEndpoint;
use crate::balance::{Balance, MAX_ENDPOINTS};
use crate::report::{ConfigError, EndpointName, require};
use crate::util::origin;

#[derive(Clone, Debug, Default)]
pub(crate) struct EndpointSettings {
    pub(crate) urls: Option<Vec<BaseUrl>>,
    pub(crate) balance: Option<Balance>,
    pub(crate) share_keys: Option<bool>,
}

impl EndpointSettings {
    /// These settings of a `Config`, laid over the builder's. The builder's `share_keys` holds only
    /// for the endpoints that the builder lists.
    pub(crate) fn over(&self, code: &Self) -> Self {
        let is_known = |url| code.urls.as_ref().is_some_and(|known| known.contains(url));
        let all_are_known = self.urls.iter().flatten().all(is_known);
        Self {
            urls: self.urls.as_ref().or(code.urls.as_ref()).cloned(),
            balance: self.balance.or(code.balance),
            share_keys: self.share_keys.or(code.share_keys.filter(|_| all_are_known)),
        }
    }

    pub(crate) fn validate(&self) -> Result<(), ConfigError> {
        let urls = self.urls.as_deref().unwrap_or_default();
        let rule = "is over the limit of 64 endpoints";
        require(urls.len() <= MAX_ENDPOINTS, "endpoints", urls.len(), rule)?;
        urls.iter().enumerate().try_for_each(|(index, url)| {
            url.validate("endpoints")?;
            require(!urls[..index].contains(url), "endpoints", url, "is given twice")
        })
    }

    pub(crate) fn valid_urls(&self) -> impl Iterator<Item = &Url> {
        self.urls.iter().flatten().filter_map(BaseUrl::valid)
    }
}

impl AllowedEndpoint {
    pub(crate) fn new(url: &Url, endpoint: &Url) -> Self {
        Self { origin: (*origin::of(url)).into(), endpoint: (*origin::of(endpoint)).into() }
    }

    /// The endpoints that the builder lists itself, and so allows.
    pub(crate) fn implied_by(code: &Config) -> impl Iterator<Item = Self> {
        let apis = code.apis.iter().filter_map(|api| Some((api.url.as_ref()?.valid()?, api)));
        apis.flat_map(|(url, api)| {
            api.endpoints.valid_urls().map(|endpoint| Self::new(url, endpoint))
        })
    }
}

/// What a call says about the endpoint that it goes to.
#[derive(Clone, Debug)]
pub(crate) enum Affinity {
    /// The user chose this endpoint, and the call may use no other.
    Only(BaseUrl),
    /// An earlier try may have acted at this endpoint. `None` stands for the API's own URL.
    Bound(Option<BaseUrl>),
    /// This endpoint is tried first, even if it is ejected or an earlier round has failed there.
    First(Arc<EndpointName>),
}
