//! The two kinds of deadline. One that the user has set is fixed. The default one moves, since it
//! must not end a call for our own delay, nor an upload that keeps going.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::Instant;

use super::grace::Grace;
use crate::report::Timeout;
use crate::util::time::after;

/// A moment at which a call fails, and the setting that chose it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Deadline {
    pub(crate) at: Instant,
    pub(crate) timeout: Timeout,
}

impl Deadline {
    pub(crate) fn new(start: Instant, limit: Duration, setting: fn(Duration) -> Timeout) -> Self {
        Self { at: after(start, limit), timeout: setting(limit) }
    }

    /// The one that comes first, or `a` if they are at the same time.
    pub(crate) fn earlier(a: Option<Self>, b: Option<Self>) -> Option<Self> {
        match (a, b) {
            (Some(a), Some(b)) => Some(if b.at < a.at { b } else { a }),
            _ => a.or(b),
        }
    }
}

#[derive(Debug)]
pub(crate) struct DefaultDeadline {
    /// Where it was at the call's start.
    pub(crate) first: Instant,
    pub(crate) limit: Duration,
    /// How far it has moved from `first`, in nanoseconds.
    moved: AtomicU64,
    grace: Grace,
}

impl DefaultDeadline {
    #[inline]
    pub(crate) fn new(start: Instant, limit: Duration) -> Self {
        Self { first: after(start, limit), limit, moved: 0.into(), grace: Grace::default() }
    }

    #[inline]
    pub(crate) fn get(&self) -> Deadline {
        let at = match self.moved.load(Relaxed) {
            0 => self.first,
            nanos => after(self.first, Duration::from_nanos(nanos)),
        };
        Deadline { at, timeout: Timeout::Deadline(self.limit) }
    }

    pub(crate) fn postpone_to(&self, time: Instant) {
        let nanos = time.duration_since(self.first).as_nanos();
        self.moved.fetch_max(nanos.try_into().unwrap_or(u64::MAX), Relaxed);
    }

    /// Postpones the deadline if the call has woken well after it was due.
    #[cold]
    pub(crate) fn excuse_delay(&self, due: Instant, now: Instant) {
        if let Some(more) = self.grace.extend(now - due, self.limit) {
            self.postpone_to(after(self.get().at, (now - due).saturating_add(more)));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: fn(u64) -> Duration = Duration::from_millis;

    #[test]
    fn the_earliest_deadline_counts_and_names_its_setting() {
        let now = Instant::now();
        let own = Deadline::new(now, MS(9), Timeout::Deadline);
        let scope = Deadline::new(now, MS(5), Timeout::Scope);
        let earliest = Deadline::earlier(Deadline::earlier(None, Some(own)), Some(scope));
        assert_eq!(earliest.map(|deadline| deadline.timeout), Some(Timeout::Scope(MS(5))));
    }
}
