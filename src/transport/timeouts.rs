//! The time limits of a call: its deadlines, and how long it may go without progress.

use std::time::Duration;

use tokio::time::Instant;

use crate::report::Timeout;
use crate::util::time::after;

/// In a call without a deadline, the limit on any one wait that has no timeout of its own.
const MAX_LOCAL_WAIT: Duration = Duration::from_secs(5 * 60);

/// The least time that an attempt is taken to need.
pub(crate) const MIN_ATTEMPT_TIME: Duration = Duration::from_millis(20);

/// An upload gets one extra read timeout for each block of this many bytes whose progress cannot be
/// observed. At the default of 10 s, that allows for a link of 50 KiB a second.
const BYTES_PER_READ_TIMEOUT: u64 = 512 * 1024;

/// The most of a streamed upload that the operating system is assumed to buffer (Linux's default).
pub(crate) const SOCKET_BUFFER: u64 = 4 * 1024 * 1024;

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

#[derive(Clone, Copy, Debug)]
pub(crate) struct Timeouts {
    pub(crate) connect: Duration,
    pub(crate) read: Duration,
    /// Applies until `send()` returns. It is never later than `total`.
    pub(crate) deadline: Option<Deadline>,
    /// Applies until the response's body ends.
    pub(crate) total: Option<Deadline>,
}

impl Timeouts {
    /// When a local wait that starts `now` must end.
    pub(crate) fn wait_limit(&self, now: Instant) -> Deadline {
        self.deadline.unwrap_or_else(|| Deadline::new(now, MAX_LOCAL_WAIT, Timeout::Deadline))
    }

    /// The soonest that any timeout can end an attempt that starts `now`.
    pub(crate) fn first_alarm(&self, now: Instant) -> Instant {
        let soonest = after(now, self.connect.min(self.read));
        self.deadline.map_or(soonest, |deadline| deadline.at.min(soonest))
    }

    /// Combines the deadline with the current `phase`'s own limit. Returns when to check the
    /// attempt again, or the timeout that has expired.
    pub(crate) fn alarm(
        &self,
        phase: Result<Instant, Timeout>,
        now: Instant,
    ) -> Result<Instant, Timeout> {
        match self.deadline {
            Some(deadline) if now >= deadline.at => Err(deadline.timeout),
            Some(deadline) => Ok(phase?.min(deadline.at)),
            None => phase,
        }
    }

    /// The longest wait before a retry that `needs` this long, after an attempt that took
    /// `last_attempt`.
    ///
    /// A retry that starts too near the deadline would only replace the last response with a
    /// timeout. If nothing is known of the time needed, the last attempt is a weak guide.
    pub(crate) fn time_to_wait(
        &self,
        now: Instant,
        needs: Duration,
        last_attempt: Duration,
    ) -> Option<Duration> {
        let reserve = last_attempt.min(Duration::from_millis(100)).max(needs);
        Some(self.deadline?.at.duration_since(now).saturating_sub(reserve))
    }

    /// How long an attempt that starts `now` will wait for its response at most. `body` is the
    /// length of the request's body, or `None` for a stream, which may take any time to send.
    pub(crate) fn attempt_limit(&self, now: Instant, body: Option<usize>) -> Option<Duration> {
        let silence = body.map(|length| self.read_allowance(length as u64));
        let time_left = self.deadline.map(|deadline| deadline.at.duration_since(now));
        time_left.into_iter().chain(silence).min()
    }

    /// The time allowed without progress while `unseen` bytes of the request may be in transit.
    pub(crate) fn read_allowance(&self, unseen: u64) -> Duration {
        let extra = u32::try_from(unseen / BYTES_PER_READ_TIMEOUT).unwrap_or(u32::MAX);
        self.read.saturating_mul(extra.saturating_add(1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: fn(u64) -> Duration = Duration::from_millis;
    const OPEN_ENDED: Timeouts = Timeouts {
        connect: Duration::MAX,
        read: Duration::from_secs(1),
        deadline: None,
        total: None,
    };

    #[test]
    fn an_upload_extends_the_read_timeout_in_proportion() {
        let allowance = |bytes| OPEN_ENDED.read_allowance(bytes).as_secs();
        assert_eq!([0, 1000, 1 << 20, SOCKET_BUFFER].map(allowance), [1, 1, 3, 9]);
    }

    #[test]
    fn the_earliest_deadline_counts_and_names_its_setting() {
        let now = Instant::now();
        let (own, scope) = (
            Deadline::new(now, MS(9), Timeout::Deadline),
            Deadline::new(now, MS(5), Timeout::Scope),
        );
        let earliest = Deadline::earlier(Deadline::earlier(None, Some(own)), Some(scope));
        assert_eq!(earliest.map(|deadline| deadline.timeout), Some(Timeout::Scope(MS(5))));
    }

    #[test]
    fn a_wait_leaves_time_for_the_retry() {
        let now = Instant::now();
        let deadline = Some(Deadline::new(now, MS(1000), Timeout::Deadline));
        let timeouts = Timeouts { deadline, ..OPEN_ENDED };
        let waits = [0, 50, 900].map(|last| timeouts.time_to_wait(now, MIN_ATTEMPT_TIME, MS(last)));
        assert_eq!(waits, [980, 950, 900].map(|wait| Some(MS(wait))));
        assert_eq!(timeouts.time_to_wait(now, MS(300), MS(50)), Some(MS(700)));
        assert_eq!(OPEN_ENDED.wait_limit(now).at - now, Duration::from_secs(300));
    }
}
