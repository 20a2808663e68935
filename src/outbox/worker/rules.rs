//! Deciding what happens to a message next, without I/O, a clock or a random source.

use std::time::Duration;

use http::Method;

use super::outcome::{RETRY_AFTER_LIMIT, TryOutcome};
use super::webhook;
use crate::idempotency::{Idempotency, Repeat, method};
use crate::outbox::model::Failure;
use crate::outbox::store::claim::Claim;
use crate::outbox::store::report::Disposition;
use crate::report::{ConfigError, Effect, Validate, require};
use crate::retry::{Backoff, Ending, proxy};

pub(crate) const HOUR: Duration = Duration::from_secs(60 * 60);

static DEFAULT_BACKOFF: Backoff = Backoff::exponential(Duration::from_secs(1), HOUR);
const DEFAULT_TRIES: u32 = 30;
/// The most that jitter adds to a `Retry-After`.
const MAX_JITTER: Duration = Duration::from_secs(6 * 60);

#[derive(Clone, Debug, Default)]
pub(crate) struct Rules {
    pub(crate) backoff: Option<Backoff>,
    pub(crate) max_tries: Option<u32>,
}

/// The facts about a message that decide whether it may be tried again.
#[derive(Clone)]
pub(crate) struct MessageFacts {
    pub(crate) method: Method,
    pub(crate) is_webhook: bool,
    pub(crate) repeat: Repeat,
    /// The client has `Repeat::Never` for its API. That is known once a call has reached it.
    pub(crate) client_forbids_repeat: bool,
    pub(crate) has_key: bool,
    /// How much longer a key is trusted.
    key_left: Duration,
    /// The time until the message expires, if it does.
    time_left: Option<Duration>,
    pub(crate) tries: u32,
    /// What those tries may have done.
    pub(crate) effect: Effect,
}

impl MessageFacts {
    pub(crate) fn of(claim: &Claim) -> Self {
        let tries = claim.claimed.tries;
        let (method, repeat) = match &claim.contents {
            Ok((request, repeat)) => (request.method().clone(), *repeat),
            Err(_) => (Method::POST, Repeat::Never),
        };
        // Format 1 stored only the last response, so any earlier one may have been a 503.
        let may_hide_503 = |status| tries > 1 || proxy::is_ambiguous(status);
        let effect = match claim.log.effect_of_last(tries) {
            _ if claim.may_have_acted => Effect::Possible,
            Some(effect) => effect.min(Effect::Unlikely),
            None if claim.last_status.is_some_and(may_hide_503) => Effect::Unlikely,
            None => Effect::None,
        };
        Self {
            method,
            is_webhook: claim.claimed.is_webhook,
            repeat,
            client_forbids_repeat: false,
            has_key: claim.has_key,
            key_left: claim.key_left,
            time_left: claim.time_left,
            tries,
            effect,
        }
    }

    /// Returns the facts as they are once `time` has passed.
    pub(crate) fn after(&self, time: Duration) -> Self {
        let time_left = self.time_left.map(|left| left.saturating_sub(time));
        Self { key_left: self.key_left.saturating_sub(time), time_left, ..self.clone() }
    }

    /// Adds the result of a try.
    pub(crate) fn with(self, outcome: &TryOutcome) -> Self {
        let tries = self.tries.saturating_add((outcome.ending != Ending::NotSent).into());
        Self { tries, effect: self.effect.max(outcome.effect), ..self }
    }

    pub(crate) fn may_have_acted(&self) -> bool {
        self.effect == Effect::Possible
    }

    /// A safe method counts as a write under `Repeat::Never`, since some APIs write over GET.
    pub(crate) fn is_write(&self) -> bool {
        !method::is_safe(&self.method) || self.repeat == Repeat::Never || self.client_forbids_repeat
    }

    /// Whether the client may add a key. One protects only if every try that may have acted had it.
    pub(crate) fn may_get_key(&self) -> bool {
        !self.has_key && !self.may_have_acted() && !self.key_left.is_zero()
    }

    /// Whether it could be sent again after a try of unknown outcome.
    pub(crate) fn is_safe_to_resend(&self) -> bool {
        Self { effect: Effect::Possible, ..self.clone() }.allows(self.repeat, Duration::ZERO)
    }

    /// How safe a resend after `wait` would be. A key counts only if it is still trusted by then.
    pub(crate) fn idempotency(&self, wait: Duration) -> Idempotency {
        Idempotency::of(&self.method, self.has_key && self.key_left > wait, false)
    }

    fn allows(&self, repeat: Repeat, wait: Duration) -> bool {
        let is_forbidden = self.client_forbids_repeat && repeat != Repeat::Always;
        repeat.allows(self.idempotency(wait), self.may_have_acted())
            && !(is_forbidden && self.may_have_acted())
    }
}

impl Rules {
    pub(crate) fn validate(&self) -> Result<(), ConfigError> {
        require(self.max_tries != Some(0), "max_tries", 0, "must be at least 1")?;
        self.backoff.iter().try_for_each(Backoff::validate)
    }

    fn backoff(&self, facts: &MessageFacts) -> &Backoff {
        let default = if facts.is_webhook { &*webhook::SCHEDULE } else { &DEFAULT_BACKOFF };
        self.backoff.as_ref().unwrap_or(default)
    }

    fn has_no_try_left(&self, facts: &MessageFacts) -> bool {
        facts.tries >= self.max_tries.or(self.backoff(facts).attempts()).unwrap_or(DEFAULT_TRIES)
    }

    pub(crate) fn first_wait(&self) -> Duration {
        self.backoff.as_ref().unwrap_or(&DEFAULT_BACKOFF).wait(0, 0.0)
    }

    /// Why a message that was just claimed must not be sent. Since it was scheduled, it or its key
    /// may have expired, or a worker may have died while delivering it.
    pub(crate) fn reason_not_to_send(&self, facts: &MessageFacts) -> Option<Failure> {
        if facts.may_have_acted() && !facts.allows(facts.repeat, Duration::ZERO) {
            Some(Failure::OutcomeUnknown)
        } else if facts.time_left == Some(Duration::ZERO) {
            Some(Failure::Expired)
        } else {
            self.has_no_try_left(facts).then_some(Failure::TriesExhausted)
        }
    }

    /// Decides what follows a try. `facts` already includes the `outcome`. `sample`, between 0 and
    /// 1, is the jitter.
    pub(crate) fn disposition(
        &self,
        facts: &MessageFacts,
        outcome: &TryOutcome,
        sample: f64,
    ) -> Disposition {
        let asked = outcome.retry_after.unwrap_or_default();
        let backoff = |n| self.backoff(facts).wait_after(n, asked, MAX_JITTER, sample).whole();
        let wait = match outcome.ending {
            Ending::Success => return Disposition::Success,
            Ending::Permanent if outcome.is_redirected_to_get => {
                return Disposition::Failed(Failure::OutcomeUnknown);
            }
            Ending::Permanent => return Disposition::Failed(Failure::Permanent),
            Ending::NotSent => return Disposition::Retry(backoff(0)),
            // This includes a bad certificate, and a 401 that a new token did not fix. The fault is
            // not in the message, so it must not fail the whole backlog before someone notices.
            Ending::Transient | Ending::NotRetried => backoff(facts.tries.saturating_sub(1)),
        };
        let repeat = facts.repeat.with_strong_proof(outcome.is_unauthorized || outcome.never_left);
        Disposition::Failed(match facts.allows(repeat, wait) {
            false if facts.may_have_acted() => Failure::OutcomeUnknown,
            false => Failure::NotRepeatable,
            true if self.has_no_try_left(facts) => Failure::TriesExhausted,
            true if asked > RETRY_AFTER_LIMIT => Failure::RetryAfterTooLong,
            true => return Disposition::Retry(wait),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::Failure::*;
    use super::*;
    use crate::outbox::model::HealthSignal;

    const SECOND: Duration = Duration::from_secs(1);
    const REJECTED: TryOutcome = TryOutcome { effect: Effect::None, ..TryOutcome::UNKNOWN };

    fn post(repeat: Repeat, key_left: Duration) -> MessageFacts {
        MessageFacts {
            method: Method::POST,
            is_webhook: false,
            repeat,
            client_forbids_repeat: false,
            has_key: true,
            key_left,
            tries: 0,
            time_left: None,
            effect: Effect::None,
        }
    }

    fn disposition(facts: MessageFacts, outcome: TryOutcome) -> Disposition {
        Rules::default().disposition(&facts.with(&outcome), &outcome, 0.0)
    }

    #[test]
    fn a_429_rests_the_destination_only_if_no_other_endpoint_is_free() {
        let signal = |has_other_endpoint| {
            TryOutcome { has_other_endpoint, is_throttled: true, ..REJECTED }.signal(SECOND)
        };
        assert!(matches!([true, false].map(signal), [None, Some(HealthSignal::Throttled)]));
    }

    #[test]
    fn a_write_goes_again_only_when_that_is_safe() {
        let (none, again) = (Duration::ZERO, Disposition::Retry(SECOND));
        let refused_token = TryOutcome { is_unauthorized: true, ..REJECTED };
        for (repeat, key_left, outcome, expected) in [
            (Repeat::IfRejected, none, REJECTED, again),
            (Repeat::IfRejected, none, TryOutcome::UNKNOWN, Disposition::Failed(OutcomeUnknown)),
            (Repeat::IfRejected, HOUR, TryOutcome::UNKNOWN, again),
            (Repeat::IfRejected, SECOND, TryOutcome::UNKNOWN, Disposition::Failed(OutcomeUnknown)),
            (Repeat::Always, none, TryOutcome::UNKNOWN, again),
            (Repeat::IfIdempotent, none, REJECTED, Disposition::Failed(NotRepeatable)),
            (Repeat::IfIdempotent, none, refused_token, again),
            (Repeat::IfIdempotent, none, TryOutcome { never_left: true, ..REJECTED }, again),
            (Repeat::Never, HOUR, REJECTED, Disposition::Failed(NotRepeatable)),
            (Repeat::Never, none, TryOutcome::NOT_SENT, again),
        ] {
            let decided = disposition(post(repeat, key_left), outcome);
            assert_eq!(decided, expected, "{repeat:?} {key_left:?}");
        }
    }

    #[test]
    fn retry_after_is_a_minimum_up_to_a_week() {
        let after = |wait| {
            let outcome = TryOutcome { retry_after: Some(wait), ..REJECTED };
            disposition(post(Repeat::Always, HOUR), outcome)
        };
        assert_eq!(after(Duration::ZERO), Disposition::Retry(SECOND));
        assert_eq!(after(RETRY_AFTER_LIMIT), Disposition::Retry(RETRY_AFTER_LIMIT));
        assert_eq!(after(Duration::MAX), Disposition::Failed(RetryAfterTooLong));
    }

    #[test]
    fn a_refusal_cannot_use_up_the_last_try() {
        let on_its_last =
            || MessageFacts { tries: DEFAULT_TRIES - 1, ..post(Repeat::Always, HOUR) };
        assert_eq!(disposition(on_its_last(), TryOutcome::NOT_SENT), Disposition::Retry(SECOND));
        assert_eq!(disposition(on_its_last(), REJECTED), Disposition::Failed(TriesExhausted));
    }

    #[test]
    fn a_message_that_kills_its_workers_runs_out_of_tries() {
        let facts = MessageFacts { tries: DEFAULT_TRIES, ..post(Repeat::Always, HOUR) };
        assert_eq!(Rules::default().reason_not_to_send(&facts), Some(TriesExhausted));
    }

    #[test]
    fn a_webhook_gets_ten_tries_over_three_days() {
        let step = |tries| {
            let facts = MessageFacts { is_webhook: true, tries, ..post(Repeat::Always, HOUR) };
            disposition(facts, TryOutcome::UNKNOWN)
        };
        let waits = (0..9).map(|tries| match step(tries) {
            Disposition::Retry(wait) => wait.as_secs(),
            other => panic!("{other:?}"),
        });
        assert_eq!(waits.sum::<u64>(), 75 * 3600 + 35 * 60 + 5);
        assert_eq!(step(9), Disposition::Failed(TriesExhausted));
    }

    #[test]
    fn the_default_tries_take_10_to_19_hours() {
        let backoff = &DEFAULT_BACKOFF;
        let span = |sample| (0..DEFAULT_TRIES - 1).map(|n| backoff.wait(n, sample)).sum();
        let hours = [0.0, 1.0].map(|sample| Duration::div_duration_f64(span(sample), HOUR).round());
        assert_eq!(hours, [10.0, 19.0]);
    }
}
