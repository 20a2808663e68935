//! What a call learns from the time that earlier attempts took: how late it may still send, and
//! whether a timeout is the server's fault.

use std::time::Duration;

use tokio::time::Instant;

use super::plan::Plan;
use crate::report::{Assessment, ErrorKind, ServerState};
use crate::retry::says_overloaded;
use crate::state::{Latency, Sample, Successes};
use crate::transport::{Deadline, MIN_ATTEMPT_TIME};

/// The server is never blamed for an attempt that its caller gives up sooner than this.
const MIN_TIME_TO_BLAME: Duration = Duration::from_secs(1);

impl Plan<'_> {
    /// The time that an attempt must have left, if its call has had to wait. Sent any later, it
    /// would likely be cut off, and nobody would know whether it had acted.
    pub(crate) fn time_to_finish(&self, now: Instant) -> Duration {
        let Some(allowed) = self.time_allowed() else { return Duration::ZERO };
        let half = allowed / 2;
        let needed = self.latencies().find_map(|latency| latency.time_to_finish(half, now));
        needed.unwrap_or_default().max(MIN_ATTEMPT_TIME.min(half))
    }

    /// When a wait must end, to leave the attempt time to finish before `limit`.
    pub(crate) fn latest_start(&self, limit: Deadline, now: Instant) -> Deadline {
        Deadline { at: limit.at.checked_sub(self.time_to_finish(now)).unwrap_or(now), ..limit }
    }

    /// A call with a route uses only the route's latency, since the API's mixes quick and slow calls.
    pub(crate) fn latency_percentile(&self, percentile: f64, now: Instant) -> Option<Duration> {
        self.latencies().next()?.percentile(percentile, now)
    }

    pub(crate) fn record_latency(&self, time: Duration, sample: Sample, now: Instant) {
        // An attempt passes the default deadline only through a delay of ours or a long upload.
        // Neither is the server's latency.
        if self.timeouts.default_deadline.as_ref().is_some_and(|default| now > default.first) {
            return;
        }
        if let Some(route) = &self.options.target.route {
            route.state.latency.record(time, sample, now);
        }
        self.cells.latency().record(time, sample, now);
    }

    /// Notes that a call reached its deadline `time` after it left a queue.
    pub(crate) fn record_deadline_miss(&self, time: Duration, now: Instant) {
        self.latencies().for_each(|latency| latency.record_deadline_miss(time, now));
    }

    /// Decides from the duration of a failed attempt whether its caller cut it short, and whether
    /// it is a sign of overload.
    #[cold]
    pub(crate) fn judge_failure(&self, assessment: &mut Assessment, time: Duration) {
        use ErrorKind::{Cancelled, ConnectTimeout, Deadline, ReadTimeout};
        let Assessment { error_kind, status, is_throttled, .. } = *assessment;
        assessment.is_cut_short = error_kind.is_some_and(|kind| self.was_cut_short(kind, time))
            && !self.was_too_slow(time);
        assessment.is_overload = assessment.class.is_transient()
            && match error_kind {
                Some(Cancelled | ConnectTimeout | Deadline | ReadTimeout) => {
                    assessment.server() == ServerState::Failed || self.was_slower_than_usual(time)
                }
                _ => status.is_some_and(|status| is_throttled || says_overloaded(status)),
            };
    }

    /// Whether the caller gave a failed attempt less time than the client's settings do.
    fn was_cut_short(&self, kind: ErrorKind, time: Duration) -> bool {
        let settings = &self.options.target.settings;
        match kind {
            ErrorKind::Deadline => {
                let limits = settings.deadline.into_iter().chain(settings.total_timeout);
                let Some(limit) = limits.min() else { return true };
                let had_full_limit = self.time_allowed().is_some_and(|allowed| allowed >= limit);
                // After a wait, an attempt can count on only half of the limit.
                let is_too_slow = self.successes().is_none_or(|usual| time > usual.too_slow());
                let enough = if is_too_slow { limit / 2 } else { limit };
                !had_full_limit || time < enough
            }
            ErrorKind::ReadTimeout => self.has_short_timeouts(),
            ErrorKind::ConnectTimeout => self.timeouts.connect < settings.connect_timeout,
            kind => kind == ErrorKind::Cancelled,
        }
    }

    /// Whether the call allows a shorter silence than the client's settings do.
    pub(crate) fn has_short_timeouts(&self) -> bool {
        let (settings, timeouts) = (&self.options.target.settings, &self.timeouts);
        let is_below = |own, usual: Option<_>| own < usual.unwrap_or(Duration::MAX);
        is_below(timeouts.read, settings.read_timeout)
            || timeouts.idle.is_some_and(|idle| is_below(idle, settings.idle_timeout))
    }

    /// Whether the server is to blame for an attempt that its caller gave up after `time`.
    fn was_too_slow(&self, time: Duration) -> bool {
        time > self.successes().map(Successes::too_slow).unwrap_or_default().max(MIN_TIME_TO_BLAME)
    }

    /// Whether an attempt that its caller gave up is a sign of overload. The threshold is lower than
    /// for blame, since an adaptive concurrency limit checks whether lowering it has helped.
    fn was_slower_than_usual(&self, time: Duration) -> bool {
        time > self.successes().map_or(MIN_TIME_TO_BLAME, Successes::mean)
    }

    fn successes(&self) -> Option<Successes> {
        self.latencies().find_map(Latency::successes)
    }

    /// The route's latency, if there is a route, and then the API's or the origin's.
    fn latencies(&self) -> impl Iterator<Item = &Latency> {
        let of_route = self.options.target.route.as_ref().map(|route| &route.state.latency);
        [of_route, Some(self.cells.latency())].into_iter().flatten()
    }
}
