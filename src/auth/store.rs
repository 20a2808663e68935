//! The tokens of one `Auth`, with a cache for each partition.

use std::sync::Arc;

use http::HeaderMap;
use http::header::AUTHORIZATION;
use tokio::time::Instant;

use super::{Auth, TokenCache};
use crate::state::{PartitionName, Table};
use crate::telemetry::Telemetry;
use crate::util::origin::Origin;

pub(crate) struct TokenStore {
    auth: Arc<Auth>,
    telemetry: Telemetry,
    /// Kept out of the table, so that the initial token is never evicted and then tried again.
    unnamed: Arc<TokenCache>,
    named: Table<TokenCache>,
}

impl TokenStore {
    pub(crate) fn new(auth: Auth, telemetry: Telemetry) -> Self {
        let auth = Arc::new(auth);
        let unnamed = Arc::new(TokenCache::new(Arc::clone(&auth), None, telemetry.clone()));
        Self { auth, telemetry, unnamed, named: Table::default() }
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
        if has_its_own || super::cache::is_refreshing(&self.auth) {
            return None;
        }
        Some(match partition {
            None => Arc::clone(&self.unnamed),
            Some(name) => self.named.get_or_insert(name.key(), capacity, now, || {
                TokenCache::new(Arc::clone(&self.auth), Some(name.clone()), self.telemetry.clone())
            }),
        })
    }
}
