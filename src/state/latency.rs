//! How long the attempts to one origin, API or route take.
//!
//! Admission needs the slow end of recent attempts, so those are counted in a histogram. It has two
//! generations, and a new one replaces the older every half minute. The breaker needs to know what
//! a success usually takes, even long after the last one, so that is a running mean.

use std::time::Duration;

use tokio::time::Instant;

use crate::util::sync::Lock;
use crate::util::time::{scale, seconds};

const GENERATION: Duration = Duration::from_secs(30);
/// After this long without a sample, the histogram is out of date.
const FORGET_AFTER: Duration = Duration::from_secs(120);
/// One attempt in this many may take longer than the estimate.
const TAIL: u64 = 200;
/// The estimate is a tenth longer, so an attempt that is a little slower than those seen finishes.
const MARGIN: f64 = 1.1;
/// A percentile of fewer attempts than this would be chance, so there is none.
const MIN_SAMPLES: u64 = 20;

/// There are four bins for each doubling, from 1 ms. The last one takes everything above a minute.
const BINS: usize = 64;

#[derive(Debug, Default)]
pub(crate) struct Latency(Lock<Samples>);

#[derive(Debug, Default)]
struct Samples {
    /// When the newer generation ends, and when it got its last sample.
    span: Option<(Instant, Instant)>,
    successes: Successes,
    /// An attempt has run out of time after it had queued, and traffic has not stopped since.
    has_missed_deadline: bool,
    /// Every attempt that was answered, and those that count for a hedge's percentile.
    answered: Recent,
    succeeded: Recent,
}

/// How an attempt ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Sample {
    Success,
    /// Its hedge won. It would have taken longer to succeed.
    Outrun,
    Failure,
}

impl Latency {
    pub(crate) fn record(&self, time: Duration, sample: Sample, now: Instant) {
        let state = &mut *self.0.lock();
        match &mut state.span {
            Some((ends, last)) if now < *ends => *last = now,
            _ => state.start_generation(now),
        }
        state.answered.newer.add(time);
        if sample != Sample::Failure {
            state.succeeded.newer.add(time);
        }
        if sample == Sample::Success {
            state.successes.add(time.as_secs_f64());
        }
    }

    /// Adds an attempt that had queued, and then ran for `time` until its deadline cut it off.
    ///
    /// If the server slows down during overload, every attempt is sent too late and none is
    /// answered. So each counts as twice its time, and the estimate doubles until it is enough.
    #[cold]
    pub(crate) fn record_deadline_miss(&self, time: Duration, now: Instant) {
        self.record(time.saturating_mul(2), Sample::Failure, now);
        self.0.lock().has_missed_deadline = true;
    }

    /// The time in which nearly every attempt is answered. `None` if no recent one was.
    ///
    /// It is at most `cap`, so that a few slow answers cannot stop all queueing. But if a usual
    /// success takes longer than that, no call that queued would ever finish. So once a queued call
    /// has run out of time, the cap is raised to the usual time.
    pub(crate) fn time_to_finish(&self, cap: Duration, now: Instant) -> Option<Duration> {
        let state @ Samples { answered, successes, has_missed_deadline, .. } = &*self.0.lock();
        if !state.is_recent(now) {
            return None;
        }
        let slow = scale(answered.all_but_slowest(answered.samples() / TAIL)?, MARGIN);
        let usual = seconds(successes.mean * MARGIN + 2.0 * successes.deviation);
        Some(slow.min(if *has_missed_deadline { cap.max(usual) } else { cap }))
    }

    /// A percentile of the recent successes' times. Its bin rounds it up by a quarter at most.
    pub(crate) fn percentile(&self, percentile: f64, now: Instant) -> Option<Duration> {
        let state = self.0.lock();
        let samples = state.succeeded.samples();
        if samples < MIN_SAMPLES || !state.is_recent(now) {
            return None;
        }
        state.succeeded.all_but_slowest((samples as f64 * (100.0 - percentile) / 100.0) as u64)
    }

    /// `None` if there has been no success.
    pub(crate) fn successes(&self) -> Option<Successes> {
        Some(self.0.lock().successes).filter(|successes| successes.count > 0.0)
    }
}

impl Samples {
    fn is_recent(&self, now: Instant) -> bool {
        self.span.is_some_and(|(_, last)| now - last < FORGET_AFTER)
    }

    #[cold]
    fn start_generation(&mut self, now: Instant) {
        let is_recent = self.is_recent(now);
        self.has_missed_deadline &= is_recent;
        for recent in [&mut self.answered, &mut self.succeeded] {
            let newer = std::mem::take(&mut recent.newer);
            recent.older = if is_recent { newer } else { Histogram::default() };
        }
        self.span = Some((now + GENERATION, now));
    }
}

#[derive(Debug, Default)]
struct Recent {
    newer: Histogram,
    older: Histogram,
}

impl Recent {
    fn count(&self, bin: usize) -> u64 {
        u64::from(self.newer.bins[bin]) + u64::from(self.older.bins[bin])
    }

    fn samples(&self) -> u64 {
        (0..BINS).map(|bin| self.count(bin)).sum()
    }

    /// An upper bound on the samples, apart from the `skipped` slowest ones.
    fn all_but_slowest(&self, skipped: u64) -> Option<Duration> {
        let mut seen = 0;
        let bin = (0..BINS).rev().find(|&bin| {
            seen += self.count(bin);
            seen > skipped
        })?;
        Some(upper_bound(bin).min(self.newer.longest.max(self.older.longest)))
    }
}

#[derive(Debug)]
struct Histogram {
    longest: Duration,
    bins: [u32; BINS],
}

impl Default for Histogram {
    fn default() -> Self {
        Self { longest: Duration::ZERO, bins: [0; BINS] }
    }
}

impl Histogram {
    fn add(&mut self, time: Duration) {
        // The highest set bit gives the doubling, and the next two bits give the bin within it.
        let quarters = (time.as_micros().min(u32::MAX.into()) as u32 / 256).max(4);
        let doublings = quarters.ilog2() - 2;
        let bin = doublings * 4 + (quarters >> doublings) - 4;
        let bin = &mut self.bins[(bin as usize).min(BINS - 1)];
        *bin = bin.saturating_add(1);
        self.longest = self.longest.max(time);
    }
}

fn upper_bound(bin: usize) -> Duration {
    if bin == BINS - 1 {
        return Duration::MAX;
    }
    Duration::from_micros(256 * ((bin as u64 % 4 + 5) << (bin / 4)))
}

/// What the last 32 successes or so took, in seconds.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Successes {
    count: f64,
    mean: f64,
    deviation: f64,
}

impl Successes {
    pub(crate) fn mean(self) -> Duration {
        seconds(self.mean)
    }

    /// A time that is well beyond what a usual success takes.
    pub(crate) fn too_slow(self) -> Duration {
        seconds(self.mean + self.mean.max(4.0 * self.deviation))
    }

    fn add(&mut self, time: f64) {
        self.count = (self.count + 1.0).min(32.0);
        self.mean += (time - self.mean) / self.count;
        self.deviation += ((time - self.mean).abs() - self.deviation) / self.count;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: fn(u64) -> Duration = Duration::from_millis;

    fn of(times: impl IntoIterator<Item = u64>, now: Instant) -> Latency {
        let latency = Latency::default();
        times.into_iter().for_each(|time| latency.record(MS(time), Sample::Success, now));
        latency
    }

    #[test]
    fn the_estimate_covers_slow_attempts_but_not_a_rare_outlier() {
        let now = Instant::now();
        let estimate = |slow_ones: usize| {
            let times = (0..1000).map(|n| if n < slow_ones { 4000 } else { 100 });
            of(times, now).time_to_finish(Duration::MAX, now).unwrap().as_millis()
        };
        assert_eq!([0, 5, 6].map(estimate), [110, 126, 4400]);
    }

    #[test]
    fn every_time_falls_in_a_bin_that_is_a_little_above_it() {
        for time in (0..45).map(|n| scale(MS(2), 1.25_f64.powi(n))) {
            let mut histogram = Histogram::default();
            histogram.add(time);
            let bound = upper_bound(histogram.bins.iter().position(|&count| count == 1).unwrap());
            assert!((time..=time * 5 / 4).contains(&bound), "{time:?} in {bound:?}");
        }
    }

    #[test]
    fn samples_age_out_with_traffic_and_without() {
        let start = Instant::now();
        let latency = of([5000], start);
        assert_eq!(latency.time_to_finish(Duration::MAX, start + FORGET_AFTER), None);
        for (generations, expected) in [(1, 5500), (2, 110)] {
            let now = start + GENERATION * generations;
            latency.record(MS(100), Sample::Success, now);
            assert_eq!(latency.time_to_finish(Duration::MAX, now).unwrap().as_millis(), expected);
        }
    }

    #[test]
    fn too_slow_is_further_out_when_successes_vary() {
        let now = Instant::now();
        assert_eq!(Latency::default().successes().map(Successes::too_slow), None);
        assert_eq!(of([2000; 50], now).successes().unwrap().too_slow(), MS(4000));
        assert!(of([10, 4000].repeat(50), now).successes().unwrap().too_slow() > MS(8000));
    }

    #[test]
    fn a_percentile_needs_20_recent_samples() {
        let now = Instant::now();
        assert_eq!(of([100; 19], now).percentile(50.0, now), None);
        let latency = of((0..200).map(|n| if n < 20 { 4000 } else { 100 }), now);
        let millis = |percentile| latency.percentile(percentile, now).unwrap().as_millis();
        assert_eq!([90.0, 91.0].map(millis), [114, 4000]);
        assert_eq!(latency.percentile(90.0, now + FORGET_AFTER), None);
    }

    #[test]
    fn an_attempt_of_over_a_minute_counts_in_full() {
        let now = Instant::now();
        assert_eq!(of([600_000; 20], now).percentile(50.0, now), Some(MS(600_000)));
    }

    #[test]
    fn after_a_missed_deadline_the_cap_gives_way_to_the_usual_time_until_traffic_stops() {
        let now = Instant::now();
        // Their mean is 3 s, and their deviation 0.5 s.
        let latency = of([2000, 4000], now);
        let successes = latency.successes().unwrap();
        assert_eq!([successes.mean(), successes.too_slow()], [MS(3000), MS(6000)]);
        let estimate = |now| latency.time_to_finish(MS(1000), now).unwrap().as_secs_f64();
        assert_eq!(estimate(now), 1.0);
        latency.record_deadline_miss(MS(1000), now);
        assert!((estimate(now) - (3.3 + 1.0)).abs() < 0.001);

        latency.record(MS(4000), Sample::Failure, now + FORGET_AFTER);
        assert_eq!(estimate(now + FORGET_AFTER), 1.0);
    }
}
