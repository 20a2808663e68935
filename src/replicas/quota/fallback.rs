//! A replica's own part of a shared limit, for when the store is silent.
//!
//! The part is a token bucket of its own. It counts every call, leased or not, so a replica that
//! was busy begins an outage without a burst.

use std::mem;
use std::time::Duration;

use tokio::time::Instant;

use crate::replicas::valkey::quota::{BucketRate, HORIZON};
use crate::util::time::{after, seconds};

/// Even a store that has failed at once is waited for this long, since the leases that it has given
/// must run out first.
const WAIT_FOR_STORE: Duration = HORIZON.saturating_mul(2);
/// After an outage a replica keeps to its part for this long, since others may still be on theirs.
const SETTLING: Duration = Duration::from_secs(1);
/// A failure is forgotten after this long, and the next call waits for the store again.
const FAILURE_MEMORY: Duration = Duration::from_secs(1);
/// The burst makes up for this much lateness of timers.
const CATCH_UP: Duration = Duration::from_millis(5);

pub(crate) fn part_of(all: BucketRate, replicas: u32) -> BucketRate {
    let per_second = all.per_second / f64::from(replicas);
    let burst = (all.burst / f64::from(replicas)).max(1.0) + per_second * CATCH_UP.as_secs_f64();
    BucketRate { per_second, burst }
}

#[derive(Debug)]
pub(crate) struct Fallback {
    /// The units that the replica owes, and the time of that count.
    debt: (f64, Instant),
    silence: Option<Silence>,
    /// Since the store's last answer, calls have gone that it will never count.
    is_outage: bool,
    settling_until: Option<Instant>,
}

/// The time between a request to the store and the store's next answer.
#[derive(Clone, Copy, Debug)]
struct Silence {
    since: Instant,
    /// From then on, calls go without a lease.
    starts: Instant,
    /// Once the request has failed, the silence ends at this time, unless the store is asked again.
    ends: Option<Instant>,
}

impl Fallback {
    pub(crate) fn new(now: Instant) -> Self {
        Self { debt: (0.0, now), silence: None, is_outage: false, settling_until: None }
    }

    fn silence(&self, now: Instant) -> Option<Silence> {
        self.silence.filter(|silence| silence.ends.is_none_or(|ends| now < ends))
    }

    pub(crate) fn starts(&self, now: Instant) -> Option<Instant> {
        Some(self.silence(now)?.starts)
    }

    pub(crate) fn is_on(&self, now: Instant) -> bool {
        self.starts(now).is_some_and(|starts| starts <= now)
    }

    /// The time until which the replica keeps to its part, although the store has answered.
    pub(crate) fn settling_until(&self, now: Instant) -> Option<Instant> {
        self.settling_until.filter(|&end| now < end)
    }

    /// What the replica owes for calls that the store has not counted.
    pub(crate) fn uncounted_debt(&self, part: BucketRate, now: Instant) -> f64 {
        if self.is_outage { self.debt(part, now) } else { 0.0 }
    }

    /// Records a request to the store. If it begins a silence, that silence counts from `since`.
    pub(crate) fn asked(&mut self, since: Instant, now: Instant) {
        let new = Silence { since, starts: after(since, WAIT_FOR_STORE), ends: None };
        self.silence = Some(Silence { ends: None, ..self.silence(now).unwrap_or(new) });
    }

    pub(crate) fn failed(&mut self, now: Instant) {
        if let Some(silence) = &mut self.silence {
            silence.ends = Some(after(now, FAILURE_MEMORY));
        }
    }

    pub(crate) fn answered(&mut self, now: Instant) {
        self.silence = None;
        if mem::take(&mut self.is_outage) {
            self.settling_until = Some(after(now, SETTLING));
        }
    }

    /// Starts the fallback early enough that a call waits for a silent store only for half of the
    /// time that it has. The call gives up at `until`.
    pub(crate) fn hurry(&mut self, arrived: Instant, until: Instant) {
        if let Some(Silence { since, starts, .. }) = &mut self.silence {
            let from = arrived.max(*since);
            *starts = after(from, (until - from) / 2).min(*starts);
        }
    }

    /// Records a call that goes without a lease. Tells whether to charge it at the store later,
    /// which is right if the store is only slow.
    pub(crate) fn go_without_lease(&mut self, now: Instant) -> bool {
        self.is_outage |=
            self.silence(now).is_some_and(|silence| now >= after(silence.since, WAIT_FOR_STORE));
        !self.is_outage
    }

    pub(crate) fn due(&self, units: u64, part: BucketRate, now: Instant) -> Instant {
        let (debt, at) = self.debt;
        let excess = debt + (units as f64).min(part.burst) - part.burst;
        if excess > 0.0 { after(at, seconds(excess / part.per_second)).max(now) } else { now }
    }

    /// Charges `units`, or gives them back if negative. While the store gives leases, a replica may
    /// rightly use more than its part, so the debt then stops at the burst.
    pub(crate) fn charge(&mut self, units: f64, part: BucketRate, now: Instant) {
        let is_binding = self.is_on(now) || self.settling_until(now).is_some();
        let most = if is_binding { f64::MAX } else { part.burst };
        self.debt = ((self.debt(part, now) + units).clamp(0.0, most), now);
    }

    fn debt(&self, part: BucketRate, now: Instant) -> f64 {
        let (debt, at) = self.debt;
        (debt - (now - at).as_secs_f64() * part.per_second).max(0.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: Duration = Duration::from_millis(1);

    #[test]
    fn a_busy_replica_begins_an_outage_at_its_even_part() {
        let start = Instant::now();
        let part = part_of(BucketRate { per_second: 80.0, burst: 80.0 }, 8);
        let mut fallback = Fallback::new(start);
        fallback.charge(1000.0, part, start);
        fallback.asked(start, start);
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
        fallback.asked(now, now);
        fallback.hurry(now, now + MS * 100);
        assert_eq!([49, 50].map(|millis| fallback.is_on(now + MS * millis)), [false, true]);
        assert!(fallback.go_without_lease(now + MS * 50));
        assert!(!fallback.go_without_lease(now + MS * 500));
        fallback.answered(now + MS * 600);
        assert_eq!(fallback.settling_until(now + MS * 600), Some(now + MS * 1600));
    }

    #[test]
    fn an_old_failure_lets_no_call_go_without_a_lease() {
        let now = Instant::now();
        let mut fallback = Fallback::new(now);
        fallback.asked(now, now);
        fallback.failed(now);
        assert_eq!([999, 1000].map(|millis| fallback.is_on(now + MS * millis)), [true, false]);
        let later = now + MS * 60_000;
        fallback.asked(later, later);
        assert_eq!(fallback.starts(later), Some(later + WAIT_FOR_STORE));
    }

    #[test]
    fn a_part_has_its_share_of_the_burst_and_a_little_for_late_timers() {
        let part = |burst| part_of(BucketRate { per_second: 8000.0, burst }, 8);
        assert_eq!(part(80.0), BucketRate { per_second: 1000.0, burst: 15.0 });
        assert_eq!(part(1.0).burst, 6.0);
    }

    #[test]
    fn what_a_replica_sends_in_an_outage_and_just_after_is_owed_in_full() {
        let part = BucketRate { per_second: 10.0, burst: 1.0 };
        let start = Instant::now();
        let now = start + WAIT_FOR_STORE;
        let mut fallback = Fallback::new(start);
        fallback.asked(start, start);
        fallback.charge(20.0, part, now);
        assert_eq!(fallback.uncounted_debt(part, now), 0.0);
        fallback.go_without_lease(now);
        assert_eq!(fallback.uncounted_debt(part, now), 20.0);

        fallback.answered(now);
        fallback.charge(10.0, part, now);
        assert_eq!(fallback.due(1, part, now), now + MS * 3000);
        assert_eq!(fallback.settling_until(now + SETTLING), None);
    }

    #[test]
    fn a_silence_goes_on_while_the_store_is_asked_again() {
        let now = Instant::now();
        let mut fallback = Fallback::new(now);
        fallback.asked(now, now);
        fallback.failed(now);
        fallback.asked(now + MS * 900, now + MS * 900);
        assert_eq!(fallback.starts(now + MS * 5000), Some(now + WAIT_FOR_STORE));
    }
}
