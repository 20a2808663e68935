//! What a call learns from the time that earlier attempts took: how late it may still send, and
//! whether a timeout is the server's fault.

use std::time::Duration;

use tokio::time::Instant;

use super::gates::Gates;
use crate::config::defaults;
use crate::report::ErrorKind;
use crate::state::Latency;
use crate::transport::{Deadline, MIN_ATTEMPT_TIME};

/// If its caller cuts an attempt sooner than this, the server is never blamed.
const MIN_TIME_TO_BLAME: Duration = Duration::from_secs(1);

impl Gates<'_> {
    /// The time that an attempt must have left, if its call has had to wait. Sent any later, it
    /// would likely be cut off, and nobody would know whether it had acted.
    pub(super) fn time_to_finish(&self, now: Instant) -> Duration {
        let Some(deadline) = self.plan.timeouts.deadline else { return MIN_ATTEMPT_TIME };
        let needed = self.latencies().find_map(|latency| latency.time_to_finish(now));
        needed.unwrap_or_default().max(MIN_ATTEMPT_TIME).min((deadline.at - self.plan.start) / 2)
    }

    /// When a wait must end, to leave the attempt time to finish before `limit`.
    pub(super) fn latest_start(&self, limit: Deadline, now: Instant) -> Deadline {
        Deadline { at: limit.at.checked_sub(self.time_to_finish(now)).unwrap_or(now), ..limit }
    }

    #[inline]
    pub(super) fn record_latency(&self, time: Duration, is_success: bool, now: Instant) {
        self.latencies().for_each(|latency| latency.record(time, is_success, now));
    }

    /// Notes that a call left a queue, and met its deadline this `time` later.
    ///
    /// If the server slows down during overload, every attempt is sent too late and none is
    /// answered. Only these samples can then correct the estimate.
    #[cold]
    pub(super) fn record_too_little_time(&self, time: Duration, now: Instant) {
        self.record_latency(time.saturating_mul(2), false, now);
    }

    /// Whether an attempt that failed in this way after `time` was cut short by its caller. It was
    /// not, if it had all the time that the client's settings give.
    pub(super) fn was_cut_short(&self, kind: ErrorKind, time: Duration) -> bool {
        let (settings, timeouts) = (self.plan.settings(), &self.plan.timeouts);
        match kind {
            ErrorKind::Deadline => {
                let mut limits = settings.deadline.into_iter().chain(settings.total_timeout);
                limits.all(|limit| time < limit)
            }
            ErrorKind::ReadTimeout => {
                timeouts.read < settings.read_timeout.unwrap_or(defaults::READ_TIMEOUT)
            }
            ErrorKind::ConnectTimeout => timeouts.connect < settings.connect_timeout,
            _ => false,
        }
    }

    /// Whether the server is to blame for an attempt that its caller gave up after `time`.
    pub(super) fn was_too_slow(&self, time: Duration) -> bool {
        let too_slow = self.latencies().find_map(Latency::too_slow);
        time > too_slow.unwrap_or_default().max(MIN_TIME_TO_BLAME)
    }

    /// That of the route, if there is one, and that of the API or the origin.
    #[inline]
    fn latencies(&self) -> impl Iterator<Item = &Latency> {
        let of_route = self.plan.options.target.tables.route.as_ref().map(|route| &route.latency);
        of_route.into_iter().chain([&*self.latency])
    }
}
