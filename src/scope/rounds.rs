//! A series of calls for one purpose: the runs of an operation, or the requests of a download.
//!
//! Such code holds only a client, and cannot reach the middleware in it. So it runs each *round* in
//! a scope, through which the calls learn of the earlier rounds and report back.

use std::fmt::Display;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::round::{Avoided, LastCall, Round, Seen};
use super::{Scope, carrier};
use crate::config::CallOptions;
use crate::report::{EndpointName, FailedAttempt};
use crate::transport::{Deadline, ReadAhead};
use crate::util::hook::Hook;

#[derive(Default)]
pub(crate) struct Rounds {
    is_operation: bool,
    max_attempts: Option<u32>,
    deadline: Option<Deadline>,
    /// The retries that the next round counts as already made.
    retries: u32,
    avoided: Vec<Avoided>,
    pub(crate) read_ahead: Option<ReadAhead>,
    count: u32,
    latest: Option<Arc<Round>>,
}

impl Rounds {
    /// Rounds that share their attempts with each other, and with all calls in them.
    pub(crate) fn of_operation(max_attempts: Option<u32>, deadline: Option<Deadline>) -> Self {
        Self { is_operation: true, max_attempts, deadline, ..Self::default() }
    }

    /// Runs one round.
    pub(crate) async fn run<F: Future>(&mut self, future: F) -> F::Output {
        let options = self.max_attempts.map(|attempts| CallOptions::new().max_attempts(attempts));
        let own =
            Scope { deadline: self.deadline, options: options.unwrap_or_default(), ..Scope::new() };
        let mut scope = own.start(super::current().as_deref());
        scope.round = Some(Arc::new(self.next_round(scope.round.take())));
        self.latest.clone_from(&scope.round);
        self.count = self.count.saturating_add(1);
        carrier::carry(Arc::new(scope), pin!(future)).await
    }

    fn next_round(&self, outer: Option<Arc<Round>>) -> Round {
        let above = outer.as_deref();
        let avoided = above.into_iter().flat_map(|round| &round.avoided).chain(&self.avoided);
        let outer_limit = above.and_then(|round| round.max_attempts);
        Round {
            shares_attempts: self.is_operation || above.is_some_and(|round| round.shares_attempts),
            earlier_retries: self.retries.max(above.map_or(0, |round| round.earlier_retries)),
            max_attempts: outer_limit.into_iter().chain(self.max_attempts).min(),
            deadline: Deadline::earlier(self.deadline, above.and_then(|round| round.deadline)),
            avoided: avoided.cloned().collect(),
            read_ahead: self.read_ahead,
            seen: Default::default(),
            outer,
        }
    }

    fn seen<T: Default>(&self, look: impl FnOnce(&Seen) -> T) -> T {
        self.latest.as_ref().map(|round| look(&round.seen.lock())).unwrap_or_default()
    }

    /// When the time of the rounds, or of the scope around them, is up.
    pub(crate) fn deadline(&self) -> Option<Instant> {
        let of_scope = super::current().and_then(|scope| scope.deadline);
        Deadline::earlier(self.deadline, of_scope).map(|deadline| deadline.at)
    }

    /// `None` if no call of the latest round has ended, or if the client has no `Resilience`.
    pub(crate) fn last_call(&self) -> Option<Arc<LastCall>> {
        self.seen(|seen| seen.last.clone())
    }

    /// Whether the latest round has sent a write that may have acted.
    pub(crate) fn may_have_written(&self) -> bool {
        self.seen(|seen| seen.writes > 0)
    }

    /// Whether a call of the latest round has given up, although a retry might have helped.
    pub(crate) fn has_given_up(&self) -> bool {
        self.seen(|seen| seen.has_given_up)
    }

    /// Makes the next round start at an endpoint that has not failed, or else at the one that failed
    /// longest ago. The last call's endpoint counts as failed.
    pub(crate) fn avoid_endpoints(&mut self) {
        if let Some((round, call)) = self.latest.as_ref().zip(self.last_call()) {
            call.endpoint.iter().for_each(|name| round.note_failure_at(name));
        }
        self.avoid_failed();
    }

    /// Like `avoid_endpoints`, but prefers the last call's endpoint to those that surely failed.
    pub(crate) fn doubt_endpoint(&mut self) {
        if let Some(name) = self.last_call().and_then(|call| call.endpoint.clone()) {
            self.avoid(&name, false);
        }
        self.avoid_failed();
    }

    fn avoid_failed(&mut self) {
        for name in self.seen(|seen| seen.failed_at.clone()) {
            self.avoid(&name, false);
        }
    }

    /// Bars all later rounds from the last call's endpoint. Returns false if that would leave none.
    pub(crate) fn exclude_endpoint(&mut self) -> bool {
        let Some(call) = self.last_call().filter(|call| call.endpoints.len() > 1) else {
            return false;
        };
        self.avoid_endpoints();
        call.endpoint.as_ref().inspect(|name| self.avoid(name, true)).is_some()
    }

    fn avoid(&mut self, name: &Arc<EndpointName>, is_excluded: bool) {
        self.avoided.retain(|earlier| earlier.name.url != name.url);
        self.avoided.push(Avoided { name: Arc::clone(name), is_excluded });
    }

    /// Forgets the failures so far, once a round has worked.
    #[cfg(feature = "sse")]
    pub(crate) fn forget_failures(&mut self) {
        self.avoided.clear();
        self.retries = 0;
    }

    /// Whether the next round can go to an endpoint that has not failed, and so needs no backoff.
    pub(crate) fn has_fresh_endpoint(&self) -> bool {
        let Some((round, call)) = self.latest.as_ref().zip(self.last_call()) else { return false };
        let avoided = || round.avoided.iter().chain(&self.avoided);
        (call.endpoints.iter().filter(|choice| choice.is_in_use && choice.cools_for.is_zero()))
            .any(|choice| avoided().all(|avoided| avoided.name.url != choice.name.url))
    }

    /// How many retries the calls have used so far, if they share their attempts.
    pub(crate) fn retries(&self) -> u32 {
        self.seen(|seen| seen.retries)
    }

    /// Takes an attempt for another round, if the rounds share their attempts. False if none is left.
    pub(crate) fn take_attempt(&mut self) -> bool {
        if !self.latest.as_ref().is_some_and(|round| round.shares_attempts) {
            return true;
        }
        self.retries = self.retries().max(self.retries) + 1;
        self.seen(|seen| seen.max_attempts).is_none_or(|limit| self.retries < limit)
    }

    /// Tells the user's hook that the latest round has failed, and that another follows after `wait`.
    pub(crate) fn announce(&self, cause: &dyn Display, wait: Duration) {
        self.tell_hook(cause, false, wait);
    }

    /// Like `announce`, for an error of the user's own.
    pub(crate) fn announce_users_error(&self, error: &dyn Display, wait: Duration) {
        self.tell_hook(error, true, wait);
    }

    fn tell_hook(&self, cause: &dyn Display, is_users_cause: bool, wait: Duration) {
        if let Some(call) = self.last_call()
            && let Some(Hook(on_retry)) = &call.settings.on_retry
            && let Some(attempt) = call.history.attempts().last()
        {
            on_retry(&FailedAttempt {
                method: call.reporter.request.method(),
                url: &call.url,
                attempt,
                error: None,
                cause,
                is_users_cause,
                number: self.count.max(self.retries() + 1),
                wait,
            });
        }
    }
}
