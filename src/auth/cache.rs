//! One partition's token, and the single refresh that all its calls share.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use http::header::WWW_AUTHENTICATE;
use http::{HeaderMap, HeaderValue};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, timeout, timeout_at};

use super::refresh::{self, Refresh};
use super::shutdown::Shutdown;
use super::source::{CHECK_EVERY, TokenSource};
use super::state::{Credential, TokenState};
use super::{Auth, RefreshContext, RefreshReason};
use crate::report::{BoxError, Explanation, Refusal};
use crate::state::{PartitionName, Retain};
use crate::telemetry::Telemetry;
use crate::util::sync::Lock;
use crate::util::time::after;

/// A method that may start a refresh takes a flag `started`, and sets it if it does.
pub(super) struct TokenCache {
    auth: Arc<Auth>,
    source: Arc<TokenSource>,
    telemetry: Telemetry,
    inner: Lock<Inner>,
    /// Wakes the calls that wait for a pause to end.
    pause_ended: Notify,
}

struct Inner {
    state: TokenState,
    refresh: Option<Refresh>,
}

/// What a call that has no token does next.
enum Next {
    /// It waits for the running refresh, until this time at most.
    Refresh(Instant, watch::Receiver<()>),
    Pause(Duration),
    Fail(Refusal),
}

impl Inner {
    /// The token to send now, and whether its renewal is due.
    ///
    /// A refused token that cannot be replaced stays in use: the 401 may have been about one path.
    #[inline]
    fn usable(&self, now: Instant) -> Option<(&Arc<Credential>, bool)> {
        let current = self.state.current.as_ref()?;
        let left = current.token.time_left(now);
        let is_being_replaced = self.refresh.as_ref().is_some_and(|it| it.is_replacing);
        (!left.to_expiry.is_zero() && !is_being_replaced)
            .then_some((current, left.to_renewal.is_zero()))
    }

    /// Why a call needs a refresh, if it does.
    fn need(&self, refused: Option<&Credential>, now: Instant) -> Option<RefreshReason> {
        match self.usable(now) {
            Some(_) => {
                refused.filter(|it| self.state.is_current(it)).map(|_| RefreshReason::Refused)
            }
            None if self.state.current.is_some() => Some(RefreshReason::Expiring),
            None => Some(RefreshReason::Missing),
        }
    }

    /// The refresh that this task runs, unless a call has given it up.
    fn own_refresh(&mut self) -> Option<&mut Refresh> {
        self.refresh.as_mut().filter(|it| it.task.id() == tokio::task::id())
    }
}

impl TokenCache {
    pub(super) fn new(
        auth: Arc<Auth>,
        partition: Option<PartitionName>,
        telemetry: Telemetry,
        shutdown: Shutdown,
    ) -> Self {
        let initial = auth.initial.clone().filter(|_| partition.is_none());
        let state = TokenState::new(initial.and_then(|token| Credential::new(&auth, token).ok()));
        Self {
            source: Arc::new(TokenSource::new(&auth, partition, shutdown)),
            auth,
            telemetry,
            inner: Lock::new(Inner { state, refresh: None }),
            pause_ended: Notify::new(),
        }
    }

    /// The token to send now, if there is one. Starts its renewal when that is due.
    pub(super) fn current(
        self: &Arc<Self>,
        now: Instant,
        started: &AtomicBool,
    ) -> Option<Arc<Credential>> {
        let mut inner = self.inner.lock();
        let (usable, is_due) = inner.usable(now)?;
        let usable = Arc::clone(usable);
        if is_due {
            self.give_up_if_overdue(&mut inner, now);
            self.start_refresh(&mut inner, RefreshReason::Expiring, now, started);
        }
        Some(usable)
    }

    /// Waits until there is a token to send, other than the `refused` one. It waits through a pause
    /// only if that ends before `limit`.
    pub(super) async fn ready(
        self: &Arc<Self>,
        refused: Option<&Credential>,
        limit: Instant,
        started: &AtomicBool,
    ) -> Result<(), Refusal> {
        loop {
            let pause_ended = self.pause_ended.notified();
            let next = {
                let (mut inner, now) = (self.inner.lock(), Instant::now());
                self.give_up_if_overdue(&mut inner, now);
                let Some(reason) = inner.need(refused, now) else { return Ok(()) };
                self.start_refresh(&mut inner, reason, now, started);
                let pause = inner.state.pause(reason, now).unwrap_or_default();
                match &inner.refresh {
                    Some(refresh) => Next::Refresh(refresh.due(&self.auth), refresh.ended.clone()),
                    None if inner.state.is_worth_waiting() && after(now, pause) < limit => {
                        Next::Pause(pause.min(CHECK_EVERY))
                    }
                    None => Next::Fail(inner.state.no_token(pause)),
                }
            };
            match next {
                Next::Refresh(due, mut ended) => drop(timeout_at(due, ended.changed()).await),
                _ if self.is_helped_by_another_replica().await => {
                    self.inner.lock().state.end_pause();
                    self.pause_ended.notify_waiters();
                }
                Next::Pause(pause) => drop(timeout(pause, pause_ended).await),
                Next::Fail(refusal) => return Err(refusal),
            }
        }
    }

    /// A user who signs in again does so through one replica. This is how the others find out.
    async fn is_helped_by_another_replica(&self) -> bool {
        let began = self.inner.lock().state.failed_refresh.as_ref().map(|failed| failed.began);
        let Some(began) = began else { return false };
        self.source.has_changed_since(began).await
    }

    pub(super) fn accepted(&self, credential: &Credential) {
        let state = &mut self.inner.lock().state;
        if state.is_current(credential) {
            state.accepted();
        }
    }

    /// Notes a 401 with these `headers`, and starts a refresh if one may help. `again` marks a
    /// call's second 401.
    pub(super) fn refused(
        self: &Arc<Self>,
        credential: &Credential,
        headers: Option<&HeaderMap>,
        again: bool,
        now: Instant,
        started: &AtomicBool,
    ) {
        let mut inner = self.inner.lock();
        if !inner.state.is_current(credential) {
            return;
        }
        inner.state.challenge = headers.and_then(challenge);
        inner.state.refused(again, now);
        if !again {
            self.give_up_if_overdue(&mut inner, now);
            self.start_refresh(&mut inner, RefreshReason::Refused, now, started);
        }
    }

    /// If the refresh token rotates, a future that completes when the refresh under way has ended,
    /// and has left no token in memory alone.
    pub(super) fn rotation_stored(&self) -> Option<impl Future<Output = ()>> {
        let rotation = self.source.rotation.as_ref()?;
        Some(async {
            let ended = self.inner.lock().refresh.as_ref().map(|refresh| refresh.ended.clone());
            if let Some(mut ended) = ended {
                let _ = ended.changed().await;
            }
            rotation.stored().await;
        })
    }

    /// A refresh that is running goes on to its end, since it may have a refresh token to store.
    pub(super) fn forget(&self) {
        let mut inner = self.inner.lock();
        inner.state.forget();
        self.source.forget();
        if let Some(refresh) = &mut inner.refresh {
            // A refresher may sign the user out itself, and then its result is still wanted.
            refresh.is_discarded |= tokio::task::try_id() != Some(refresh.task.id());
        }
        self.pause_ended.notify_waiters();
    }

    /// Does nothing while a refresh is running, or during the backoff between refreshes.
    #[cold]
    fn start_refresh(
        self: &Arc<Self>,
        inner: &mut Inner,
        reason: RefreshReason,
        now: Instant,
        started: &AtomicBool,
    ) {
        let is_refused = reason == RefreshReason::Refused;
        if let Some(refresh) = &mut inner.refresh {
            refresh.is_replacing |= is_refused;
        } else if inner.state.pause(reason, now).is_none() {
            let refused = inner.state.current.as_ref().filter(|_| is_refused);
            let context = RefreshContext {
                reason,
                refused: refused.map(|it| it.token.clone()),
                challenge: inner.state.challenge.clone(),
                partition: self.source.partition.clone(),
                refresh_token: None,
            };
            let work = Arc::clone(self).refresh(context, now);
            inner.refresh = Some(Refresh::spawn(&self.auth, reason, now, work));
            started.store(true, Relaxed);
        }
    }

    async fn refresh(self: Arc<Self>, context: RefreshContext, started: Instant) {
        match self.inner.lock().own_refresh() {
            Some(refresh) => refresh.has_begun = true,
            None => return,
        }
        let result = self.source.fetch(context, started).await;
        let mut inner = self.inner.lock();
        if inner.own_refresh().is_some() {
            self.finish(&mut inner, result, Instant::now());
        }
    }

    /// Ends a refresh whose own task cannot, because its runtime is idle or gone.
    #[cold]
    fn give_up_if_overdue(&self, inner: &mut Inner, now: Instant) {
        let Some(refresh) = &inner.refresh else { return };
        if refresh.is_lost() || now >= refresh.due(&self.auth) {
            refresh.task.abort();
            if refresh.has_begun && !refresh.is_lost() {
                self.finish(inner, Err(refresh::timed_out(&self.auth)), now);
            }
            inner.refresh = None;
        }
    }

    fn finish(&self, inner: &mut Inner, result: Result<Credential, BoxError>, now: Instant) {
        let Some(Refresh { reason, started, is_replacing, is_discarded, .. }) =
            inner.refresh.take()
        else {
            return;
        };
        let outcome = result.as_ref().map(drop).map_err(|error| Explanation::text_in(&**error));
        self.telemetry.refreshed(&self.auth.origin, reason.as_str(), outcome, now - started);
        match result {
            _ if is_discarded => {}
            Ok(credential) => inner.state.adopt(credential, reason, is_replacing, now),
            Err(error) => inner.state.fail(error, started, now),
        }
    }
}

/// All the challenges of a response, as one list.
fn challenge(headers: &HeaderMap) -> Option<HeaderValue> {
    let all = Vec::from_iter(headers.get_all(WWW_AUTHENTICATE).iter().map(HeaderValue::as_bytes));
    let mut list = HeaderValue::from_bytes(&all.join(&b", "[..])).ok()?;
    list.set_sensitive(true);
    (!list.is_empty()).then_some(list)
}

impl Retain for TokenCache {
    fn must_retain(&self, now: Instant) -> bool {
        self.source.must_retain(now)
    }

    fn has_pending_work(&self) -> bool {
        self.source.has_pending_work()
    }
}

impl fmt::Debug for TokenCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TokenCache").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Token;
    use crate::util::testing::WALL_CLOCK;

    const HOUR: Duration = Duration::from_secs(3600);

    fn holding_a_token_for_an_hour() -> Arc<TokenCache> {
        let auth = Auth::bearer("https://api.example.com", |_| std::future::pending());
        let auth = auth.initial_token(Token::new("t").expires_in(HOUR));
        Arc::new(TokenCache::new(Arc::new(auth), None, Telemetry::default(), Shutdown::default()))
    }

    #[tokio::test(start_paused = true)]
    async fn a_token_expires_while_the_machine_sleeps() {
        let cache = holding_a_token_for_an_hour();
        WALL_CLOCK.set(WALL_CLOCK.get() + HOUR - Duration::from_secs(1));
        assert!(cache.current(Instant::now(), &false.into()).is_some());
        assert!(cache.inner.lock().refresh.is_some(), "its renewal is due");
        WALL_CLOCK.set(WALL_CLOCK.get() + Duration::from_secs(1));
        assert!(cache.current(Instant::now(), &false.into()).is_none());
    }

    #[tokio::test(start_paused = true)]
    async fn a_wall_clock_that_is_set_back_does_not_prolong_a_token() {
        let cache = holding_a_token_for_an_hour();
        WALL_CLOCK.set(WALL_CLOCK.get() - 2 * HOUR);
        assert!(cache.current(Instant::now(), &false.into()).is_some());
        assert!(cache.current(Instant::now() + HOUR, &false.into()).is_none());
    }
}
