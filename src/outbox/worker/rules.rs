//! Deciding what happens to a message next, without I/O, a clock or a random source.

use std::time::Duration;

use http::{Method, StatusCode};

use super::HOUR;
use crate::outbox::model::status::Failure;
use crate::outbox::store::report::NextStep;
use crate::report::require;
use crate::retry::{Effect, Ending, Idempotency, proxy};
use crate::util::time::scale;
use crate::{Backoff, ConfigError, Repeat};

const DEFAULT_TRIES: u32 = 30;
/// A longer `Retry-After` fails the message, so that a person decides.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(7 * 24 * 60 * 60);

#[derive(Clone, Debug)]
pub(super) struct Rules {
    pub(super) backoff: Backoff,
    pub(super) max_tries: Option<u32>,
}

/// The facts about a message that decide whether it may be tried again.
pub(super) struct DeliveryState {
    pub(super) method: Method,
    pub(super) repeat: Repeat,
    /// The remaining lifetime of the idempotency key. Zero if there is no key.
    pub(super) key_left: Duration,
    pub(super) tries: u32,
    pub(super) may_have_acted: bool,
    /// Of the last response before this try.
    pub(super) last_status: Option<StatusCode>,
}

/// The result of one try.
#[derive(Clone, Copy)]
pub(super) struct TryOutcome {
    pub(super) ending: Ending,
    /// The server refused the token.
    pub(super) is_unauthorized: bool,
    pub(super) may_have_acted: bool,
    pub(super) retry_after: Option<Duration>,
}

impl TryOutcome {
    pub(super) const NOT_SENT: Self = Self {
        ending: Ending::NotSent,
        is_unauthorized: false,
        may_have_acted: false,
        retry_after: None,
    };

    pub(super) const UNKNOWN: Self =
        Self { ending: Ending::Transient, may_have_acted: true, ..Self::NOT_SENT };
}

impl DeliveryState {
    pub(super) fn add(&mut self, outcome: &TryOutcome, took: Duration) {
        self.key_left = self.key_left.saturating_sub(took);
        self.may_have_acted |= outcome.may_have_acted;
        if outcome.ending != Ending::NotSent {
            self.tries = self.tries.saturating_add(1);
        }
    }

    /// What the earlier tries may have done. Only the last response is stored, so after two tries
    /// this assumes that one of them got a 503.
    pub(super) fn effect(&self) -> Effect {
        match self.last_status {
            _ if self.may_have_acted => Effect::Possible,
            Some(status) if self.tries > 1 || (self.tries == 1 && proxy::is_ambiguous(status)) => {
                Effect::Unlikely
            }
            _ => Effect::None,
        }
    }

    /// A key protects a delivery only if it has not expired after `wait`.
    pub(super) fn idempotency(&self, wait: Duration) -> Idempotency {
        Idempotency::of(&self.method, self.key_left > wait, false)
    }

    fn allows(&self, repeat: Repeat, wait: Duration) -> bool {
        repeat.allows(self.idempotency(wait), self.may_have_acted)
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
    /// have expired, or a worker may have died while delivering it.
    pub(super) fn reason_not_to_send(&self, state: &DeliveryState) -> Option<Failure> {
        if state.may_have_acted && !state.allows(state.repeat, Duration::ZERO) {
            Some(Failure::OutcomeUnknown)
        } else {
            (state.tries >= self.tries()).then_some(Failure::TriesExhausted)
        }
    }

    /// `state` already counts the `outcome`. `sample`, between 0 and 1, is the jitter.
    pub(super) fn next_step(
        &self,
        state: &DeliveryState,
        outcome: &TryOutcome,
        sample: f64,
    ) -> NextStep {
        let asked = outcome.retry_after.unwrap_or_default();
        let wait = |n| {
            let jitter = scale(asked.min(HOUR) / 10, sample);
            self.backoff.wait(n, sample).max(asked.saturating_add(jitter))
        };
        let wait = match outcome.ending {
            Ending::Success => return NextStep::Success,
            Ending::Permanent => return NextStep::Failed(Failure::Permanent),
            Ending::NotSent => return NextStep::Retry(wait(0)),
            // This includes a bad certificate, and a 401 that a new token did not fix. The fault is not
            // in the message, so it must not fail the whole backlog before someone notices.
            Ending::Transient | Ending::NotRetried => wait(state.tries.saturating_sub(1)),
        };
        let repeat = if outcome.is_unauthorized { state.repeat.after_401() } else { state.repeat };
        NextStep::Failed(match state.allows(repeat, wait) {
            false if state.may_have_acted => Failure::OutcomeUnknown,
            false => Failure::NotRepeatable,
            true if state.tries >= self.tries() => Failure::TriesExhausted,
            true if asked > MAX_RETRY_AFTER => Failure::RetryAfterTooLong,
            true => return NextStep::Retry(wait),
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
    const REJECTED: TryOutcome = TryOutcome { may_have_acted: false, ..TryOutcome::UNKNOWN };

    fn post(repeat: Repeat, key_left: Duration) -> DeliveryState {
        DeliveryState {
            method: Method::POST,
            repeat,
            key_left,
            tries: 0,
            may_have_acted: false,
            last_status: None,
        }
    }

    fn next_step(mut state: DeliveryState, outcome: TryOutcome) -> NextStep {
        state.add(&outcome, Duration::ZERO);
        Rules::default().next_step(&state, &outcome, 0.0)
    }

    #[test]
    fn a_write_goes_again_only_when_that_is_safe() {
        let (none, again) = (Duration::ZERO, NextStep::Retry(SECOND));
        let refused_token = TryOutcome { is_unauthorized: true, ..REJECTED };
        for (repeat, key_left, outcome, expected) in [
            (Repeat::IfRejected, none, REJECTED, again),
            (Repeat::IfRejected, none, TryOutcome::UNKNOWN, NextStep::Failed(OutcomeUnknown)),
            (Repeat::IfRejected, HOUR, TryOutcome::UNKNOWN, again),
            (Repeat::IfRejected, SECOND, TryOutcome::UNKNOWN, NextStep::Failed(OutcomeUnknown)),
            (Repeat::Always, none, TryOutcome::UNKNOWN, again),
            (Repeat::IfIdempotent, none, REJECTED, NextStep::Failed(NotRepeatable)),
            (Repeat::IfIdempotent, none, refused_token, again),
            (Repeat::Never, HOUR, REJECTED, NextStep::Failed(NotRepeatable)),
            (Repeat::Never, none, TryOutcome::NOT_SENT, again),
        ] {
            assert_eq!(
                next_step(post(repeat, key_left), outcome),
                expected,
                "{repeat:?} {key_left:?}"
            );
        }
    }

    #[test]
    fn retry_after_is_a_minimum_up_to_a_week() {
        let after = |wait| {
            let outcome = TryOutcome { retry_after: Some(wait), ..REJECTED };
            next_step(post(Repeat::Always, HOUR), outcome)
        };
        assert_eq!(after(Duration::ZERO), NextStep::Retry(SECOND));
        assert_eq!(after(MAX_RETRY_AFTER), NextStep::Retry(MAX_RETRY_AFTER));
        assert_eq!(after(Duration::MAX), NextStep::Failed(RetryAfterTooLong));
    }

    #[test]
    fn a_refusal_cannot_use_up_the_last_try() {
        let on_its_last =
            || DeliveryState { tries: DEFAULT_TRIES - 1, ..post(Repeat::Always, HOUR) };
        assert_eq!(next_step(on_its_last(), TryOutcome::NOT_SENT), NextStep::Retry(SECOND));
        assert_eq!(next_step(on_its_last(), REJECTED), NextStep::Failed(TriesExhausted));
    }

    #[test]
    fn a_message_that_kills_its_workers_runs_out_of_tries() {
        let state = DeliveryState { tries: DEFAULT_TRIES, ..post(Repeat::Always, HOUR) };
        assert_eq!(Rules::default().reason_not_to_send(&state), Some(TriesExhausted));
    }

    #[test]
    fn the_default_tries_fit_in_the_default_key_lifetime() {
        let Rules { backoff, .. } = Rules::default();
        let span = |sample| (0..DEFAULT_TRIES - 1).map(|n| backoff.wait(n, sample)).sum();
        let hours = [0.0, 1.0].map(|sample| Duration::div_duration_f64(span(sample), HOUR).round());
        assert_eq!(hours, [10.0, 19.0]);
    }
}
