//! The tokens of one `Auth`, with a cache for each partition.

use std::sync::Arc;

use http::header::AUTHORIZATION;
use http::{HeaderMap, HeaderName};
use tokio::time::Instant;

use super::cache::TokenCache;
use super::call::CallTokens;
use super::rotation::EvictedRotations;
use super::settings::Auth;
use super::shutdown::Shutdown;
use super::source::{JoinToken, TokenSource};
use crate::report::{ConfigError, require};
use crate::state::{PartitionName, Table};
use crate::telemetry::Telemetry;
use crate::util::hook::{self, Hook};
use crate::util::origin::Origin;

pub(crate) struct TokenStore {
    pub(super) auth: Arc<Auth>,
    join: Option<Hook<JoinToken>>,
    telemetry: Telemetry,
    pub(super) shutdown: Shutdown,
    /// Calls without a partition use the entry that is never evicted, so an eviction cannot bring
    /// the initial token back into use.
    caches: Table<TokenCache>,
    evicted: Arc<EvictedRotations>,
}

impl TokenStore {
    /// `join` is `Some` if the client has a store that replicas share.
    pub(crate) fn new(
        auth: Auth,
        join: Option<Hook<JoinToken>>,
        telemetry: Telemetry,
    ) -> Result<Self, ConfigError> {
        let rule = "needs a store: call `shared_state` on the builder";
        require(join.is_some() || auth.sharing_key.is_none(), "auth.shared", &auth.origin, rule)?;
        let (shutdown, caches, evicted) = Default::default();
        Ok(Self { auth: Arc::new(auth), join, telemetry, shutdown, caches, evicted })
    }

    pub(crate) fn origin(&self) -> &Origin {
        &self.auth.origin
    }

    pub(crate) fn header(&self) -> &HeaderName {
        &self.auth.header
    }

    /// Whether a request with these `headers` has a credential that takes the token's place.
    pub(crate) fn yields_to(&self, headers: &HeaderMap) -> bool {
        headers.contains_key(AUTHORIZATION) || headers.contains_key(self.header())
    }

    /// Whether the refresher of these tokens is making this call, which must then not wait for one.
    pub(crate) fn is_refreshing(&self) -> bool {
        hook::in_refresher_of(&self.auth)
    }

    pub(crate) fn for_call(
        &self,
        partition: Option<&PartitionName>,
        capacity: usize,
        now: Instant,
    ) -> CallTokens {
        CallTokens::new(self.cache(partition, capacity, now))
    }

    /// Makes the cache if there is none, since an initial or a shared token must be forgotten too.
    pub(crate) fn forget(&self, partition: Option<&PartitionName>, capacity: usize) {
        self.cache(partition, capacity, Instant::now()).forget();
    }

    fn cache(
        &self,
        partition: Option<&PartitionName>,
        capacity: usize,
        now: Instant,
    ) -> Arc<TokenCache> {
        self.caches.get_or_insert(partition.map(PartitionName::key), capacity, now, || {
            let join = self.join.as_ref().map(|Hook(join)| &**join);
            let source =
                TokenSource::new(&self.auth, partition, join, self.shutdown.clone(), &self.evicted);
            TokenCache::new(source, self.telemetry.clone())
        })
    }
}
