//! Telling the budget, the circuit, the limiter and the token what came of an attempt.

use std::time::Duration;

use http::response::Parts;
use tokio::time::Instant;

use super::admission::Admission;
use super::gates::Gates;
use crate::limit::Signal;
use crate::report::{ErrorKind, Timeout};
use crate::retry::Assessment;
use crate::transport::Timeouts;

/// If a scope's deadline cuts an attempt sooner than this, the server is not blamed.
const MIN_TIME_TO_BLAME: Duration = Duration::from_secs(1);

/// All that the gates learn about one attempt.
pub(super) struct Feedback<'a> {
    pub(super) assessment: &'a Assessment,
    /// The status and headers, if a response came.
    pub(super) head: Option<&'a Parts>,
    pub(super) latency: Duration,
    pub(super) end: Instant,
    pub(super) token: TokenFeedback,
}

#[derive(Clone, Copy)]
pub(super) enum TokenFeedback {
    NotRefused,
    Refused,
    /// The call had already refreshed its token once.
    RefusedAgain,
}

impl Gates<'_> {
    /// Passes `feedback` to every gate, and gives back what the attempt held.
    #[inline]
    pub(super) fn settle(&self, admission: &mut Admission<'_>, feedback: &Feedback<'_>) {
        let (settings, now) = (self.plan.settings(), feedback.end);
        if let (Some(tokens), Some(credential)) = (&self.tokens, &admission.credential) {
            let headers = feedback.head.map(|head| &head.headers);
            match feedback.token {
                TokenFeedback::NotRefused if feedback.is_answer() => tokens.accepted(credential),
                TokenFeedback::NotRefused => {}
                TokenFeedback::Refused => tokens.refused(credential, headers, false, now),
                TokenFeedback::RefusedAgain => tokens.refused(credential, headers, true, now),
            }
        }
        if let (Some(permit), Some(head)) = (&admission.rate, feedback.head) {
            permit.record(feedback.rate_signal(), &head.headers, now);
        }
        if feedback.is_answer() {
            self.budget.earn(&settings.api.retry_budget);
        }
        if let (Some(permit), Some(breaker)) =
            (admission.circuit.take(), &settings.api.circuit_breaker)
            && let Some(failed) = feedback.server_failed(&self.plan.timeouts)
        {
            self.announce(permit.settle(breaker, failed, now));
        }
        admission.rate = None;
    }
}

impl Feedback<'_> {
    /// Whether a response came that is not a transient failure.
    #[inline]
    fn is_answer(&self) -> bool {
        self.head.is_some() && !self.assessment.class.is_transient()
    }

    #[inline]
    fn rate_signal(&self) -> Signal {
        if self.assessment.is_throttled {
            Signal::Throttled { retry_after: self.assessment.retry_after }
        } else if self.is_answer() {
            Signal::Passed
        } else {
            Signal::Failed
        }
    }

    /// Whether the breaker counts a failure. `None` if the attempt says nothing about the server.
    #[inline]
    fn server_failed(&self, timeouts: &Timeouts) -> Option<bool> {
        let failed = self.assessment.class.is_transient();
        if let Some(head) = self.head {
            return Some(failed && !self.assessment.is_throttled && !head.status.is_client_error());
        }
        // Callers that have almost no time left must not open the circuit for all the others.
        let had_no_time = self.assessment.error_kind == Some(ErrorKind::Deadline)
            && timeouts.deadline.is_some_and(|it| matches!(it.timeout, Timeout::Scope(_)))
            && self.latency < MIN_TIME_TO_BLAME;
        (failed && !had_no_time && !self.assessment.is_bounced).then_some(true)
    }
}
