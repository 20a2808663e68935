//! One partition's token, and the single refresh that all its calls share.

use std::sync::Arc;

use tokio::sync::Notify;
use tokio::time::Instant;

use super::refresh::{self, Refresh};
use super::source::TokenSource;
use super::state::{Credential, TokenState};
use super::token::{RefreshContext, RefreshReason};
use crate::report::{BoxError, Explanation};
use crate::state::Retain;
use crate::telemetry::Telemetry;
use crate::util::sync::Lock;

pub(crate) struct TokenCache {
    pub(crate) source: Arc<TokenSource>,
    telemetry: Telemetry,
    pub(crate) entry: Lock<CacheEntry>,
    /// Wakes the calls that wait for a pause to end.
    pub(crate) pause_ended: Notify,
}

pub(crate) struct CacheEntry {
    pub(crate) state: TokenState,
    pub(crate) refresh: Option<Refresh>,
}

impl CacheEntry {
    /// The token to send now, and whether its renewal is due.
    ///
    /// A refused token that cannot be replaced stays in use: the 401 may have been about one path.
    pub(crate) fn usable(&self, now: Instant) -> Option<(&Arc<Credential>, bool)> {
        let current = self.state.current.as_ref()?;
        let left = current.token.time_left(now);
        let is_being_replaced = self.refresh.as_ref().is_some_and(|refresh| refresh.is_replacing);
        (!left.to_expiry.is_zero() && !is_being_replaced)
            .then_some((current, left.to_renewal.is_zero()))
    }

    /// Why a call needs a refresh, if it does. `refused` is the token with which the call got a
    /// 401.
    pub(crate) fn need(&self, refused: Option<&Credential>, now: Instant) -> Option<RefreshReason> {
        let is_refused = refused.is_some_and(|refused| self.state.is_current(refused));
        match self.usable(now) {
            Some(_) => is_refused.then_some(RefreshReason::Refused),
            None if self.state.current.is_some() => Some(RefreshReason::Expiring),
            None => Some(RefreshReason::Missing),
        }
    }

    /// The refresh that this task runs, unless a call has aborted it as overdue.
    fn own_refresh(&mut self) -> Option<&mut Refresh> {
        self.refresh.as_mut().filter(|refresh| refresh.task.id() == tokio::task::id())
    }
}

impl TokenCache {
    pub(crate) fn new(source: TokenSource, telemetry: Telemetry) -> Self {
        let initial = source.auth.initial.clone().filter(|_| source.partition.is_none());
        let initial = initial.and_then(|token| Credential::new(&source.auth, token).ok());
        let entry = Lock::new(CacheEntry { state: TokenState::new(initial), refresh: None });
        Self { source: Arc::new(source), telemetry, entry, pause_ended: Notify::new() }
    }

    /// Ends the pause after a failed refresh, if another replica has changed the token since. Tells
    /// whether it did.
    ///
    /// A user who signs in again does so through one replica. This is how the others find out.
    pub(crate) async fn end_pause_if_changed_elsewhere(&self) -> bool {
        let began = self.entry.lock().state.failed_refresh.as_ref().map(|failed| failed.began);
        let (Some(shared), Some(began)) = (&self.source.shared, began) else { return false };
        let has_changed = shared.has_changed_since(began).await;
        if has_changed {
            self.entry.lock().state.end_pause();
            self.pause_ended.notify_waiters();
        }
        has_changed
    }

    /// Drops the token. A running refresh still finishes, since it may have a refresh token to
    /// store.
    pub(crate) fn forget(&self) {
        let mut entry = self.entry.lock();
        entry.state.forget();
        self.source.forget();
        if let Some(refresh) = &mut entry.refresh {
            // A refresher may sign the user out itself, and then its result is still wanted.
            refresh.is_discarded |= tokio::task::try_id() != Some(refresh.task.id());
        }
        self.pause_ended.notify_waiters();
    }

    /// Starts a refresh, unless one is running or a pause has not ended. Tells whether it did.
    #[cold]
    pub(crate) fn start_refresh(
        self: &Arc<Self>,
        entry: &mut CacheEntry,
        reason: RefreshReason,
        now: Instant,
    ) -> bool {
        let is_refused = reason == RefreshReason::Refused;
        if let Some(refresh) = &mut entry.refresh {
            refresh.is_replacing |= is_refused;
        } else if entry.state.pause(reason, now).is_none() {
            let refused = entry.state.current.as_ref().filter(|_| is_refused);
            let context = RefreshContext {
                reason,
                refused: refused.map(|credential| credential.token.clone()),
                challenge: entry.state.challenge.clone(),
                partition: self.source.partition.clone(),
                refresh_token: None,
            };
            let work = Arc::clone(self).refresh(context, now);
            entry.refresh = Some(Refresh::spawn(&self.source.auth, reason, now, work));
            return true;
        }
        false
    }

    async fn refresh(self: Arc<Self>, context: RefreshContext, started: Instant) {
        match self.entry.lock().own_refresh() {
            Some(refresh) => refresh.has_begun = true,
            None => return,
        }
        let result = self.source.fetch(context, started).await;
        let mut entry = self.entry.lock();
        if entry.own_refresh().is_some() {
            self.finish(&mut entry, result, Instant::now());
        }
    }

    /// Ends a refresh that its own task cannot end, because that task's runtime is idle or gone.
    #[cold]
    pub(crate) fn give_up_if_overdue(&self, entry: &mut CacheEntry, now: Instant) {
        let Some(refresh) = &entry.refresh else { return };
        if refresh.is_lost() || now >= refresh.due(&self.source.auth) {
            refresh.task.abort();
            if refresh.has_begun && !refresh.is_lost() {
                self.finish(entry, Err(refresh::timed_out(&self.source.auth)), now);
            }
            entry.refresh = None;
        }
    }

    fn finish(&self, entry: &mut CacheEntry, result: Result<Credential, BoxError>, now: Instant) {
        let Some(refresh) = entry.refresh.take() else { return };
        let Refresh { reason, started, is_replacing, is_discarded, .. } = refresh;
        let outcome = result.as_ref().map(drop).map_err(|error| Explanation::text_in(&**error));
        self.telemetry.refreshed(&self.source.auth.origin, reason.as_str(), outcome, now - started);
        match result {
            _ if is_discarded => {}
            Ok(credential) => entry.state.adopt(credential, reason, is_replacing, now),
            Err(error) => entry.state.fail(error, started, now),
        }
    }
}

impl Retain for TokenCache {
    /// A new cache would ask the issuer before the pause has ended.
    fn must_retain(&self, now: Instant) -> bool {
        self.entry.lock().state.pause(RefreshReason::Refused, now).is_some()
    }

    fn has_pending_work(&self) -> bool {
        self.source.has_pending_work()
    }
}
