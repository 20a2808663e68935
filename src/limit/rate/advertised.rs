//! Keeping to the quota that a server's headers advertise.
//!
//! A quota for a second or two is a rate, and requests are spread evenly over it. Counting would
//! not work there, since headers give the time of the reset only to the second.
//!
//! With a *long quota*, calls may use what is left of it at once, and then wait for the reset.
//! Spreading it would refuse calls for which the server has room. If its units come back one by
//! one, calls wait only for the next unit.

use std::time::Duration;

use tokio::time::Instant;

use super::pacer::RatePermit;
use crate::limit::forecast::Forecast;
use crate::retry::{Quota, QuotaWindow};
use crate::util::time::{after, scale, seconds};

/// A window up to this long is paced as a rate. All lengths of windows here are in seconds.
const LONGEST_PACED_WINDOW: f64 = 2.0;
/// Requests do not arrive as evenly as they leave, so the pace stays a little under the quota.
const SHARE_OF_RATE: f64 = 0.95;

/// A policy that comes with no count of what is left is spread over this many seconds at most. If a
/// daily quota of 1,000 were spread over the whole day, the second call would be refused.
const MAX_SPREAD: f64 = 60.0;

/// After a reset, what is left is a guess until an answer comes. The guess is renewed this often.
const GUESS_FOR: Duration = Duration::from_secs(1);
/// A full quota has a reset of zero, and a step of zero cannot be counted.
const MIN_STEP: Duration = Duration::from_micros(1);

#[derive(Clone, Debug, Default)]
pub(crate) struct Advertised {
    /// The rate in requests a second, and the time until which it is trusted.
    rate: Option<(f64, Instant)>,
    long_quota: Option<LongQuota>,
    /// The longest time to a reset that was seen, for a server that does not state its window.
    longest_reset: f64,
}

#[derive(Clone, Debug)]
struct LongQuota {
    /// The number of the permit whose answer gave this quota.
    source: u64,
    /// The number of the last permit that the quota has room for.
    last_permit: u64,
    reset: Instant,
    /// When more permits may be taken: at the reset, or when the header is no longer trusted.
    renewal: Instant,
    /// How many requests a reset makes room for, judged by the latest window.
    refill: u64,
    window: Duration,
    /// If the units come back one by one, the time between two of them.
    step: Option<Duration>,
    is_guess: bool,
}

impl LongQuota {
    /// Adds the units that have come back by `now`, if they come one by one.
    fn add_units(&mut self, now: Instant) {
        let Some(step) = self.step.filter(|_| now >= self.renewal) else { return };
        let units = (now - self.renewal).div_duration_f64(step).floor() + 1.0;
        self.last_permit = self.last_permit.saturating_add(units as u64);
        self.renewal = after(self.renewal, scale(step, units));
    }
}

impl Advertised {
    /// The rate at which all of `quota` would last until its reset.
    pub(crate) fn even_rate(quota: &Quota) -> f64 {
        let rates =
            quota.request_windows().map(|window| (window.remaining + 1.0) / window.reset.max(1.0));
        let policies = quota.policies.iter().map(|policy| policy.requests / policy.length);
        rates.chain(policies).min_by(f64::total_cmp).unwrap_or(0.0)
    }

    pub(crate) fn rate(&self, now: Instant) -> Option<f64> {
        self.rate.filter(|&(_, until)| now < until).map(|(rate, _)| rate * SHARE_OF_RATE)
    }

    /// When there is room again, if the long quota is used up. `taken` counts the permits so far.
    pub(crate) fn next(&self, taken: u64) -> Option<Instant> {
        let quota = self.used_up_by(taken)?;
        // Counts are rounded down, so an answer can show one unit less than has been used already.
        let owed = quota.step.filter(|_| taken > quota.last_permit).unwrap_or_default();
        Some(after(quota.renewal, owed))
    }

    fn used_up_by(&self, taken: u64) -> Option<&LongQuota> {
        self.long_quota.as_ref().filter(|quota| taken >= quota.last_permit)
    }

    /// The wait for the next permit. `taken` counts the permits before it.
    pub(crate) fn forecast(&self, taken: u64, now: Instant) -> Forecast {
        let Some(long_quota) = self.used_up_by(taken) else { return Forecast::default() };
        let least = long_quota.renewal - now;
        let beyond = taken - long_quota.last_permit;
        let more = match long_quota.step {
            Some(step) => scale(step, beyond as f64),
            None => scale(long_quota.window, (beyond / long_quota.refill) as f64),
        };
        Forecast { least, most: least.saturating_add(more) }
    }

    /// Whether `quota` has an empty window that is too long to be a rate. One that refills evenly
    /// is a rate: if it gives a 429 at our pace, others use it too.
    pub(crate) fn is_used_up(&self, quota: Option<&Quota>) -> bool {
        let mut windows = quota.into_iter().flat_map(|quota| &quota.windows);
        let is_fixed = |window: &QuotaWindow| window.refills_to.is_none() && self.is_long(window);
        windows.any(|window| window.is_empty() && (!window.counts_requests || is_fixed(window)))
    }

    pub(crate) fn sent(&mut self, permit: &RatePermit) {
        let Some(quota) = &mut self.long_quota else { return };
        let taken = permit.number - 1;
        let is_beyond = taken >= quota.last_permit;
        quota.is_guess |= is_beyond;
        if let Some(step) = quota.step {
            quota.add_units(permit.at);
            let full = taken.saturating_add(quota.refill);
            if quota.last_permit >= full {
                quota.renewal = after(permit.at, step);
            }
            quota.last_permit = quota.last_permit.clamp(permit.number, full);
        } else if is_beyond {
            let room = if permit.at >= quota.reset { quota.refill } else { 1 };
            quota.last_permit = taken.saturating_add(room);
            quota.renewal = after(permit.at, GUESS_FOR);
        }
    }

    /// Records a success without quota headers, which does not count under the quota. If the quota
    /// is only a guess by now, it is dropped, since the server may no longer apply it.
    pub(crate) fn record_none(&mut self, permit: &RatePermit) {
        self.long_quota.take_if(|long_quota| long_quota.is_guess);
        if let Some(quota) = self.long_quota.as_mut().filter(|quota| permit.number > quota.source) {
            quota.last_permit = quota.last_permit.saturating_add(1);
        }
    }

    /// Allows more permits at a `time` that the server has named, even if the reset is later.
    pub(crate) fn renew_by(&mut self, time: Instant) {
        self.long_quota.iter_mut().for_each(|quota| quota.renewal = quota.renewal.min(time));
    }

    pub(crate) fn forget_if_it_outlasts(&mut self, time: Instant) {
        self.long_quota.take_if(|quota| quota.renewal >= time);
    }

    /// Records the quota that came in the answer to `permit`. `trust` limits how long it is used.
    pub(crate) fn record(
        &mut self,
        permit: &RatePermit,
        quota: &Quota,
        trust: Duration,
        now: Instant,
    ) {
        let unstated = quota.request_windows().filter(|window| window.length.is_none());
        self.longest_reset = unstated.map(|window| window.reset).fold(self.longest_reset, f64::max);
        self.rate = self.pace_of(quota, now).map(|rate| (rate, after(now, trust)));

        let long = quota.request_windows().filter(|window| self.is_long(window));
        let Some(window) = long.min_by(|a, b| a.remaining.total_cmp(&b.remaining)) else { return };
        let old = self.long_quota.as_ref();
        if old.is_some_and(|old| permit.number <= old.source) {
            return;
        }
        let left = window.remaining as u64;
        let reset = seconds(window.reset);
        let same_window = old.filter(|old| permit.at < old.reset);
        let size = window.refills_to.map_or(0, |size| size as u64);
        let step = window.step().map(|step| seconds(step / SHARE_OF_RATE).clamp(MIN_STEP, trust));
        let new = LongQuota {
            source: permit.number,
            // The requests that were sent after this one use some of the room that it reports.
            last_permit: permit.number.saturating_add(left),
            reset: after(now, reset),
            // The server counted when the request came, which may be long before its answer.
            renewal: step.map_or(after(now, reset.min(trust)), |step| after(permit.at, step)),
            refill: same_window.map_or(0, |old| old.refill).max(left.saturating_add(1)).max(size),
            window: seconds(self.length_of(window)),
            step,
            is_guess: false,
        };
        self.long_quota.insert(new).add_units(now);
    }

    /// The rate that the short windows of `quota` allow.
    fn pace_of(&self, quota: &Quota, now: Instant) -> Option<f64> {
        let has_counts = quota.request_windows().next().is_some();
        let policies = quota.policies.iter();
        let policies =
            policies.filter(|policy| policy.length <= LONGEST_PACED_WINDOW || !has_counts);
        let stated = policies.map(|policy| policy.requests / policy.length.min(MAX_SPREAD));
        stated.min_by(f64::total_cmp).or_else(|| {
            // No policy states the window's size, so the highest count seen so far stands for it.
            let short = quota.request_windows().filter(|window| !self.is_long(window));
            let seen =
                short.map(|window| (window.remaining + 1.0) / self.length_of(window).max(1.0));
            let before = self.rate(now).map_or(0.0, |rate| rate / SHARE_OF_RATE);
            Some(seen.min_by(f64::total_cmp)?.max(before))
        })
    }

    fn is_long(&self, window: &QuotaWindow) -> bool {
        window.refills_to.is_some() || self.length_of(window) > LONGEST_PACED_WINDOW
    }

    fn length_of(&self, window: &QuotaWindow) -> f64 {
        window.length.unwrap_or(self.longest_reset).max(window.reset)
    }
}

#[cfg(test)]
mod tests;
