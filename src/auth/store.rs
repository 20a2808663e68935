//! The tokens of one `Auth`, with a cache for each partition.

use std::sync::Arc;

use http::HeaderMap;
use http::header::AUTHORIZATION;
use tokio::time::Instant;

use super::shutdown::Shutdown;
use super::{Auth, TokenCache};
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

    /// The cache that holds the token for a request to this origin. `None` if it gets no token.
    pub(crate) fn cache(
        &self,
        headers: &HeaderMap,
        partition: Option<&PartitionName>,
        capacity: usize,
        now: Instant,
    ) -> Option<Arc<TokenCache>> {
        let has_its_own =
            headers.contains_key(AUTHORIZATION) || headers.contains_key(&self.auth.header);
        if has_its_own || super::refresh::is_refreshing(&self.auth) {
            return None;
        }
        Some(self.caches.get_or_insert(partition.map(PartitionName::key), capacity, now, || {
            self.new_cache(partition)
        }))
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
