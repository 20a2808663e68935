//! Where one partition's next token comes from.
//!
//! ```text
//! take the lock, or another replica's token   if the token is shared
//!   load the refresh token, mark it spent     if it rotates
//!     call the refresher
//!   store the next refresh token
//! store the token, end the lock
//! ```

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::time::{Instant, sleep};

use super::refresh::call_refresher;
use super::rotation::{EvictedRotations, Exclusion, NoExclusion, Rotation};
use super::settings::Auth;
use super::shutdown::{Shutdown, ShutdownGuard};
use super::state::{Credential, RefreshBackoff};
use super::token::{RefreshContext, Token};
use crate::report::BoxError;
use crate::state::PartitionName;
use crate::telemetry;

/// After a failed refresh, calls ask this often whether another replica has changed the token.
pub(crate) const CHECK_EVERY: Duration = Duration::from_secs(1);

/// One partition's token in the store that replicas share, with the lock on its refresh.
/// `replicas/` implements it.
pub(crate) trait SharedToken: Send + Sync {
    /// Takes a token that another replica has fetched, or refreshes `source` under the lock.
    fn fetch<'a>(
        &'a self,
        source: &'a Arc<TokenSource>,
        context: RefreshContext,
    ) -> BoxFuture<'a, Result<Credential, BoxError>>;

    /// Runs [`TokenSource::store_again`] under the lock. Gives `false` if another replica has it.
    fn store_again<'a>(&'a self, source: &'a TokenSource) -> BoxFuture<'a, bool>;

    /// Whether another replica has fetched a token, or has forgotten the old one, since `time`.
    fn has_changed_since(&self, time: Instant) -> BoxFuture<'_, bool>;

    /// Removes the token from the store.
    fn forget(self: Arc<Self>);

    /// Whether the token is forgotten here, but not yet in the store.
    fn must_forget(&self) -> bool;
}

/// Gives a partition's [`SharedToken`], if the `Auth` is shared.
pub(crate) type JoinToken =
    dyn Fn(&Auth, Option<&PartitionName>) -> Option<Arc<dyn SharedToken>> + Send + Sync;

pub(crate) struct TokenSource {
    pub(crate) auth: Arc<Auth>,
    pub(crate) partition: Option<PartitionName>,
    pub(crate) rotation: Option<Rotation>,
    pub(crate) shutdown: Shutdown,
    pub(crate) shared: Option<Arc<dyn SharedToken>>,
}

impl TokenSource {
    pub(crate) fn new(
        auth: &Arc<Auth>,
        partition: Option<&PartitionName>,
        join: Option<&JoinToken>,
        shutdown: Shutdown,
        evicted: &Arc<EvictedRotations>,
    ) -> Self {
        Self {
            rotation: Rotation::new(auth, partition, evicted),
            shared: join.and_then(|join| join(auth, partition)),
            auth: Arc::clone(auth),
            partition: partition.cloned(),
            shutdown,
        }
    }

    /// Gets a token. `started` is the time at which the refresh began.
    pub(crate) async fn fetch(
        self: &Arc<Self>,
        context: RefreshContext,
        started: Instant,
    ) -> Result<Credential, BoxError> {
        // The guard comes first. Otherwise a whole shutdown could happen just after the check.
        let _guard = self.shutdown.guard();
        self.shutdown.check()?;
        if let Some(shared) = &self.shared {
            return shared.fetch(self, context).await;
        }
        Credential::new(&self.auth, self.refresh(context, &NoExclusion, started).await?)
    }

    /// Runs the refresher, while `exclusion` keeps other replicas from running theirs.
    pub(crate) async fn refresh(
        self: &Arc<Self>,
        mut context: RefreshContext,
        exclusion: &impl Exclusion,
        started: Instant,
    ) -> Result<Token, BoxError> {
        let Some(rotation) = &self.rotation else {
            return call_refresher(&self.auth, context, started).await;
        };
        let mut storage = rotation.begin().await;
        context.refresh_token = Some(storage.spend(exclusion, &self.shutdown).await?);
        let mut result = call_refresher(&self.auth, context, Instant::now()).await;
        match &mut result {
            Ok(token) => storage.issued(token.refresh_token.take(), exclusion),
            Err(error) => storage.failed(error, exclusion),
        }
        if !storage.store(exclusion).await {
            telemetry::refresh_token_not_stored(&self.auth.origin);
            storage.store_later(Arc::clone(self).keep_storing(self.shutdown.guard()));
        }
        result
    }

    async fn keep_storing(self: Arc<Self>, _guard: ShutdownGuard) {
        let mut backoff = RefreshBackoff::default();
        loop {
            sleep(backoff.extend(Duration::ZERO, Instant::now())).await;
            let is_stored = match &self.shared {
                Some(shared) => shared.store_again(&self).await,
                None => self.store_again(&NoExclusion).await,
            };
            if is_stored {
                return;
            }
        }
    }

    /// Tries once more to store the refresh token. Gives `false` if it is still only in memory.
    pub(crate) async fn store_again(&self, exclusion: &impl Exclusion) -> bool {
        let Some(rotation) = &self.rotation else { return true };
        rotation.begin().await.store_again(exclusion).await
    }

    pub(crate) fn forget(&self) {
        self.rotation.iter().for_each(Rotation::forget);
        self.shared.iter().cloned().for_each(SharedToken::forget);
    }

    /// Whether an eviction would lose something: a task still uses this source, the storage is
    /// behind the memory, or the shared store still holds a token that was forgotten.
    pub(crate) fn has_pending_work(self: &Arc<Self>) -> bool {
        Arc::strong_count(self) > 1
            || self.rotation.as_ref().is_some_and(Rotation::is_ahead_of_storage)
            || self.shared.as_ref().is_some_and(|shared| shared.must_forget())
    }
}
