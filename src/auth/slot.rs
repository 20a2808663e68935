//! One partition's token, and the single refresh that all its calls share.

use std::error::Error;
use std::fmt;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use http::{HeaderName, HeaderValue};
use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use super::{Auth, RefreshContext, RefreshReason, Token};
use crate::partition::{Name, Retain};
use crate::policy::renewal::{Lifetime, Spacing};
use crate::report::BoxError;
use crate::sync::Lock;
use crate::telemetry::Telemetry;

const REFRESH_LIMIT: Duration = Duration::from_secs(120);

tokio::task_local! {
    /// The `Auth`s whose refreshes wait for this task.
    static REFRESHING: Vec<Arc<Auth>>;
}

/// Whether this task is `auth`'s refresher, whose calls would wait for themselves for a token.
pub(super) fn is_refreshing(auth: &Arc<Auth>) -> bool {
    REFRESHING.try_with(|all| all.iter().any(|one| Arc::ptr_eq(one, auth))).unwrap_or(false)
}

/// A token as it goes on a request. Each is told from the next by its `Arc`.
#[derive(Debug)]
pub(crate) struct Credential {
    token: Token,
    pub(crate) header: HeaderName,
    pub(crate) value: HeaderValue,
}

pub(crate) struct NoToken {
    pub(crate) cause: Arc<dyn Error + Send + Sync>,
    pub(crate) retry_after: Option<Duration>,
}

pub(crate) struct Slot {
    auth: Arc<Auth>,
    partition: Option<Name>,
    telemetry: Telemetry,
    state: Lock<State>,
}

#[derive(Default)]
struct State {
    current: Option<Arc<Credential>>,
    standing: Standing,
    /// Its sender is dropped when the refresh ends, however it ends.
    refresh: Option<watch::Receiver<()>>,
    /// The refresh is to replace a refused token, so calls wait for it.
    replacing: bool,
    failures: Spacing,
    refusals: Spacing,
    last_error: Option<Arc<dyn Error + Send + Sync>>,
}

/// What the server has made of the current token.
#[derive(Clone, Copy, Default, PartialEq)]
enum Standing {
    #[default]
    Good,
    /// It replaced a refused one, and has yet to be accepted.
    Unproven,
    /// It was refused while fresh, so refreshing does not seem to help.
    Suspect,
}

impl Slot {
    pub(super) fn new(auth: Arc<Auth>, partition: Option<Name>, telemetry: Telemetry) -> Self {
        let initial = auth.initial.clone().filter(|_| partition.is_none());
        let current = initial.and_then(|token| Credential::new(&auth, token).ok()).map(Arc::new);
        Self { auth, partition, telemetry, state: Lock::new(State { current, ..State::default() }) }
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
    ) -> Result<(), NoToken> {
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
        if state.is_current(credential) && state.standing == Standing::Unproven {
            state.standing = Standing::Good;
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
        if state.standing == Standing::Unproven || (again && state.standing == Standing::Good) {
            state.standing = Standing::Suspect;
            state.refusals.set_back(now);
        }
        if !again {
            self.start_refresh(&mut state, RefreshReason::Refused, now);
        }
    }

    /// Does nothing while one is running, or while they are being spaced out.
    fn start_refresh(self: &Arc<Self>, state: &mut State, reason: RefreshReason, now: Instant) {
        let replacing = reason == RefreshReason::Refused;
        if state.running().is_some() {
            state.replacing |= replacing;
        } else if state.paused_until(reason) <= Some(now) {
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

impl State {
    fn running(&self) -> Option<&watch::Receiver<()>> {
        self.refresh.as_ref().filter(|refresh| refresh.has_changed().is_ok())
    }

    fn is_current(&self, credential: &Arc<Credential>) -> bool {
        self.current.as_ref().is_some_and(|current| Arc::ptr_eq(current, credential))
    }

    /// A refused token that cannot be replaced stays in use: the 401 may have been about one path.
    fn usable(&self, now: Instant) -> Option<Arc<Credential>> {
        let being_replaced = self.replacing && self.running().is_some();
        let is_live =
            |it: &&Arc<Credential>| it.token.lifetime.is_none_or(|life| now < life.expires_at);
        self.current.as_ref().filter(is_live).filter(|_| !being_replaced).cloned()
    }

    fn paused_until(&self, reason: RefreshReason) -> Option<Instant> {
        self.failures.until.max(self.refusals.until.filter(|_| reason == RefreshReason::Refused))
    }

    fn no_token(&self, reason: RefreshReason, now: Instant) -> NoToken {
        let refused = || {
            BoxError::from("fresh tokens keep being refused, so refreshes are spaced out").into()
        };
        NoToken {
            cause: self.last_error.clone().unwrap_or_else(refused),
            retry_after: self.paused_until(reason).map(|until| until.duration_since(now)),
        }
    }

    fn finish_refresh(&mut self, result: Result<Credential, BoxError>, now: Instant) {
        self.refresh = None;
        let mut credential = match result {
            Ok(credential) => credential,
            Err(error) => {
                self.failures.set_back(now);
                self.last_error = Some(error.into());
                return;
            }
        };
        match &mut credential.token.lifetime {
            // Clocks can disagree, so a token that is due on arrival is tried, but asking for the
            // next one at once would never end.
            Some(life) if life.renew_at <= now + Duration::from_millis(10) => {
                let until = self.failures.set_back(now);
                *life = Lifetime { renew_at: until, expires_at: life.expires_at.max(until) };
            }
            _ => self.failures = Spacing::default(),
        }
        if self.standing == Standing::Good {
            self.refusals = Spacing::default();
        }
        self.standing = if self.replacing { Standing::Unproven } else { Standing::Good };
        (self.current, self.last_error) = (Some(Arc::new(credential)), None);
    }
}

impl Credential {
    fn new(auth: &Auth, token: Token) -> Result<Self, BoxError> {
        let value =
            auth.header_value(&token).ok_or("the token is empty or cannot stand in a header")?;
        Ok(Self { token, header: auth.header.clone(), value })
    }
}

impl Retain for Slot {
    fn must_retain(&self, _: Instant) -> bool {
        false
    }
}

impl fmt::Debug for Slot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Slot").finish_non_exhaustive()
    }
}
