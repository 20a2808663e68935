//! A token that all replicas use, and one at a time refreshes.
//!
//! A replica that needs a token asks the store for one that it has not had yet. If there is none,
//! it gets the [`lock`] or waits for it. The store sees the token only under a [`seal`].

mod lock;
mod seal;
mod settings;

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::time::{Instant, sleep};

use self::lock::{KEEP_TRYING_FOR, RefreshLock, out_of_reach, transient};
use self::seal::Seal;
use crate::auth::rotation::{NoExclusion, Rotation};
use crate::auth::source::{CHECK_EVERY, JoinToken, SharedToken, TokenSource};
use crate::auth::{Credential, RefreshContext};
use crate::replicas::valkey::token::{HolderId, Taken, TokenHandle};
use crate::replicas::valkey::{Store, StoreError, StoreKey};
use crate::report::BoxError;
use crate::state::PartitionName;
use crate::util::hook::Hook;
use crate::util::sync;

/// A refresh waits this long for the lock, and then fails as transient, so that no call hangs.
const LONGEST_WAIT: Duration = Duration::from_secs(30);

/// A waiting replica asks again after a tenth of its wait so far, within these bounds.
const SHORTEST_POLL: Duration = Duration::from_millis(10);
const LONGEST_POLL: Duration = Duration::from_secs(2);

/// A store that is out of reach is told to forget a token this often.
const FORGET_AGAIN_AFTER: Duration = Duration::from_secs(1);

struct StoredToken {
    store: Arc<Store>,
    key: StoreKey,
    seal: Seal,
    known: sync::Lock<KnownTokens>,
}

/// What this replica knows about the tokens in the store.
#[derive(Default)]
struct KnownTokens {
    /// Who made the last token that this replica has seen in the store.
    seen: Option<HolderId>,
    /// This replica's last refresh, whose token may reach the store late.
    own: Option<HolderId>,
    /// The user has asked to forget the token, and the store has yet to be told.
    must_forget: bool,
    /// When the store was last told to forget the token.
    forgot_at: Option<Instant>,
    /// When the store was last asked whether the token has changed.
    checked_at: Option<Instant>,
}

impl KnownTokens {
    /// The makers of the tokens that this replica has had.
    fn makers(&self) -> Vec<HolderId> {
        self.seen.iter().chain(&self.own).cloned().collect()
    }
}

pub(crate) fn joiner(store: Arc<Store>) -> Hook<JoinToken> {
    Hook(Arc::new(move |auth, partition| {
        let seal = Seal(auth.sharing_key.clone()?);
        let partition = partition.map_or("", PartitionName::key);
        let key = StoreKey::of(["token", partition, auth.origin.as_str()]);
        let store = Arc::clone(&store);
        Some(Arc::new(StoredToken { store, key, seal, known: sync::Lock::default() }))
    }))
}

impl SharedToken for StoredToken {
    fn fetch<'a>(
        &'a self,
        source: &'a Arc<TokenSource>,
        context: RefreshContext,
    ) -> BoxFuture<'a, Result<Credential, BoxError>> {
        Box::pin(self.take_or_refresh(source, context))
    }

    fn store_again<'a>(&'a self, source: &'a TokenSource) -> BoxFuture<'a, bool> {
        Box::pin(async {
            let handle = self.handle();
            match handle.take_lock().await {
                Ok(Taken::Lock) => source.store_again(&RefreshLock::keep(handle, source)).await,
                Ok(_) => false,
                // No lock can be had while the store is out of reach.
                Err(_) => source.store_again(&NoExclusion).await,
            }
        })
    }

    fn has_changed_since(&self, time: Instant) -> BoxFuture<'_, bool> {
        Box::pin(async move {
            let (time, makers) = {
                let known = &mut *self.known.lock();
                let last = known.checked_at.map_or(time, |checked_at| checked_at.max(time));
                if last.elapsed() < CHECK_EVERY || self.store.down_since(&self.key).is_some() {
                    return false;
                }
                known.checked_at = Some(Instant::now());
                (known.forgot_at.map_or(time, |forgot_at| forgot_at.max(time)), known.makers())
            };
            self.handle().has_changed(time.elapsed(), makers).await.unwrap_or(false)
        })
    }

    fn forget(self: Arc<Self>) {
        self.known.lock().must_forget = true;
        Arc::clone(&self.store).spawn(async move {
            let started = Instant::now();
            while self.tell_to_forget().await.is_err() && started.elapsed() < KEEP_TRYING_FOR {
                sleep(FORGET_AGAIN_AFTER).await;
            }
        });
    }

    fn must_forget(&self) -> bool {
        self.known.lock().must_forget
    }
}

impl StoredToken {
    /// Each handle is a new holder of the lock.
    fn handle(&self) -> TokenHandle {
        TokenHandle::new(&self.store, &self.key)
    }

    async fn take_or_refresh(
        &self,
        source: &Arc<TokenSource>,
        context: RefreshContext,
    ) -> Result<Credential, BoxError> {
        let (auth, started) = (&*source.auth, Instant::now());
        let mut has_waited = false;
        while started.elapsed() < LONGEST_WAIT {
            source.shutdown.check()?;
            let handle = self.handle();
            match self.take(&handle).await {
                Ok(Taken::Token(maker, sealed)) => {
                    let credential = Credential::new(auth, self.seal.open(&self.key, sealed)?)?;
                    self.known.lock().seen = Some(maker);
                    return Ok(Credential { is_from_other_replica: !has_waited, ..credential });
                }
                Ok(Taken::Lock) => match self.refresh(handle, source, context.clone()).await {
                    Some(result) => return result,
                    None => has_waited = true,
                },
                Ok(Taken::Held(at_most)) => {
                    has_waited = true;
                    let poll = (started.elapsed() / 10).min(at_most);
                    sleep(poll.clamp(SHORTEST_POLL, LONGEST_POLL)).await;
                }
                Ok(Taken::Closed(wait)) => {
                    has_waited = true;
                    sleep(wait.clamp(SHORTEST_POLL, LONGEST_POLL)).await;
                }
                Err(_) if auth.refreshes_without_store => {
                    let token = source.refresh(context, &NoExclusion, Instant::now()).await?;
                    return Credential::new(auth, token);
                }
                Err(error) => return Err(out_of_reach(&error)),
            }
        }
        let text = format!("another replica has been refreshing the token for {LONGEST_WAIT:?}");
        Err(transient(text))
    }

    async fn tell_to_forget(&self) -> Result<(), StoreError> {
        if self.known.lock().must_forget {
            self.handle().forget().await?;
            let known = &mut *self.known.lock();
            known.must_forget = false;
            known.forgot_at = Some(Instant::now());
        }
        Ok(())
    }

    async fn take(&self, handle: &TokenHandle) -> Result<Taken, StoreError> {
        self.tell_to_forget().await?;
        let makers = self.known.lock().makers();
        handle.take_token_or_lock(makers).await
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
        let lock = RefreshLock::keep(handle, source);
        let token = source.refresh(context, &lock, Instant::now()).await;
        let is_stored = |rotation: &Rotation| rotation.stored().now_or_never().is_some();
        if token.is_ok() && source.rotation.as_ref().is_some_and(is_stored) {
            lock.release_marks();
        }
        let result = token.and_then(|token| Credential::new(&source.auth, token));
        let sealed = result.as_ref().ok().map(|new| self.seal.close(&self.key, &new.token));
        match lock.finish(sealed).await {
            Ok(false) => return None,
            Ok(true) if result.is_ok() => self.known.lock().seen = Some(me),
            Err(_) if result.is_ok() => self.known.lock().own = Some(me),
            _ => {}
        }
        Some(result)
    }
}
