//! The time limits of a call: its deadlines, and how long it may go without progress.

use std::time::Duration;

use tokio::time::Instant;

use super::{Deadline, DefaultDeadline};
use crate::report::Timeout;
use crate::util::time::{FOREVER, after};

/// The defaults of `connect_timeout` and `read_timeout`.
pub(crate) const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
pub(crate) const READ_TIMEOUT: Duration = Duration::from_secs(10);

/// The default connect timeout doubles up to this.
const MAX_CONNECT_TIMEOUT: Duration = Duration::from_secs(60);

/// In a call without a deadline, the limit on any one wait that has no timeout of its own.
pub(crate) const MAX_LOCAL_WAIT: Duration = Duration::from_secs(5 * 60);

/// The least time that an attempt is taken to need.
pub(crate) const MIN_ATTEMPT_TIME: Duration = Duration::from_millis(20);

/// An upload gets one extra read timeout for each block of this many bytes whose progress cannot be
/// observed. At the default of 10 s, that allows for a link of 50 KiB a second.
const BYTES_PER_READ_TIMEOUT: u64 = 512 * 1024;

/// The most of a streamed upload that the operating system is assumed to buffer (Linux's default).
pub(crate) const SOCKET_BUFFER: u64 = 4 * 1024 * 1024;

/// A timeout that is off is `Duration::MAX`.
#[derive(Debug)]
pub(crate) struct Timeouts {
    pub(crate) connect: Duration,
    pub(crate) is_connect_default: bool,
    pub(crate) read: Duration,
    /// `None` leaves it to the response's media type.
    pub(crate) idle: Option<Duration>,
    /// The earliest of the user's own limits on `send()`. It is never later than `total`.
    pub(crate) hard_deadline: Option<Deadline>,
    pub(crate) default_deadline: Option<DefaultDeadline>,
    /// Applies until the response's body ends.
    pub(crate) total: Option<Deadline>,
}

impl Timeouts {
    pub(crate) const NONE: Self = Self {
        connect: Duration::MAX,
        is_connect_default: false,
        read: Duration::MAX,
        idle: Some(Duration::MAX),
        hard_deadline: None,
        default_deadline: None,
        total: None,
    };

    /// When `send()` must return, as things stand.
    #[inline]
    pub(crate) fn deadline(&self) -> Option<Deadline> {
        let default = self.default_deadline.as_ref().map(DefaultDeadline::get);
        Deadline::earlier(self.hard_deadline, default)
    }

    /// Like [`Self::deadline`], but first moves a default deadline that lies well in the past. No
    /// wait goes past that deadline, so only a delay of ours can have caused this.
    #[inline]
    pub(crate) fn deadline_at(&self, now: Instant) -> Option<Deadline> {
        if let Some(default) = &self.default_deadline
            && default.get().at < now
        {
            default.excuse_delay(default.get().at, now);
        }
        self.deadline()
    }

    /// Puts the default deadline off by a time in which the call was not being polled.
    pub(crate) fn excuse_absence(&self, time: Duration) {
        if let Some(default) = &self.default_deadline {
            default.postpone_to(after(default.get().at, time));
        }
    }

    /// When a wait on our side, as for a token, a limit or a hook, must end if it starts `now`.
    pub(crate) fn wait_limit(&self, now: Instant) -> Deadline {
        let without_deadline = || Deadline::new(now, MAX_LOCAL_WAIT, Timeout::Deadline);
        self.deadline_at(now).unwrap_or_else(without_deadline)
    }

    /// The connect timeout of the attempt with this `index`, from 0. The default is short, to get
    /// past a dead address soon. It doubles, to get through a slow resolver or link all the same.
    #[inline]
    pub(crate) fn connect_for(&self, index: usize) -> Duration {
        match index {
            1.. if self.is_connect_default => {
                self.connect.saturating_mul(1 << index.min(8)).min(MAX_CONNECT_TIMEOUT)
            }
            _ => self.connect,
        }
    }

    /// The soonest that any timeout can end an attempt that starts `now`.
    pub(crate) fn first_alarm(&self, now: Instant) -> Instant {
        let soonest = after(now, self.connect.min(self.read).min(MAX_LOCAL_WAIT));
        self.deadline().map_or(soonest, |deadline| deadline.at.min(soonest))
    }

    /// The longest wait before a retry that still leaves it the time that it needs.
    ///
    /// A retry that starts too near the deadline would only replace the last response with a
    /// timeout. If nothing is known of the time needed, the last attempt's duration is a weak guide.
    pub(crate) fn time_to_wait(
        &self,
        now: Instant,
        needs: Duration,
        last_attempt: Duration,
    ) -> Option<Duration> {
        let reserve = last_attempt.min(Duration::from_millis(100)).max(needs);
        Some(self.deadline_at(now)?.at.duration_since(now).saturating_sub(reserve))
    }

    /// How long an attempt that starts `now` will wait for its response at most. `body` is the
    /// length of the request's body, or `None` for a stream, which may take any time to send.
    pub(crate) fn attempt_limit(&self, now: Instant, body: Option<usize>) -> Option<Duration> {
        let hard = self.hard_deadline.map(|deadline| deadline.at - now);
        let Some(length) = body.map(|length| length as u64) else { return hard };
        let default = (self.default_deadline.as_ref())
            .map(|default| (default.get().at - now).saturating_add(self.time_to_send(length)));
        let silence = Some(self.read_allowance(length)).filter(|&silence| silence < FOREVER);
        [hard, default, silence].into_iter().flatten().min()
    }

    /// The time allowed without progress while `unseen` bytes of the request may be in transit.
    pub(crate) fn read_allowance(&self, unseen: u64) -> Duration {
        self.read.saturating_add(self.time_to_send(unseen))
    }

    /// How long `unseen` bytes may take on a slow link.
    pub(crate) fn time_to_send(&self, unseen: u64) -> Duration {
        let blocks = u32::try_from(unseen / BYTES_PER_READ_TIMEOUT).unwrap_or(u32::MAX);
        self.read_or_default().saturating_mul(blocks)
    }

    /// The read timeout, or its default if it is off. Some limits follow it but must always hold.
    pub(crate) fn read_or_default(&self) -> Duration {
        if self.read < FOREVER { self.read } else { READ_TIMEOUT }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: fn(u64) -> Duration = Duration::from_millis;

    #[test]
    fn an_upload_extends_the_read_timeout_in_proportion() {
        let timeouts = Timeouts { read: MS(1000), ..Timeouts::NONE };
        let allowance = |bytes| timeouts.read_allowance(bytes).as_secs();
        assert_eq!([0, 1000, 1 << 20, SOCKET_BUFFER].map(allowance), [1, 1, 3, 9]);
    }

    #[test]
    fn the_default_connect_timeout_doubles_up_to_a_minute() {
        let timeouts = Timeouts { connect: MS(3000), is_connect_default: true, ..Timeouts::NONE };
        let limits = [0, 1, 2, 5, usize::MAX].map(|index| timeouts.connect_for(index).as_secs());
        assert_eq!(limits, [3, 6, 12, 60, 60]);
    }

    #[test]
    fn a_wait_leaves_time_for_the_retry() {
        let now = Instant::now();
        let hard_deadline = Some(Deadline::new(now, MS(1000), Timeout::Deadline));
        let timeouts = Timeouts { hard_deadline, ..Timeouts::NONE };
        let waits = [0, 50, 900].map(|last| timeouts.time_to_wait(now, MIN_ATTEMPT_TIME, MS(last)));
        assert_eq!(waits, [980, 950, 900].map(|wait| Some(MS(wait))));
        assert_eq!(timeouts.time_to_wait(now, MS(300), MS(50)), Some(MS(700)));
        assert_eq!(Timeouts::NONE.wait_limit(now).at - now, Duration::from_secs(300));
    }
}
