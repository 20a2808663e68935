//! The lock on a token's refresh, while this replica holds it.
//!
//! A task on the store's thread renews it. When the refresh ends, however it ends, that task stores
//! the result and ends the lock. If the store is out of reach then, it goes on trying.
//!
//! Before a refresh token is sent, it is *marked* as spent, so that no other replica sends it too.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout};

use crate::auth::RefreshError;
use crate::auth::rotation::{Exclusion, already_spent};
use crate::auth::source::TokenSource;
use crate::auth::storage::RefreshToken;
use crate::replicas::valkey::StoreError;
use crate::replicas::valkey::token::{Sealed, Spend, SpentMark, SpentMarks, TokenHandle};
use crate::report::{BoxError, Explanation};
use crate::util::sync;

/// A lock survives a few renewals that are late or lost.
const RENEWALS_IN_A_LIFE: u32 = 5;
/// A write that must reach the store is tried for this long, to outlast a restart or a failover.
pub(crate) const KEEP_TRYING_FOR: Duration = Duration::from_secs(10 * 60);

pub(crate) struct RefreshLock {
    handle: TokenHandle,
    marks: Arc<sync::Lock<Marks>>,
    result: oneshot::Sender<Option<Sealed>>,
    finished: oneshot::Receiver<Result<bool, StoreError>>,
}

#[derive(Clone, Default)]
struct Marks {
    /// The first of these marks is for the token that was sent.
    spent: SpentMarks,
    /// The mark of a token that is still good. It may be in the store, and must be removed.
    unspent: Option<SpentMark>,
}

impl RefreshLock {
    /// Keeps the lock that `handle` has just got, for as long as a refresh of `source` can take.
    pub(crate) fn keep(handle: TokenHandle, source: &TokenSource) -> Self {
        let (longest, guard) = (source.auth.longest_refresh(), source.shutdown.guard());
        let (result, has_result) = oneshot::channel();
        let (has_finished, finished) = oneshot::channel();
        let task = LockTask { handle: handle.clone(), marks: Arc::default() };
        let marks = Arc::clone(&task.marks);
        handle.store.spawn(async move {
            let token = task.renew_until(has_result, longest).await;
            // A shutdown waits for a wrong mark to be removed, or no replica would send that token.
            let _guard = task.marks.lock().unspent.is_some().then_some(guard);
            task.finish(token, has_finished).await;
        });
        Self { handle, marks, result, finished }
    }

    /// The user's storage has the next refresh token, so no replica will load the spent one again.
    pub(crate) fn release_marks(&self) {
        self.marks.lock().spent.marks.clear();
    }

    /// Stores the `token`, and ends the lock. Gives `false` if another replica has had it since.
    pub(crate) async fn finish(self, token: Option<Sealed>) -> Result<bool, StoreError> {
        let _ = self.result.send(token);
        self.finished.await.unwrap_or(Ok(false))
    }
}

impl Exclusion for RefreshLock {
    async fn mark_spent(&self, sent: &RefreshToken, stored: &RefreshToken) -> Result<(), BoxError> {
        let spent = [sent, stored].map(|token| SpentMark::of(["refresh token", &token.0]));
        self.marks.lock().unspent = Some(spent[0].clone());
        match self.handle.spend(&spent).await.map_err(|error| out_of_reach(&error))? {
            Spend::Yours(spent) => *self.marks.lock() = Marks { spent, unspent: None },
            Spend::AlreadySpent => return Err(already_spent().into()),
            Spend::LockLost => return Err(transient("the lock on the refresh was lost".into())),
        }
        Ok(())
    }

    fn unmark(&self) {
        let marks = &mut *self.marks.lock();
        marks.unspent = marks.spent.marks.first().cloned();
    }

    async fn is_superseded(&self) -> bool {
        matches!(self.handle.renew(&[]).await, Ok(false))
    }
}

/// The part of a [`RefreshLock`] that runs on the store's thread.
struct LockTask {
    handle: TokenHandle,
    marks: Arc<sync::Lock<Marks>>,
}

impl LockTask {
    async fn renew_until(
        &self,
        mut result: oneshot::Receiver<Option<Sealed>>,
        longest: Duration,
    ) -> Option<Sealed> {
        let started = Instant::now();
        while started.elapsed() < longest {
            if let Ok(result) = timeout(self.gap(), &mut result).await {
                return result.ok().flatten();
            }
            let spent = self.marks.lock().spent.marks.clone();
            let _ = self.handle.renew(&spent).await;
        }
        None
    }

    /// Writes the result until the store answers. The refresh waits only for the `first` try.
    async fn finish(
        &self,
        token: Option<Sealed>,
        first: oneshot::Sender<Result<bool, StoreError>>,
    ) {
        let (started, mut first) = (Instant::now(), Some(first));
        let Marks { mut spent, unspent } = self.marks.lock().clone();
        spent.marks.retain(|mark| Some(mark) != unspent.as_ref());
        if !spent.marks.is_empty() {
            self.handle.remember(&spent);
        }
        while started.elapsed() < KEEP_TRYING_FOR {
            let token = token.clone().map(|token| Sealed {
                time_left: token.time_left.map(|left| left.saturating_sub(started.elapsed())),
                ..token
            });
            let result = self.handle.finish(token, unspent.as_ref(), &spent).await;
            let has_answered = result.is_ok();
            if let Some(first) = first.take() {
                let _ = first.send(result);
            }
            if has_answered {
                return;
            }
            sleep(self.gap()).await;
        }
    }

    fn gap(&self) -> Duration {
        self.handle.store.lock_life / RENEWALS_IN_A_LIFE
    }
}

pub(crate) fn out_of_reach(error: &StoreError) -> BoxError {
    let setting = "Auth::refresh_without_store";
    transient(format!("the token is shared, and the store failed: {error} (`{setting}`)"))
}

pub(crate) fn transient(text: String) -> BoxError {
    RefreshError::transient(Explanation::new(text)).into()
}
