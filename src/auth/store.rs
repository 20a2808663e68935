//! The tokens of one `Auth`, with a cache for each partition.

use std::sync::Arc;

use http::header::AUTHORIZATION;
use http::{HeaderMap, HeaderName};
use tokio::time::Instant;

use super::shutdown::Shutdown;
use super::{Auth, CallTokens, TokenCache};
use crate::state::{PartitionName, Table};
use crate::telemetry::Telemetry;
use crate::util::origin::Origin;

pub(crate) struct TokenStore {
    auth: Arc<Auth>,
    telemetry: Telemetry,
    shutdown: Shutdown,
    /// Calls without a partition use the entry that is never evicted, so an eviction cannot bring
    /// the initial token back into use.
    caches: Table<TokenCache>,
}

impl TokenStore {
    pub(crate) fn new(auth: Auth, telemetry: Telemetry) -> Self {
        Self {
            auth: Arc::new(auth),
            telemetry,
            shutdown: Shutdown::default(),
            caches: Table::default(),
        }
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

    /// Whether the refresher of these tokens is making this call.
    pub(crate) fn is_refreshing(&self) -> bool {
        super::refresh::is_refreshing(&self.auth)
    }

    pub(crate) fn for_call(
        &self,
        partition: Option<&PartitionName>,
        capacity: usize,
        now: Instant,
    ) -> CallTokens {
        let key = partition.map(PartitionName::key);
        CallTokens::new(self.caches.get_or_insert(key, capacity, now, || self.new_cache(partition)))
    }

    /// A missing cache is made, since it stands for the initial token or for a shared one.
    pub(crate) fn forget(&self, partition: Option<&PartitionName>, capacity: usize) {
        let key = partition.map(PartitionName::key);
        let now = Instant::now();
        self.caches.get_or_insert(key, capacity, now, || self.new_cache(partition)).forget();
    }

    pub(crate) fn has_storage(&self) -> bool {
        self.auth.storage.is_some()
    }

    /// Starts no more refreshes. The future completes when each has ended and stored its result.
    pub(crate) fn shut_down(&self) -> impl Future<Output = ()> {
        self.shutdown.begin()
    }

    fn new_cache(&self, partition: Option<&PartitionName>) -> TokenCache {
        let telemetry = self.telemetry.clone();
        let shutdown = self.shutdown.clone();
        TokenCache::new(Arc::clone(&self.auth), partition.cloned(), telemetry, shutdown)
    }
}
