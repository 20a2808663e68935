//! How long a call waits for a retry that the budget holds back, and that wait.
//!
//! The budget saves attempts, and not time. A call that failed at once for want of a credit would
//! let a batch run through its whole backlog while the server restarts.

use std::ops::Range;
use std::time::Duration;

use tokio::time::Instant;

use super::gates::Gates;
use super::plan::Plan;
use super::result::{AttemptResult, Stop};
use crate::budget::{Look, PATIENCE, Patience, RetryPermit, Trouble, Waiting};
use crate::report::{LimitKind, StopReason};
use crate::retry::{OtherEndpoint, Used};
use crate::transport::KnownError;
use crate::util::jitter;
use crate::util::time::{after, scale};

/// A call holds back its last attempt for the longer time while the server is down. It waits for the
/// shorter time even if other calls get answers, since the server may be shedding load with 503s.
const SAVE_LAST_FOR: Range<Duration> = Duration::from_secs(3)..Duration::from_secs(5);
/// A call among other throttled calls may wait this long for a quota to have room.
const WAIT_FOR_ROOM: Duration = Duration::from_secs(15);
/// Up to this share is added to those times, so that calls that failed together spread out.
const JITTER: f64 = 0.08;

/// A call that wakes this much too late was not being polled. That time is not part of its wait.
const ABSENT_AFTER: Duration = Duration::from_millis(100);

/// A call that is to retry.
pub(crate) struct Retry<'r, 'a> {
    pub(crate) last: &'r AttemptResult<'a>,
    pub(crate) used: &'r Used,
    pub(crate) other_endpoint: OtherEndpoint,
    pub(crate) first_failure: Instant,
    pub(crate) crowded_since: Option<Instant>,
    /// The backoff that the call has just waited for, and when that began.
    pub(crate) wait: Duration,
    pub(crate) since: Instant,
}

impl<'a> Retry<'_, 'a> {
    pub(crate) fn patience(&self, plan: &'a Plan<'a>) -> Patience<'a> {
        let (rules, assessment) = (plan.retry_rules(), &self.last.assessment);
        let own_waits = self.wait.saturating_add(rules.later_waits(self.used, assessment));
        let trouble =
            Trouble::of(assessment).filter(|_| self.other_endpoint == OtherEndpoint::None);
        // A rate limit paces the retries with all other requests.
        let has_rate_limit =
            plan.options.target.limits.iter().any(|limit| limit.kind() == LimitKind::Rate);
        let trouble = trouble.filter(|&trouble| trouble == Trouble::Down || !has_rate_limit);

        // With the default backoff, a call waits out a short outage. It does not if a service's own
        // caller is waiting, if the host's name does not exist, or if too many calls were waiting
        // when it started. The calls of one large batch all start before that, so they all wait.
        let is_serving = plan.options.scope.as_ref().is_some_and(|scope| scope.is_serving());
        let error = self.last.result.as_ref().err();
        let has_joined_crowd = self.crowded_since.is_some_and(|since| since < plan.start);
        let is_patient = !plan.settings.given.backoff
            && !is_serving
            && !has_joined_crowd
            && error.and_then(KnownError::of) != Some(KnownError::NoSuchHost);
        let least = if is_patient { PATIENCE } else { Duration::ZERO };

        let stretch = 1.0 + JITTER * jitter::sample();
        let since_first = |time| after(self.first_failure, scale(time, stretch));
        let saves_last = is_patient && trouble.is_some() && rules.is_last_of_several(self.used);
        let waits_for_room = is_patient && trouble.is_some() && !has_rate_limit;
        // With a short deadline, the last attempt keeps half of the time.
        let halfway = (plan.timeouts.deadline())
            .map(|deadline| self.first_failure + (deadline.at - self.first_failure) / 2);
        let in_time = |time| halfway.map_or(since_first(time), |at| at.min(since_first(time)));
        Patience {
            trouble,
            backoff: rules.backoff,
            is_background: plan.settings.background,
            saves_last: saves_last
                .then(|| in_time(SAVE_LAST_FOR.start)..in_time(SAVE_LAST_FOR.end)),
            waits_for_room_until: waits_for_room.then(|| in_time(WAIT_FOR_ROOM)),
            until: after(self.since, own_waits).max(since_first(least)).max(Instant::now()),
            renewal: if is_serving { Duration::ZERO } else { own_waits.max(least) },
        }
    }
}

/// If the call has woken long after it was due, postpones its default deadline and gives the delay.
pub(crate) fn note_absence(plan: &Plan<'_>, due: Instant) -> Option<Duration> {
    let absence = Some(due.elapsed()).filter(|&late| late > ABSENT_AFTER)?;
    plan.timeouts.excuse_absence(absence);
    Some(absence)
}

/// Waits until the budget lets the retry go. `time_to_wait` gives the longest wait that the
/// deadline allows, which changes with the server's latency.
pub(crate) async fn wait_for_permit<'a>(
    gates: &Gates<'_>,
    mut waiting: Waiting<'a>,
    mut patience: Patience<'_>,
    time_to_wait: impl Fn(Instant) -> Option<Duration>,
) -> Result<RetryPermit<'a>, Stop> {
    let mut now = Instant::now();
    let without_deadline = gates.plan.timeouts.wait_limit(now).at.max(patience.until);
    loop {
        let limit = time_to_wait(now).map_or(without_deadline, |time| after(now, time));
        let next_look = match waiting.look(&patience, limit, now) {
            Look::Go(permit) => return Ok(permit),
            Look::Again(time) => time,
            Look::GiveUp => return Err(Stop::Decided(StopReason::BudgetSpent)),
        };
        waiting.sleep_until(next_look).await;
        now = Instant::now();
        if let Some(absence) = note_absence(gates.plan, next_look) {
            patience.until = after(patience.until, absence).max(now);
        }
        gates.check_retry(Duration::ZERO, now)?;
    }
}
