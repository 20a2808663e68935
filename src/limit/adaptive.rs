//! Finding a server's rate limit without being told it.
//!
//! The method is that of TCP's congestion control, applied to a rate:
//!
//! 1. Until the first 429, each success adds 1 a second, so the rate grows exponentially.
//! 2. A 429 cuts the rate to 80% of the last second's successes. The cut starts from what got
//!    through and not from what was tried, so one cut is usually enough.
//! 3. After that, each success adds very little, to probe for a higher limit.
//!
//! A quota in the server's headers replaces the learned rate. After a 429 the lower one counts.

use std::time::Duration;

use tokio::time::Instant;

use super::quota::Quota;
use crate::util::time::{after, seconds};

/// All rates here are in requests a second.
const START: f64 = 20.0;
const MAX_RATE: f64 = 1e6;
const CUT_TO: f64 = 0.8;
const SHARE_OF_QUOTA: f64 = 0.95;
/// A shorter `max_pause` counts as this, so that the rate can always drop to 1 a second.
const MIN_MAX_PAUSE: Duration = Duration::from_secs(1);

/// Each method takes `max_pause`: the longest gap between requests, and the longest time for
/// which one header is trusted.
#[derive(Clone, Debug)]
pub(super) struct Adaptive {
    learned: f64,
    last_cut: Option<Instant>,
    /// The rate that the server's headers allow, and until when they are trusted.
    advertised: Option<(f64, Instant)>,
    successes: LastSecond,
}

impl Adaptive {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            learned: START,
            last_cut: None,
            advertised: None,
            successes: LastSecond { counts: [0; 10], start: now, newest: 0 },
        }
    }

    pub(super) fn has_learned(&self) -> bool {
        self.learned != START || self.last_cut.is_some() || self.advertised.is_some()
    }

    pub(super) fn interval(&self, max_pause: Duration, now: Instant) -> Duration {
        seconds(self.rate(max_pause, now).recip())
    }

    /// How long `calls` take to go, if the growth that is under way continues.
    pub(super) fn time_to_serve(
        &self,
        calls: usize,
        max_pause: Duration,
        now: Instant,
    ) -> Duration {
        let at_this_rate = calls as f64 / self.rate(max_pause, now);
        // Gaining 1 for each success multiplies the rate by e every second.
        let growing = self.last_cut.is_none() && self.quota(now).is_none();
        seconds(if growing { at_this_rate.ln_1p() } else { at_this_rate })
    }

    pub(super) fn passed(&mut self, held_back: bool, max_pause: Duration, now: Instant) {
        self.successes.add(now);
        // A success shows that the learned rate is safe only if calls were waiting for that rate.
        if held_back && self.learned <= self.rate(max_pause, now) {
            let step = if self.last_cut.is_some() { (self.learned / 100.0).min(0.05) } else { 1.0 };
            self.learned += step;
        }
    }

    pub(super) fn throttled(&mut self, sent: Instant, max_pause: Duration, now: Instant) {
        // A request that left before the last cut says nothing about the new rate.
        if self.last_cut.is_some_and(|cut| sent <= cut) {
            return;
        }
        let tried = self.rate(max_pause, now);
        let got_through = f64::from(self.successes.count(now)).min(tried);
        // A second with few calls has few successes whatever the limit is, so a cut has a floor.
        self.learned = (CUT_TO * got_through).max(tried.min(START) / 4.0);
        self.last_cut = Some(now);
    }

    pub(super) fn advertised(&mut self, quota: &Quota, max_pause: Duration, now: Instant) {
        if let Some(rate) = quota.rate(self.rate(max_pause, now) / SHARE_OF_QUOTA) {
            let until = after(now, max_pause.max(MIN_MAX_PAUSE));
            self.advertised = Some((rate * SHARE_OF_QUOTA, until));
        }
    }

    fn quota(&self, now: Instant) -> Option<f64> {
        self.advertised.filter(|&(_, until)| now < until).map(|(rate, _)| rate)
    }

    fn rate(&self, max_pause: Duration, now: Instant) -> f64 {
        let rate = match self.quota(now) {
            // A 429 has shown that there is also a limit that the headers do not state.
            Some(quota) if self.last_cut.is_some() => quota.min(self.learned),
            Some(quota) => quota,
            None => self.learned,
        };
        rate.clamp(max_pause.max(MIN_MAX_PAUSE).as_secs_f64().recip(), MAX_RATE)
    }
}

/// Counts the events of the last second, in tenths.
#[derive(Clone, Debug)]
struct LastSecond {
    counts: [u32; 10],
    start: Instant,
    /// The tenth, since `start`, that `counts[0]` is for.
    newest: u128,
}

impl LastSecond {
    fn add(&mut self, now: Instant) {
        self.advance(now);
        self.counts[0] += 1;
    }

    fn count(&mut self, now: Instant) -> u32 {
        self.advance(now);
        self.counts.iter().sum()
    }

    fn advance(&mut self, now: Instant) {
        let tenth = (now.duration_since(self.start).as_millis() / 100).max(self.newest);
        let passed = (tenth - self.newest).min(10) as usize;
        self.counts.rotate_right(passed);
        self.counts[..passed].fill(0);
        self.newest = tenth;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: fn(u64) -> Duration = Duration::from_millis;
    const MINUTE: Duration = Duration::from_secs(60);

    fn fresh() -> (Adaptive, Instant) {
        let now = Instant::now();
        (Adaptive::new(now), now)
    }

    fn policy(rate: f64) -> Quota {
        Quota { policy: Some(rate), window: None }
    }

    #[track_caller]
    fn assert_rate(adaptive: &Adaptive, now: Instant, expected: f64) {
        let rate = adaptive.interval(MINUTE, now).as_secs_f64().recip();
        assert!((rate / expected - 1.0).abs() < 1e-5, "{rate} is not {expected}");
    }

    #[test]
    fn it_grows_only_while_it_holds_calls_back() {
        let (mut adaptive, now) = fresh();
        adaptive.passed(false, MINUTE, now);
        assert_rate(&adaptive, now, 20.0);
        adaptive.passed(true, MINUTE, now);
        assert_rate(&adaptive, now, 21.0);
    }

    #[test]
    fn one_overshoot_is_one_cut_from_the_last_seconds_successes() {
        let (mut adaptive, start) = fresh();
        (0..200).for_each(|n| adaptive.passed(true, MINUTE, start + MS(n * 10)));
        let now = start + MS(1999);
        adaptive.throttled(now, MINUTE, now);
        adaptive.throttled(now, MINUTE, now + MS(900));
        assert_rate(&adaptive, now, 80.0);
        adaptive.passed(true, MINUTE, now + MS(1000));
        assert_rate(&adaptive, now, 80.05);
    }

    #[test]
    fn a_slow_limit_is_found_in_steps_and_probed_gently() {
        let (mut adaptive, mut now) = fresh();
        for expected in [5.0, 1.25] {
            now += MS(2000);
            adaptive.throttled(now, MINUTE, now);
            assert_rate(&adaptive, now, expected);
        }
        adaptive.passed(true, MINUTE, now);
        assert_rate(&adaptive, now, 1.2625);
    }

    #[test]
    fn a_quota_is_followed_until_a_429_belies_it() {
        let (mut adaptive, now) = fresh();
        adaptive.advertised(&policy(100.0), MINUTE, now);
        (0..50).for_each(|_| adaptive.passed(true, MINUTE, now));
        assert_rate(&adaptive, now, 95.0);
        adaptive.throttled(now, MINUTE, now);
        assert_rate(&adaptive, now, 40.0);
    }

    #[test]
    fn an_absurd_quota_is_bounded_and_expires() {
        let (mut adaptive, now) = fresh();
        adaptive.advertised(&policy(1e-12), MINUTE, now);
        adaptive.passed(true, MINUTE, now);
        assert_rate(&adaptive, now, 1.0 / 60.0);
        assert_rate(&adaptive, now + MS(60_000), 20.0);
    }

    #[test]
    fn a_queue_is_expected_to_move_faster_while_the_rate_grows() {
        let (mut adaptive, now) = fresh();
        assert_eq!(adaptive.time_to_serve(1000, MINUTE, now).as_secs(), 3);
        adaptive.throttled(now, MINUTE, now);
        assert_eq!(adaptive.time_to_serve(1000, MINUTE, now).as_secs(), 200);
    }
}
