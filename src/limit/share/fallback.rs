//! A replica's own part of a shared limit, for when the store is silent.
//!
//! The part is a token bucket of its own. It counts every call, leased or not, so a replica that was
//! busy begins an outage without a burst.

use std::time::Duration;

use tokio::time::Instant;

use crate::state::valkey::quota::{Bucket, HORIZON};
use crate::util::time::{after, seconds};

/// Even a store that has failed at once is waited for this long, since the leases that it has given
/// must run out first.
const PATIENCE: Duration = HORIZON.saturating_mul(2);
/// After an outage a replica keeps to its part for this long, since others may still be on theirs.
const SETTLING: Duration = Duration::from_secs(1);
/// The burst makes up for this much lateness of timers.
const CATCH_UP: Duration = Duration::from_millis(5);

pub(super) fn part_of(all: Bucket, replicas: u32) -> Bucket {
    let per_second = all.per_second / f64::from(replicas);
    let burst = (all.burst / f64::from(replicas)).max(1.0) + per_second * CATCH_UP.as_secs_f64();
    Bucket { per_second, burst }
}

#[derive(Debug)]
pub(super) struct Fallback {
    /// The units owed, at that time.
    debt: (f64, Instant),
    silence: Option<Silence>,
    settles: Option<Instant>,
}

/// From a request to the store, until its next answer.
#[derive(Clone, Copy, Debug)]
struct Silence {
    since: Instant,
    /// From then on, calls go without a lease.
    starts: Instant,
    /// Calls have gone that the store will never count.
    is_outage: bool,
}

impl Fallback {
    pub(super) fn new(now: Instant) -> Self {
        Self { debt: (0.0, now), silence: None, settles: None }
    }

    pub(super) fn starts(&self) -> Option<Instant> {
        Some(self.silence?.starts)
    }

    pub(super) fn is_on(&self, now: Instant) -> bool {
        self.starts().is_some_and(|starts| starts <= now)
    }

    pub(super) fn is_outage(&self) -> bool {
        self.silence.is_some_and(|silence| silence.is_outage)
    }

    pub(super) fn is_settling(&self, now: Instant) -> bool {
        self.settles > Some(now)
    }

    /// The store has owed an answer `since` then.
    pub(super) fn asked(&mut self, since: Instant) {
        let starts = after(since, PATIENCE);
        self.silence.get_or_insert(Silence { since, starts, is_outage: false });
    }

    pub(super) fn answered(&mut self, now: Instant) {
        if self.silence.take().is_some_and(|silence| silence.is_outage) {
            self.settles = Some(after(now, SETTLING));
        }
    }

    /// A call that gives up at `until` spends no more than half its time on a silent store.
    pub(super) fn hurry(&mut self, arrived: Instant, until: Instant) {
        if let Some(Silence { since, starts, .. }) = &mut self.silence {
            let from = arrived.max(*since);
            *starts = after(from, (until - from) / 2).min(*starts);
        }
    }

    /// Notes such a call. Tells whether to charge it at the store, which may only be slow.
    pub(super) fn go_without_lease(&mut self, now: Instant) -> bool {
        let Some(silence) = &mut self.silence else { return true };
        silence.is_outage |= now >= after(silence.since, PATIENCE);
        !silence.is_outage
    }

    pub(super) fn due(&self, units: u64, part: Bucket, now: Instant) -> Instant {
        let (debt, at) = self.debt;
        let excess = debt + (units as f64).min(part.burst) - part.burst;
        if excess > 0.0 { after(at, seconds(excess / part.per_second)).max(now) } else { now }
    }

    /// Charges `units`, or gives them back if negative. What was leased beyond the part is not owed.
    pub(super) fn charge(&mut self, units: f64, part: Bucket, now: Instant) {
        let (debt, at) = self.debt;
        let debt = (debt - (now - at).as_secs_f64() * part.per_second).max(0.0) + units;
        let most = if self.is_on(now) || self.is_settling(now) { f64::MAX } else { part.burst };
        self.debt = (debt.clamp(0.0, most), now);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: Duration = Duration::from_millis(1);

    #[test]
    fn a_busy_replica_begins_an_outage_at_its_even_part() {
        let (start, part) = (Instant::now(), part_of(Bucket { per_second: 80.0, burst: 80.0 }, 8));
        let mut fallback = Fallback::new(start);
        fallback.charge(1000.0, part, start);
        fallback.asked(start);
        let mut sent = 0;
        for now in (500..10_000).map(|millis| start + MS * millis) {
            if fallback.is_on(now) && fallback.due(1, part, now) <= now {
                fallback.charge(1.0, part, now);
                sent += 1;
            }
        }
        assert_eq!(sent, 99);
    }

    #[test]
    fn a_call_in_a_hurry_goes_early_and_is_charged_later() {
        let now = Instant::now();
        let mut fallback = Fallback::new(now);
        fallback.asked(now);
        fallback.hurry(now, now + MS * 100);
        assert_eq!([49, 50].map(|millis| fallback.is_on(now + MS * millis)), [false, true]);
        assert_eq!([50, 500].map(|it| fallback.go_without_lease(now + MS * it)), [true, false]);
        fallback.answered(now + MS * 600);
        assert_eq!([1599, 1600].map(|it| fallback.is_settling(now + MS * it)), [true, false]);
    }
}
