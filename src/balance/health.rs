//! What attempts have shown about one endpoint.
//!
//! ```text
//! in use --5 failures in a row--> ejected --an attempt succeeds--> in use
//! ```
//!
//! An endpoint that gets no calls cannot show that it is well again. So one that is ejected or
//! otherwise avoided gets a *trial* now and then. Trials are spaced both in time and in attempts,
//! so that they stay a small share of the traffic at any rate.
//!
//! A good response whose body is still open is not yet a success. It suspends the count of failures
//! in a row, which goes on if a body then breaks. But a stream may never end. So once streams have
//! been opening for a while with no failure, each counts as a success at once.

use std::mem;
use std::time::Duration;

use tokio::time::Instant;

use super::Probing;
use crate::report::ServerState;

/// A few stray failures seldom come five in a row, and a dead endpoint costs only five attempts.
const FAILURES_TO_EJECT: u32 = 5;

/// The gap between probes starts short, since most outages are restarts, and then doubles.
const FIRST_GAP: Duration = Duration::from_secs(1);
/// After this long a probe is due, however few calls there have been.
const LONGEST_GAP: Duration = Duration::from_secs(10);
/// The gap if a failed probe would fail its call, and the gap for an endpoint that is only slow.
const CAUTIOUS_GAP: Duration = Duration::from_secs(30);
/// Before the longest gap, a trial also needs this many attempts elsewhere, which keeps it to 1%.
const ATTEMPTS_BETWEEN_TRIALS: u32 = 100;

/// The weight of a latency falls to about a third in this time.
const MEMORY: Duration = Duration::from_secs(2);
/// An endpoint whose last attempt failed looks as busy as if it had this many more in flight.
const PENALTY: u32 = 10;

#[derive(Debug)]
pub(crate) struct EndpointHealth {
    attempts: u64,
    in_flight: u32,
    /// A peak-sensitive moving mean, and when it got its last sample.
    latency: Option<(Duration, Instant)>,
    failures_in_a_row: u32,
    /// The failures in a row that came before a response whose body is still open.
    suspended: u32,
    /// When the first such response since the last failure came.
    streams_since: Option<Instant>,
    has_just_failed: bool,
    /// The gap before the next probe. It is set only while the endpoint is ejected.
    ejected: Option<Duration>,
    /// Counts the times that the endpoint was ejected or restored.
    epoch: Epoch,
    /// When the endpoint was last chosen, ejected or restored.
    idle_since: Instant,
    /// How often other endpoints have been chosen since then.
    passed_over: u32,
}

/// An attempt from an earlier epoch says nothing about the endpoint as it is now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Epoch(u32);

/// How an endpoint looks to one choice.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Score {
    /// `None` if it is not known, or is out of date.
    pub(crate) latency: Option<Duration>,
    pub(crate) load: u32,
    /// The endpoint has been avoided for so long that an attempt would be a trial.
    pub(crate) is_trial: bool,
}

impl EndpointHealth {
    pub(crate) fn new(now: Instant) -> Self {
        Self {
            attempts: 0,
            in_flight: 0,
            latency: None,
            failures_in_a_row: 0,
            suspended: 0,
            streams_since: None,
            has_just_failed: false,
            ejected: None,
            epoch: Epoch(0),
            idle_since: now,
            passed_over: 0,
        }
    }

    pub(crate) fn is_left_out(&self) -> bool {
        self.ejected.is_some()
    }

    pub(crate) fn attempts(&self) -> u64 {
        self.attempts
    }

    pub(crate) fn in_flight(&self) -> u32 {
        self.in_flight
    }

    pub(crate) fn latency(&self) -> Option<Duration> {
        self.latency.map(|(latency, _)| latency)
    }

    /// Counts a choice in which the endpoint is a candidate.
    pub(crate) fn consider(&mut self) {
        self.passed_over = self.passed_over.saturating_add(1);
    }

    /// Whether the endpoint is ejected, and is due for a probe by this kind of attempt.
    pub(crate) fn wants_probe(&self, probing: Probing, now: Instant) -> bool {
        self.ejected.is_some_and(|gap| match probing {
            Probing::Never => false,
            Probing::Rarely => now - self.idle_since >= CAUTIOUS_GAP,
            Probing::WhenDue => self.has_been_idle(gap, LONGEST_GAP, now),
        })
    }

    pub(crate) fn score(&self, now: Instant) -> Score {
        let longest = if self.has_just_failed { LONGEST_GAP } else { CAUTIOUS_GAP };
        let is_trial = self.has_been_idle(MEMORY, longest, now);
        let penalty = if self.has_just_failed && !is_trial { PENALTY } else { 0 };
        let latency = self.latency().filter(|_| !is_trial);
        Score { latency, load: self.in_flight + penalty + 1, is_trial }
    }

    /// Records the start of an attempt. The caller must later call [`Self::end`].
    pub(crate) fn begin(&mut self, now: Instant) -> Epoch {
        self.in_flight += 1;
        (self.idle_since, self.passed_over) = (now, 0);
        self.ejected = self.ejected.map(|gap| (gap * 2).min(LONGEST_GAP));
        self.epoch
    }

    pub(crate) fn end(&mut self) {
        self.in_flight -= 1;
    }

    /// Records an attempt's result. Returns true if that ejected or restored the endpoint.
    pub(crate) fn record(
        &mut self,
        epoch: Epoch,
        server: ServerState,
        has_open_body: bool,
        time: Duration,
        now: Instant,
    ) -> bool {
        self.attempts += 1;
        if epoch != self.epoch {
            return false;
        }
        if server == ServerState::Answered || self.latency().is_some_and(|latency| time > latency) {
            self.add_latency(time, now);
        }
        if has_open_body && now - *self.streams_since.get_or_insert(now) < LONGEST_GAP {
            if !self.is_left_out() {
                let failures = mem::take(&mut self.failures_in_a_row);
                self.suspended = self.suspended.saturating_add(failures);
            }
            return false;
        }
        self.count(server, now)
    }

    /// Records the end of an open body. Returns true if that ejected or restored the endpoint.
    pub(crate) fn record_body(&mut self, epoch: Epoch, is_broken: bool, now: Instant) -> bool {
        if epoch != self.epoch {
            return false;
        }
        let failures = mem::take(&mut self.suspended);
        self.failures_in_a_row = self.failures_in_a_row.saturating_add(failures);
        self.count(if is_broken { ServerState::Failed } else { ServerState::Answered }, now)
    }

    fn count(&mut self, server: ServerState, now: Instant) -> bool {
        match server {
            ServerState::Unknown => return false,
            ServerState::Failed => {
                self.failures_in_a_row = self.failures_in_a_row.saturating_add(1);
                self.streams_since = None;
            }
            ServerState::Answered | ServerState::Throttled => {
                (self.failures_in_a_row, self.suspended) = (0, 0)
            }
        }
        // Throttling may be about one tenant, so it is left to that tenant's cool-down.
        self.has_just_failed = server == ServerState::Failed;
        let must_eject = self.failures_in_a_row >= FAILURES_TO_EJECT;
        let has_changed = must_eject != self.is_left_out();
        if has_changed {
            self.ejected = must_eject.then_some(FIRST_GAP);
            self.epoch = Epoch(self.epoch.0.wrapping_add(1));
            (self.idle_since, self.passed_over) = (now, 0);
            self.latency = None;
        }
        has_changed
    }

    /// A slower answer counts in full at once, and quicker ones lower the mean over time.
    fn add_latency(&mut self, time: Duration, now: Instant) {
        let kept = |(latency, at): (Duration, Instant)| {
            latency.saturating_sub(time).mul_f64((-(now - at).div_duration_f64(MEMORY)).exp())
        };
        self.latency = Some((time + self.latency.map(kept).unwrap_or_default(), now));
    }

    fn has_been_idle(&self, least: Duration, longest: Duration, now: Instant) -> bool {
        let time = now - self.idle_since;
        time >= longest || (time >= least && self.passed_over >= ATTEMPTS_BETWEEN_TRIALS)
    }
}

#[cfg(test)]
mod tests {
    use super::Probing::WhenDue;
    use super::ServerState::{Answered, Failed, Throttled, Unknown};
    use super::*;

    const MS: fn(u64) -> Duration = Duration::from_millis;

    impl EndpointHealth {
        fn attempt(&mut self, server: ServerState, time: Duration, now: Instant) -> bool {
            let epoch = self.begin(now);
            self.end();
            self.record(epoch, server, false, time, now)
        }
    }

    #[test]
    fn only_five_failures_in_a_row_eject_an_endpoint() {
        let now = Instant::now();
        let mut health = EndpointHealth::new(now);
        for server in [[Failed; 4], [Throttled; 4], [Failed; 4]].concat() {
            assert!(!health.attempt(server, MS(1), now));
        }
        assert!(health.attempt(Failed, MS(1), now));
        assert!(health.is_left_out());
    }

    #[test]
    fn an_attempt_from_before_a_change_does_not_undo_it() {
        let now = Instant::now();
        let mut health = EndpointHealth::new(now);
        let early = health.begin(now);
        (0..5).for_each(|_| _ = health.attempt(Failed, MS(1), now));
        assert!(!health.record(early, Answered, false, MS(1), now));

        let hung = health.begin(now);
        assert!(health.attempt(Answered, MS(1), now));
        (0..5).for_each(|_| _ = health.record(hung, Failed, false, MS(1), now));
        assert!(!health.is_left_out());
    }

    #[test]
    fn latency_rises_at_once_even_by_a_dropped_attempt_and_falls_slowly_only_by_an_answer() {
        let now = Instant::now();
        let mut health = EndpointHealth::new(now);
        let mut latency_after = |server, millis, now| {
            health.attempt(server, MS(millis), now);
            health.latency().unwrap().as_millis()
        };
        assert_eq!(latency_after(Answered, 10, now), 10);
        assert_eq!(latency_after(Unknown, 50, now), 50);
        assert_eq!(latency_after(Answered, 110, now), 110);
        assert_eq!(latency_after(Failed, 1, now + MEMORY), 110);
        assert_eq!(latency_after(Answered, 10, now + MEMORY), 46);
    }

    #[test]
    fn an_early_probe_needs_its_gap_and_100_attempts_elsewhere() {
        let now = Instant::now();
        let mut health = EndpointHealth::new(now);
        (0..5).for_each(|_| _ = health.attempt(Failed, MS(1), now));
        for gap in [1000, 2000, 4000] {
            (0..99).for_each(|_| health.consider());
            assert!(!health.wants_probe(WhenDue, now + MS(gap)));
            health.consider();
            assert!(!health.wants_probe(WhenDue, now + MS(gap - 1)));
            assert!(health.wants_probe(WhenDue, now + MS(gap)));
            health.attempt(Failed, MS(1), now);
        }
        assert_eq!(health.attempts(), 8);
    }

    #[test]
    fn an_endpoint_that_has_just_failed_looks_busier_until_it_is_due_for_a_trial() {
        let now = Instant::now();
        let mut health = EndpointHealth::new(now);
        health.begin(now);
        health.begin(now);
        health.attempt(Answered, MS(1), now);
        assert_eq!([health.in_flight(), health.score(now).load], [2, 3]);
        health.attempt(Failed, MS(1), now);
        assert_eq!([now, now + LONGEST_GAP].map(|now| health.score(now).load), [13, 3]);
    }
}
