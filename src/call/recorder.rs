//! The history of a call as it happens, and its publication however the call ends.

use std::time::Duration;

use smallvec::SmallVec;
use tokio::time::Instant;

use super::attempt::Context;
use super::plan::Plan;
use super::result::AttemptResult;
use super::stop::Stop;
use crate::report::{Attempt, ErrorKind, History, StopReason};
use crate::retry::repeat::Idempotency;
use crate::telemetry::Event;

pub(super) struct Recorder<'a> {
    plan: &'a Plan<'a>,
    attempts: SmallVec<[Attempt; 1]>,
    /// The attempts in flight, which are two while a hedge is out.
    in_flight: [Option<(usize, Instant)>; 2],
    /// The last attempt whose result counted.
    latest: Option<usize>,
    pub(super) last_event: Instant,
    retry_after: Option<Duration>,
    pub(super) may_have_acted: bool,
    closed: bool,
}

impl<'a> Recorder<'a> {
    pub(super) fn new(plan: &'a Plan<'a>) -> Self {
        Self {
            plan,
            attempts: SmallVec::new(),
            in_flight: [None; 2],
            latest: None,
            last_event: plan.start,
            retry_after: None,
            may_have_acted: plan.terms.options.after_unknown_outcome,
            closed: false,
        }
    }

    /// Until it ends, an attempt stands in the history as cancelled.
    pub(super) fn begin(&mut self, after_refresh: bool, start: Instant) -> Context {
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
        Context { index, start, may_have_acted: self.may_have_acted, after_refresh }
    }

    /// Records an attempt whose result counts, and gives its duration. One that still races it has lost.
    pub(super) fn end(&mut self, tried: &AttemptResult) -> Duration {
        self.record(tried);
        (self.latest, self.retry_after) = (Some(tried.index), tried.retry_after);
        if let Some(loser) = self.cancel_in_flight(tried.end) {
            self.plan.emit(Event::LostRace { attempt: (loser, &self.attempts[loser]) });
        }
        self.attempts[tried.index].duration
    }

    /// Records an attempt that lost a race by its result.
    pub(super) fn end_outrun(&mut self, tried: &AttemptResult) {
        self.record(tried);
        self.plan.emit(Event::LostRace { attempt: (tried.index, &self.attempts[tried.index]) });
    }

    pub(super) fn retrying(&self, wait: Duration) {
        if let Some(index) = self.latest {
            self.plan.emit(Event::Retrying { attempt: (index, &self.attempts[index]), wait });
        }
    }

    pub(super) fn close(&mut self, stop: Stop) -> History {
        self.closed = true;
        let history = History {
            attempts: std::mem::take(&mut self.attempts),
            key: self.plan.key.clone(),
            stop_reason: stop.stop_reason(),
            retry_after: stop.retry_after().or(self.retry_after),
            may_have_acted: self.may_have_acted,
            may_resend: self.plan.repeat.allows(self.plan.idempotency, self.may_have_acted),
            cause: stop.into_cause(),
        };
        self.plan.publish(&history, self.latest);
        history
    }

    fn record(&mut self, tried: &AttemptResult) {
        let mut flights = self.in_flight.iter_mut();
        let flight = flights.find_map(|flight| flight.take_if(|(index, _)| *index == tried.index));
        let attempt = &mut self.attempts[tried.index];
        (attempt.status, attempt.error_kind) = (tried.status(), tried.error_kind);
        attempt.duration =
            flight.map_or(Duration::ZERO, |(_, start)| tried.end.duration_since(start));
        self.may_have_acted |= tried.may_have_acted;
        self.last_event = self.last_event.max(tried.end);
    }

    /// Gives the last attempt that was still in flight.
    fn cancel_in_flight(&mut self, now: Instant) -> Option<usize> {
        let mut last = None;
        for (index, start) in self.in_flight.iter_mut().filter_map(Option::take) {
            self.attempts[index].duration = now.duration_since(start);
            self.may_have_acted = true;
            last = Some(index);
        }
        last
    }
}

impl Drop for Recorder<'_> {
    fn drop(&mut self) {
        if !self.closed {
            self.latest = self.cancel_in_flight(Instant::now()).or(self.latest);
            self.close(Stop::Rules(StopReason::Cancelled));
        }
    }
}

impl Plan<'_> {
    /// Tells the log, the caller's handle and the scope how the call ended. `latest` is the last
    /// attempt whose result counted.
    #[inline]
    pub(super) fn publish(&self, history: &History, latest: Option<usize>) {
        let attempt = latest.map(|index| (index, &history.attempts[index]));
        self.emit(Event::Stopped {
            attempt,
            history,
            is_write: self.idempotency != Idempotency::Read,
        });
        if self.is_nested {
            return;
        }
        if let Some(handle) = &self.handle {
            handle.set(history.clone());
        }
        if let Some(scope) = &self.terms.scope
            && history.stop_reason.is_give_up()
        {
            scope.note_give_up();
        }
    }
}
