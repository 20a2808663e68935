//! When a token is renewed, and when it expires.

use std::time::{Duration, SystemTime};

use tokio::time::Instant;

use crate::util::time::wall_clock;

/// A token that is due for renewal this soon after it arrives counts as stale on arrival.
pub(crate) const SHORTEST_LIFE: Duration = Duration::from_millis(10);

/// A token's life, on two clocks. The monotonic clock stops while a machine sleeps or a process is
/// frozen, and the wall clock can be set back. So the token's age is the greater of their readings.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Lifetime {
    issued: Instant,
    issued_on_wall: SystemTime,
    renew_after: Duration,
    life: Duration,
}

impl Lifetime {
    /// The token is renewed in the last tenth of its life. A fixed margin would not do: with one of
    /// a minute, every call would renew a token that lives for 30 s.
    pub(crate) fn new(issued: Instant, life: Duration) -> Self {
        Self::remaining(TimeLeft { to_renewal: life - life / 10, to_expiry: life }, issued)
    }

    /// The lifetime of a token whose age is unknown, counted from `now`.
    pub(crate) fn remaining(left: TimeLeft, now: Instant) -> Self {
        let TimeLeft { to_renewal: renew_after, to_expiry: life } = left;
        Self { issued: now, issued_on_wall: wall_clock(), renew_after, life }
    }

    /// Moves both the renewal and the expiry to `left` after `now`.
    pub(crate) fn ending_in(self, left: Duration, now: Instant) -> Self {
        let life = self.age(now).saturating_add(left);
        Self { renew_after: life, life, ..self }
    }

    /// The time until its renewal is due, and until it expires.
    pub(crate) fn left(&self, now: Instant) -> TimeLeft {
        let age = self.age(now);
        TimeLeft {
            to_renewal: self.renew_after.saturating_sub(age),
            to_expiry: self.life.saturating_sub(age),
        }
    }

    fn age(&self, now: Instant) -> Duration {
        let on_wall = wall_clock().duration_since(self.issued_on_wall).unwrap_or_default();
        now.duration_since(self.issued).max(on_wall)
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct TimeLeft {
    pub(crate) to_renewal: Duration,
    pub(crate) to_expiry: Duration,
}

impl TimeLeft {
    pub(crate) const UNLIMITED: Self = Self { to_renewal: Duration::MAX, to_expiry: Duration::MAX };
}
