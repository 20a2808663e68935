//! A finished attempt.

use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;
use reqwest_middleware::Result;
use tokio::time::Instant;

use crate::auth::Credential;
use crate::balance::Endpoint;
use crate::retry::{Assessment, Idempotency};
use crate::transport::Reply;

pub(super) struct AttemptResult<'a> {
    /// Its place in the history.
    pub(super) index: usize,
    pub(super) endpoint: Option<&'a Endpoint>,
    pub(super) end: Instant,
    pub(super) latency: Duration,
    pub(super) result: Result<Box<Reply>>,
    pub(super) assessment: Assessment,
    /// Our token, if the answer was a 401 to it.
    pub(super) refused_token: Option<Arc<Credential>>,
}

impl AttemptResult<'_> {
    #[inline]
    pub(super) fn status(&self) -> Option<StatusCode> {
        self.result.as_ref().ok().map(|reply| reply.head.status)
    }

    /// Whether a response came that is not a transient failure.
    pub(super) fn is_answer(&self) -> bool {
        self.result.is_ok() && !self.assessment.class.is_transient()
    }

    /// Whether this is a final answer whose body broke.
    pub(super) fn is_cut_short(&self) -> bool {
        self.result.is_ok() && self.assessment.error_kind.is_some()
    }

    /// Whether the caller should get this result and not an `earlier` answer whose body broke.
    pub(super) fn replaces(&self, earlier: &Self, idempotency: Idempotency) -> bool {
        let is_2xx = |attempt: &Self| attempt.status().is_some_and(|status| status.is_success());
        // The caller must learn that a write was applied, so only a later 2xx replaces its 2xx.
        let hides_success = idempotency != Idempotency::Read && is_2xx(earlier) && !is_2xx(self);
        (self.is_answer() || self.is_cut_short()) && !hides_success
    }
}
