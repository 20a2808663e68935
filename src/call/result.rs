//! How an attempt has ended, and why a call stops.

use std::sync::Arc;
use std::time::Duration;

use reqwest_middleware::Result;
use tokio::time::Instant;

use crate::auth::Credential;
use crate::balance::Endpoint;
use crate::idempotency::Idempotency;
use crate::report::{Assessment, Refusal, StopReason};
use crate::transport::Reply;

pub(crate) struct AttemptResult<'a> {
    /// Its place in the history.
    pub(crate) index: usize,
    pub(crate) endpoint: Option<&'a Endpoint>,
    pub(crate) end: Instant,
    pub(crate) latency: Duration,
    pub(crate) result: Result<Box<Reply>>,
    pub(crate) assessment: Assessment,
    /// The token that the attempt sent, if the server refused it.
    pub(crate) refused_token: Option<Arc<Credential>>,
}

impl AttemptResult<'_> {
    /// Whether this is a final answer whose body broke.
    pub(crate) fn has_broken_body(&self) -> bool {
        self.result.is_ok() && self.assessment.error_kind.is_some()
    }

    /// Whether the caller should get this result and not an `earlier` answer whose body broke.
    pub(crate) fn replaces(&self, earlier: &Self, idempotency: Idempotency) -> bool {
        let is_2xx =
            |attempt: &Self| attempt.assessment.status.is_some_and(|status| status.is_success());
        // The caller must learn that a write was applied, so only a later 2xx replaces its 2xx.
        let hides_success = idempotency != Idempotency::Read && is_2xx(earlier) && !is_2xx(self);
        (self.assessment.is_answer() || self.has_broken_body()) && !hides_success
    }
}

pub(crate) enum Stop {
    /// The result of the last attempt allows no other, or needs none.
    Decided(StopReason),
    Refused(Refusal),
}

impl From<Refusal> for Stop {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}
