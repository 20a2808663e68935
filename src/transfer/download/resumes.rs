//! When a download stops trying.
//!
//! A resume is fruitless until it brings a byte. A new start always brings bytes, so it is
//! fruitless until it gets further than any start before it. Otherwise a server that cuts every
//! response at the same place would be asked for ever. A move to an endpoint that has not failed is
//! free, so that one good mirror is enough however many are bad.

use std::time::Duration;

use crate::balance::MAX_ENDPOINTS;
use crate::retry::{Backoff, MAX_RETRY_AFTER};

#[derive(Default)]
pub(crate) struct Resumes {
    backoff: Backoff,
    max_fruitless: u32,
    fruitless: u32,
    /// How many of `fruitless` are new starts. Only passing `furthest` clears those.
    fruitless_starts: u32,
    /// The highest offset that any start has reached.
    furthest: u64,
    moves: usize,
    pub(crate) count: u32,
    pub(crate) restarts: u32,
}

impl Resumes {
    pub(crate) fn new(backoff: Backoff, max_fruitless: u32) -> Self {
        Self { backoff, max_fruitless, ..Self::default() }
    }

    /// Counts one more request and returns the wait before it, if one is allowed. `asked` is the
    /// server's `Retry-After`, or zero.
    pub(crate) fn next(&mut self, asked: Duration, jitter: f64) -> Option<Duration> {
        if self.fruitless >= self.max_fruitless || asked > MAX_RETRY_AFTER {
            return None;
        }
        let wait = self.backoff.wait_after(self.fruitless, asked, Duration::ZERO, jitter).whole();
        self.fruitless += 1;
        self.count = self.count.saturating_add(1);
        Some(wait)
    }

    /// Counts a request that is free, since it goes to another endpoint. False if none is left.
    pub(crate) fn take_move(&mut self) -> bool {
        let is_allowed = self.max_fruitless > 0 && self.moves < MAX_ENDPOINTS;
        if is_allowed {
            self.moves += 1;
            self.count = self.count.saturating_add(1);
        }
        is_allowed
    }

    /// Notes that the latest request is a new start.
    pub(crate) fn started_over(&mut self) {
        self.restarts = self.restarts.saturating_add(1);
        // The first request is not in `fruitless`, so it is left out even if it discards a saved part.
        self.fruitless_starts = self.fruitless.min(self.fruitless_starts.saturating_add(1));
    }

    /// Notes new bytes, which end at `offset`.
    pub(crate) fn advanced_to(&mut self, offset: u64) {
        if offset > self.furthest {
            self.furthest = offset;
            self.fruitless_starts = 0;
        }
        self.fruitless = self.fruitless_starts;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECS: fn(u64) -> Duration = Duration::from_secs;

    fn resumes() -> Resumes {
        Resumes::new(Backoff::schedule([1, 2, 3].map(SECS)), 3)
    }

    #[test]
    fn waits_grow_until_a_resume_brings_a_byte() {
        let mut resumes = resumes();
        let waits = [(); 4].map(|()| resumes.next(Duration::ZERO, 0.0));
        assert_eq!(waits, [Some(SECS(1)), Some(SECS(2)), Some(SECS(3)), None]);
        resumes.advanced_to(1);
        let waits = [61, 60].map(|asked| resumes.next(SECS(asked), 0.0));
        assert_eq!(waits, [None, Some(SECS(60))]);
    }

    #[test]
    fn a_new_start_is_fruitless_until_it_gets_further_than_any_before() {
        for (offsets, may_go_on) in [([100, 99, 100], false), ([100, 99, 101], true)] {
            let mut resumes = resumes();
            resumes.advanced_to(100);
            for offset in offsets {
                resumes.next(Duration::ZERO, 0.0).unwrap();
                resumes.started_over();
                resumes.advanced_to(offset);
            }
            assert_eq!(resumes.next(Duration::ZERO, 0.0).is_some(), may_go_on);
        }
    }
}
