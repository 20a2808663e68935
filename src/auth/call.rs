//! One call's use of a token cache.
//!
//! A refresh runs in a task of its own, and a job's process may end as soon as its last call
//! returns. With a rotating refresh token, that would lose the new one. So each call remembers
//! whether it has started a refresh, and then waits for it before it returns.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use http::HeaderMap;
use tokio::time::Instant;

use super::{Credential, TokenCache};
use crate::report::Refusal;

/// Its methods are those of [`TokenCache`].
pub(crate) struct CallTokens {
    cache: Arc<TokenCache>,
    has_started_refresh: AtomicBool,
}

impl CallTokens {
    pub(super) fn new(cache: Arc<TokenCache>) -> Self {
        Self { cache, has_started_refresh: false.into() }
    }

    #[inline]
    pub(crate) fn current(&self, now: Instant) -> Option<Arc<Credential>> {
        self.cache.current(now, &self.has_started_refresh)
    }

    pub(crate) async fn ready(
        &self,
        refused: Option<&Credential>,
        limit: Instant,
    ) -> Result<(), Refusal> {
        self.cache.ready(refused, limit, &self.has_started_refresh).await
    }

    #[inline]
    pub(crate) fn accepted(&self, credential: &Credential) {
        self.cache.accepted(credential);
    }

    pub(crate) fn refused(
        &self,
        credential: &Credential,
        headers: Option<&HeaderMap>,
        again: bool,
        now: Instant,
    ) {
        self.cache.refused(credential, headers, again, now, &self.has_started_refresh);
    }

    /// If this call has started the renewal of a rotating token, a future that completes when the
    /// new one is stored.
    #[inline]
    pub(crate) fn own_rotation(&self) -> Option<impl Future<Output = ()>> {
        self.has_started_refresh.load(Relaxed).then(|| self.cache.rotation_stored())?
    }
}
