//! All tokens and signers of one client, and the origins that they may go to.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures_util::future::join_all;

use super::signer::Signer;
use super::store::TokenStore;
use crate::report::{ConfigError, require_origins};
use crate::util::origin::Origin;
use crate::util::secrets;

/// The tokens and signers that the builder was given. No `Config` can change where they go.
pub(crate) struct Credentials {
    pub(crate) tokens: BTreeMap<Origin, Arc<TokenStore>>,
    pub(crate) signers: BTreeMap<Origin, Arc<Signer>>,
    pub(crate) allowed: BTreeSet<AllowedEndpoint>,
}

impl Credentials {
    /// A storage for refresh tokens may itself need a token, so the `Auth`s without one stop last.
    pub(crate) async fn shut_down(&self) {
        for has_storage in [true, false] {
            let stores =
                self.tokens.values().filter(|store| store.auth.storage.is_some() == has_storage);
            join_all(stores.map(|store| store.shutdown.begin())).await;
        }
    }

    /// The origins whose requests may get a credential that reqwest would send on with a redirect.
    pub(crate) fn exposed_origins(&self) -> Vec<Origin> {
        let tokens = self.tokens.iter().filter(|(_, store)| secrets::is_forwarded(store.header()));
        let own = BTreeSet::from_iter(tokens.map(|(origin, _)| origin).chain(self.signers.keys()));
        let endpoints = self.allowed.iter().filter(|pair| own.contains(&&pair.origin));
        endpoints.map(|pair| &pair.endpoint).chain(own.iter().copied()).cloned().collect()
    }

    pub(crate) fn of(&self, origin: &Origin) -> (Option<Arc<TokenStore>>, Option<Arc<Signer>>) {
        (self.tokens.get(origin).cloned(), self.signers.get(origin).cloned())
    }
}

/// Says that the credentials for `origin` may also go to `endpoint`. Only code can say so.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct AllowedEndpoint {
    pub(crate) origin: Origin,
    pub(crate) endpoint: Origin,
}

impl AllowedEndpoint {
    pub(crate) fn validate(&self) -> Result<(), ConfigError> {
        require_origins("allow_endpoint", [&self.origin])?;
        require_origins("allow_endpoint", [&self.endpoint])
    }
}
