//! The defaults that follow from other settings, so that none of them cuts short what the user set.

use std::time::Duration;

use super::{Layer, Settings};

pub(crate) const DEADLINE: Duration = Duration::from_secs(30);

/// Which settings the user has set, at any level. Those that are left at their default behave
/// differently.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Given {
    pub(crate) connect_timeout: bool,
    pub(crate) read_timeout: bool,
    pub(crate) idle_timeout: bool,
    pub(crate) deadline: bool,
    pub(crate) backoff: bool,
    max_attempts: bool,
    max_retry_after: bool,
}

impl Settings {
    /// Works out the dependent defaults again, now that `layer` has been applied.
    pub(super) fn derive_times(mut self, layer: &Layer) -> Self {
        let given = &mut self.given;
        given.connect_timeout |= layer.connect_timeout.is_some();
        given.read_timeout |= layer.read_timeout.is_some();
        given.idle_timeout |= layer.idle_timeout.is_some();
        given.deadline |= layer.deadline.is_some();
        given.backoff |= layer.backoff.is_some();
        given.max_attempts |= layer.max_attempts.is_some();
        given.max_retry_after |= layer.max_retry_after.is_some();
        let given = *given;
        if !given.read_timeout {
            self.read_timeout = self.default_read_timeout.or(self.read_timeout);
        }
        if !given.idle_timeout {
            self.idle_timeout = self.read_timeout;
        }
        if !given.deadline && layer.affects_deadline() {
            self.deadline = Some(self.time_needed().max(DEADLINE));
        }
        self
    }

    /// A schedule of waits implies a number of attempts, which counts unless one is given.
    pub(crate) fn attempts(&self) -> u32 {
        self.backoff.attempts().filter(|_| !self.given.max_attempts).unwrap_or(self.max_attempts)
    }

    /// The time that a call needs to use all its timeouts and waits. A timeout that the user set
    /// counts for each attempt, and a default one counts once. But if the user set the number of
    /// attempts, the default read timeout counts for each too.
    fn time_needed(&self) -> Duration {
        let (given, attempts) = (self.given, self.attempts());
        let has_attempts = given.max_attempts || self.backoff.attempts().is_some();
        let connects = if given.connect_timeout { attempts } else { 1 };
        let reads = if given.read_timeout || has_attempts { attempts } else { 1 };
        let asked = if given.max_retry_after { self.max_retry_after } else { Duration::ZERO };
        let parts = [
            self.connect_timeout.saturating_mul(connects),
            self.read_timeout.unwrap_or_default().saturating_mul(reads),
            self.max_queue_wait.unwrap_or_default().saturating_mul(attempts),
            // A call may wait for its first token, and for another after a 401.
            self.refresh_timeout.unwrap_or_default().saturating_mul(2),
            self.backoff.longest_waits(0..attempts.saturating_sub(1), asked),
        ];
        let needed = parts.into_iter().fold(Duration::ZERO, Duration::saturating_add);
        needed.max(self.total_timeout.unwrap_or_default())
    }
}

impl Layer {
    /// Whether the layer can change the default deadline. If not, a call need not work it out
    /// again.
    fn affects_deadline(&self) -> bool {
        self.connect_timeout.is_some()
            || self.read_timeout.is_some()
            || self.total_timeout.is_some()
            || self.max_attempts.is_some()
            || self.backoff.is_some()
            || self.max_retry_after.is_some()
            || self.max_queue_wait.is_some()
            || self.refresh_timeout.is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Backoff, CallOptions};

    const SECS: fn(u64) -> Duration = Duration::from_secs;

    #[test]
    fn the_default_deadline_leaves_room_for_what_is_set() {
        let new = CallOptions::new;
        for (mut options, seconds) in [
            (new(), 30),
            (new().read_timeout(SECS(5)).connect_timeout(SECS(1)), 30),
            (new().no_read_timeout(), 30),
            (new().backoff(Backoff::exponential(SECS(1), SECS(2))), 30),
            (new().read_timeout(SECS(120)), 3 + 360 + 1),
            (new().read_timeout(SECS(120)).max_attempts(1), 3 + 120),
            (new().connect_timeout(SECS(20)), 60 + 10 + 1),
            (new().max_attempts(10), 3 + 100 + 52),
            (new().max_attempts(1000).no_read_timeout(), 3 + 12 + 9940),
            (new().backoff(Backoff::schedule([SECS(40)])), 3 + 20 + 50),
            (new().max_queue_wait(SECS(100)), 3 + 10 + 300 + 1),
            (new().total_timeout(SECS(500)), 500),
            (new().read_timeout(SECS(120)).deadline(SECS(7)), 7),
        ] {
            let deadline = Settings::default().with(options.layer()).deadline.unwrap();
            assert_eq!(deadline.as_secs(), seconds, "{options:?}");
        }
    }
}
