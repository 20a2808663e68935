//! Writes a call's history as it happens, and reports it however the call ends.

use std::time::Duration;

use http::Extensions;
use smallvec::SmallVec;
use tokio::time::Instant;

use super::Stop;
use super::attempt::AttemptContext;
use super::plan::Plan;
use super::result::AttemptResult;
use crate::report::{Attempt, ErrorKind, History, HistoryHandle, StopReason};
use crate::retry::Idempotency;
use crate::telemetry::Event;

pub(super) struct Recorder<'a> {
    plan: &'a Plan<'a>,
    handle: Option<HistoryHandle>,
    attempts: SmallVec<[Attempt; 1]>,
    /// The index and start of the attempt in flight, and of its hedge.
    in_flight: [Option<(usize, Instant)>; 2],
    /// The last attempt whose result counted.
    latest: Option<usize>,
    pub(super) last_event: Instant,
    retry_after: Option<Duration>,
    pub(super) may_have_acted: bool,
    is_closed: bool,
}

impl<'a> Recorder<'a> {
    #[inline]
    pub(super) fn new(plan: &'a Plan<'a>, extensions: &Extensions) -> Self {
        Self {
            plan,
            handle: extensions.get().cloned(),
            attempts: SmallVec::new(),
            in_flight: [None; 2],
            latest: None,
            last_event: plan.start,
            retry_after: None,
            may_have_acted: plan.options.overrides().is_some_and(|it| it.after_unknown_outcome),
            is_closed: false,
        }
    }

    /// Adds an attempt to the history. It is listed as cancelled until it ends.
    #[inline]
    pub(super) fn begin(&mut self, after_refresh: bool, start: Instant) -> AttemptContext {
        let (index, is_hedge) = (self.attempts.len(), self.in_flight[0].is_some());
        self.attempts.push(Attempt {
            status: None,
            error_kind: Some(ErrorKind::Cancelled),
            duration: Duration::ZERO,
            wait: start.duration_since(self.last_event),
            is_hedge,
        });
        self.in_flight[usize::from(is_hedge)] = Some((index, start));
        self.last_event = start;
        AttemptContext { index, may_have_acted: self.may_have_acted, after_refresh }
    }

    /// Records the attempt whose result counts. An attempt that is still racing it has lost.
    #[inline]
    pub(super) fn end(&mut self, result: &AttemptResult) {
        self.record(result);
        (self.latest, self.retry_after) = (Some(result.index), result.assessment.retry_after);
        if self.in_flight != [None; 2]
            && let Some(loser) = self.cancel_in_flight(result.end)
        {
            self.lost_race(loser);
        }
    }

    /// Records an attempt that ran to its end, but lost its race.
    pub(super) fn end_loser(&mut self, result: &AttemptResult) {
        self.record(result);
        self.lost_race(result.index);
    }

    pub(super) fn retrying(&self, wait: Duration) {
        if let Some(index) = self.latest {
            self.plan.emit(Event::Retrying { attempt: (index, &self.attempts[index]), wait });
        }
    }

    /// Finishes the history, and reports it to the log, the caller's handle and the scope.
    #[inline]
    pub(super) fn close(&mut self, stop: &Stop) -> History {
        let plan = self.plan;
        self.is_closed = true;
        let (stop_reason, retry_after, cause) = match stop {
            Stop::Decided(reason) => (*reason, None, None),
            Stop::Refused(it) => (it.stop_reason(), it.retry_after(), it.cause().cloned()),
        };
        let history = History {
            attempts: std::mem::take(&mut self.attempts),
            key: plan.key.clone(),
            stop_reason,
            retry_after: retry_after.or(self.retry_after),
            may_have_acted: self.may_have_acted,
            may_resend: plan.repeat.allows(plan.idempotency, self.may_have_acted),
            cause,
        };

        let attempt = self.latest.map(|index| (index, &history.attempts[index]));
        let is_write = plan.idempotency != Idempotency::Read;
        plan.emit(Event::Stopped { attempt, history: &history, is_write });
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

    #[inline]
    fn record(&mut self, result: &AttemptResult) {
        let attempt = &mut self.attempts[result.index];
        (attempt.status, attempt.error_kind) = (result.status(), result.assessment.error_kind);
        attempt.duration = result.latency;
        self.in_flight[usize::from(attempt.is_hedge)] = None;
        self.may_have_acted |= result.assessment.may_have_acted;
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
        for (index, start) in self.in_flight.iter_mut().filter_map(Option::take) {
            self.attempts[index].duration = now.duration_since(start);
            self.may_have_acted = true;
            last = Some(index);
        }
        last
    }

    #[cold]
    fn cancel(&mut self) {
        self.latest = self.cancel_in_flight(Instant::now()).or(self.latest);
        self.close(&Stop::Decided(StopReason::Cancelled));
    }
}

impl Drop for Recorder<'_> {
    #[inline]
    fn drop(&mut self) {
        if !self.is_closed {
            self.cancel();
        }
    }
}
