//! A refresh token that works once, and lives in the user's storage.
//!
//! A token that may have been spent must not be sent again, so it is marked before it is sent. A
//! new token must not be lost, so it stays in memory until it is stored.
//!
//! Many issuers never replace a refresh token, and one lost reply must not sign their users out. So
//! a token that the issuer has kept twice is taken not to rotate, unless an earlier one did.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use tokio::sync::{Mutex, MutexGuard, watch};
use tokio::task::JoinHandle;

use super::error::{RefreshError, shows_nothing_issued};
use super::settings::Auth;
use super::shutdown::Shutdown;
use super::storage::{RefreshToken, Storage};
use crate::report::BoxError;
use crate::state::PartitionName;
use crate::util::hook::Hook;

/// The most tokens in [`Memory::offered`].
const MAX_OFFERED: usize = 16;
/// Once the issuer has kept a token this often, we assume that a lost reply kept it too.
const TIMES_KEPT_TO_TRUST: u32 = 2;

/// What keeps other replicas from spending the same refresh token.
pub(crate) trait Exclusion: Sync {
    /// Marks two tokens as spent: the one that is about to be sent, and the one in storage, which
    /// is the same or older. Fails if `sent` has been marked before.
    fn mark_spent(
        &self,
        sent: &RefreshToken,
        stored: &RefreshToken,
    ) -> impl Future<Output = Result<(), BoxError>> + Send;

    /// Removes the mark, since the token that was sent is still good.
    fn unmark(&self);

    /// Whether another replica has begun a refresh since this one did.
    fn is_superseded(&self) -> impl Future<Output = bool> + Send;
}

/// For a token that is not shared.
pub(crate) struct NoExclusion;

impl Exclusion for NoExclusion {
    async fn mark_spent(&self, _: &RefreshToken, _: &RefreshToken) -> Result<(), BoxError> {
        Ok(())
    }

    fn unmark(&self) {}

    async fn is_superseded(&self) -> bool {
        false
    }
}

pub(crate) fn already_spent() -> RefreshError {
    let text = "the stored refresh token has been sent before, and the reply was lost or is not \
                stored yet; store a new one, or see `Auth::issuer_allows_reuse`";
    RefreshError::blocked(text)
}

pub(crate) struct Rotation {
    storage: Hook<dyn Storage>,
    partition: Option<PartitionName>,
    may_reuse: bool,
    memory: Mutex<Memory>,
    /// The user has called `forget_token`, so the stored token is sent even if it may be spent.
    may_resend_once: AtomicBool,
    /// The storage has the newest token, and no task is using the storage.
    is_stored: watch::Sender<bool>,
    evicted: Arc<EvictedRotations>,
}

/// What is known of the evicted partitions of one `Auth`. Any new partition may be one of them.
#[derive(Default)]
pub(crate) struct EvictedRotations {
    has_rotated: AtomicBool,
}

#[derive(Default)]
struct Memory {
    /// The last token that was sent, unless it is known to be still good.
    spent: Option<RefreshToken>,
    /// The issuer's reply to `spent` has not come, or was lost.
    is_unanswered: bool,
    /// The last token that the issuer has accepted and not replaced, and how often it did so.
    kept: Option<(RefreshToken, u32)>,
    has_rotated: bool,
    /// What the storage held when it was last read.
    stored: Option<RefreshToken>,
    /// The token that must replace `stored`, and is only in memory so far.
    unstored: Option<RefreshToken>,
    /// Tokens whose write seemed to fail, but may have worked. The newest is first.
    offered: VecDeque<RefreshToken>,
    /// The task that tries again to store `unstored`.
    storing: Option<JoinHandle<()>>,
}

/// The right to use the storage. One task has it at a time.
pub(crate) struct StorageGuard<'a> {
    rotation: &'a Rotation,
    memory: MutexGuard<'a, Memory>,
}

impl Rotation {
    pub(crate) fn new(
        auth: &Auth,
        partition: Option<&PartitionName>,
        evicted: &Arc<EvictedRotations>,
    ) -> Option<Self> {
        let has_rotated = evicted.has_rotated.load(Relaxed);
        Some(Self {
            storage: auth.storage.clone()?,
            partition: partition.cloned(),
            may_reuse: auth.issuer_allows_reuse,
            memory: Mutex::new(Memory { has_rotated, ..Memory::default() }),
            may_resend_once: false.into(),
            is_stored: watch::Sender::new(true),
            evicted: Arc::clone(evicted),
        })
    }

    pub(crate) async fn begin(&self) -> StorageGuard<'_> {
        let memory = self.memory.lock().await;
        self.is_stored.send_replace(false);
        StorageGuard { rotation: self, memory }
    }

    /// Completes when the storage has the newest token.
    ///
    /// A call awaits this, so it must not queue for the lock. The call would get the lock even
    /// while nobody polls it, and every later refresh would hang.
    pub(crate) async fn stored(&self) {
        let _ = self.is_stored.subscribe().wait_for(|&is_stored| is_stored).await;
    }

    pub(crate) fn forget(&self) {
        self.may_resend_once.store(true, Relaxed);
    }

    /// Whether the memory holds a newer token than the storage, or knows that the stored one may be
    /// spent.
    pub(crate) fn is_ahead_of_storage(&self) -> bool {
        let Ok(memory) = self.memory.try_lock() else { return true };
        let may_resend = self.may_reuse || self.may_resend_once.load(Relaxed);
        memory.unstored.is_some() || (memory.is_unanswered && !may_resend)
    }

    fn partition(&self) -> Option<&str> {
        self.partition.as_ref().map(PartitionName::as_str)
    }
}

impl Drop for Rotation {
    fn drop(&mut self) {
        self.evicted.has_rotated.fetch_or(self.memory.get_mut().has_rotated, Relaxed);
    }
}

impl Drop for StorageGuard<'_> {
    fn drop(&mut self) {
        self.rotation.is_stored.send_replace(self.memory.unstored.is_none());
    }
}

impl StorageGuard<'_> {
    /// Gives the token to send, and marks it as spent.
    pub(crate) async fn spend(
        &mut self,
        exclusion: &impl Exclusion,
        shutdown: &Shutdown,
    ) -> Result<RefreshToken, BoxError> {
        let stored = match (self.load().await, &*self.memory) {
            // While the storage is down, the newer token in memory can still be used.
            (Err(_), Memory { stored: Some(stored), unstored: Some(_), .. }) => stored.clone(),
            (loaded, _) => loaded?,
        };
        let token = self.memory.unstored.as_ref().unwrap_or(&stored).clone();
        // The shutdown may have begun during a long wait, and then the process has little time left.
        shutdown.check()?;
        if !self.rotation.may_reuse {
            let may_resend_once = self.rotation.may_resend_once.swap(false, Relaxed);
            if self.memory.spent.as_ref() == Some(&token) && !may_resend_once {
                return Err(already_spent().asking_for_sign_in(true).into());
            }
            exclusion.mark_spent(&token, &stored).await?;
        }
        self.memory.spent = Some(token.clone());
        self.memory.is_unanswered = true;
        Ok(token)
    }

    /// The issuer has given an access token, and perhaps the `next` refresh token.
    pub(crate) fn issued(&mut self, next: Option<RefreshToken>, exclusion: &impl Exclusion) {
        let next =
            next.filter(|next| !next.0.is_empty() && Some(next) != self.memory.spent.as_ref());
        if next.is_some() {
            self.memory.unstored = next;
            self.memory.is_unanswered = false;
            self.memory.has_rotated = true;
        } else {
            let times = self.times_kept().saturating_add(1);
            self.memory.kept = self.memory.spent.clone().map(|token| (token, times));
            self.keep(exclusion);
        }
    }

    /// The refresh has failed with `error`.
    pub(crate) fn failed(&mut self, error: &BoxError, exclusion: &impl Exclusion) {
        let never_rotates = !self.memory.has_rotated && self.times_kept() >= TIMES_KEPT_TO_TRUST;
        if never_rotates || shows_nothing_issued(&**error) {
            self.keep(exclusion);
        }
    }

    /// How often the issuer has kept the token that was just sent.
    fn times_kept(&self) -> u32 {
        let Memory { kept, spent, .. } = &*self.memory;
        let of_spent = kept.as_ref().filter(|(token, _)| Some(token) == spent.as_ref());
        of_spent.map_or(0, |&(_, times)| times)
    }

    /// Records that the token that was just sent is still good.
    fn keep(&mut self, exclusion: &impl Exclusion) {
        self.memory.spent = None;
        self.memory.is_unanswered = false;
        exclusion.unmark();
    }

    /// Stores the token that is only in memory, if there is one. Gives `false` if that failed.
    ///
    /// A replica that has lost its lock must get it again first, as another may be refreshing.
    pub(crate) async fn store(&mut self, exclusion: &impl Exclusion) -> bool {
        if self.memory.unstored.is_none() {
            return true;
        }
        if exclusion.is_superseded().await || self.load().await.is_err() {
            return false;
        }
        let Rotation { storage: Hook(storage), .. } = self.rotation;
        if let Memory { stored: Some(old), unstored: Some(new), offered, .. } = &mut *self.memory {
            if offered.front() != Some(new) {
                offered.truncate(MAX_OFFERED - 1);
                offered.push_front(new.clone());
            }
            if storage.store(self.rotation.partition(), old, new).await.is_err() {
                return false;
            }
        }
        self.memory.unstored = None;
        self.memory.offered.clear();
        true
    }

    /// Starts `task`, unless one is running. It must call [`Self::store_again`] until that works.
    pub(crate) fn store_later(&mut self, task: impl Future<Output = ()> + Send + 'static) {
        if self.memory.storing.as_ref().is_none_or(JoinHandle::is_finished) {
            self.memory.storing = Some(tokio::spawn(task));
        }
    }

    pub(crate) async fn store_again(&mut self, exclusion: &impl Exclusion) -> bool {
        let is_stored = self.store(exclusion).await;
        if is_stored {
            self.memory.storing = None;
        }
        is_stored
    }

    /// Reads the storage. If someone else has changed it, what it holds is newer than the memory.
    async fn load(&mut self) -> Result<RefreshToken, BoxError> {
        let stored = self.rotation.storage.0.load(self.rotation.partition()).await?;
        let memory = &mut *self.memory;
        let is_ours = memory.stored.iter().chain(&memory.offered).any(|token| *token == stored);
        memory.unstored.take_if(|unstored| !is_ours || *unstored == stored);
        memory.stored = Some(stored.clone());
        Ok(stored)
    }
}
