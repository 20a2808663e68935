//! The rate of an adaptive limit: what the server advertises, and what its 429s have shown.

use std::time::Duration;

use tokio::time::Instant;

use super::Pace;
use super::adaptive::{AdaptiveRate, MAX_RATE};
use super::advertised::Advertised;
use super::pacer::{RatePermit, Signal};
use crate::limit::forecast::Forecast;
use crate::retry::Quota;
use crate::util::time::after;

/// The longest gap between requests, and the time for which a header is trusted. It is at least a
/// second, so that the rate can always drop to 1 a second.
fn longest_gap(pace: &Pace) -> Duration {
    pace.max_pause.max(Duration::from_secs(1))
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Learned {
    pub(crate) adaptive: AdaptiveRate,
    pub(crate) advertised: Advertised,
}

impl Learned {
    /// Lets the rate start from what an advertised `quota` allows.
    pub(crate) fn start_from(&mut self, quota: &Quota) {
        self.adaptive.start_from(Advertised::even_rate(quota));
    }

    pub(crate) fn rate(&self, pace: &Pace, now: Instant) -> f64 {
        let rate = match self.advertised.rate(now) {
            // A 429 has shown that there is also a limit that the headers do not state.
            Some(quota) if self.adaptive.was_throttled() => quota.min(self.found_rate(pace)),
            Some(quota) => quota,
            None => self.found_rate(pace),
        };
        rate.clamp(longest_gap(pace).as_secs_f64().recip(), MAX_RATE)
    }

    /// The rate from 429s. A bucket has none before its first, as its calls also pass the limit.
    fn found_rate(&self, pace: &Pace) -> f64 {
        if pace.is_bucket && !self.adaptive.was_throttled() {
            MAX_RATE
        } else {
            self.adaptive.rate()
        }
    }

    /// The earliest time for the next permit, whatever the rate. `taken` counts those before it.
    pub(crate) fn next(&self, taken: u64) -> Option<Instant> {
        self.advertised.next(taken).max(self.adaptive.next_probe())
    }

    /// How long a backlog takes, given that the rate may change. `at_this_rate` is its time at the
    /// current rate.
    pub(crate) fn time_to_serve(&self, at_this_rate: Duration, now: Instant) -> Forecast {
        if self.advertised.rate(now).is_some() || self.adaptive.was_throttled() {
            return Forecast { least: at_this_rate / 2, most: at_this_rate };
        }
        AdaptiveRate::time_while_growing(at_this_rate)
    }

    pub(crate) fn sent(&mut self, permit: &RatePermit) {
        self.adaptive.sent(permit);
        self.advertised.sent(permit);
    }

    /// Records an answer, and returns how long to pause. `asked` is the wait that the server named.
    pub(crate) fn record(
        &mut self,
        pace: &Pace,
        permit: &RatePermit,
        signal: Signal,
        quota: Option<&Quota>,
        asked: Option<Duration>,
        now: Instant,
    ) -> Option<Duration> {
        let rate = self.rate(pace, now);
        if let Some(quota) = quota {
            self.advertised.record(permit, quota, longest_gap(pace), now);
            self.start_from(quota);
        }
        let is_used_up = self.advertised.is_used_up(quota);
        match signal {
            // The advertised quota explains the 429, so there is no hidden limit to look for.
            Signal::Throttled { .. } if is_used_up => {
                asked.inspect(|&wait| self.advertised.renew_by(after(now, wait)))
            }
            Signal::Throttled { .. } => Some(self.adaptive.throttled(permit, rate, asked, now)),
            Signal::Passed => {
                if quota.is_none() {
                    self.advertised.record_none(permit);
                }
                // A success shows that the learned rate is safe only if calls waited for that rate.
                let is_test = permit.was_held_back && self.found_rate(pace) <= rate;
                self.adaptive.passed(permit, is_test.then_some(rate), now);
                // At an even pace, the last request of a short window is expected to empty it.
                asked.filter(|_| is_used_up || !permit.was_held_back)
            }
            Signal::Neutral => asked,
        }
    }
}

#[cfg(test)]
mod tests;
