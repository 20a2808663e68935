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
//! A good head whose body is still open is not yet a success. It ends a row of failures only for
//! now: if a body then breaks, the row goes on. It restores no endpoint, unless such heads have
//! come for a while with no failure, since a stream may never end.

use std::mem;
use std::time::Duration;

use tokio::time::Instant;

use crate::report::ServerState;

const FAILURES_TO_EJECT: u32 = 5;

/// The gap between probes doubles from the first of these to the second.
const FIRST_GAP: Duration = Duration::from_secs(1);
const LONGEST_GAP: Duration = Duration::from_secs(10);
/// The gap if a failed probe would fail its call, and the gap for an endpoint that is only slow.
const CAUTIOUS_GAP: Duration = Duration::from_secs(30);
/// Before the longest gap is over, a trial also waits until others have had this many attempts.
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
    /// The failures in a row that came before a head whose body was still open.
    set_aside: u32,
    /// The first such head since the last failure.
    streams_since: Option<Instant>,
    is_suspect: bool,
    /// The gap before the next probe. It is set only while the endpoint is ejected.
    ejected: Option<Duration>,
    /// Counts the times that the endpoint was ejected or restored.
    epoch: Epoch,
    idle: Idle,
}

/// How long an endpoint has gone without an attempt.
#[derive(Debug)]
struct Idle {
    /// When the endpoint was last chosen, ejected or restored.
    since: Instant,
    /// How often other endpoints have been chosen since then.
    choices: u32,
}

impl Idle {
    fn new(now: Instant) -> Self {
        Self { since: now, choices: 0 }
    }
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
            set_aside: 0,
            streams_since: None,
            is_suspect: false,
            ejected: None,
            epoch: Epoch(0),
            idle: Idle::new(now),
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
        self.idle.choices = self.idle.choices.saturating_add(1);
    }

    /// Whether the endpoint is ejected and is due for a probe. `can_survive` says that the probing
    /// call can recover from a failure, which makes the gap shorter.
    pub(crate) fn wants_probe(&self, can_survive: bool, now: Instant) -> bool {
        self.ejected.is_some_and(|gap| match can_survive {
            true => self.has_been_idle(gap, LONGEST_GAP, now),
            false => now - self.idle.since >= CAUTIOUS_GAP,
        })
    }

    pub(crate) fn score(&self, now: Instant) -> Score {
        let longest = if self.is_suspect { LONGEST_GAP } else { CAUTIOUS_GAP };
        let is_trial = self.has_been_idle(MEMORY, longest, now);
        let penalty = if self.is_suspect && !is_trial { PENALTY } else { 0 };
        let latency = self.latency().filter(|_| !is_trial);
        Score { latency, load: self.in_flight + penalty + 1, is_trial }
    }

    /// Records the start of an attempt. The caller must later call [`Self::end`].
    pub(crate) fn begin(&mut self, now: Instant) -> Epoch {
        self.in_flight += 1;
        self.idle = Idle::new(now);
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
                self.set_aside =
                    self.set_aside.saturating_add(mem::take(&mut self.failures_in_a_row));
            }
            return false;
        }
        self.count(server, now)
    }

    /// Records the end of a body that was open. Returns true if that ejected or restored the endpoint.
    pub(crate) fn record_body(&mut self, epoch: Epoch, is_broken: bool, now: Instant) -> bool {
        if epoch != self.epoch {
            return false;
        }
        self.failures_in_a_row =
            self.failures_in_a_row.saturating_add(mem::take(&mut self.set_aside));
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
                (self.failures_in_a_row, self.set_aside) = (0, 0)
            }
        }
        // Throttling may be about one tenant, so it is left to that tenant's cool-down.
        self.is_suspect = server == ServerState::Failed;
        let must_eject = self.failures_in_a_row >= FAILURES_TO_EJECT;
        let has_changed = must_eject != self.is_left_out();
        if has_changed {
            self.ejected = must_eject.then_some(FIRST_GAP);
            self.epoch = Epoch(self.epoch.0.wrapping_add(1));
            self.idle = Idle::new(now);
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
        let time = now - self.idle.since;
        time >= longest || (time >= least && self.idle.choices >= ATTEMPTS_BETWEEN_TRIALS)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: fn(u64) -> Duration = Duration::from_millis;

    fn attempt(
        health: &mut EndpointHealth,
        server: ServerState,
        time: Duration,
        now: Instant,
    ) -> bool {
        let epoch = health.begin(now);
        health.end();
        health.record(epoch, server, false, time, now)
    }

    #[test]
    fn only_five_failures_in_a_row_eject_an_endpoint() {
        let now = Instant::now();
        let mut health = EndpointHealth::new(now);
        for server in
            [[ServerState::Failed; 4], [ServerState::Throttled; 4], [ServerState::Failed; 4]]
                .concat()
        {
            assert!(!attempt(&mut health, server, MS(1), now));
        }
        assert!(attempt(&mut health, ServerState::Failed, MS(1), now) && health.is_left_out());
    }

    #[test]
    fn an_attempt_from_before_a_change_does_not_undo_it() {
        let now = Instant::now();
        let mut health = EndpointHealth::new(now);
        let early = health.begin(now);
        (0..5).for_each(|_| _ = attempt(&mut health, ServerState::Failed, MS(1), now));
        assert!(!health.record(early, ServerState::Answered, false, MS(1), now));

        let hung = health.begin(now);
        assert!(attempt(&mut health, ServerState::Answered, MS(1), now));
        (0..5).for_each(|_| _ = health.record(hung, ServerState::Failed, false, MS(1), now));
        assert!(!health.is_left_out());
    }

    #[test]
    fn latency_rises_at_once_and_falls_slowly_and_never_by_a_failure() {
        let now = Instant::now();
        let mut health = EndpointHealth::new(now);
        attempt(&mut health, ServerState::Answered, MS(10), now);
        attempt(&mut health, ServerState::Answered, MS(110), now);
        attempt(&mut health, ServerState::Failed, MS(1), now + MEMORY);
        assert_eq!(health.latency(), Some(MS(110)));
        attempt(&mut health, ServerState::Answered, MS(10), now + MEMORY);
        assert_eq!(health.latency().map(|latency| latency.as_millis()), Some(46));
    }

    #[test]
    fn an_early_probe_needs_its_gap_and_100_attempts_elsewhere() {
        let now = Instant::now();
        let mut health = EndpointHealth::new(now);
        (0..5).for_each(|_| _ = attempt(&mut health, ServerState::Failed, MS(1), now));
        for gap in [1000, 2000, 4000] {
            (0..99).for_each(|_| health.consider());
            assert!(!health.wants_probe(true, now + MS(gap)));
            health.consider();
            assert!(
                health.wants_probe(true, now + MS(gap))
                    && !health.wants_probe(true, now + MS(gap - 1))
            );
            attempt(&mut health, ServerState::Failed, MS(1), now);
        }
        assert_eq!(health.attempts(), 8);
    }

    #[test]
    fn an_endpoint_that_has_just_failed_looks_busier_until_it_is_due_for_a_trial() {
        let now = Instant::now();
        let mut health = EndpointHealth::new(now);
        health.begin(now);
        health.begin(now);
        attempt(&mut health, ServerState::Answered, MS(1), now);
        assert_eq!([health.in_flight(), health.score(now).load], [2, 3]);
        attempt(&mut health, ServerState::Failed, MS(1), now);
        assert_eq!([now, now + LONGEST_GAP].map(|now| health.score(now).load), [13, 3]);
    }

    #[test]
    fn a_dropped_attempt_can_only_raise_the_latency() {
        let now = Instant::now();
        let mut health = EndpointHealth::new(now);
        attempt(&mut health, ServerState::Answered, MS(10), now);
        attempt(&mut health, ServerState::Unknown, MS(50), now);
        assert_eq!(health.latency(), Some(MS(50)));
    }
}
