//! Writes a call's history as it happens, and reports it however the call ends.

use std::sync::Arc;
use std::time::Duration;

use http::Extensions;
use smallvec::SmallVec;
use tokio::time::Instant;

use super::admission::Admission;
use super::failover::Failover;
use super::plan::Plan;
use super::result::{AttemptResult, Stop};
use crate::idempotency::Idempotency;
use crate::report::{
    Assessment, Attempt, BodyEnd, Cause, Effect, ErrorKind, History, HistoryHandle, StopReason,
};
use crate::telemetry::Event;
use crate::transport::AttemptProgress;

pub(crate) struct Recorder<'a> {
    plan: &'a Plan<'a>,
    handle: Option<HistoryHandle>,
    pub(crate) attempts: SmallVec<[Attempt; 1]>,
    /// The attempt in flight, and its hedge.
    in_flight: [Option<InFlight>; 2],
    /// The index and the assessment of the last attempt that did not lose a race.
    last_index: Option<usize>,
    last: Option<Assessment>,
    /// When an attempt last began or ended.
    pub(crate) last_event: Instant,
    pub(crate) effect: Effect,
    is_closed: bool,
}

struct InFlight {
    index: usize,
    start: Instant,
    progress: Arc<AttemptProgress>,
}

impl<'a> Recorder<'a> {
    #[inline]
    pub(crate) fn new(plan: &'a Plan<'a>, extensions: &Extensions) -> Self {
        Self {
            plan,
            handle: extensions.get().cloned(),
            attempts: SmallVec::new(),
            in_flight: [None, None],
            last_index: None,
            last_event: plan.start,
            last: None,
            effect: plan.options.earlier_effect(),
            is_closed: false,
        }
    }

    /// Adds an attempt to the history. It is listed as cancelled until it ends.
    #[inline]
    pub(crate) fn begin(&mut self, progress: &Arc<AttemptProgress>, admission: &Admission<'_>) {
        let start = admission.at;
        let index = self.attempts.len();
        let is_hedge = self.in_flight[0].is_some();
        self.attempts.push(Attempt {
            status: None,
            error_kind: Some(ErrorKind::Cancelled),
            duration: Duration::ZERO,
            wait: start.duration_since(self.last_event),
            is_hedge,
            endpoint: admission.endpoint().map(|endpoint| Arc::clone(&endpoint.name)),
        });
        self.in_flight[usize::from(is_hedge)] =
            Some(InFlight { index, start, progress: Arc::clone(progress) });
        self.last_event = start;
    }

    /// Records the attempt that the call goes on with. An attempt that is still racing it has lost.
    #[inline]
    pub(crate) fn end(&mut self, result: &AttemptResult<'_>, failover: Option<&Failover<'_>>) {
        self.record(result);
        self.last_index = Some(result.index);
        let last = self.last.insert(result.assessment);
        if let (Some(failover), Some(endpoint)) = (failover, result.endpoint) {
            last.has_other_endpoint =
                result.assessment.may_pass_elsewhere() && failover.has_other_endpoint(endpoint);
        }
        if self.in_flight.iter().any(Option::is_some)
            && let Some(loser) = self.cancel_in_flight(result.end)
        {
            self.lost_race(loser);
        }
    }

    /// Records an attempt that ran to its end, but lost its race.
    pub(crate) fn end_loser(&mut self, result: &AttemptResult<'_>) {
        self.record(result);
        self.lost_race(result.index);
    }

    /// Finishes the history, and reports it to the log, the caller's handle and the scope. If
    /// the call's error was replaced, `hidden` is the original, which the history keeps as its cause.
    #[inline]
    pub(crate) fn close(
        &mut self,
        stop: &Stop,
        hidden: Option<Cause>,
        body_end: Option<Arc<BodyEnd>>,
    ) -> History {
        let plan = self.plan;
        self.is_closed = true;
        let (stop_reason, retry_after, cause) = match stop {
            Stop::Decided(reason) => (*reason, None, None),
            Stop::Refused(refusal) => {
                (refusal.stop_reason(), refusal.retry_after(), refusal.cause().cloned())
            }
        };
        let is_write = plan.idempotency != Idempotency::Read;
        let history = History {
            attempts: std::mem::take(&mut self.attempts),
            key: plan.key().cloned(),
            stop_reason,
            retry_after: retry_after.or(self.last.and_then(|last| last.retry_after)),
            effect: self.effect,
            last: self.last,
            may_resend: plan.repeat.allows(plan.idempotency, self.effect == Effect::Possible),
            is_write: plan.may_write(),
            is_scope_without_retries: plan.options.forbids_retries(),
            cause: cause.or(hidden),
            body_end,
        };

        let attempt = self.last_index.map(|index| (index, &history.attempts[index]));
        let will_repeat =
            plan.options.checkpoint().is_some_and(|checkpoint| checkpoint.will_repeat(&history));
        plan.emit(Event::Stopped { attempt, history: &history, is_write, will_repeat });
        if !plan.is_nested {
            if let Some(handle) = &self.handle {
                handle.set(history.clone());
            }
            if let Some(scope) = plan.options.scope.as_ref().filter(|_| stop_reason.is_give_up()) {
                scope.note_give_up();
            }
        }
        history
    }

    /// Writes an attempt's result into the history. Doing so again changes nothing.
    #[inline]
    pub(crate) fn record(&mut self, result: &AttemptResult<'_>) {
        let attempt = &mut self.attempts[result.index];
        attempt.status = result.assessment.status;
        attempt.error_kind = result.assessment.error_kind;
        attempt.duration = result.latency;
        self.in_flight[usize::from(attempt.is_hedge)] = None;
        self.effect = self.effect.max(result.assessment.effect);
        self.last_event = self.last_event.max(result.end);
    }

    #[cold]
    fn lost_race(&self, index: usize) {
        self.plan.emit(Event::LostRace { attempt: (index, &self.attempts[index]) });
    }

    /// Gives the index of the last attempt that was still in flight.
    #[cold]
    fn cancel_in_flight(&mut self, now: Instant) -> Option<usize> {
        let mut last = None;
        for InFlight { index, start, progress } in
            self.in_flight.iter_mut().filter_map(Option::take)
        {
            self.attempts[index].duration = now.duration_since(start);
            if !progress.never_left() {
                self.effect = Effect::Possible;
            }
            last = Some(index);
        }
        last
    }

    #[cold]
    fn cancel(&mut self) {
        self.last_index = self.cancel_in_flight(Instant::now()).or(self.last_index);
        self.close(&Stop::Decided(StopReason::Cancelled), None, None);
    }
}

impl Drop for Recorder<'_> {
    fn drop(&mut self) {
        if !self.is_closed {
            self.cancel();
        }
    }
}
