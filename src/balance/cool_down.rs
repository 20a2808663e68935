//! How long a partition avoids an endpoint that has throttled it.
//!
//! A 429 may be about one tenant's quota at one endpoint. So it is kept for that pair, and not in
//! the endpoint's health or the API's limits. A cool-down holds no call back: if every endpoint has
//! one, calls go to the endpoint whose cool-down ends first.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::Instant;

use crate::state::{Retain, Table};
use crate::util::sync::Lock;
use crate::util::time::after;

/// The least lengths of the cool-downs in a row. They grow whatever the server asks for, since one
/// that says "in a second" for an hour would otherwise cost an attempt each second.
const LENGTHS: [Duration; 4] = [
    Duration::from_secs(1),
    Duration::from_secs(3),
    Duration::from_secs(9),
    Duration::from_secs(30),
];

/// One endpoint's cool-downs, by partition.
#[derive(Default)]
pub(crate) struct CoolDowns {
    /// While this is false, calls do not look in the table.
    is_used: AtomicBool,
    table: Table<Lock<CoolDown>>,
}

impl CoolDowns {
    #[inline]
    pub(crate) fn get(&self, key: Option<&str>) -> Option<Arc<Lock<CoolDown>>> {
        self.is_used.load(Relaxed).then(|| self.table.get(key))?
    }

    pub(crate) fn get_or_insert(
        &self,
        key: Option<&str>,
        capacity: usize,
        now: Instant,
    ) -> Arc<Lock<CoolDown>> {
        self.is_used.store(true, Relaxed);
        let new = || CoolDown { in_a_row: 0, since: now, until: now, trial_until: now };
        self.table.get_or_insert(key, capacity, now, || Lock::new(new()))
    }
}

/// A full table may forget a cool-down, which costs one 429.
impl Retain for Lock<CoolDown> {}

pub(crate) struct CoolDown {
    /// The cool-downs since the last attempt that passed.
    in_a_row: usize,
    since: Instant,
    until: Instant,
    /// Other calls keep away until then, while the first attempt after a cool-down is under way.
    trial_until: Instant,
}

impl CoolDown {
    pub(crate) fn left(&self, now: Instant) -> Duration {
        self.until.max(self.trial_until) - now
    }

    pub(crate) fn sending(&mut self, now: Instant) {
        if self.in_a_row > 0 && now >= self.until {
            self.trial_until = now + LENGTHS[0];
        }
    }

    /// Records a 429. `sent` is when its attempt left, and `asked` is the wait that it names.
    pub(crate) fn throttled(&mut self, sent: Instant, asked: Duration, now: Instant) {
        // Attempts that were in flight together count once.
        if self.in_a_row == 0 || sent >= self.until {
            self.extend(LENGTHS[self.in_a_row.min(LENGTHS.len() - 1)], now);
            self.in_a_row = self.in_a_row.saturating_add(1);
        }
        self.extend(asked, now);
    }

    /// Records a success. It ends a cool-down that began before its attempt was sent.
    pub(crate) fn passed(&mut self, sent: Instant) {
        if sent > self.since {
            *self = Self { in_a_row: 0, since: self.since, until: sent, trial_until: sent };
        }
    }

    pub(crate) fn extend(&mut self, length: Duration, now: Instant) {
        self.since = now;
        self.until = self.until.max(after(now, length));
    }
}
