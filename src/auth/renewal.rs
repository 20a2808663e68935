//! When a token is renewed, and the backoff between refreshes that do not help.

use std::time::Duration;

use tokio::time::Instant;

use crate::util::time::after;

const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Lifetime {
    pub(crate) renew_at: Instant,
    pub(crate) expires_at: Instant,
}

impl Lifetime {
    /// The margin is a tenth of the lifetime. A fixed minute would renew a 30 s token on every
    /// call.
    pub(crate) fn new(issued: Instant, life: Duration) -> Self {
        Self { renew_at: after(issued, life - life / 10), expires_at: after(issued, life) }
    }
}

/// A pause that doubles with each consecutive failure.
#[derive(Debug, Default)]
pub(crate) struct RefreshBackoff {
    failures_in_a_row: u32,
    pub(crate) until: Option<Instant>,
}

impl RefreshBackoff {
    pub(crate) fn extend(&mut self, now: Instant) -> Instant {
        let pause = FIRST_PAUSE.saturating_mul(2_u32.saturating_pow(self.failures_in_a_row));
        self.failures_in_a_row = self.failures_in_a_row.saturating_add(1);
        *self.until.insert(after(now, pause.min(LONGEST_PAUSE)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_is_renewed_in_the_last_tenth_of_its_life() {
        let now = Instant::now();
        let life = Lifetime::new(now, Duration::from_secs(30));
        assert_eq!([life.renew_at, life.expires_at].map(|at| (at - now).as_secs()), [27, 30]);
    }

    #[test]
    fn pauses_double_up_to_a_limit() {
        let (now, mut spacing) = (Instant::now(), RefreshBackoff::default());
        let pauses = [(); 40].map(|()| (spacing.extend(now) - now).as_millis());
        assert_eq!([pauses[0], pauses[1], pauses[2], pauses[39]], [500, 1000, 2000, 30_000]);
    }
}
