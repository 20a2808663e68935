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

use tokio::time::{Instant, sleep};

use super::error::shows_nothing_issued;
use super::refresh::call_refresher;
use super::renewal::RefreshBackoff;
use super::rotation::{Exclusion, NoExclusion, Rotation};
#[cfg(feature = "valkey")]
use super::shared::{self, SharedToken};
use super::shutdown::{Shutdown, ShutdownGuard};
use super::storage::HOOK_LIMIT;
use super::{Auth, Credential, RefreshContext, Token};
use crate::report::BoxError;
use crate::state::PartitionName;
use crate::telemetry;

/// After a failed refresh, calls ask this often whether another replica has changed the token.
pub(super) const CHECK_EVERY: Duration = Duration::from_secs(1);

pub(super) struct TokenSource {
    pub(super) auth: Arc<Auth>,
    pub(super) partition: Option<PartitionName>,
    pub(super) rotation: Option<Rotation>,
    pub(super) shutdown: Shutdown,
    #[cfg(feature = "valkey")]
    shared: Option<Arc<SharedToken>>,
}

/// The longest that a refresh takes besides its refresher.
pub(super) fn overhead(auth: &Auth) -> Duration {
    // It waits for an earlier attempt to store, loads, and loads again and stores.
    let for_storage = if auth.storage.is_some() { HOOK_LIMIT * 5 } else { Duration::ZERO };
    #[cfg(feature = "valkey")]
    if auth.sharing.is_on() {
        return for_storage + shared::OVERHEAD;
    }
    for_storage
}

impl TokenSource {
    pub(super) fn new(
        auth: &Arc<Auth>,
        partition: Option<PartitionName>,
        shutdown: Shutdown,
    ) -> Self {
        Self {
            rotation: Rotation::new(auth, partition.as_ref()),
            #[cfg(feature = "valkey")]
            shared: SharedToken::new(auth, partition.as_ref()),
            auth: Arc::clone(auth),
            partition,
            shutdown,
        }
    }

    /// Gets a token, for a refresh that was `started` then.
    pub(super) async fn fetch(
        self: &Arc<Self>,
        context: RefreshContext,
        started: Instant,
    ) -> Result<Credential, BoxError> {
        // In this order, so that no refresh can slip between the check and the guard.
        let _guard = self.shutdown.guard();
        self.shutdown.check()?;
        #[cfg(feature = "valkey")]
        if let Some(shared) = &self.shared {
            return shared.fetch(self, context).await;
        }
        Credential::new(&self.auth, self.refresh(context, &NoExclusion, started).await?)
    }

    /// Runs the refresher, while `exclusion` keeps other replicas from running theirs.
    pub(super) async fn refresh(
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
            Ok(token) => storage.answered(token.refresh_token.take(), exclusion),
            Err(error) if shows_nothing_issued(&**error) => storage.answered(None, exclusion),
            Err(_) => {}
        }
        if !storage.store(exclusion).await {
            telemetry::refresh_token_not_stored(&self.auth.origin);
            storage.store_later(Arc::clone(self).keep_storing(self.shutdown.guard()));
        }
        result
    }

    async fn keep_storing(self: Arc<Self>, _guard: ShutdownGuard) {
        let (Some(rotation), mut backoff) = (&self.rotation, RefreshBackoff::default()) else {
            return;
        };
        loop {
            sleep(backoff.extend(Duration::ZERO, Instant::now())).await;
            #[cfg(feature = "valkey")]
            let lock = match &self.shared {
                Some(shared) => match shared.lock(&self).await {
                    Ok(lock) => lock,
                    Err(shared::LockTaken) => continue,
                },
                None => None,
            };
            #[cfg(not(feature = "valkey"))]
            let lock = NoExclusion;
            if rotation.begin().await.store_again(&lock).await {
                return;
            }
        }
    }

    /// Whether another replica has fetched a token, or has forgotten the old one, since that
    /// `time`.
    #[cfg_attr(not(feature = "valkey"), expect(unused_variables))]
    pub(super) async fn has_changed_since(&self, time: Instant) -> bool {
        #[cfg(feature = "valkey")]
        if let Some(shared) = &self.shared {
            return shared.has_changed_since(time).await;
        }
        false
    }

    pub(super) fn forget(&self) {
        self.rotation.iter().for_each(Rotation::forget);
        #[cfg(feature = "valkey")]
        self.shared.iter().for_each(SharedToken::forget);
    }

    /// Whether a task has yet to store a refresh token, or to tell the store to forget a token.
    pub(super) fn has_pending_work(self: &Arc<Self>) -> bool {
        #[cfg(feature = "valkey")]
        if self.shared.as_ref().is_some_and(|shared| Arc::strong_count(shared) > 1) {
            return true;
        }
        Arc::strong_count(self) > 1
    }

    /// Whether it knows something about a refresh token that no storage knows.
    pub(super) fn must_retain(&self, now: Instant) -> bool {
        self.rotation.as_ref().is_some_and(|rotation| rotation.must_retain(now))
    }
}
