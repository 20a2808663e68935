//! What a call learns from the time that earlier attempts took: how late it may still send, and
//! whether a timeout is the server's fault.

use std::time::Duration;

use tokio::time::Instant;

use super::gates::Gates;
use crate::config::defaults;
use crate::report::ErrorKind;
use crate::state::{Latency, Successes};
use crate::transport::{Deadline, MIN_ATTEMPT_TIME};

/// If its caller cuts an attempt sooner than this, the server is never blamed.
const MIN_TIME_TO_BLAME: Duration = Duration::from_secs(1);

impl Gates<'_> {
    /// The time that an attempt must have left, if its call has had to wait. Sent any later, it
    /// would likely be cut off, and nobody would know whether it had acted.
    pub(super) fn time_to_finish(&self, now: Instant) -> Duration {
        let Some(allowed) = self.plan.time_allowed() else { return Duration::ZERO };
        let half = allowed / 2;
        let needed = self.latencies().find_map(|latency| latency.time_to_finish(half, now));
        needed.unwrap_or_default().max(MIN_ATTEMPT_TIME.min(half))
    }

    /// When a wait must end, to leave the attempt time to finish before `limit`.
    pub(super) fn latest_start(&self, limit: Deadline, now: Instant) -> Deadline {
        Deadline { at: limit.at.checked_sub(self.time_to_finish(now)).unwrap_or(now), ..limit }
    }

    /// It uses only the route's latency if the call has a route, since the API's mixes quick and
    /// slow calls.
    pub(super) fn percentile(&self, percentile: f64, now: Instant) -> Option<Duration> {
        self.latencies().next()?.percentile(percentile, now)
    }

    #[inline]
    pub(super) fn record_latency(&self, time: Duration, is_success: bool, now: Instant) {
        self.latencies().for_each(|latency| latency.record(time, is_success, now));
    }

    /// Notes that a call left a queue, and met its deadline this `time` later.
    pub(super) fn record_deadline_miss(&self, time: Duration, now: Instant) {
        self.latencies().for_each(|latency| latency.record_deadline_miss(time, now));
    }

    /// Whether an attempt that failed in this way after `time` was cut short by its caller. It was
    /// not, if it had the time that the client's settings give.
    pub(super) fn was_cut_short(&self, kind: ErrorKind, time: Duration) -> bool {
        let settings = self.plan.settings();
        let timeouts = &self.plan.timeouts;
        match kind {
            ErrorKind::Deadline => {
                let limits = settings.deadline.into_iter().chain(settings.total_timeout);
                let Some(limit) = limits.min() else { return true };
                let had_full_limit = self.plan.time_allowed().is_some_and(|it| it >= limit);
                // After a wait, an attempt can count on only half of the limit.
                let is_too_slow = self.successes().is_none_or(|it| time > it.too_slow());
                let enough = if is_too_slow { limit / 2 } else { limit };
                !had_full_limit || time < enough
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
        time > self.successes().map(Successes::too_slow).unwrap_or_default().max(MIN_TIME_TO_BLAME)
    }

    /// Whether such an attempt is a sign of overload. The threshold is lower than for blame, since
    /// a concurrency limit checks whether its cuts help.
    pub(super) fn was_slower_than_usual(&self, time: Duration) -> bool {
        time > self.successes().map_or(MIN_TIME_TO_BLAME, Successes::mean)
    }

    fn successes(&self) -> Option<Successes> {
        self.latencies().find_map(Latency::successes)
    }

    /// The route's latency, if there is a route, and then the API's or the origin's.
    #[inline]
    fn latencies(&self) -> impl Iterator<Item = &Latency> {
        let of_route = self.plan.options.target.tables.route.as_ref().map(|route| &route.latency);
        of_route.into_iter().chain([&*self.latency])
    }
}
