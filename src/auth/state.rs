//! The state of a token cache: its token, and whether another refresh may help.
//!
//! There are two backoffs between refreshes, each with a pause that doubles. A failure of the
//! refresher delays every refresh. A 401 to a fresh token delays only the refreshes that a 401
//! triggers. The table shows how each event changes the `Trust` in the current token:
//!
//! | Trust | The server accepts it | A call's first 401 | A call's second 401 |
//! | --- | --- | --- | --- |
//! | Good | | Refresh | Doubted; pause |
//! | Unproven | Good | Doubted; pause | Doubted; pause |
//! | Doubted | | Refresh, after the pause | |

use std::sync::Arc;
use std::time::Duration;

use http::{HeaderName, HeaderValue};
use tokio::sync::watch;
use tokio::time::Instant;

use super::renewal::{Lifetime, RefreshBackoff};
use super::{Auth, RefreshReason, Token};
use crate::report::{BoxError, Cause, Refusal};

/// A token that is due for renewal this soon after it arrives counts as stale on arrival.
const SHORTEST_LIFE: Duration = Duration::from_millis(10);

/// A token in the form of a request header. Credentials are compared by `Arc` identity.
#[derive(Debug)]
pub(crate) struct Credential {
    pub(super) token: Token,
    pub(crate) header: HeaderName,
    pub(crate) value: HeaderValue,
}

impl Credential {
    pub(super) fn new(auth: &Auth, token: Token) -> Result<Self, BoxError> {
        let value = auth.header_value(&token);
        let value = value.ok_or("the token is empty or cannot stand in a header")?;
        Ok(Self { token, header: auth.header.clone(), value })
    }
}

#[derive(Default)]
pub(super) struct TokenState {
    pub(super) current: Option<Arc<Credential>>,
    trust: Trust,
    /// Its sender is dropped when the refresh ends, however it ends.
    pub(super) refresh: Option<watch::Receiver<()>>,
    /// The refresh is to replace a refused token, so calls wait for it.
    pub(super) replacing: bool,
    failures: RefreshBackoff,
    refusals: RefreshBackoff,
    last_error: Option<Cause>,
}

/// How the server has responded to the current token.
#[derive(Clone, Copy, Default, PartialEq)]
enum Trust {
    #[default]
    Good,
    /// It replaced a refused one, and has yet to be accepted.
    Unproven,
    /// It was refused while fresh, so refreshing does not seem to help.
    Doubted,
}

impl TokenState {
    pub(super) fn new(initial: Option<Credential>) -> Self {
        Self { current: initial.map(Arc::new), ..Self::default() }
    }

    pub(super) fn running(&self) -> Option<&watch::Receiver<()>> {
        self.refresh.as_ref().filter(|refresh| refresh.has_changed().is_ok())
    }

    pub(super) fn is_current(&self, credential: &Arc<Credential>) -> bool {
        self.current.as_ref().is_some_and(|current| Arc::ptr_eq(current, credential))
    }

    /// A refused token that cannot be replaced stays in use: the 401 may have been about one path.
    pub(super) fn usable(&self, now: Instant) -> Option<Arc<Credential>> {
        let current = self.current.as_ref()?;
        let is_live = current.token.lifetime.is_none_or(|life| now < life.expires_at);
        let is_being_replaced = self.replacing && self.running().is_some();
        (is_live && !is_being_replaced).then(|| Arc::clone(current))
    }

    /// How long a refresh for `reason` must still wait, if it must.
    pub(super) fn pause(&self, reason: RefreshReason, now: Instant) -> Option<Duration> {
        let refusals = self.refusals.until.filter(|_| reason == RefreshReason::Refused);
        let until = self.failures.until.into_iter().chain(refusals).max()?;
        (now < until).then(|| until - now)
    }

    pub(super) fn no_token(&self, reason: RefreshReason, now: Instant) -> Refusal {
        let refusals = "fresh tokens keep being refused, so refreshes are spaced out";
        let cause =
            self.last_error.clone().unwrap_or_else(|| Cause(BoxError::from(refusals).into()));
        Refusal::NoToken { cause, retry_after: self.pause(reason, now) }
    }

    pub(super) fn accepted(&mut self) {
        if self.trust == Trust::Unproven {
            self.trust = Trust::Good;
        }
    }

    /// `again` marks a call's second 401.
    pub(super) fn refused(&mut self, again: bool, now: Instant) {
        if let (Trust::Unproven, _) | (Trust::Good, true) = (self.trust, again) {
            self.trust = Trust::Doubted;
            self.refusals.extend(now);
        }
    }

    pub(super) fn finish_refresh(&mut self, result: Result<Credential, BoxError>, now: Instant) {
        self.refresh = None;
        match result {
            Ok(credential) => self.adopt(credential, now),
            Err(error) => {
                self.failures.extend(now);
                self.last_error = Some(Cause(error.into()));
            }
        }
    }

    fn adopt(&mut self, mut credential: Credential, now: Instant) {
        match &mut credential.token.lifetime {
            // Clocks can disagree, so a token that looks stale on arrival is still used. Its
            // renewal is delayed, because otherwise refreshes could loop forever.
            Some(life) if life.renew_at <= now + SHORTEST_LIFE => {
                let until = self.failures.extend(now);
                *life = Lifetime { renew_at: until, expires_at: life.expires_at.max(until) };
            }
            _ => self.failures = RefreshBackoff::default(),
        }
        if self.trust == Trust::Good {
            self.refusals = RefreshBackoff::default();
        }
        self.trust = if self.replacing { Trust::Unproven } else { Trust::Good };
        (self.current, self.last_error) = (Some(Arc::new(credential)), None);
    }
}
