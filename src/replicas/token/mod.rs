//! A token that all replicas use, and one at a time refreshes.
//!
//! A replica that needs a token asks the store for one that it has not had yet. If there is none,
//! it gets the [`lock`] or waits for it. The store sees the token only under a [`seal`].

mod lock;
mod seal;
mod settings;

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use self::lock::RefreshLock;
use self::seal::Seal;
pub(super) use self::settings::Sharing;
use super::rotation::NoExclusion;
use super::source::{CHECK_EVERY, TokenSource};
use super::{Auth, Credential, RefreshContext, RefreshError, refresh};
use crate::report::{BoxError, Explanation};
use crate::state::PartitionName;
use crate::state::valkey::token::{Accept, HolderId, Taken, TokenHandle};
use crate::state::valkey::{Store, StoreError, StoreKey};
use crate::util::sync;

/// After this long a refresh stops waiting for the lock, and fails as transient.
const LONGEST_WAIT: Duration = Duration::from_secs(30);
/// That wait, and the round trips around the refresher at their slowest.
pub(super) const OVERHEAD: Duration = Duration::from_secs(50);

/// A waiting replica asks again after a tenth of its wait so far, within these bounds.
const SHORTEST_POLL: Duration = Duration::from_millis(10);
const LONGEST_POLL: Duration = Duration::from_millis(100);

/// A store that is out of reach is told to forget a token this often, and for this long.
const FORGET_AGAIN_AFTER: Duration = Duration::from_secs(1);
const FORGET_WITHIN: Duration = Duration::from_secs(10 * 60);

pub(super) struct SharedToken {
    store: Arc<Store>,
    key: StoreKey,
    seal: Seal,
    state: sync::Lock<State>,
}

#[derive(Default)]
struct State {
    /// Who made the last token that this replica has seen in the store.
    seen: Option<HolderId>,
    /// This replica's last refresh, whose token may reach the store late.
    own: Option<HolderId>,
    /// The user has asked to forget the token, and the store has yet to be told.
    must_forget: bool,
    /// When it was last told.
    forgot_at: Option<Instant>,
    checked_at: Option<Instant>,
}

impl State {
    /// The makers of the tokens that this replica has had.
    fn known(&self) -> Vec<HolderId> {
        self.seen.iter().chain(&self.own).cloned().collect()
    }
}

/// Another replica has the lock.
pub(super) struct LockTaken;

impl SharedToken {
    pub(super) fn new(auth: &Auth, partition: Option<&PartitionName>) -> Option<Arc<Self>> {
        let store = auth.sharing.store.clone()?;
        let seal = Seal::new(auth.sharing.key.as_ref()?);
        let partition = partition.map_or("", PartitionName::key);
        let key = StoreKey::of(["token", partition, auth.origin.as_str()]);
        Some(Arc::new(Self { store, key, seal, state: sync::Lock::default() }))
    }

    pub(super) async fn fetch(
        &self,
        source: &Arc<TokenSource>,
        context: RefreshContext,
    ) -> Result<Credential, BoxError> {
        let (auth, started) = (&*source.auth, Instant::now());
        let mut has_waited = false;
        while started.elapsed() < LONGEST_WAIT {
            source.shutdown.check()?;
            let handle = TokenHandle::new(&self.store, &self.key);
            match self.take(&handle).await {
                Ok(Taken::Token(maker, sealed)) => {
                    let credential = Credential::new(auth, self.seal.open(&self.key, sealed)?)?;
                    self.state.lock().seen = Some(maker);
                    return Ok(Credential { is_from_other_replica: !has_waited, ..credential });
                }
                Ok(Taken::Lock) => match self.refresh(handle, source, context.clone()).await {
                    Some(result) => return result,
                    None => has_waited = true,
                },
                Ok(Taken::Nothing) => {
                    has_waited = true;
                    sleep((started.elapsed() / 10).clamp(SHORTEST_POLL, LONGEST_POLL)).await;
                }
                Err(_) if auth.sharing.refreshes_without_store => {
                    let token = source.refresh(context, &NoExclusion, Instant::now()).await?;
                    return Credential::new(auth, token);
                }
                Err(error) => return Err(out_of_reach(&error)),
            }
        }
        Err(transient(format!(
            "another replica has been refreshing the token for {LONGEST_WAIT:?}"
        )))
    }

    /// Takes the lock if it is free, and gives `None` if the store is out of reach.
    pub(super) async fn lock(
        &self,
        source: &TokenSource,
    ) -> Result<Option<RefreshLock>, LockTaken> {
        let handle = TokenHandle::new(&self.store, &self.key);
        match handle.take(Accept::LockOnly).await {
            Ok(Taken::Lock) => Ok(Some(keep(handle, source))),
            Ok(_) => Err(LockTaken),
            Err(_) => Ok(None),
        }
    }

    pub(super) async fn has_changed_since(&self, time: Instant) -> bool {
        let (time, known) = {
            let state = &mut *self.state.lock();
            let last = state.checked_at.map_or(time, |checked_at| checked_at.max(time));
            if last.elapsed() < CHECK_EVERY || self.store.down_since().is_some() {
                return false;
            }
            state.checked_at = Some(Instant::now());
            (state.forgot_at.map_or(time, |forgot_at| forgot_at.max(time)), state.known())
        };
        let handle = TokenHandle::new(&self.store, &self.key);
        handle.has_changed(time.elapsed(), known).await.unwrap_or(false)
    }

    pub(super) fn forget(self: &Arc<Self>) {
        self.state.lock().must_forget = true;
        let this = Arc::clone(self);
        self.store.spawn(async move {
            let started = Instant::now();
            while this.tell_to_forget().await.is_err() && started.elapsed() < FORGET_WITHIN {
                sleep(FORGET_AGAIN_AFTER).await;
            }
        });
    }

    async fn tell_to_forget(&self) -> Result<(), StoreError> {
        if self.state.lock().must_forget {
            TokenHandle::new(&self.store, &self.key).forget().await?;
            let state = &mut *self.state.lock();
            state.must_forget = false;
            state.forgot_at = Some(Instant::now());
        }
        Ok(())
    }

    async fn take(&self, handle: &TokenHandle) -> Result<Taken, StoreError> {
        self.tell_to_forget().await?;
        let known = self.state.lock().known();
        handle.take(Accept::TokenOtherThan(known)).await
    }

    /// Refreshes under the lock. Gives `None` if the lock went to another replica meanwhile, whose
    /// token is then the newer one.
    async fn refresh(
        &self,
        handle: TokenHandle,
        source: &Arc<TokenSource>,
        context: RefreshContext,
    ) -> Option<Result<Credential, BoxError>> {
        let me = handle.holder.clone();
        let lock = keep(handle, source);
        let token = source.refresh(context, &lock, Instant::now()).await;
        let result = token.and_then(|token| Credential::new(&source.auth, token));
        let sealed = result.as_ref().ok().map(|it| self.seal.close(&self.key, &it.token));
        match lock.finish(sealed).await {
            Ok(false) => return None,
            Ok(true) if result.is_ok() => self.state.lock().seen = Some(me),
            Err(_) if result.is_ok() => self.state.lock().own = Some(me),
            _ => {}
        }
        Some(result)
    }
}

fn keep(handle: TokenHandle, source: &TokenSource) -> RefreshLock {
    RefreshLock::keep(handle, refresh::longest(&source.auth), source.shutdown.guard())
}

fn out_of_reach(error: &StoreError) -> BoxError {
    transient(format!(
        "the token is shared, and the store failed: {error} (`Auth::refresh_without_store`)"
    ))
}

fn transient(text: String) -> BoxError {
    RefreshError::transient(Explanation::new(text)).into()
}
