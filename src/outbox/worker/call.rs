//! One try as a call through the user's client, and what its history means for the message.

use std::sync::Arc;
use std::time::Duration;

use http::{Extensions, StatusCode};
use reqwest_middleware::Error;

use super::rules::TryOutcome;
use super::send_gate::SendGate;
use super::webhook;
use crate::config::{Affinity, BaseUrl};
use crate::retry::{AssessOptions, Class, Effect, Ending, Idempotency, Observed, Outcome};
use crate::state::PartitionName;
use crate::transport::Reply;
use crate::util::hook::Hook;
use crate::{Attempt, CallOptions, ErrorKind, History, HistoryHandle};

/// Tracks one call, so that its history is available even if its future is dropped.
pub(super) struct TrackedCall {
    handle: HistoryHandle,
    gate: Arc<SendGate>,
}

impl TrackedCall {
    /// Also returns the extensions to send the request with.
    pub(super) fn new(
        gate: &Arc<SendGate>,
        of_client: Option<&CallOptions>,
        is_background: bool,
    ) -> (Self, Extensions) {
        gate.note_repeat(of_client.and_then(|options| options.repeat));
        let (state, labels) = (gate.state(), &gate.claimed.labels);
        let once = CallOptions::new().max_attempts(1).no_hedge();
        let endpoint = gate.claimed.endpoint.as_deref().map(BaseUrl::from);
        let is_bound = endpoint.is_some() || state.may_have_acted();
        let options = CallOptions {
            affinity: is_bound.then_some(Affinity::Bound(endpoint)),
            repeat: Some(state.repeat),
            generate_key: (!state.may_get_key()).then_some(false),
            background: is_background.then_some(true),
            // Only whether there was any effect matters to the call, and the history should show
            // that of this try.
            earlier: state.effect.min(Effect::Unlikely),
            checkpoint: Some(Hook(gate.clone())),
            partition: labels.partition.as_deref().map(PartitionName::new),
            service: labels.service.as_deref().map(Into::into),
            operation: labels.operation.as_deref().map(Into::into),
            entity_id: labels.entity.as_deref().map(Into::into),
            ..once
        };
        let handle = HistoryHandle::new();
        let mut extensions = Extensions::new();
        extensions.insert(options.over(of_client));
        extensions.insert(handle.clone());
        extensions.insert(gate.clone());
        (Self { handle, gate: gate.clone() }, extensions)
    }

    /// The outcome of a call whose future was dropped.
    pub(super) fn cut_off(self) -> TryOutcome {
        if let Some(history) = self.handle.get() {
            return TryOutcome::of(&history, &self.gate);
        }
        let departures = self.gate.departures.lock();
        let observed = departures.observed(None);
        let never_left = observed.never_left && !observed.is_redirected;
        let effect = if never_left { departures.earlier } else { Effect::Possible };
        TryOutcome { effect, never_left, ..TryOutcome::UNKNOWN }
    }

    /// The history of a call that ended, even if the client has no `Resilience` to write one.
    pub(super) fn history(&self, result: Result<&Reply, &Error>) -> History {
        self.handle.get().unwrap_or_else(|| {
            let (state, url) = (self.gate.state(), self.gate.sent_to());
            let is_keyed = state.idempotency(Duration::ZERO) == Idempotency::KeyedWrite;
            let conflict_may_pass = is_keyed && state.effect != Effect::None;
            let options = AssessOptions { conflict_may_pass, ..AssessOptions::default() };

            let mut departures = self.gate.departures.lock();
            if result.is_err() {
                // A middleware may have made this error after the request had its own result.
                departures.begin_again();
            }
            let reached = result.map_or_else(Error::url, |reply| Some(&reply.url));
            let whole = result.ok().filter(|reply| reply.body_failure().is_none());
            let body = whole.map(Reply::start_of_body);
            let head = result.map(|reply| (reply.head.status, &reply.head.headers));
            let observed = Observed { body, ..departures.observed(reached) };
            History::of_one(&Outcome::new(&state.method, &url, head), options, observed)
        })
    }
}

impl TryOutcome {
    pub(super) fn of(history: &History, gate: &SendGate) -> Self {
        let (last, departures) = (history.last, gate.departures.lock());
        let status = history.attempts().last().and_then(Attempt::status);
        // To a call, any status below 400 is a success.
        let is_undelivered = history.ending() == Ending::Success
            && !status.is_some_and(|status| status.is_success())
            && !last.is_some_and(|it| it.is_approved);
        let is_sent_elsewhere = departures.has_become_get()
            || (is_undelivered && status == Some(StatusCode::SEE_OTHER));
        let ending = match history.ending() {
            _ if is_undelivered || is_sent_elsewhere => Ending::Permanent,
            #[cfg(feature = "webhooks")]
            Ending::NotSent if webhook::has_no_secret(history) => Ending::Permanent,
            // The client's settings allow no such call, and someone can change them.
            Ending::Permanent if history.attempts().is_empty() => Ending::NotSent,
            Ending::Permanent if !is_fault_of_message(history) => Ending::NotRetried,
            ending => ending,
        };
        let outcome = Self {
            ending,
            is_unauthorized: status == Some(StatusCode::UNAUTHORIZED)
                || last.is_some_and(|it| it.class == Class::Unauthorized),
            is_throttled: status == Some(StatusCode::TOO_MANY_REQUESTS)
                || last.is_some_and(|it| it.is_throttled),
            never_left: last.is_some_and(|it| it.never_left),
            is_sent_elsewhere,
            effect: match is_sent_elsewhere {
                true => Effect::Possible,
                false => history.effect.max(departures.earlier),
            },
            retry_after: history.retry_after(),
            has_other_endpoint: last.is_some_and(|it| it.has_other_endpoint),
            is_own_failure: false,
        };
        match status.filter(|_| gate.claimed.is_webhook) {
            Some(status) => webhook::judge(outcome, status, last.is_some_and(|it| it.is_vetoed)),
            None => outcome,
        }
    }
}

/// A call does not retry what cannot get better within seconds. But in hours, someone may repair a
/// middleware, a proxy or a server.
fn is_fault_of_message(history: &History) -> bool {
    let Some(attempt) = history.attempts().last() else { return false };
    history.last.is_some_and(|it| it.is_vetoed)
        || match attempt.status() {
            // A proxy or a network wants a login, the connection was the wrong one or too new, or
            // the server's disk is full.
            Some(status) => !matches!(status.as_u16(), 407 | 511 | 421 | 425 | 507),
            None => matches!(
                attempt.error_kind(),
                Some(ErrorKind::InvalidRequest | ErrorKind::Redirect | ErrorKind::ForbiddenAddress)
            ),
        }
}
