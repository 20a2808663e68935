//! What follows an attempt: the call stops, refreshes its token, or waits and retries.

use std::time::Duration;

use crate::report::StopReason;
use crate::retry::{Backoff, Class, Idempotency, Repeat};
use crate::util::time::scale;

/// The most jitter that is added to a wait that the server asked for.
const MAX_JITTER: Duration = Duration::from_secs(1);

/// How often a request that was turned away unseen is sent again at once. reqwest does the same.
const MAX_IMMEDIATE_RESENDS: u32 = 2;

/// The settings that decide one call's retries.
#[derive(Debug)]
pub(crate) struct RetryRules<'a> {
    pub(crate) repeat: Repeat,
    pub(crate) idempotency: Idempotency,
    pub(crate) backoff: &'a Backoff,
    pub(crate) max_attempts: u32,
    pub(crate) max_retries_on_500: u32,
    pub(crate) max_retry_after: Duration,
}

/// The resends that a call has made so far.
#[derive(Debug, Default)]
pub(crate) struct Used {
    retries: u32,
    retries_on_500: u32,
    immediate_resends: u32,
    pub(crate) refresh: bool,
}

impl Used {
    #[inline]
    pub(crate) fn may_resend_at_once(&self) -> bool {
        self.immediate_resends < MAX_IMMEDIATE_RESENDS
    }
}

/// What is known after an attempt.
#[derive(Clone, Copy, Debug)]
pub(crate) struct AttemptFacts {
    pub(crate) class: Class,
    /// The answer was a 401 to a token of ours.
    pub(crate) token_refused: bool,
    pub(crate) never_left: bool,
    /// The connection turned the request away, so a resend needs no wait.
    pub(crate) is_resent_at_once: bool,
    /// Covers the whole call so far, not only this attempt.
    pub(crate) may_have_acted: bool,
    pub(crate) replayable: bool,
    pub(crate) retry_after: Option<Duration>,
    /// The longest wait that still leaves time for an attempt.
    pub(crate) time_to_wait: Option<Duration>,
    pub(crate) other_endpoint: OtherEndpoint,
}

/// Whether the next attempt can go to an endpoint that the call has not tried, and that is in use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum OtherEndpoint {
    None,
    Available,
    /// One is available, and the endpoint that failed is left out. The attempt then only moves
    /// load, and adds none.
    Replaces,
}

impl AttemptFacts {
    /// For an attempt that a hook postponed by `wait`, before it was sent.
    pub(crate) fn postponed(wait: Duration, time_to_wait: Option<Duration>) -> Self {
        Self {
            class: Class::Postponed,
            token_refused: false,
            never_left: true,
            is_resent_at_once: false,
            may_have_acted: false,
            replayable: true,
            retry_after: Some(wait),
            time_to_wait,
            other_endpoint: OtherEndpoint::None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    Stop(StopReason),
    Refresh,
    Retry(Duration),
    /// A resend after this wait that costs no credit, since it adds no load to any server.
    Resend(Duration),
}

impl RetryRules<'_> {
    /// `sample`, between 0 and 1, is the jitter.
    pub(crate) fn next(&self, used: &mut Used, facts: &AttemptFacts, sample: f64) -> Step {
        let refresh = facts.token_refused && !used.refresh;
        let step = match facts.class {
            Class::Success => Err(StopReason::Success),
            Class::Permanent | Class::Misconfigured
                if facts.other_endpoint != OtherEndpoint::None =>
            {
                self.retry(used, facts, sample).or(Err(StopReason::Permanent))
            }
            Class::Permanent | Class::Misconfigured => Err(StopReason::Permanent),
            Class::Declined => Err(StopReason::ServerDeclined),
            Class::Postponed => self.count_and_wait(used, facts, sample).map(Step::Resend),
            _ if facts.is_resent_at_once => {
                used.immediate_resends += 1;
                Ok(Step::Resend(Duration::ZERO))
            }
            _ if refresh => self.refresh(used, facts),
            Class::Unauthorized => Err(StopReason::Unauthorized),
            Class::Transient | Class::InternalError => self.retry(used, facts, sample),
        };
        step.unwrap_or_else(Step::Stop)
    }

    fn refresh(&self, used: &mut Used, facts: &AttemptFacts) -> Result<Step, StopReason> {
        self.check_resend(self.repeat.with_strong_proof(true), facts)?;
        used.refresh = true;
        Ok(Step::Refresh)
    }

    fn retry(
        &self,
        used: &mut Used,
        facts: &AttemptFacts,
        sample: f64,
    ) -> Result<Step, StopReason> {
        self.check_resend(self.repeat.with_strong_proof(facts.never_left), facts)?;
        let wait = self.count_and_wait(used, facts, sample)?;
        Ok(if facts.other_endpoint == OtherEndpoint::Replaces {
            Step::Resend(wait)
        } else {
            Step::Retry(wait)
        })
    }

    /// Takes one of the call's attempts, and gives the wait before it.
    fn count_and_wait(
        &self,
        used: &mut Used,
        facts: &AttemptFacts,
        sample: f64,
    ) -> Result<Duration, StopReason> {
        let is_500 = facts.class == Class::InternalError;
        if used.retries + 1 >= self.max_attempts
            || (is_500 && used.retries_on_500 >= self.max_retries_on_500)
        {
            return Err(StopReason::AttemptsExhausted);
        }
        let wait = self.wait(used, facts, sample)?;
        used.retries += 1;
        used.retries_on_500 += u32::from(is_500);
        Ok(wait)
    }

    fn check_resend(&self, repeat: Repeat, facts: &AttemptFacts) -> Result<(), StopReason> {
        if !repeat.allows(self.idempotency, facts.may_have_acted) {
            Err(StopReason::UnsafeToResend)
        } else if !facts.replayable {
            Err(StopReason::BodyNotReplayable)
        } else {
            Ok(())
        }
    }

    fn wait(&self, used: &Used, facts: &AttemptFacts, sample: f64) -> Result<Duration, StopReason> {
        // A wait is for the sake of the server that failed, and another needs none.
        if facts.other_endpoint != OtherEndpoint::None {
            let is_late = facts.time_to_wait == Some(Duration::ZERO);
            return if is_late { Err(StopReason::Deadline) } else { Ok(Duration::ZERO) };
        }
        let asked = facts.retry_after.unwrap_or_default();
        if asked > self.max_retry_after {
            return Err(StopReason::RetryAfterTooLong);
        }
        let wait = asked.max(self.backoff.wait(used.retries, sample));
        // Many callers may get the same `Retry-After`, so jitter spreads their retries out after
        // it.
        let jitter = scale((asked / 10).min(MAX_JITTER), sample);
        match facts.time_to_wait {
            Some(limit) if wait >= limit => Err(StopReason::Deadline),
            Some(limit) => Ok(wait + jitter.min(limit - wait)),
            None => Ok(wait.saturating_add(jitter)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: fn(u64) -> Duration = Duration::from_millis;
    const TRANSIENT: AttemptFacts = AttemptFacts {
        class: Class::Transient,
        token_refused: false,
        never_left: false,
        is_resent_at_once: false,
        may_have_acted: false,
        replayable: true,
        retry_after: None,
        time_to_wait: None,
        other_endpoint: OtherEndpoint::None,
    };
    const REFUSED: AttemptFacts =
        AttemptFacts { class: Class::Unauthorized, token_refused: true, ..TRANSIENT };

    fn retries(idempotency: Idempotency) -> RetryRules<'static> {
        static BACKOFF: Backoff =
            Backoff::exponential(Duration::from_millis(200), Duration::from_secs(10));
        RetryRules {
            repeat: Repeat::IfIdempotent,
            idempotency,
            backoff: &BACKOFF,
            max_attempts: 3,
            max_retries_on_500: 1,
            max_retry_after: Duration::from_secs(60),
        }
    }

    fn steps<const N: usize>(idempotency: Idempotency, script: [AttemptFacts; N]) -> [Step; N] {
        let (rules, mut used) = (retries(idempotency), Used::default());
        script.map(|facts| rules.next(&mut used, &facts, 0.0))
    }

    #[test]
    fn a_refresh_happens_once_and_costs_no_attempt() {
        assert_eq!(
            steps(Idempotency::Read, [TRANSIENT, REFUSED, TRANSIENT, TRANSIENT, REFUSED]),
            [
                Step::Retry(MS(200)),
                Step::Refresh,
                Step::Retry(MS(400)),
                Step::Stop(StopReason::AttemptsExhausted),
                Step::Stop(StopReason::Unauthorized),
            ]
        );
    }

    #[test]
    fn a_500_is_retried_once_whatever_came_before() {
        let suspect = AttemptFacts { class: Class::InternalError, ..TRANSIENT };
        assert_eq!(
            steps(Idempotency::Read, [suspect; 2])[1],
            Step::Stop(StopReason::AttemptsExhausted)
        );
        assert_eq!(steps(Idempotency::Read, [TRANSIENT, suspect])[1], Step::Retry(MS(400)));
        assert_eq!(steps(Idempotency::Read, [suspect, TRANSIENT])[1], Step::Retry(MS(400)));
    }

    #[test]
    fn every_resend_must_be_safe_and_possible() {
        let unsafe_to_resend = Step::Stop(StopReason::UnsafeToResend);
        let redirected = AttemptFacts { may_have_acted: true, ..REFUSED };
        assert_eq!(
            steps(Idempotency::Write, [TRANSIENT, redirected, REFUSED]),
            [unsafe_to_resend, unsafe_to_resend, Step::Refresh]
        );
        let spent = [TRANSIENT, REFUSED].map(|facts| AttemptFacts { replayable: false, ..facts });
        assert_eq!(steps(Idempotency::Read, spent), [Step::Stop(StopReason::BodyNotReplayable); 2]);
    }

    #[test]
    fn a_write_that_never_left_is_resent_unless_an_earlier_attempt_may_have_acted() {
        let unsent = AttemptFacts { never_left: true, ..TRANSIENT };
        assert_eq!(
            steps(Idempotency::Write, [unsent, AttemptFacts { may_have_acted: true, ..unsent }]),
            [Step::Retry(MS(200)), Step::Stop(StopReason::UnsafeToResend)]
        );
    }

    #[test]
    fn the_servers_wait_is_a_minimum_within_the_limits() {
        let step = |asked, time_to_wait: Option<u64>, sample| {
            let (retry_after, time_to_wait) = (Some(MS(asked)), time_to_wait.map(MS));
            let facts = AttemptFacts { retry_after, time_to_wait, ..TRANSIENT };
            retries(Idempotency::Read).next(&mut Used::default(), &facts, sample)
        };
        assert_eq!(step(0, None, 0.0), Step::Retry(MS(200)));
        assert_eq!(step(2000, None, 0.0), Step::Retry(MS(2000)));
        assert_eq!(step(2000, None, 1.0), Step::Retry(MS(2200)));
        assert_eq!(step(2000, Some(2050), 1.0), Step::Retry(MS(2050)));
        assert_eq!(step(2000, Some(2000), 0.0), Step::Stop(StopReason::Deadline));
        assert_eq!(step(60_000, None, 1.0), Step::Retry(MS(61_000)));
        assert_eq!(step(60_001, None, 0.0), Step::Stop(StopReason::RetryAfterTooLong));
    }
}
