//! When a token is renewed, and the backoff between refreshes that do not help.

use std::time::{Duration, SystemTime};

use tokio::time::Instant;

use crate::util::time::{after, wall_clock};

const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// A token's life, on two clocks. The monotonic clock stops while a machine sleeps or a process is
/// frozen, and the wall clock can be set back. So the token's age is the greater of their readings.
#[derive(Clone, Copy, Debug)]
pub(super) struct Lifetime {
    issued: Instant,
    issued_on_wall: SystemTime,
    renew_after: Duration,
    life: Duration,
}

impl Lifetime {
    /// The margin is a tenth of the lifetime. A fixed minute would renew a 30 s token on every
    /// call.
    pub(super) fn new(issued: Instant, life: Duration) -> Self {
        Self { issued, issued_on_wall: wall_clock(), renew_after: life - life / 10, life }
    }

    /// For a token that another replica has fetched, and that has these times `left`.
    #[cfg(feature = "valkey")]
    pub(super) fn remaining(left: TimeLeft, now: Instant) -> Self {
        Self { renew_after: left.to_renewal, ..Self::new(now, left.to_expiry) }
    }

    /// The same start, with no margin for an early renewal, and `left` more to live from `now`.
    pub(super) fn ending_in(self, left: Duration, now: Instant) -> Self {
        let life = self.age(now).saturating_add(left);
        Self { renew_after: life, life, ..self }
    }

    /// The time until its renewal is due, and until it expires.
    #[inline]
    pub(super) fn left(&self, now: Instant) -> TimeLeft {
        let age = self.age(now);
        TimeLeft {
            to_renewal: self.renew_after.saturating_sub(age),
            to_expiry: self.life.saturating_sub(age),
        }
    }

    #[inline]
    fn age(&self, now: Instant) -> Duration {
        let on_wall = wall_clock().duration_since(self.issued_on_wall).unwrap_or_default();
        now.duration_since(self.issued).max(on_wall)
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct TimeLeft {
    pub(super) to_renewal: Duration,
    pub(super) to_expiry: Duration,
}

impl TimeLeft {
    pub(super) const UNLIMITED: Self = Self { to_renewal: Duration::MAX, to_expiry: Duration::MAX };
}

/// A pause that doubles with each consecutive failure.
#[derive(Debug, Default)]
pub(super) struct RefreshBackoff {
    failures_in_a_row: u32,
    pub(super) until: Option<Instant>,
}

impl RefreshBackoff {
    /// Starts the next pause, of `at_least` this length, and gives its length.
    pub(super) fn extend(&mut self, at_least: Duration, now: Instant) -> Duration {
        let pause = FIRST_PAUSE.saturating_mul(2_u32.saturating_pow(self.failures_in_a_row));
        let pause = pause.min(LONGEST_PAUSE).max(at_least);
        self.failures_in_a_row = self.failures_in_a_row.saturating_add(1);
        self.until = Some(after(now, pause));
        pause
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECS: fn(u64) -> Duration = Duration::from_secs;

    #[tokio::test(start_paused = true)]
    async fn a_token_is_renewed_in_the_last_tenth_of_its_life() {
        let now = Instant::now();
        let left = Lifetime::new(now, SECS(30)).left(now);
        assert_eq!([left.to_renewal, left.to_expiry], [27, 30].map(SECS));
    }

    #[test]
    fn pauses_double_up_to_a_limit() {
        let (now, mut spacing) = (Instant::now(), RefreshBackoff::default());
        let pauses = [(); 40].map(|()| spacing.extend(Duration::ZERO, now).as_millis());
        assert_eq!([pauses[0], pauses[1], pauses[2], pauses[39]], [500, 1000, 2000, 30_000]);
    }
}
