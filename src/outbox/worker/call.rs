//! One try as a call through the user's client, and what its history means for the message.

use std::time::Duration;

use http::{Extensions, Method, StatusCode};
use reqwest::{Request, Response};
use reqwest_middleware::Result;
use url::Url;

use super::rules::{DeliveryState, TryOutcome};
use crate::outbox::model::message::Labels;
use crate::retry::{Circumstances, Ending, Idempotency};
use crate::state::PartitionName;
use crate::transport::is_redirected;
use crate::{Attempt, CallOptions, History, HistoryHandle};

/// Follows one call, and outlives its future.
pub(super) struct TrackedCall {
    handle: HistoryHandle,
    method: Method,
    url: Url,
    /// Whether a 409 may mean that an earlier try is still running.
    conflict_may_pass: bool,
}

impl TrackedCall {
    /// Also gives the extensions to send `request` with.
    pub(super) fn new(
        request: &Request,
        state: &DeliveryState,
        labels: &Labels,
    ) -> (Self, Extensions) {
        // A key that the client made would differ from one try to the next, and protect nothing.
        let once = CallOptions::new().max_attempts(1).no_hedge().idempotency_keys(false);
        let options = CallOptions {
            repeat: Some(state.repeat),
            after_unknown_outcome: state.may_have_acted,
            partition: labels.partition.as_deref().map(PartitionName::new),
            service: labels.service.as_deref().map(Into::into),
            operation: labels.operation.as_deref().map(Into::into),
            entity_id: labels.entity.as_deref().map(Into::into),
            ..once
        };
        let handle = HistoryHandle::new();
        let mut extensions = Extensions::new();
        extensions.insert(options);
        extensions.insert(handle.clone());
        let is_keyed = state.idempotency(Duration::ZERO) == Idempotency::KeyedWrite;
        let conflict_may_pass = is_keyed && state.may_have_acted;
        let (method, url) = (request.method().clone(), request.url().clone());
        (Self { handle, method, url, conflict_may_pass }, extensions)
    }

    /// The outcome of a call whose future was dropped.
    pub(super) fn cut_off(self) -> TryOutcome {
        self.handle.get().as_ref().map_or(TryOutcome::UNKNOWN, TryOutcome::from)
    }

    /// Nothing shows whether a redirect was a 307, which keeps the body, or a 301, which does not.
    pub(super) fn may_have_lost_its_body(&self, response: &Response) -> bool {
        !self.method.is_safe() && is_redirected(&self.url, response.url())
    }

    /// The history of a call that ended, even if the client has no `Resilience` to write one.
    pub(super) fn history(self, result: &Result<Response>) -> History {
        let Self { handle, method, url, conflict_may_pass } = self;
        let circumstances = Circumstances { conflict_may_pass, ..Circumstances::default() };
        handle.get().unwrap_or_else(|| History::from_result(&method, &url, result, circumstances))
    }
}

impl From<&History> for TryOutcome {
    fn from(history: &History) -> Self {
        let status = history.attempts().last().and_then(Attempt::status);
        let ending = match history.ending() {
            Ending::Success if status.is_some_and(says_send_elsewhere) => Ending::Permanent,
            ending => ending,
        };
        let (may_have_acted, retry_after) = (history.may_have_acted(), history.retry_after());
        Self { ending, status, may_have_acted, retry_after }
    }
}

/// A client that follows no redirects returns these as no failure, yet nothing was delivered.
fn says_send_elsewhere(status: StatusCode) -> bool {
    matches!(status.as_u16(), 301 | 307 | 308)
}
