//! What becomes of a message, decided without I/O, a clock or a random source.

use std::time::Duration;

use http::{Method, StatusCode};

use super::HOUR;
use crate::outbox::model::status::Failure;
use crate::outbox::store::report::Fate;
use crate::report::require;
use crate::retry::repeat::Nature;
use crate::util::time::scale;
use crate::{Backoff, ConfigError, Repeat};

const DEFAULT_TRIES: u32 = 30;
/// A longer `Retry-After` is a matter for a person.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(7 * 24 * 60 * 60);

#[derive(Clone, Debug)]
pub(super) struct Rules {
    pub(super) backoff: Backoff,
    pub(super) max_tries: Option<u32>,
}

/// A message's past, as far as it bears on another try.
pub(super) struct Standing {
    pub(super) method: Method,
    pub(super) repeat: Repeat,
    /// Zero if there is no key.
    pub(super) key_left: Duration,
    pub(super) tries: u32,
    pub(super) may_have_acted: bool,
}

/// What came of a call.
#[derive(Clone, Copy)]
pub(super) struct Outcome {
    pub(super) ending: Ending,
    pub(super) status: Option<StatusCode>,
    pub(super) may_have_acted: bool,
    pub(super) retry_after: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Ending {
    Success,
    Permanent,
    Transient,
    /// The client refused the call, or the lease ran out before it.
    NotSent,
}

impl Outcome {
    pub(super) const NOT_SENT: Self =
        Self { ending: Ending::NotSent, status: None, may_have_acted: false, retry_after: None };

    pub(super) const UNKNOWN: Self =
        Self { ending: Ending::Transient, may_have_acted: true, ..Self::NOT_SENT };
}

impl Standing {
    pub(super) fn add(&mut self, outcome: &Outcome, took: Duration) {
        self.key_left = self.key_left.saturating_sub(took);
        self.may_have_acted |= outcome.may_have_acted;
        if outcome.ending != Ending::NotSent {
            self.tries = self.tries.saturating_add(1);
        }
    }

    /// A key protects a delivery only if it is still alive after the `wait` for it.
    pub(super) fn nature(&self, wait: Duration) -> Nature {
        Nature::of(&self.method, self.key_left > wait, false)
    }

    fn allows(&self, repeat: Repeat, wait: Duration) -> bool {
        repeat.allows(self.nature(wait), self.may_have_acted)
    }
}

impl Rules {
    pub(super) fn validate(&self) -> Result<(), ConfigError> {
        let tries = self.tries();
        require(tries > 0, "max_tries", tries, "must be at least 1")?;
        self.backoff.validate()
    }

    fn tries(&self) -> u32 {
        let implied = self.backoff.attempts();
        self.max_tries.or(implied).unwrap_or(DEFAULT_TRIES)
    }

    /// Why a message that was just claimed must not be sent. Since it was scheduled, its key may
    /// have expired, or a worker may have died with it.
    pub(super) fn objection(&self, standing: &Standing) -> Option<Failure> {
        if standing.may_have_acted && !standing.allows(standing.repeat, Duration::ZERO) {
            Some(Failure::OutcomeUnknown)
        } else {
            (standing.tries >= self.tries()).then_some(Failure::TriesExhausted)
        }
    }

    /// `standing` already counts the `outcome`. `sample`, between 0 and 1, is the jitter.
    pub(super) fn fate(&self, standing: &Standing, outcome: &Outcome, sample: f64) -> Fate {
        let asked = outcome.retry_after.unwrap_or_default();
        let wait = |n| {
            let jitter = scale(asked.min(HOUR) / 10, sample);
            self.backoff.wait(n, sample).max(asked.saturating_add(jitter))
        };
        let wait = match outcome.ending {
            Ending::Success => return Fate::Success,
            Ending::Permanent => return Fate::Failed(Failure::Permanent),
            Ending::NotSent => return Fate::Retry(wait(0)),
            Ending::Transient => wait(standing.tries.saturating_sub(1)),
        };
        let repeat = match outcome.status {
            Some(StatusCode::UNAUTHORIZED) => standing.repeat.after_401(),
            _ => standing.repeat,
        };
        Fate::Failed(match standing.allows(repeat, wait) {
            false if standing.may_have_acted => Failure::OutcomeUnknown,
            false => Failure::NotRepeatable,
            true if standing.tries >= self.tries() => Failure::TriesExhausted,
            true if asked > MAX_RETRY_AFTER => Failure::RetryAfterTooLong,
            true => return Fate::Retry(wait),
        })
    }
}

impl Default for Rules {
    fn default() -> Self {
        Self { backoff: Backoff::exponential(Duration::from_secs(1), HOUR), max_tries: None }
    }
}

#[cfg(test)]
mod tests {
    use super::Failure::*;
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);
    const REJECTED: Outcome = Outcome { may_have_acted: false, ..Outcome::UNKNOWN };

    fn post(repeat: Repeat, key_left: Duration) -> Standing {
        Standing { method: Method::POST, repeat, key_left, tries: 0, may_have_acted: false }
    }

    fn fate(mut standing: Standing, outcome: Outcome) -> Fate {
        standing.add(&outcome, Duration::ZERO);
        Rules::default().fate(&standing, &outcome, 0.0)
    }

    #[test]
    fn a_write_goes_again_only_when_that_is_safe() {
        let (none, again) = (Duration::ZERO, Fate::Retry(SECOND));
        let refused_token = Outcome { status: Some(StatusCode::UNAUTHORIZED), ..REJECTED };
        for (repeat, key_left, outcome, expected) in [
            (Repeat::IfRejected, none, REJECTED, again),
            (Repeat::IfRejected, none, Outcome::UNKNOWN, Fate::Failed(OutcomeUnknown)),
            (Repeat::IfRejected, HOUR, Outcome::UNKNOWN, again),
            (Repeat::IfRejected, SECOND, Outcome::UNKNOWN, Fate::Failed(OutcomeUnknown)),
            (Repeat::Always, none, Outcome::UNKNOWN, again),
            (Repeat::IfIdempotent, none, REJECTED, Fate::Failed(NotRepeatable)),
            (Repeat::IfIdempotent, none, refused_token, again),
            (Repeat::Never, HOUR, REJECTED, Fate::Failed(NotRepeatable)),
            (Repeat::Never, none, Outcome::NOT_SENT, again),
        ] {
            assert_eq!(fate(post(repeat, key_left), outcome), expected, "{repeat:?} {key_left:?}");
        }
    }

    #[test]
    fn retry_after_is_a_minimum_up_to_a_week() {
        let after = |wait| {
            let outcome = Outcome { retry_after: Some(wait), ..REJECTED };
            fate(post(Repeat::Always, HOUR), outcome)
        };
        assert_eq!(after(Duration::ZERO), Fate::Retry(SECOND));
        assert_eq!(after(MAX_RETRY_AFTER), Fate::Retry(MAX_RETRY_AFTER));
        assert_eq!(after(Duration::MAX), Fate::Failed(RetryAfterTooLong));
    }

    #[test]
    fn a_refusal_cannot_use_up_the_last_try() {
        let on_its_last = || Standing { tries: DEFAULT_TRIES - 1, ..post(Repeat::Always, HOUR) };
        assert_eq!(fate(on_its_last(), Outcome::NOT_SENT), Fate::Retry(SECOND));
        assert_eq!(fate(on_its_last(), REJECTED), Fate::Failed(TriesExhausted));
    }

    #[test]
    fn a_message_that_kills_its_workers_runs_out_of_tries() {
        let standing = Standing { tries: DEFAULT_TRIES, ..post(Repeat::Always, HOUR) };
        assert_eq!(Rules::default().objection(&standing), Some(TriesExhausted));
    }

    #[test]
    fn the_default_tries_fit_in_the_default_key_lifetime() {
        let Rules { backoff, .. } = Rules::default();
        let span = |sample| (0..DEFAULT_TRIES - 1).map(|n| backoff.wait(n, sample)).sum();
        let hours = [0.0, 1.0].map(|sample| Duration::div_duration_f64(span(sample), HOUR).round());
        assert_eq!(hours, [10.0, 19.0]);
    }
}
