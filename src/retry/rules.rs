//! What follows an attempt: the call stops, refreshes its token, or waits and retries.

use std::time::Duration;

use crate::idempotency::{Idempotency, Repeat};
use crate::report::{Assessment, Class, StopReason};
use crate::retry::Backoff;

/// The most jitter that is added to a wait that the server asked for.
const MAX_JITTER: Duration = Duration::from_secs(1);

/// How often a request is resent at once, and at no cost, after REFUSED_STREAM or a graceful
/// GOAWAY. reqwest has the same limit.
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
    pub(crate) retries: u32,
    retries_on_500: u32,
    immediate_resends: u32,
    pub(crate) refresh: bool,
}

impl Used {
    /// The count that a call starts with, if its operation has already made some retries.
    pub(crate) fn after(retries: u32) -> Self {
        Self { retries, ..Self::default() }
    }

    pub(crate) fn may_resend_at_once(&self) -> bool {
        self.immediate_resends < MAX_IMMEDIATE_RESENDS
    }
}

/// A call's situation after an attempt.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Situation {
    pub(crate) last: Assessment,
    /// Covers the whole call so far, not only this attempt.
    pub(crate) may_have_acted: bool,
    pub(crate) replayable: bool,
    /// The longest wait that still leaves time for an attempt.
    pub(crate) time_to_wait: Option<Duration>,
    pub(crate) other_endpoint: OtherEndpoint,
}

/// Whether the next attempt can go to an endpoint that is untried and not ejected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum OtherEndpoint {
    None,
    Available,
    /// One is available, and the endpoint that failed is ejected. The attempt then only moves load,
    /// and adds none.
    Replaces,
}

impl Situation {
    /// For an attempt that a hook postponed by `wait`, before it was sent.
    pub(crate) fn postponed(wait: Duration, time_to_wait: Option<Duration>) -> Self {
        Self {
            last: Assessment { retry_after: Some(wait), ..Assessment::new(Class::Postponed) },
            may_have_acted: false,
            replayable: true,
            time_to_wait,
            other_endpoint: OtherEndpoint::None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Decision {
    Stop(StopReason),
    Refresh,
    Retry(Duration),
    /// A resend after this wait that costs no credit, since it adds no load to any server.
    Resend(Duration),
}

impl RetryRules<'_> {
    /// Decides what follows an attempt, and counts any resend in `used`. `sample` is the jitter.
    pub(crate) fn next(&self, used: &mut Used, call: &Situation, sample: f64) -> Decision {
        let decision = match call.last.class {
            Class::Success => Err(StopReason::Success),
            Class::Permanent | Class::Misconfigured
                if call.other_endpoint != OtherEndpoint::None =>
            {
                self.retry(used, call, sample).or(Err(StopReason::Permanent))
            }
            Class::Permanent | Class::Misconfigured => Err(StopReason::Permanent),
            Class::Declined => Err(StopReason::ServerDeclined),
            Class::Postponed => self.count_and_wait(used, call, sample).map(Decision::Resend),
            _ if call.last.is_resent_at_once => {
                used.immediate_resends += 1;
                Ok(Decision::Resend(Duration::ZERO))
            }
            _ if call.last.refuses_token && !used.refresh => self.refresh(used, call),
            Class::Unauthorized => Err(StopReason::Unauthorized),
            Class::Transient | Class::InternalError => self.retry(used, call, sample),
        };
        decision.unwrap_or_else(Decision::Stop)
    }

    /// The longest sum of the call's waits after the current one, if each further attempt fails in
    /// the same way as `last`.
    pub(crate) fn later_waits(&self, used: &Used, last: &Assessment) -> Duration {
        let mut left = self.max_attempts - 1 - used.retries;
        if last.class == Class::InternalError {
            left = left.min(self.max_retries_on_500 - used.retries_on_500);
        }
        let asked = last.retry_after.unwrap_or_default();
        self.backoff.longest_waits(used.retries..used.retries + left, asked)
    }

    /// Whether the retry that was just decided is the call's last, and not also its first.
    pub(crate) fn is_last_of_several(&self, used: &Used) -> bool {
        used.retries > 1 && used.retries + 1 == self.max_attempts
    }

    fn refresh(&self, used: &mut Used, call: &Situation) -> Result<Decision, StopReason> {
        self.check_resend(self.repeat.with_strong_proof(true), call)?;
        used.refresh = true;
        Ok(Decision::Refresh)
    }

    fn retry(
        &self,
        used: &mut Used,
        call: &Situation,
        sample: f64,
    ) -> Result<Decision, StopReason> {
        self.check_resend(self.repeat.with_strong_proof(call.last.never_left), call)?;
        let wait = self.count_and_wait(used, call, sample)?;
        let is_free = call.other_endpoint == OtherEndpoint::Replaces;
        Ok(if is_free { Decision::Resend(wait) } else { Decision::Retry(wait) })
    }

    /// Takes one of the call's attempts, and gives the wait before it.
    fn count_and_wait(
        &self,
        used: &mut Used,
        call: &Situation,
        sample: f64,
    ) -> Result<Duration, StopReason> {
        let is_500 = call.last.class == Class::InternalError;
        if used.retries + 1 >= self.max_attempts
            || (is_500 && used.retries_on_500 >= self.max_retries_on_500)
        {
            return Err(StopReason::AttemptsExhausted);
        }
        let wait = self.wait(used, call, sample)?;
        used.retries += 1;
        used.retries_on_500 += u32::from(is_500);
        Ok(wait)
    }

    fn check_resend(&self, repeat: Repeat, call: &Situation) -> Result<(), StopReason> {
        if !repeat.allows(self.idempotency, call.may_have_acted) {
            Err(StopReason::UnsafeToResend)
        } else if !call.replayable {
            Err(StopReason::BodyNotReplayable)
        } else {
            Ok(())
        }
    }

    fn wait(&self, used: &Used, call: &Situation, sample: f64) -> Result<Duration, StopReason> {
        // A wait lets the failed server recover, so an attempt at another endpoint needs none.
        if call.other_endpoint != OtherEndpoint::None {
            let is_late = call.time_to_wait == Some(Duration::ZERO);
            return if is_late { Err(StopReason::Deadline) } else { Ok(Duration::ZERO) };
        }
        let asked = call.last.retry_after.unwrap_or_default();
        if asked > self.max_retry_after {
            return Err(StopReason::RetryAfterTooLong);
        }
        let wait = self.backoff.wait_after(used.retries, asked, MAX_JITTER, sample);
        match call.time_to_wait {
            Some(limit) if wait.least >= limit => Err(StopReason::Deadline),
            Some(limit) => Ok(wait.whole().min(limit)),
            None => Ok(wait.whole()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: fn(u64) -> Duration = Duration::from_millis;

    fn failure() -> Assessment {
        Assessment::new(Class::Transient)
    }

    fn after(last: Assessment) -> Situation {
        Situation { last, ..Situation::postponed(Duration::ZERO, None) }
    }

    fn transient_and_refused() -> [Situation; 2] {
        [failure(), Assessment { refuses_token: true, ..Assessment::new(Class::Unauthorized) }]
            .map(after)
    }

    fn rules(idempotency: Idempotency) -> RetryRules<'static> {
        static BACKOFF: Backoff = Backoff::exponential(Backoff::BASE, Backoff::CAP);
        RetryRules {
            repeat: Repeat::IfIdempotent,
            idempotency,
            backoff: &BACKOFF,
            max_attempts: 3,
            max_retries_on_500: 1,
            max_retry_after: Duration::from_secs(60),
        }
    }

    fn steps<const N: usize>(idempotency: Idempotency, script: [Situation; N]) -> [Decision; N] {
        let (rules, mut used) = (rules(idempotency), Used::default());
        script.map(|call| rules.next(&mut used, &call, 0.0))
    }

    #[test]
    fn a_refresh_happens_once_and_costs_no_attempt() {
        let [transient, refused] = transient_and_refused();
        assert_eq!(
            steps(Idempotency::Read, [transient, refused, transient, transient, refused]),
            [
                Decision::Retry(MS(200)),
                Decision::Refresh,
                Decision::Retry(MS(400)),
                Decision::Stop(StopReason::AttemptsExhausted),
                Decision::Stop(StopReason::Unauthorized),
            ]
        );
    }

    #[test]
    fn later_waits_add_up_for_any_number_of_attempts() {
        let sum = |max_attempts, last| {
            let rules = RetryRules { max_attempts, ..rules(Idempotency::Read) };
            let used = Used { retries: 1, retries_on_500: 1, ..Used::default() };
            rules.later_waits(&used, &last).as_millis()
        };
        assert_eq!([2, 3, 4].map(|attempts| sum(attempts, failure())), [0, 800, 2400]);
        assert_eq!(sum(1_000_006, failure()), 12_000 + 1_000_000 * 10_000);
        assert_eq!(sum(4, Assessment { retry_after: Some(MS(1000)), ..failure() }), 2800);
        assert_eq!(sum(4, Assessment::new(Class::InternalError)), 0);
    }

    #[test]
    fn a_500_is_retried_once_whatever_came_before() {
        let (transient, suspect) = (after(failure()), after(Assessment::new(Class::InternalError)));
        assert_eq!(
            steps(Idempotency::Read, [suspect; 2])[1],
            Decision::Stop(StopReason::AttemptsExhausted)
        );
        assert_eq!(steps(Idempotency::Read, [transient, suspect])[1], Decision::Retry(MS(400)));
        assert_eq!(steps(Idempotency::Read, [suspect, transient])[1], Decision::Retry(MS(400)));
    }

    #[test]
    fn every_resend_must_be_safe_and_possible() {
        let [transient, refused] = transient_and_refused();
        let unsafe_to_resend = Decision::Stop(StopReason::UnsafeToResend);
        let redirected = Situation { may_have_acted: true, ..refused };
        assert_eq!(
            steps(Idempotency::Write, [transient, redirected, refused]),
            [unsafe_to_resend, unsafe_to_resend, Decision::Refresh]
        );
        let spent = [transient, refused].map(|call| Situation { replayable: false, ..call });
        assert_eq!(
            steps(Idempotency::Read, spent),
            [Decision::Stop(StopReason::BodyNotReplayable); 2]
        );
    }

    #[test]
    fn a_write_that_never_left_is_resent_unless_an_earlier_attempt_may_have_acted() {
        let unsent = after(Assessment { never_left: true, ..failure() });
        assert_eq!(
            steps(Idempotency::Write, [unsent, Situation { may_have_acted: true, ..unsent }]),
            [Decision::Retry(MS(200)), Decision::Stop(StopReason::UnsafeToResend)]
        );
    }

    #[test]
    fn the_servers_wait_is_a_minimum_within_the_limits() {
        let step = |asked, time_to_wait: Option<u64>, sample| {
            let (retry_after, time_to_wait) = (Some(MS(asked)), time_to_wait.map(MS));
            let call = Situation { time_to_wait, ..after(Assessment { retry_after, ..failure() }) };
            rules(Idempotency::Read).next(&mut Used::default(), &call, sample)
        };
        assert_eq!(step(0, None, 0.0), Decision::Retry(MS(200)));
        assert_eq!(step(2000, None, 0.0), Decision::Retry(MS(2000)));
        assert_eq!(step(2000, None, 1.0), Decision::Retry(MS(2200)));
        assert_eq!(step(2000, Some(2050), 1.0), Decision::Retry(MS(2050)));
        assert_eq!(step(2000, Some(2000), 0.0), Decision::Stop(StopReason::Deadline));
        assert_eq!(step(60_000, None, 1.0), Decision::Retry(MS(61_000)));
        assert_eq!(step(60_001, None, 0.0), Decision::Stop(StopReason::RetryAfterTooLong));
    }
}
