//! Finding a server's rate limit without being told it.
//!
//! As in TCP, the rate grows quickly until the first sign of a limit and slowly after it. A cut is
//! made from what got through, not from what was tried, so one cut is usually enough.

use std::time::Duration;

use tokio::time::Instant;

use crate::limit::quota::Quota;
use crate::util::time::{after, seconds};

/// All rates here are in requests a second.
const START: f64 = 20.0;
const MAX_RATE: f64 = 1e6;
const CUT_TO: f64 = 0.8;
const SHARE_OF_QUOTA: f64 = 0.95;

#[derive(Debug)]
pub(crate) struct Adaptive {
    learned: f64,
    last_cut: Option<Instant>,
    /// The rate that the server's headers allow, and until when they are believed.
    advertised: Option<(f64, Instant)>,
    successes: LastSecond,
    /// The longest gap between requests, and the longest that one header is believed.
    max_pause: Duration,
}

impl Adaptive {
    pub(crate) fn new(max_pause: Duration, now: Instant) -> Self {
        Self {
            learned: START,
            last_cut: None,
            advertised: None,
            successes: LastSecond { counts: [0; 10], start: now, newest: 0 },
            max_pause: max_pause.max(Duration::from_secs(1)),
        }
    }

    pub(crate) fn interval(&self, now: Instant) -> Duration {
        seconds(self.rate(now).recip())
    }

    /// How long `calls` take to go, if the growth that is under way continues.
    pub(crate) fn time_to_serve(&self, calls: usize, now: Instant) -> Duration {
        let at_this_rate = calls as f64 / self.rate(now);
        // Gaining 1 for each success multiplies the rate by e every second.
        let growing = self.last_cut.is_none() && self.quota(now).is_none();
        seconds(if growing { at_this_rate.ln_1p() } else { at_this_rate })
    }

    pub(crate) fn passed(&mut self, held_back: bool, now: Instant) {
        self.successes.add(now);
        // A rate that is not what holds calls back has not been put to the test.
        if held_back && self.learned <= self.rate(now) {
            let step = if self.last_cut.is_some() { (self.learned / 100.0).min(0.05) } else { 1.0 };
            self.learned += step;
        }
    }

    pub(crate) fn throttled(&mut self, sent: Instant, now: Instant) {
        // A request that left before the last cut says nothing about the rate since.
        if self.last_cut.is_some_and(|cut| sent <= cut) {
            return;
        }
        let tried = self.rate(now);
        let got_through = f64::from(self.successes.count(now)).min(tried);
        // A quiet second shows no limit at all, so one cut goes only so far.
        self.learned = (CUT_TO * got_through).max(tried.min(START) / 4.0);
        self.last_cut = Some(now);
    }

    pub(crate) fn advertised(&mut self, quota: &Quota, now: Instant) {
        if let Some(rate) = quota.rate(self.rate(now) / SHARE_OF_QUOTA) {
            self.advertised = Some((rate * SHARE_OF_QUOTA, after(now, self.max_pause)));
        }
    }

    fn quota(&self, now: Instant) -> Option<f64> {
        self.advertised.filter(|&(_, until)| now < until).map(|(rate, _)| rate)
    }

    fn rate(&self, now: Instant) -> f64 {
        let rate = match self.quota(now) {
            // A 429 has shown that the headers are not the whole truth.
            Some(quota) if self.last_cut.is_some() => quota.min(self.learned),
            Some(quota) => quota,
            None => self.learned,
        };
        rate.clamp(self.max_pause.as_secs_f64().recip(), MAX_RATE)
    }
}

/// Counts the events of the last second, in tenths.
#[derive(Debug)]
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

    fn fresh() -> (Adaptive, Instant) {
        let now = Instant::now();
        (Adaptive::new(Duration::from_secs(60), now), now)
    }

    fn policy(rate: f64) -> Quota {
        Quota { policy: Some(rate), window: None }
    }

    #[track_caller]
    fn assert_rate(adaptive: &Adaptive, now: Instant, expected: f64) {
        let rate = adaptive.interval(now).as_secs_f64().recip();
        assert!((rate / expected - 1.0).abs() < 1e-5, "{rate} is not {expected}");
    }

    #[test]
    fn it_grows_only_while_it_holds_calls_back() {
        let (mut adaptive, now) = fresh();
        adaptive.passed(false, now);
        assert_rate(&adaptive, now, 20.0);
        adaptive.passed(true, now);
        assert_rate(&adaptive, now, 21.0);
    }

    #[test]
    fn one_overshoot_is_one_cut_from_the_last_seconds_successes() {
        let (mut adaptive, start) = fresh();
        (0..200).for_each(|n| adaptive.passed(true, start + MS(n * 10)));
        let now = start + MS(1999);
        adaptive.throttled(now, now);
        adaptive.throttled(now, now + MS(900));
        assert_rate(&adaptive, now, 80.0);
        adaptive.passed(true, now + MS(1000));
        assert_rate(&adaptive, now, 80.05);
    }

    #[test]
    fn a_slow_limit_is_found_in_steps_and_probed_gently() {
        let (mut adaptive, mut now) = fresh();
        for expected in [5.0, 1.25] {
            now += MS(2000);
            adaptive.throttled(now, now);
            assert_rate(&adaptive, now, expected);
        }
        adaptive.passed(true, now);
        assert_rate(&adaptive, now, 1.2625);
    }

    #[test]
    fn a_quota_is_followed_until_a_429_belies_it() {
        let (mut adaptive, now) = fresh();
        adaptive.advertised(&policy(100.0), now);
        (0..50).for_each(|_| adaptive.passed(true, now));
        assert_rate(&adaptive, now, 95.0);
        adaptive.throttled(now, now);
        assert_rate(&adaptive, now, 40.0);
    }

    #[test]
    fn an_absurd_quota_is_bounded_and_expires() {
        let (mut adaptive, now) = fresh();
        adaptive.advertised(&policy(1e-12), now);
        adaptive.passed(true, now);
        assert_rate(&adaptive, now, 1.0 / 60.0);
        assert_rate(&adaptive, now + MS(60_000), 20.0);
    }

    #[test]
    fn a_queue_is_expected_to_move_faster_while_the_rate_grows() {
        let (mut adaptive, now) = fresh();
        assert_eq!(adaptive.time_to_serve(1000, now).as_secs(), 3);
        adaptive.throttled(now, now);
        assert_eq!(adaptive.time_to_serve(1000, now).as_secs(), 200);
    }
}
