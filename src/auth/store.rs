//! The tokens of one `Auth`, a slot for each partition.

use std::sync::Arc;

use http::HeaderMap;
use http::header::AUTHORIZATION;
use tokio::time::Instant;

use super::{Auth, TokenCache};
use crate::state::PartitionName;
use crate::state::Table;
use crate::telemetry::Telemetry;

#[derive(Debug)]
pub(crate) struct TokenStore {
    auth: Arc<Auth>,
    telemetry: Telemetry,
    /// Kept out of the table, so that the initial token is never evicted and then tried again.
    unnamed: Arc<TokenCache>,
    named: Table<TokenCache>,
}

impl TokenStore {
    pub(crate) fn new(auth: Auth, capacity: usize, telemetry: Telemetry) -> Self {
        let auth = Arc::new(auth);
        let unnamed = Arc::new(TokenCache::new(Arc::clone(&auth), None, telemetry.clone()));
        Self { auth, telemetry, unnamed, named: Table::new(capacity) }
    }

    /// The slot whose token a request gets, if it gets one from this keyring.
    pub(crate) fn slot(
        &self,
        origin: &str,
        headers: &HeaderMap,
        partition: Option<&PartitionName>,
        now: Instant,
    ) -> Option<Arc<TokenCache>> {
        let has_its_own =
            || headers.contains_key(AUTHORIZATION) || headers.contains_key(&self.auth.header);
        if !self.auth.origin.is(origin) || has_its_own() || super::cache::is_refreshing(&self.auth)
        {
            return None;
        }
        Some(match partition {
            None => Arc::clone(&self.unnamed),
            Some(name) => self.named.get_or_insert(name.key(), now, || {
                TokenCache::new(Arc::clone(&self.auth), Some(name.clone()), self.telemetry.clone())
            }),
        })
    }
}
