//! The health of a destination, which all workers share. This is its state machine, without I/O.
//!
//! A *rest* is a cool-down, during which only one message at a time is sent, as a *probe*. The
//! *gap* is the wait before the next probe.
//!
//! ```text
//! healthy ── Retry-After, throttling, or failures in a row ──▶ resting ◀─┐ the gap doubles
//!    ▲                                                            │      │
//!    └── enough answers ── ramping up ◀── a probe is answered ── probing ┘
//! ```

use std::time::{Duration, SystemTime};

use super::record::MessageId;

/// This many failures in a row start a rest. Repeated failures of one message count as one.
const FAILURES_TO_REST: u32 = 3;
/// A message that has failed this often in a row may itself be the cause, so another one probes.
const SUSPECT_REPEATS: u32 = 3;
/// A rest with a gap this long may be caused by a few bad messages that take turns as its probe.
const LONG_GAP: Duration = Duration::from_secs(60);
const MIN_GAP: Duration = Duration::from_millis(10);
const MAX_GAP: Duration = Duration::from_secs(5 * 60);
/// The limit on deliveries in flight after a rest. Each answer adds one, so it doubles with each
/// round trip. At the end of this range the limit is removed.
const RAMP: std::ops::Range<u32> = 2..32;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct DestinationHealth {
    pub(crate) streak: Option<Streak>,
    pub(crate) rest: Option<Rest>,
    /// The most deliveries that each worker may have in flight, after a rest.
    pub(crate) ramp: Option<u32>,
}

/// Transient failures with no answer between them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Streak {
    pub(crate) failures: u32,
    /// When the first of them was sent.
    pub(crate) since: SystemTime,
    pub(crate) last_message: MessageId,
    /// How many times in a row that message has failed.
    pub(crate) repeats: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Rest {
    pub(crate) reason: Reason,
    /// When the next probe may go. The rest lasts until one is answered.
    pub(crate) until: SystemTime,
    pub(crate) gap: Duration,
    /// The message that was last chosen to probe.
    pub(crate) probe: Option<MessageId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reason {
    Failures,
    Throttled,
    RetryAfter,
}

impl Reason {
    pub(crate) const ALL: [Self; 3] = [Self::Failures, Self::Throttled, Self::RetryAfter];

    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::Failures => "failures",
            Self::Throttled => "throttled",
            Self::RetryAfter => "retry_after",
        }
    }
}

/// What one try shows about its destination.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum HealthSignal {
    /// A success, or a failure that is the fault of the message and not of the destination.
    Answered,
    Failed,
    Throttled,
    /// The wait is already limited to `max_retry_after`.
    RetryAfter(Duration),
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Observation {
    pub(crate) signal: HealthSignal,
    pub(crate) message: MessageId,
    pub(crate) sent_at: SystemTime,
}

impl DestinationHealth {
    /// Updates the health with the result of one try. `first_gap` is the worker's first backoff.
    pub(crate) fn observe(&mut self, seen: Observation, first_gap: Duration, now: SystemTime) {
        let is_probe = self.rest.is_some_and(|rest| rest.probe == Some(seen.message));
        let (reason, asked) = match seen.signal {
            HealthSignal::Answered if is_probe => {
                *self = Self { ramp: Some(RAMP.start), ..Self::default() };
                return;
            }
            HealthSignal::Answered => return self.answered(seen.sent_at),
            HealthSignal::Failed => (Reason::Failures, None),
            HealthSignal::Throttled => (Reason::Throttled, None),
            HealthSignal::RetryAfter(wait) => {
                (Reason::RetryAfter, (!wait.is_zero()).then_some(wait))
            }
        };
        let failures = self.count_failure(seen);
        let rest = |gap, wait| Some(Rest { reason, until: now + wait, gap, probe: None });
        match &mut self.rest {
            Some(old) if is_probe => {
                let gap = old.gap.saturating_mul(2).clamp(MIN_GAP, MAX_GAP);
                self.rest = rest(gap, asked.unwrap_or_default().max(gap));
            }
            // This request left before the rest began. It matters only if it asks for a longer
            // wait.
            Some(old) => {
                if let Some(wait) = asked.filter(|&wait| now + wait > old.until) {
                    (old.reason, old.until) = (reason, now + wait);
                }
            }
            None if reason != Reason::Failures || failures >= FAILURES_TO_REST => {
                let gap = first_gap.clamp(MIN_GAP, MAX_GAP);
                self.rest = rest(gap, asked.unwrap_or(gap));
            }
            None => {}
        }
    }

    /// Returns the message that may itself be the cause of the failures. It probes only if no other
    /// message can.
    pub(crate) fn suspect(&self) -> Option<MessageId> {
        let is_suspect =
            |streak: &Streak| streak.failures == 1 || streak.repeats >= SUSPECT_REPEATS;
        self.streak.filter(is_suspect).map(|streak| streak.last_message)
    }

    /// A message that is safe to send again is preferred as the probe, but only while it has had
    /// fewer tries than this.
    ///
    /// Normally there is no limit. But all the safe messages may be bad, and the rest would then
    /// never end. So in a long rest, one probe in four has a limit, which lets another message go.
    /// The other three keep the preference, since a probe that is not safe may end in doubt.
    pub(crate) fn safe_probe_try_limit(&self) -> u32 {
        let is_long = self.rest.is_some_and(|rest| rest.gap >= LONG_GAP);
        let is_fourth = self.streak.is_some_and(|streak| streak.failures % 4 == 0);
        if is_long && is_fourth { SUSPECT_REPEATS } else { u32::MAX }
    }

    /// Handles an answer to a request that was not the probe. If the request was sent before the
    /// failures began, it does not show that they are over. If the server has asked for the rest,
    /// only a probe ends it.
    fn answered(&mut self, sent_at: SystemTime) {
        let is_stale = self.streak.is_some_and(|streak| sent_at < streak.since);
        if !is_stale && self.rest.is_none_or(|rest| rest.reason == Reason::Failures) {
            let ramp = self.ramp.map(|ramp| ramp + 1).filter(|ramp| RAMP.contains(ramp));
            *self = Self { ramp, ..Self::default() };
        }
    }

    fn count_failure(&mut self, Observation { message, sent_at, .. }: Observation) -> u32 {
        let first = Streak { failures: 1, since: sent_at, last_message: message, repeats: 0 };
        let streak = self.streak.get_or_insert(first);
        if streak.last_message != message {
            streak.failures = streak.failures.saturating_add(1);
            streak.last_message = message;
            streak.repeats = 0;
        }
        streak.repeats = streak.repeats.saturating_add(1);
        streak.failures
    }
}

#[cfg(test)]
mod tests {
    use std::time::UNIX_EPOCH;

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    /// A try that was sent and ended at `second`.
    fn observe(health: &mut DestinationHealth, signal: HealthSignal, message: i64, second: u32) {
        let now = UNIX_EPOCH + second * SECOND;
        health.observe(Observation { signal, message: message.into(), sent_at: now }, SECOND, now);
    }

    fn probe(health: &mut DestinationHealth, signal: HealthSignal, message: i64) {
        health.rest.as_mut().unwrap().probe = Some(message.into());
        observe(health, signal, message, 0);
    }

    fn resting() -> DestinationHealth {
        let mut health = DestinationHealth::default();
        (1..=3).for_each(|message| observe(&mut health, HealthSignal::Failed, message, 10));
        health
    }

    #[test]
    fn one_message_that_keeps_failing_starts_no_rest() {
        let mut health = DestinationHealth::default();
        (0..100).for_each(|second| observe(&mut health, HealthSignal::Failed, 1, second));
        assert_eq!(health.rest, None);
    }

    #[test]
    fn only_probes_double_the_gap_and_it_stops_at_five_minutes() {
        let mut health = resting();
        observe(&mut health, HealthSignal::Failed, 4, 10);
        let gaps = (0..11).map(|message| {
            let gap = health.rest.unwrap().gap;
            probe(&mut health, HealthSignal::Failed, message);
            gap.as_secs()
        });
        assert_eq!(Vec::from_iter(gaps), [1, 2, 4, 8, 16, 32, 64, 128, 256, 300, 300]);
    }

    #[test]
    fn an_answer_ends_a_rest_only_if_it_is_newer_than_the_failures() {
        let mut health = resting();
        observe(&mut health, HealthSignal::Answered, 4, 9);
        assert_eq!(health, resting());
        observe(&mut health, HealthSignal::Answered, 5, 10);
        assert_eq!(health, DestinationHealth::default());
    }

    #[test]
    fn a_rest_that_the_server_asked_for_runs_its_full_time() {
        let mut health = DestinationHealth::default();
        observe(&mut health, HealthSignal::RetryAfter(60 * SECOND), 1, 0);
        observe(&mut health, HealthSignal::Answered, 2, 1);
        observe(&mut health, HealthSignal::RetryAfter(SECOND), 3, 1);
        assert_eq!(health.rest.unwrap().until, UNIX_EPOCH + 60 * SECOND);
    }

    #[test]
    fn a_short_retry_after_neither_prevents_a_rest_nor_keeps_its_gap_small() {
        for asked in [Duration::ZERO, SECOND] {
            let mut health = DestinationHealth::default();
            observe(&mut health, HealthSignal::RetryAfter(asked), 1, 0);
            for seconds in [1, 2, 4] {
                assert_eq!(health.rest.unwrap().until, UNIX_EPOCH + seconds * SECOND);
                probe(&mut health, HealthSignal::RetryAfter(asked), 1);
            }
        }
    }

    #[test]
    fn after_a_probe_each_answer_allows_one_more_delivery() {
        let mut health = resting();
        probe(&mut health, HealthSignal::Answered, 4);
        for ramp in RAMP {
            assert_eq!(health.ramp, Some(ramp));
            observe(&mut health, HealthSignal::Answered, 5, 20);
        }
        assert_eq!(health, DestinationHealth::default());
    }

    #[test]
    fn a_probe_that_keeps_failing_becomes_the_suspect() {
        let mut health = resting();
        let suspects = (0..3).map(|_| {
            probe(&mut health, HealthSignal::Failed, 7);
            health.suspect()
        });
        assert_eq!(Vec::from_iter(suspects), [None, None, Some(7.into())]);
    }

    #[test]
    fn a_request_in_flight_can_only_make_a_rest_longer() {
        for (asked, reason, until) in [(1, Reason::Failures, 11), (5, Reason::RetryAfter, 15)] {
            let mut health = resting();
            observe(&mut health, HealthSignal::RetryAfter(asked * SECOND), 4, 10);
            let rest = health.rest.unwrap();
            assert_eq!((rest.reason, rest.until), (reason, UNIX_EPOCH + until * SECOND));
        }
    }

    #[test]
    fn every_fourth_probe_of_a_long_rest_passes_over_messages_with_many_tries() {
        let mut health = resting();
        let passes_over = (4..=16).filter(|&message| {
            probe(&mut health, HealthSignal::Failed, message);
            health.safe_probe_try_limit() == SUSPECT_REPEATS
        });
        // The gap passes a minute with the ninth failure.
        assert_eq!(Vec::from_iter(passes_over), [12, 16]);
    }

    #[test]
    fn the_stored_names_of_the_reasons_never_change() {
        assert_eq!(Reason::ALL.map(Reason::as_str), ["failures", "throttled", "retry_after"]);
    }
}
