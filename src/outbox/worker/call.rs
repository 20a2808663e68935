//! One try as a call through the user's client.

use std::sync::Arc;
use std::time::Duration;

use http::Extensions;
use reqwest_middleware::Error;

use super::checkpoint::SendCheckpoint;
use super::outcome::TryOutcome;
use crate::config::{Affinity, BaseUrl, CallOptions, Checkpoint};
use crate::idempotency::Idempotency;
use crate::report::{Effect, History, HistoryHandle};
use crate::retry::{AssessOptions, Outcome};
use crate::state::PartitionName;
use crate::transport::{Observed, Reply};
use crate::util::hook::Hook;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Mode {
    /// No caller waits for the response, so the try yields to the client's other calls.
    Background,
    SendNow,
}

/// Tracks one call, so that its history is available even if its future is dropped.
pub(crate) struct TrackedCall {
    handle: HistoryHandle,
    checkpoint: Arc<SendCheckpoint>,
}

impl TrackedCall {
    /// Also returns the extensions to send the request with.
    pub(crate) fn new(
        checkpoint: &Arc<SendCheckpoint>,
        client_options: Option<&CallOptions>,
        mode: Mode,
    ) -> (Self, Extensions) {
        checkpoint.note_repeat(client_options.and_then(|options| options.given()?.repeat));
        let (facts, labels) = (checkpoint.facts(), &checkpoint.claimed.labels);
        let mut once = CallOptions::new().max_attempts(1).no_hedge().repeat(facts.repeat);
        once.layer().idempotency_keys = (!facts.may_get_key()).then_some(false);
        once.layer().background = (mode == Mode::Background).then_some(true);
        let endpoint = checkpoint.claimed.endpoint.as_deref().map(BaseUrl::from);
        let is_bound = endpoint.is_some() || facts.may_have_acted();
        let options = CallOptions {
            affinity: is_bound.then_some(Affinity::Bound(endpoint)),
            // The call only needs to know whether an earlier try had any effect. With the cap, a
            // history that says `Possible` is always about this try.
            earlier: facts.effect.min(Effect::Unlikely),
            checkpoint: Some(Hook(checkpoint.clone())),
            partition: labels.partition.as_deref().map(PartitionName::new),
            service: labels.service.as_deref().map(Into::into),
            operation: labels.operation.as_deref().map(Into::into),
            entity_id: labels.entity.as_deref().map(Into::into),
            ..once
        };
        let handle = HistoryHandle::new();
        let mut extensions = Extensions::new();
        extensions.insert(options.over(client_options));
        extensions.insert(handle.clone());
        extensions.insert(checkpoint.clone());
        extensions.insert::<Arc<dyn Checkpoint>>(checkpoint.clone());
        (Self { handle, checkpoint: checkpoint.clone() }, extensions)
    }

    /// The outcome of a call whose future was dropped.
    pub(crate) fn cut_off(self) -> TryOutcome {
        if let Some(history) = self.handle.get() {
            return self.checkpoint.outcome(&history);
        }
        let departures = self.checkpoint.departures.lock();
        let observed = departures.observed(None);
        let never_left = observed.never_left && !observed.is_redirected;
        let effect = if never_left { departures.earlier } else { Effect::Possible };
        TryOutcome { effect, never_left, ..TryOutcome::UNKNOWN }
    }

    /// The history of a call that ended, even if the client has no `Resilience` to write one.
    pub(crate) fn history(&self, result: Result<&Reply, &Error>) -> History {
        self.handle.get().unwrap_or_else(|| {
            let (facts, url) = (self.checkpoint.facts(), self.checkpoint.sent_to());
            let is_keyed = facts.idempotency(Duration::ZERO) == Idempotency::KeyedWrite;
            let conflict_may_pass = is_keyed && facts.effect != Effect::None;
            let options = AssessOptions { conflict_may_pass, ..AssessOptions::default() };

            let mut departures = self.checkpoint.departures.lock();
            if result.is_err() {
                // A middleware may have made this error after the request had its own result.
                departures.begin_again();
            }
            let reached = result.map_or_else(Error::url, |reply| Some(&reply.url));
            let whole = result.ok().filter(|reply| reply.body_failure().is_none());
            let body = whole.map(Reply::start_of_body);
            let head = result.map(|reply| (reply.head.status, &reply.head.headers));
            let observed = Observed { body, ..departures.observed(reached) };
            History::of_one(&Outcome::new(&facts.method, &url, head), options, observed)
        })
    }
}
