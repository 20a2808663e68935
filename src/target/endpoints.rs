//! Working out an API's endpoints, and which credentials each one gets.

use std::sync::Arc;

use tokio::time::Instant;
use url::Url;

use super::level::Target;
use crate::auth::{AllowedEndpoint, Credentials};
use crate::balance::{Endpoint, EndpointState, Endpoints};
use crate::config::Api;
use crate::report::{ConfigError, EndpointName, require};

/// The endpoints of a valid `api`, if it has any. `origin` is the target of its origin. An endpoint
/// that is also in `old` keeps its state.
pub(crate) fn resolve(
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
