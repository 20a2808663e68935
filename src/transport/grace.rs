//! More time after a timer that fired late.
//!
//! A timer is late if the process was frozen, the runtime is busy, or nobody polled the future. The
//! answer may then be waiting in the socket, and it takes a few polls of other tasks to get it out.
//! So a late timer is set again, and only one that fires on time shows that the server is silent.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::util::time::millis;

/// tokio rounds a timer up to whole milliseconds, and the system adds a little.
const ON_TIME: Duration = Duration::from_millis(5);

/// A handshake needs several polls, and each may be as late as the timer was.
const POLLS: u32 = 10;

/// The extra time that one timeout has been given, in milliseconds.
#[derive(Debug, Default)]
pub(crate) struct Grace(AtomicU32);

impl Grace {
    /// How much longer to wait after a timer has fired late. `None` if the timeout must count now.
    ///
    /// All extensions together are shorter than the timeout's own `limit`. Each gets at most half of
    /// what is left, so that a runtime that stays busy gets many of them.
    pub(crate) fn extend(&self, late: Duration, limit: Duration) -> Option<Duration> {
        let given = self.0.load(Relaxed);
        let left = u32::try_from(millis(limit)).unwrap_or(u32::MAX).saturating_sub(given);
        let more = u32::try_from(millis(late)).unwrap_or(u32::MAX).saturating_mul(POLLS);
        let more = more.min(left / 2);
        (late > ON_TIME && more > 0).then(|| {
            self.0.store(given + more, Relaxed);
            Duration::from_millis(more.into())
        })
    }
}

#[cfg(test)]
mod tests {
    use std::iter;

    use super::*;

    const MS: fn(u64) -> Duration = Duration::from_millis;

    #[test]
    fn the_grace_grows_with_the_delay_up_to_half_the_timeout() {
        let first = |late| Grace::default().extend(MS(late), MS(3000));
        assert_eq!([0, 5, 20, 9000].map(first), [None, None, Some(MS(200)), Some(MS(1500))]);
    }

    #[test]
    fn all_extensions_together_are_shorter_than_the_timeout() {
        let grace = Grace::default();
        let extensions = Vec::from_iter(iter::from_fn(|| grace.extend(Duration::MAX, MS(3000))));
        assert_eq!((extensions.len(), extensions.iter().sum()), (12, MS(2999)));
    }
}
