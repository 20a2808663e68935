//! How long to wait between attempts.
//!
//! This avoids two common problems. Jitter that goes down to zero lets some retries start at once.
//! Jitter that is applied before the cap disappears at the cap, so callers then retry at the same
//! moments. Here the base is a true minimum, and the range stays wide at the cap.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use crate::report::{ConfigError, Validate, require};
use crate::util::time::scale;

/// The default of `max_retry_after`.
pub(crate) const MAX_RETRY_AFTER: Duration = Duration::from_secs(60);

/// An exponential backoff has reached its cap by this wait, since 2^95 ns is past the largest duration.
const WAITS_TO_CAP: u32 = 95;

/// The most waits in a schedule. They are added up for each route and at each retry, which must
/// stay cheap.
const MAX_WAITS: usize = 10_000;

/// The waits between attempts. The default is exponential, from 200 ms up to 10 s.
///
/// If a response asks for a longer wait, as with `Retry-After`, that wait counts. Up to a tenth of
/// it is added as jitter, which for a call is 1 s at most.
///
/// ```
/// use std::time::Duration;
/// use reqwest_resilience::{Backoff, Resilience};
///
/// let waits = [200, 500, 1000].map(Duration::from_millis);
/// let four_attempts = Resilience::builder().backoff(Backoff::schedule(waits)).build()?;
/// # Ok::<(), reqwest_resilience::ConfigError>(())
/// ```
///
/// # Errors
///
/// `build` fails if the base is above the cap, or if a schedule is empty or has over 10,000 waits.
#[derive(Clone, Debug)]
pub struct Backoff(pub(crate) Shape);

#[derive(Clone, Debug)]
pub(crate) enum Shape {
    Exponential { base: Duration, cap: Duration },
    Schedule(Arc<[Duration]>),
}

impl Backoff {
    pub(crate) const BASE: Duration = Duration::from_millis(200);
    pub(crate) const CAP: Duration = Duration::from_secs(10);

    /// Waits that double with each retry. The first is a random time from `base` to twice `base`.
    /// Once the range has reached `cap`, each is from half of `cap` to `cap`. None is below `base`.
    ///
    /// Keep `cap` at least twice `base`. Otherwise there is little room for jitter.
    pub const fn exponential(base: Duration, cap: Duration) -> Self {
        Self(Shape::Exponential { base, cap })
    }

    /// Exactly these waits, each made up to a quarter longer by jitter.
    ///
    /// Three waits mean four attempts. If `max_attempts` is set, that counts instead, and the
    /// last wait repeats as needed.
    pub fn schedule(waits: impl IntoIterator<Item = Duration>) -> Self {
        Self(Shape::Schedule(waits.into_iter().take(MAX_WAITS + 1).collect()))
    }

    /// The wait before retry `n`, counted from 0. `sample`, from 0 to 1, is its place in the range.
    pub(crate) fn wait(&self, n: u32, sample: f64) -> Duration {
        let (low, high) = match &self.0 {
            Shape::Exponential { base, cap } => {
                let doubled =
                    (0..=n.min(WAITS_TO_CAP)).fold(*base, |wait, _| wait.saturating_mul(2));
                let high = doubled.min(*cap);
                ((high / 2).max(*base), high)
            }
            Shape::Schedule(waits) => {
                let low = waits.get(n as usize).or(waits.last()).copied().unwrap_or_default();
                (low, low.saturating_add(low / 4))
            }
        };
        let spread = high.saturating_sub(low);
        low + scale(spread, sample).min(spread)
    }

    /// Like [`wait`](Self::wait), if the server has asked for a wait. `asked` is zero if it has
    /// not.
    ///
    /// Many callers may get the same `Retry-After`. So up to a tenth of it is added, but no more than
    /// `max_jitter`, to spread their retries out.
    pub(crate) fn wait_after(
        &self,
        n: u32,
        asked: Duration,
        max_jitter: Duration,
        sample: f64,
    ) -> Wait {
        let jitter = scale((asked / 10).min(max_jitter), sample);
        Wait { least: asked.max(self.wait(n, sample)), jitter }
    }

    /// The longest sum of the waits with these numbers, if the server asks for `asked` each time.
    pub(crate) fn longest_waits(&self, mut waits: Range<u32>, asked: Duration) -> Duration {
        let longest = |n| self.wait_after(n, asked, Duration::MAX, 1.0).whole();
        // After the cap or the schedule's end, all waits are equal. There may be billions of them.
        let distinct = self.attempts().unwrap_or(WAITS_TO_CAP) as usize;
        let first = waits.by_ref().take(distinct).map(longest);
        let first = first.fold(Duration::ZERO, Duration::saturating_add);
        first.saturating_add(longest(waits.start).saturating_mul(waits.len() as u32))
    }

    /// The number of attempts that a schedule implies.
    pub(crate) fn attempts(&self) -> Option<u32> {
        match &self.0 {
            Shape::Exponential { .. } => None,
            Shape::Schedule(waits) => Some(u32::try_from(waits.len() + 1).unwrap_or(u32::MAX)),
        }
    }
}

/// A wait before a retry. A caller that is short of time may cut its jitter.
pub(crate) struct Wait {
    pub(crate) least: Duration,
    pub(crate) jitter: Duration,
}

impl Wait {
    pub(crate) fn whole(&self) -> Duration {
        self.least.saturating_add(self.jitter)
    }
}

impl Validate for Backoff {
    fn validate(&self) -> Result<(), ConfigError> {
        let (is_valid, rule) = match &self.0 {
            Shape::Exponential { base, cap } => (base <= cap, "has a base above its cap"),
            Shape::Schedule(waits) if waits.len() > MAX_WAITS => {
                (false, "has over 10000 waits; with `max_attempts`, the last one repeats")
            }
            Shape::Schedule(waits) => (!waits.is_empty(), "needs at least one wait"),
        };
        require(is_valid, "backoff", &self.0, rule)
    }
}

impl Default for Backoff {
    fn default() -> Self {
        Self::exponential(Self::BASE, Self::CAP)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn range(backoff: &Backoff, n: u32) -> (u128, u128) {
        (backoff.wait(n, 0.0).as_millis(), backoff.wait(n, 1.0).as_millis())
    }

    #[test]
    fn waits_double_and_keep_their_jitter_at_the_cap() {
        let ranges = [0, 1, 2, 5, u32::MAX].map(|n| range(&Backoff::default(), n));
        assert_eq!(ranges, [(200, 400), (400, 800), (800, 1600), (5000, 10_000), (5000, 10_000)]);
        assert_eq!(Backoff::default().wait(0, 0.25), Duration::from_millis(250));
    }

    #[test]
    fn the_base_is_a_minimum_under_a_low_cap() {
        let backoff = Backoff::exponential(Duration::from_millis(300), Duration::from_millis(400));
        assert_eq!(range(&backoff, 3), (300, 400));
    }

    #[test]
    fn a_schedule_is_jittered_upwards_and_repeats_its_last_wait() {
        let backoff = Backoff::schedule([200, 1000].map(Duration::from_millis));
        assert_eq!([0, 1, 9].map(|n| range(&backoff, n)), [(200, 250), (1000, 1250), (1000, 1250)]);
        assert_eq!(backoff.attempts(), Some(3));
    }

    #[test]
    fn huge_waits_saturate() {
        let from_a_nanosecond = Backoff::exponential(Duration::from_nanos(1), Duration::MAX);
        assert_eq!(from_a_nanosecond.wait(u32::MAX, 1.0), Duration::MAX);
        assert_eq!(Backoff::schedule([Duration::MAX]).wait(0, 1.0), Duration::MAX);
    }
}
