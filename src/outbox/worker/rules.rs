//! Deciding what happens to a message next, without I/O, a clock or a random source.

use std::time::Duration;

use http::Method;

use super::{HOUR, webhook};
use crate::outbox::model::health::HealthSignal;
use crate::outbox::model::status::Failure;
use crate::outbox::store::claim::Claim;
use crate::outbox::store::report::NextStep;
use crate::report::require;
use crate::retry::{Effect, Ending, Idempotency, method, proxy};
use crate::util::time::scale;
use crate::{Backoff, ConfigError, Repeat};

static DEFAULT_BACKOFF: Backoff = Backoff::exponential(Duration::from_secs(1), HOUR);
const DEFAULT_TRIES: u32 = 30;
/// A longer `Retry-After` fails the message, so that a person decides.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(7 * 24 * 60 * 60);

#[derive(Clone, Debug, Default)]
pub(super) struct Rules {
    pub(super) backoff: Option<Backoff>,
    pub(super) max_tries: Option<u32>,
}

/// The facts about a message that decide whether it may be tried again.
#[derive(Clone)]
pub(super) struct DeliveryState {
    pub(super) method: Method,
    pub(super) is_webhook: bool,
    pub(super) repeat: Repeat,
    /// The client has `Repeat::Never` for its API. That is known once a call has reached it.
    pub(super) is_never_at_client: bool,
    pub(super) has_key: bool,
    /// How much longer a key is trusted.
    key_left: Duration,
    /// The time until the message expires, if it does.
    time_left: Option<Duration>,
    pub(super) tries: u32,
    /// What those tries may have done.
    pub(super) effect: Effect,
}

/// The result of one try.
#[derive(Clone, Copy)]
pub(super) struct TryOutcome {
    pub(super) ending: Ending,
    /// The server refused the token.
    pub(super) is_unauthorized: bool,
    pub(super) never_left: bool,
    /// It got a 303, or a redirect made it a GET. Only a person can tell what the server did.
    pub(super) is_sent_elsewhere: bool,
    pub(super) is_throttled: bool,
    /// Of this try alone.
    pub(super) effect: Effect,
    pub(super) retry_after: Option<Duration>,
    /// It failed at one endpoint, while another was in use.
    pub(super) has_other_endpoint: bool,
    /// It is to be tried again, but shows nothing wrong with the destination.
    pub(super) is_own_failure: bool,
}

impl TryOutcome {
    pub(super) const NOT_SENT: Self = Self {
        ending: Ending::NotSent,
        is_unauthorized: false,
        never_left: false,
        is_sent_elsewhere: false,
        is_throttled: false,
        effect: Effect::None,
        retry_after: None,
        has_other_endpoint: false,
        is_own_failure: false,
    };

    pub(super) const UNKNOWN: Self =
        Self { ending: Ending::Transient, effect: Effect::Possible, ..Self::NOT_SENT };

    /// What it shows about the destination.
    pub(super) fn signal(&self, max_retry_after: Duration) -> Option<HealthSignal> {
        Some(match (self.ending, self.retry_after) {
            (Ending::NotSent, _) => return None,
            (Ending::Success | Ending::Permanent, _) => HealthSignal::Answered,
            _ if self.is_own_failure => HealthSignal::Answered,
            _ if self.has_other_endpoint && !self.is_throttled => return None,
            (_, Some(wait)) => {
                HealthSignal::RetryAfter(wait.min(max_retry_after).min(MAX_RETRY_AFTER))
            }
            _ if self.is_throttled => HealthSignal::Throttled,
            _ => HealthSignal::Failed,
        })
    }
}

impl DeliveryState {
    pub(super) fn of(claim: &Claim) -> Self {
        let tries = claim.claimed.tries;
        let key_left = claim.key_left;
        let time_left = claim.time_left;
        let (method, repeat) = match &claim.contents {
            Ok((request, repeat)) => (request.method().clone(), *repeat),
            Err(_) => (Method::POST, Repeat::Never),
        };
        let effect = match claim.log.effect_of_last(tries) {
            _ if claim.may_have_acted => Effect::Possible,
            Some(effect) => effect.min(Effect::Unlikely),
            // The first release stored only the last response, so any earlier one may be a 503.
            None if claim.last_status.is_some_and(|it| tries > 1 || proxy::is_ambiguous(it)) => {
                Effect::Unlikely
            }
            None => Effect::None,
        };
        let is_webhook = claim.claimed.is_webhook;
        let (has_key, is_never_at_client) = (claim.has_key, false);
        Self {
            method,
            is_webhook,
            repeat,
            is_never_at_client,
            has_key,
            key_left,
            time_left,
            tries,
            effect,
        }
    }

    /// The same message, this `time` later.
    pub(super) fn after(&self, time: Duration) -> Self {
        let time_left = self.time_left.map(|left| left.saturating_sub(time));
        Self { key_left: self.key_left.saturating_sub(time), time_left, ..self.clone() }
    }

    pub(super) fn with(self, outcome: &TryOutcome) -> Self {
        let tries = self.tries.saturating_add((outcome.ending != Ending::NotSent).into());
        Self { tries, effect: self.effect.max(outcome.effect), ..self }
    }

    pub(super) fn may_have_acted(&self) -> bool {
        self.effect == Effect::Possible
    }

    /// `Never` is for APIs that write over GET.
    pub(super) fn is_write(&self) -> bool {
        !method::is_safe(&self.method) || self.repeat == Repeat::Never || self.is_never_at_client
    }

    /// A key protects only if every try that may have acted has carried it.
    pub(super) fn may_get_key(&self) -> bool {
        !self.has_key && !self.may_have_acted() && !self.key_left.is_zero()
    }

    /// Whether it could be sent again after a try of unknown outcome.
    pub(super) fn survives_doubt(&self) -> bool {
        Self { effect: Effect::Possible, ..self.clone() }.allows(self.repeat, Duration::ZERO)
    }

    pub(super) fn has_idempotent_method(&self) -> bool {
        method::is_idempotent(&self.method)
    }

    /// A key protects a delivery only if it has not expired after `wait`.
    pub(super) fn idempotency(&self, wait: Duration) -> Idempotency {
        Idempotency::of(&self.method, self.has_key && self.key_left > wait, false)
    }

    fn allows(&self, repeat: Repeat, wait: Duration) -> bool {
        let is_forbidden = self.is_never_at_client && repeat != Repeat::Always;
        repeat.allows(self.idempotency(wait), self.may_have_acted())
            && !(is_forbidden && self.may_have_acted())
    }
}

impl Rules {
    pub(super) fn validate(&self) -> Result<(), ConfigError> {
        require(self.max_tries != Some(0), "max_tries", 0, "must be at least 1")?;
        self.backoff.iter().try_for_each(Backoff::validate)
    }

    fn backoff(&self, state: &DeliveryState) -> &Backoff {
        let default = if state.is_webhook { &*webhook::SCHEDULE } else { &DEFAULT_BACKOFF };
        self.backoff.as_ref().unwrap_or(default)
    }

    fn has_no_try_left(&self, state: &DeliveryState) -> bool {
        state.tries >= self.max_tries.or(self.backoff(state).attempts()).unwrap_or(DEFAULT_TRIES)
    }

    pub(super) fn first_wait(&self) -> Duration {
        self.backoff.as_ref().unwrap_or(&DEFAULT_BACKOFF).wait(0, 0.0)
    }

    /// Why a message that was just claimed must not be sent. Since it was scheduled, it or its key
    /// may have expired, or a worker may have died while delivering it.
    pub(super) fn reason_not_to_send(&self, state: &DeliveryState) -> Option<Failure> {
        if state.may_have_acted() && !state.allows(state.repeat, Duration::ZERO) {
            Some(Failure::OutcomeUnknown)
        } else if state.time_left == Some(Duration::ZERO) {
            Some(Failure::Expired)
        } else {
            self.has_no_try_left(state).then_some(Failure::TriesExhausted)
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
            self.backoff(state).wait(n, sample).max(asked.saturating_add(jitter))
        };
        let wait = match outcome.ending {
            Ending::Success => return NextStep::Success,
            Ending::Permanent if outcome.is_sent_elsewhere => {
                return NextStep::Failed(Failure::OutcomeUnknown);
            }
            Ending::Permanent => return NextStep::Failed(Failure::Permanent),
            Ending::NotSent => return NextStep::Retry(wait(0)),
            // This includes a bad certificate, and a 401 that a new token did not fix. The fault is
            // not in the message, so it must not fail the whole backlog before someone notices.
            Ending::Transient | Ending::NotRetried => wait(state.tries.saturating_sub(1)),
        };
        let repeat = state.repeat.with_strong_proof(outcome.is_unauthorized || outcome.never_left);
        NextStep::Failed(match state.allows(repeat, wait) {
            false if state.may_have_acted() => Failure::OutcomeUnknown,
            false => Failure::NotRepeatable,
            true if self.has_no_try_left(state) => Failure::TriesExhausted,
            true if asked > MAX_RETRY_AFTER => Failure::RetryAfterTooLong,
            true => return NextStep::Retry(wait),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::Failure::*;
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);
    const REJECTED: TryOutcome = TryOutcome { effect: Effect::None, ..TryOutcome::UNKNOWN };

    fn post(repeat: Repeat, key_left: Duration) -> DeliveryState {
        DeliveryState {
            method: Method::POST,
            is_webhook: false,
            repeat,
            is_never_at_client: false,
            has_key: true,
            key_left,
            tries: 0,
            time_left: None,
            effect: Effect::None,
        }
    }

    fn next_step(state: DeliveryState, outcome: TryOutcome) -> NextStep {
        Rules::default().next_step(&state.with(&outcome), &outcome, 0.0)
    }

    #[test]
    fn a_local_refusal_is_no_sign_of_the_server_unless_it_is_a_limit() {
        let signal = |is_throttled| {
            TryOutcome { has_other_endpoint: true, is_throttled, ..REJECTED }.signal(SECOND)
        };
        assert!(matches!([false, true].map(signal), [None, Some(HealthSignal::Throttled)]));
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
            (Repeat::IfIdempotent, none, TryOutcome { never_left: true, ..REJECTED }, again),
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
    fn a_webhook_gets_ten_tries_over_three_days() {
        let step = |tries| {
            let state = DeliveryState { is_webhook: true, tries, ..post(Repeat::Always, HOUR) };
            next_step(state, TryOutcome::UNKNOWN)
        };
        let waits = (0..9).map(|tries| match step(tries) {
            NextStep::Retry(wait) => wait.as_secs(),
            other => panic!("{other:?}"),
        });
        assert_eq!(waits.sum::<u64>(), 75 * 3600 + 35 * 60 + 5);
        assert_eq!(step(9), NextStep::Failed(TriesExhausted));
    }

    #[test]
    fn the_default_tries_take_10_to_19_hours() {
        let backoff = &DEFAULT_BACKOFF;
        let span = |sample| (0..DEFAULT_TRIES - 1).map(|n| backoff.wait(n, sample)).sum();
        let hours = [0.0, 1.0].map(|sample| Duration::div_duration_f64(span(sample), HOUR).round());
        assert_eq!(hours, [10.0, 19.0]);
    }
}
