//! Keeping to the quota that a server's headers advertise.
//!
//! A quota for a second or two is a rate, and requests are spread evenly over it. Counting would
//! not work there, since headers give the time of the reset only to the second.
//!
//! With a *long quota*, calls may use what is left of it at once, and then wait for the reset.
//! Spreading it would refuse calls for which the server has room.

use std::time::Duration;

use tokio::time::Instant;

use super::pacer::Turn;
use crate::limit::forecast::Forecast;
use crate::retry::{Quota, QuotaWindow};
use crate::util::time::{after, scale, seconds};

/// In seconds, as all lengths of windows are here.
const LONGEST_PACED_WINDOW: f64 = 2.0;
const SHARE_OF_RATE: f64 = 0.95;

/// A policy that comes with no count of what is left is spread over this at most. If a daily quota
/// of 1,000 were spread over the whole day, the second call would be refused.
const MAX_SPREAD: f64 = 60.0;

/// After a reset, what is left is a guess until an answer comes. The guess is renewed this often.
const GUESS_FOR: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, Default)]
pub(super) struct Advertised {
    /// In requests a second, and until when it is trusted.
    rate: Option<(f64, Instant)>,
    long_quota: Option<LongQuota>,
    /// The longest time to a reset that was seen, for a server that does not state its window.
    longest_reset: f64,
}

#[derive(Clone, Debug)]
struct LongQuota {
    /// The turn whose answer this is from.
    source: u64,
    /// The last turn that the quota has room for.
    last_turn: u64,
    reset: Instant,
    /// When more turns may be taken: at the reset, or when the header is no longer trusted.
    renewal: Instant,
    /// How many requests a reset makes room for, going by the last one.
    refill: u64,
    window: Duration,
    is_guess: bool,
}

impl Advertised {
    /// The rate at which all of `quota` would last until its reset.
    pub(super) fn even_rate(quota: &Quota) -> f64 {
        let rates = quota.request_windows().map(|it| (it.remaining + 1.0) / it.reset.max(1.0));
        let policies = quota.policies.iter().map(|policy| policy.requests / policy.length);
        rates.chain(policies).min_by(f64::total_cmp).unwrap_or(0.0)
    }

    pub(super) fn rate(&self, now: Instant) -> Option<f64> {
        self.rate.filter(|&(_, until)| now < until).map(|(rate, _)| rate * SHARE_OF_RATE)
    }

    /// If `taken` turns have used the long quota up, when there is room again.
    pub(super) fn next(&self, taken: u64) -> Option<Instant> {
        self.long_quota.as_ref().filter(|it| taken >= it.last_turn).map(|it| it.renewal)
    }

    /// The wait for the turn that follows `taken` turns.
    pub(super) fn forecast(&self, taken: u64, now: Instant) -> Forecast {
        let Some(long_quota) = self.long_quota.as_ref().filter(|it| taken >= it.last_turn) else {
            return Forecast::default();
        };
        let least = long_quota.renewal - now;
        let windows = (taken - long_quota.last_turn) / long_quota.refill;
        Forecast { least, most: least.saturating_add(scale(long_quota.window, windows as f64)) }
    }

    /// Whether `quota` has an empty window that is too long to be a rate.
    pub(super) fn is_used_up(&self, quota: Option<&Quota>) -> bool {
        let mut windows = quota.into_iter().flat_map(|quota| &quota.windows);
        windows.any(|it| it.is_empty() && (!it.counts_requests || self.is_long(it)))
    }

    pub(super) fn sent(&mut self, turn: &Turn) {
        if let Some(long_quota) = self.long_quota.as_mut().filter(|it| turn.number > it.last_turn) {
            let room = if turn.at >= long_quota.reset { long_quota.refill } else { 1 };
            long_quota.last_turn = (turn.number - 1).saturating_add(room);
            long_quota.renewal = after(turn.at, GUESS_FOR);
            long_quota.is_guess = true;
        }
    }

    /// Takes a success that came without a quota, and so does not count under it. If nothing but a
    /// guess is left of the quota, it may be gone altogether.
    pub(super) fn record_none(&mut self, turn: &Turn) {
        self.long_quota.take_if(|long_quota| long_quota.is_guess);
        if let Some(long_quota) = self.long_quota.as_mut().filter(|it| turn.number > it.source) {
            long_quota.last_turn = long_quota.last_turn.saturating_add(1);
        }
    }

    /// The server has said when to come back, which may be before its quota is full again.
    pub(super) fn renew_by(&mut self, time: Instant) {
        self.long_quota.iter_mut().for_each(|it| it.renewal = it.renewal.min(time));
    }

    /// Takes the `quota` in the answer to `turn`, and relies on it for `trust` at most.
    pub(super) fn record(&mut self, turn: &Turn, quota: &Quota, trust: Duration, now: Instant) {
        let unstated = quota.request_windows().filter(|it| it.length.is_none());
        self.longest_reset = unstated.map(|it| it.reset).fold(self.longest_reset, f64::max);
        self.rate = self.pace_of(quota, now).map(|rate| (rate, after(now, trust)));

        let long = quota.request_windows().filter(|it| self.is_long(it));
        let Some(window) = long.min_by(|a, b| a.remaining.total_cmp(&b.remaining)) else { return };
        let old = self.long_quota.as_ref();
        if old.is_some_and(|old| turn.number <= old.source) {
            return;
        }
        let left = window.remaining as u64;
        let reset = seconds(window.reset);
        let same_window = old.filter(|old| turn.at < old.reset);
        self.long_quota = Some(LongQuota {
            source: turn.number,
            // The requests that were sent after this one have used some of what it saw.
            last_turn: turn.number.saturating_add(left),
            reset: after(now, reset),
            renewal: after(now, reset.min(trust)),
            refill: same_window.map_or(0, |old| old.refill).max(left.saturating_add(1)),
            window: seconds(self.length_of(window)),
            is_guess: false,
        });
    }

    /// The rate that the short windows of `quota` allow.
    fn pace_of(&self, quota: &Quota, now: Instant) -> Option<f64> {
        let has_counts = quota.request_windows().next().is_some();
        let policies = quota.policies.iter();
        let policies = policies.filter(|it| it.length <= LONGEST_PACED_WINDOW || !has_counts);
        let stated = policies.map(|it| it.requests / it.length.min(MAX_SPREAD));
        stated.min_by(f64::total_cmp).or_else(|| {
            // The most that a window was seen to hold is its size.
            let short = quota.request_windows().filter(|it| !self.is_long(it));
            let seen = short.map(|it| (it.remaining + 1.0) / self.length_of(it).max(1.0));
            let before = self.rate(now).map_or(0.0, |rate| rate / SHARE_OF_RATE);
            Some(seen.min_by(f64::total_cmp)?.max(before))
        })
    }

    fn is_long(&self, window: &QuotaWindow) -> bool {
        self.length_of(window) > LONGEST_PACED_WINDOW
    }

    fn length_of(&self, window: &QuotaWindow) -> f64 {
        window.length.unwrap_or(self.longest_reset).max(window.reset)
    }
}

#[cfg(test)]
mod tests;
