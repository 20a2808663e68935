//! One round of a series of calls: what its calls must keep to, and what they have done.

use std::sync::Arc;
use std::time::Duration;
use std::{fmt, iter};

use url::Url;

use crate::config::Settings;
use crate::report::{EndpointName, History, StopReason};
use crate::target::Cell;
use crate::telemetry::{Event, Reporter};
use crate::transport::{Deadline, ReadAhead};
use crate::util::sync::Lock;

/// One run of an operation, or one request of a download. The scope carries it to the calls in it.
pub(crate) struct Round {
    /// The round around this one. It is told all that this one is told.
    pub(super) outer: Option<Arc<Round>>,
    /// The round belongs to an operation, or lies inside one.
    pub(super) shares_attempts: bool,
    /// Each call starts as if it had made this many retries.
    pub(crate) earlier_retries: u32,
    pub(crate) max_attempts: Option<u32>,
    /// It covers the bodies of responses too.
    pub(crate) deadline: Option<Deadline>,
    /// In the order in which they failed.
    pub(crate) avoided: Vec<Avoided>,
    /// The most of a body that a call reads before it returns.
    pub(crate) read_ahead: Option<ReadAhead>,
    pub(super) seen: Lock<Seen>,
}

/// An endpoint at which an earlier round has failed.
#[derive(Clone)]
pub(crate) struct Avoided {
    pub(crate) name: Arc<EndpointName>,
    /// No attempt may go there. Otherwise a call only starts elsewhere.
    pub(crate) is_excluded: bool,
}

/// What the calls of a round have done so far.
#[derive(Default)]
pub(super) struct Seen {
    /// The most retries of any one call, the earlier rounds' included. The calls are not summed, so
    /// that a round of many calls is no more likely to fail than those calls would be alone.
    pub(super) retries: u32,
    /// The least that any call allows.
    pub(super) max_attempts: Option<u32>,
    /// The writes that have started, and have no proof that they did not act.
    pub(super) writes: usize,
    pub(super) has_given_up: bool,
    /// The endpoints that have failed. The latest is the last.
    pub(super) failed_at: Vec<Arc<EndpointName>>,
    pub(super) last: Option<Arc<LastCall>>,
}

/// The call that ended last. The wait before the next round follows its settings.
pub(crate) struct LastCall {
    pub(crate) history: History,
    /// Where its last attempt went.
    pub(crate) url: Url,
    pub(crate) endpoint: Option<Arc<EndpointName>>,
    pub(crate) endpoints: Vec<Choice>,
    /// The response's `Retry-After`. The history has that only for a failure.
    pub(crate) poll_after: Option<Duration>,
    pub(crate) settings: Settings,
    pub(crate) cell: Arc<Cell>,
    pub(crate) reporter: Reporter,
}

/// An endpoint that the call was allowed to use.
pub(crate) struct Choice {
    pub(crate) name: Arc<EndpointName>,
    /// It is not ejected, and its circuit is not open.
    pub(crate) is_in_use: bool,
    /// What is left of the wait that it has asked for.
    pub(crate) cools_for: Duration,
}

impl LastCall {
    /// Logs and counts the wait before the next round, or why there is none.
    pub(crate) fn report(&self, next: Result<Duration, StopReason>) {
        if let Some(attempt) = self.history.attempts().iter().enumerate().next_back() {
            self.reporter.emit(None, Event::OperationFailed { attempt, next });
        }
    }
}

impl Round {
    pub(crate) fn note_call(&self, max_attempts: u32, is_write: bool) {
        self.note(|seen| {
            seen.retries = seen.retries.max(self.earlier_retries);
            seen.max_attempts = Some(seen.max_attempts.unwrap_or(u32::MAX).min(max_attempts));
            seen.writes += usize::from(is_write);
        });
    }

    pub(crate) fn note_retries(&self, retries: u32) {
        self.note(|seen| seen.retries = seen.retries.max(retries));
    }

    pub(crate) fn note_end(&self, call: LastCall, is_write_without_effect: bool) {
        let tried = call.history.attempts.iter().filter_map(|attempt| attempt.endpoint.as_ref());
        let is_last = |name| call.endpoint.as_ref().is_some_and(|last| Arc::ptr_eq(last, name));
        tried.filter(|name| !is_last(name)).for_each(|name| self.note_failure_at(name));
        let call = Arc::new(call);
        self.note(|seen| {
            seen.writes -= usize::from(is_write_without_effect);
            seen.has_given_up |= call.history.stop_reason.is_give_up();
            seen.last = Some(Arc::clone(&call));
        });
    }

    pub(super) fn note_failure_at(&self, name: &Arc<EndpointName>) {
        self.note(|seen| {
            seen.failed_at.retain(|earlier| earlier.url != name.url);
            seen.failed_at.push(Arc::clone(name));
        });
    }

    fn note(&self, change: impl Fn(&mut Seen)) {
        for round in iter::successors(Some(self), |round| round.outer.as_deref()) {
            change(&mut round.seen.lock());
        }
    }
}

/// Keeps the current operation, if there is one, from running again.
pub(crate) fn note_write() {
    if let Some(round) = super::current().and_then(|scope| scope.round.clone()) {
        round.note(|seen| seen.writes += 1);
    }
}

impl fmt::Debug for Round {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Round").finish_non_exhaustive()
    }
}
