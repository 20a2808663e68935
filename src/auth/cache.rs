//! One partition's token, and the single refresh that all its calls share.

use std::fmt;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use super::state::{Credential, TokenState};
use super::{Auth, RefreshContext, RefreshReason};
use crate::report::Refusal;
use crate::state::{PartitionName, Retain};
use crate::telemetry::Telemetry;
use crate::util::sync::Lock;

const REFRESH_LIMIT: Duration = Duration::from_secs(120);

tokio::task_local! {
    /// The `Auth`s whose refreshes wait for this task.
    static REFRESHING: Vec<Arc<Auth>>;
}

/// Whether this task is `auth`'s refresher. Its calls would deadlock if they waited for a token.
pub(super) fn is_refreshing(auth: &Arc<Auth>) -> bool {
    REFRESHING.try_with(|all| all.iter().any(|one| Arc::ptr_eq(one, auth))).unwrap_or(false)
}

/// Whether this task is any refresher, which other calls may be waiting for.
pub(crate) fn in_refresher() -> bool {
    REFRESHING.try_with(|_| ()).is_ok()
}

pub(crate) struct TokenCache {
    auth: Arc<Auth>,
    partition: Option<PartitionName>,
    telemetry: Telemetry,
    state: Lock<TokenState>,
}

impl TokenCache {
    pub(super) fn new(
        auth: Arc<Auth>,
        partition: Option<PartitionName>,
        telemetry: Telemetry,
    ) -> Self {
        let initial = auth.initial.clone().filter(|_| partition.is_none());
        let state = TokenState::new(initial.and_then(|token| Credential::new(&auth, token).ok()));
        Self { auth, partition, telemetry, state: Lock::new(state) }
    }

    /// The token to send now, if there is one. Starts its renewal when that is due.
    pub(crate) fn current(self: &Arc<Self>, now: Instant) -> Option<Arc<Credential>> {
        let mut state = self.state.lock();
        let usable = state.usable(now)?;
        if usable.token.lifetime.is_some_and(|life| now >= life.renew_at) {
            self.start_refresh(&mut state, RefreshReason::Expiring, now);
        }
        Some(usable)
    }

    /// Waits until there is a token to send, other than the `refused` one.
    pub(crate) async fn ready(
        self: &Arc<Self>,
        refused: Option<&Arc<Credential>>,
    ) -> Result<(), Refusal> {
        loop {
            let mut refresh = {
                let (mut state, now) = (self.state.lock(), Instant::now());
                let reason = match state.usable(now) {
                    Some(usable) if refused.is_some_and(|it| Arc::ptr_eq(it, &usable)) => {
                        RefreshReason::Refused
                    }
                    Some(_) => return Ok(()),
                    None if state.current.is_some() => RefreshReason::Expiring,
                    None => RefreshReason::Missing,
                };
                self.start_refresh(&mut state, reason, now);
                state.running().cloned().ok_or_else(|| state.no_token(reason, now))?
            };
            let _ = refresh.changed().await;
        }
    }

    pub(crate) fn accepted(&self, credential: &Arc<Credential>) {
        let mut state = self.state.lock();
        if state.is_current(credential) {
            state.accepted();
        }
    }

    /// Notes a 401, and starts a refresh if one may help. `again` marks a call's second 401.
    pub(crate) fn refused(
        self: &Arc<Self>,
        credential: &Arc<Credential>,
        again: bool,
        now: Instant,
    ) {
        let mut state = self.state.lock();
        if !state.is_current(credential) {
            return;
        }
        state.refused(again, now);
        if !again {
            self.start_refresh(&mut state, RefreshReason::Refused, now);
        }
    }

    /// Does nothing while a refresh is running, or during the backoff between refreshes.
    fn start_refresh(
        self: &Arc<Self>,
        state: &mut TokenState,
        reason: RefreshReason,
        now: Instant,
    ) {
        let replacing = reason == RefreshReason::Refused;
        if state.running().is_some() {
            state.replacing |= replacing;
        } else if state.pause(reason, now).is_none() {
            let refused = state.current.as_ref().filter(|_| replacing).map(|it| it.token.clone());
            let context = RefreshContext { reason, refused, partition: self.partition.clone() };
            let (running, refresh) = watch::channel(());
            (state.refresh, state.replacing) = (Some(refresh), replacing);

            let mut waiting = REFRESHING.try_with(Vec::clone).unwrap_or_default();
            waiting.push(Arc::clone(&self.auth));
            tokio::spawn(REFRESHING.scope(waiting, Arc::clone(self).refresh(context, running)));
        }
    }

    async fn refresh(self: Arc<Self>, context: RefreshContext, _running: watch::Sender<()>) {
        let (reason, start) = (context.reason, Instant::now());
        let fetch = AssertUnwindSafe((self.auth.refresher.0)(context)).catch_unwind();
        let result = match timeout(REFRESH_LIMIT, fetch).await {
            Ok(Ok(fetched)) => fetched.and_then(|token| Credential::new(&self.auth, token)),
            Ok(Err(_)) => Err("the token refresher panicked".into()),
            Err(_) => Err(format!("the token refresher took over {REFRESH_LIMIT:?}").into()),
        };
        self.telemetry.refreshed(
            &self.auth.origin,
            reason.as_str(),
            result.is_ok(),
            start.elapsed(),
        );
        self.state.lock().finish_refresh(result, Instant::now());
    }
}

impl Retain for TokenCache {}

impl fmt::Debug for TokenCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TokenCache").finish_non_exhaustive()
    }
}
