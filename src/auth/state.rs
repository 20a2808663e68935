//! The state of a token cache: its token, and whether another refresh may help.
//!
//! There are three backoffs between refreshes, each with a pause that doubles. A failure of the
//! refresher delays every refresh. A token that arrives expired delays only its own renewal. A 401
//! to a fresh token delays only the refreshes that a 401 triggers.
//!
//! The table shows how each event changes the `Trust` in the current token:
//!
//! | Trust | The server accepts it | A call's first 401 | A call's second 401 |
//! | --- | --- | --- | --- |
//! | Good | | Refresh | Doubted; pause |
//! | Unproven | Good | Doubted; pause | Doubted; pause |
//! | Doubted | | Refresh, after the pause | |

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use http::{HeaderName, HeaderValue};
use tokio::time::Instant;

use super::error::RetryHint;
use super::lifetime::SHORTEST_LIFE;
use super::settings::Auth;
use super::token::{RefreshReason, Token};
use crate::report::{BoxError, Cause, Explanation, Refusal};
use crate::retry::Backoff;
use crate::util::time::after;

/// Only the low end of each range is used, so the pauses double from 500 ms up to 30 s.
const PAUSES: Backoff = Backoff::exponential(Duration::from_millis(500), Duration::from_secs(60));

/// Issuers round to whole seconds, so two replies can differ this much on when one token expires.
const ROUNDING: Duration = Duration::from_secs(2);

/// A token in the form of a request header.
#[derive(Debug)]
pub(crate) struct Credential {
    pub(crate) token: Token,
    pub(crate) header: HeaderName,
    pub(crate) value: HeaderValue,
    /// Tells the tokens of one cache apart. It stays the same if a renewal brings the same secret.
    pub(crate) serial: u64,
    /// Another replica fetched it some time ago, so a 401 does not show that refreshes are useless.
    pub(crate) is_from_other_replica: bool,
    /// The cache may still need to hear that the server accepts this token. While this is `false`,
    /// a call that succeeds does not take the cache's lock.
    pub(crate) is_unproven: AtomicBool,
}

impl Credential {
    pub(crate) fn new(auth: &Auth, token: Token) -> Result<Self, BoxError> {
        let value = auth.header_value(&token);
        let value =
            value.ok_or(Explanation::new("the token is empty or is not valid in a header"))?;
        Ok(Self {
            token,
            header: auth.header.clone(),
            value,
            serial: 0,
            is_from_other_replica: false,
            is_unproven: false.into(),
        })
    }
}

#[derive(Default)]
pub(crate) struct TokenState {
    pub(crate) current: Option<Arc<Credential>>,
    serial: u64,
    trust: Trust,
    /// The `WWW-Authenticate` of the last answer that refused the current token.
    pub(crate) challenge: Option<HeaderValue>,
    failures: RefreshBackoff,
    stale_arrivals: RefreshBackoff,
    refusals: RefreshBackoff,
    /// The last refresh, if it failed.
    pub(crate) failed_refresh: Option<FailedRefresh>,
}

pub(crate) struct FailedRefresh {
    pub(crate) began: Instant,
    cause: Cause,
    is_transient: bool,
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
    pub(crate) fn new(initial: Option<Credential>) -> Self {
        Self { current: initial.map(Arc::new), ..Self::default() }
    }

    /// Drops the token and all that was learned about it. A late 401 to that token is ignored.
    pub(crate) fn forget(&mut self) {
        *self = Self { serial: self.serial, ..Self::default() };
    }

    pub(crate) fn is_current(&self, credential: &Credential) -> bool {
        self.current.as_ref().is_some_and(|current| current.serial == credential.serial)
    }

    /// How long a refresh for `reason` must still wait, if it must.
    pub(crate) fn pause(&self, reason: RefreshReason, now: Instant) -> Option<Duration> {
        let refusals = self.refusals.until.filter(|_| reason == RefreshReason::Refused);
        let until = self.failures.until.into_iter().chain(refusals).max()?;
        (now < until).then(|| until - now)
    }

    /// Whether calls should wait for the end of a pause, since the last failure may be temporary.
    pub(crate) fn is_worth_waiting(&self) -> bool {
        self.failed_refresh.as_ref().is_some_and(|failed| failed.is_transient)
    }

    pub(crate) fn no_token(&self, retry_after: Duration) -> Refusal {
        let refusals = "fresh tokens keep being refused, so refreshes are spaced out";
        let cause = match &self.failed_refresh {
            Some(failed) => failed.cause.clone(),
            None => Cause(Arc::new(Explanation::new(refusals))),
        };
        Refusal::NoToken { cause, retry_after }
    }

    pub(crate) fn accepted(&mut self, credential: &Credential) {
        if self.is_current(credential) && self.trust == Trust::Unproven {
            self.trust = Trust::Good;
        }
    }

    /// Records a 401 to the current token. It may be the first or the second of its call.
    pub(crate) fn refused(&mut self, is_second: bool, now: Instant) {
        if let (Trust::Unproven, _) | (Trust::Good, true) = (self.trust, is_second) {
            self.trust = Trust::Doubted;
            self.refusals.extend(Duration::ZERO, now);
        }
    }

    pub(crate) fn fail(&mut self, error: BoxError, began: Instant, now: Instant) {
        let RetryHint { is_transient, shortest_pause } = RetryHint::of(&*error);
        self.failures.extend(shortest_pause, now);
        self.failed_refresh =
            Some(FailedRefresh { began, cause: Cause(error.into()), is_transient });
    }

    /// Lets the next refresh start now, although the last one failed.
    pub(crate) fn end_pause(&mut self) {
        self.failures.until = None;
    }

    /// Takes the result of a refresh that began for `reason`. `is_replacing` says whether the
    /// current token was refused before the refresh ended.
    pub(crate) fn adopt(
        &mut self,
        mut new: Credential,
        reason: RefreshReason,
        is_replacing: bool,
        now: Instant,
    ) {
        let repeated = self.current.take().filter(|old| old.token.secret == new.token.secret);
        self.set_renewal(&mut new.token, repeated.as_ref().map(|old| &old.token), now);
        // The same secret counts as a new token only if a 401 started this refresh.
        if repeated.is_none() || reason == RefreshReason::Refused {
            if !new.is_from_other_replica {
                if self.trust == Trust::Good {
                    self.refusals = RefreshBackoff::default();
                }
                self.trust = if is_replacing { Trust::Unproven } else { Trust::Good };
            }
            self.serial += 1;
            self.challenge = None;
        }
        new.serial = self.serial;
        new.is_unproven = (self.trust == Trust::Unproven).into();
        self.current = Some(Arc::new(new));
        self.failed_refresh = None;
        self.failures = RefreshBackoff::default();
    }

    /// Delays the renewal of `new` if an early one would not help. `repeated` is the previous
    /// token, if it has the same secret.
    fn set_renewal(&mut self, new: &mut Token, repeated: Option<&Token>, now: Instant) {
        let left = new.time_left(now);
        let delay = if left.to_renewal <= SHORTEST_LIFE {
            // Clocks can disagree, so a token that looks stale on arrival is still used. Its
            // renewal is delayed, because otherwise refreshes could loop forever.
            Some(self.stale_arrivals.extend(Duration::ZERO, now))
        } else {
            self.stale_arrivals = RefreshBackoff::default();
            // An issuer that caches has nothing new until this token ends.
            let has_same_end = |old: &Token| {
                left.to_expiry <= old.time_left(now).to_expiry.saturating_add(ROUNDING)
            };
            repeated.is_some_and(has_same_end).then_some(left.to_expiry)
        };
        if let (Some(lifetime), Some(time)) = (&mut new.lifetime, delay) {
            *lifetime = lifetime.ending_in(time, now);
        }
    }
}

/// A pause that doubles with each consecutive failure.
#[derive(Default)]
pub(crate) struct RefreshBackoff {
    failures_in_a_row: u32,
    until: Option<Instant>,
}

impl RefreshBackoff {
    /// Starts the next pause, which is no shorter than `minimum`, and returns its length.
    pub(crate) fn extend(&mut self, minimum: Duration, now: Instant) -> Duration {
        let pause = PAUSES.wait(self.failures_in_a_row, 0.0).max(minimum);
        self.failures_in_a_row = self.failures_in_a_row.saturating_add(1);
        self.until = Some(after(now, pause));
        pause
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_double_up_to_a_limit() {
        let (now, mut backoff) = (Instant::now(), RefreshBackoff::default());
        let pauses = [(); 40].map(|()| backoff.extend(Duration::ZERO, now).as_millis());
        assert_eq!(pauses[..7], [500, 1000, 2000, 4000, 8000, 16_000, 30_000]);
        assert_eq!(pauses[39], 30_000);
    }
}
