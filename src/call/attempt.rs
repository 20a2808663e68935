//! One admitted attempt: send it under the timeouts, assess the result, and settle.

use std::sync::Arc;

use http::Extensions;
use reqwest_middleware::Next;
use tokio::time::Instant;

use super::admission::Admission;
use super::assess::RawResult;
use super::exchange::Exchange;
use super::feedback::{Feedback, TokenFeedback};
use super::gates::Gates;
use super::plan::Plan;
use super::result::AttemptResult;
use crate::auth::isolation;
use crate::limit::Permits;
use crate::retry::{Assessment, Class, Effect, Idempotency, Repeat, proxy};
use crate::transport::{AttemptProgress, OuterAttempt, ReadAhead, Reply};

pub(super) struct Sender<'a> {
    pub(super) plan: &'a Plan<'a>,
    pub(super) gates: &'a Gates<'a>,
    pub(super) next: Next<'a>,
}

/// What an attempt must know about the call so far.
#[derive(Clone, Copy)]
pub(super) struct AttemptContext {
    /// What the earlier attempts may have done.
    pub(super) effect: Effect,
    pub(super) after_refresh: bool,
    /// If the connection turns the request away unseen, the call may send it again at once.
    pub(super) may_resend_at_once: bool,
}

impl<'a> Sender<'a> {
    #[inline]
    pub(super) fn track(
        &self,
        admission: &Admission<'_>,
        extensions: &Extensions,
    ) -> Arc<AttemptProgress> {
        let outer = OuterAttempt::new(self.plan.repeat, extensions, self.plan.shared);
        // `Never` is for APIs that write over GET.
        let is_write =
            self.plan.idempotency != Idempotency::Read || self.plan.repeat == Repeat::Never;
        AttemptProgress::new(
            &self.plan.timeouts,
            self.plan.shared.clients.are_ours(),
            outer,
            admission.index,
            is_write,
            self.plan.is_nested,
            admission.at,
        )
    }

    pub(super) async fn attempt(
        &self,
        admission: &mut Admission<'a>,
        progress: &Arc<AttemptProgress>,
        context: AttemptContext,
        extensions: &mut Extensions,
    ) -> AttemptResult<'a> {
        let Plan { timeouts, template, .. } = self.plan;
        let endpoint = admission.endpoint();
        let changed_url = match (&admission.signed, endpoint) {
            (Some(signed), _) => Some(Box::new(signed.request.url().clone())),
            (None, Some(_)) => Some(Box::new(self.gates.url_at(endpoint).into_owned())),
            (None, None) => None,
        };
        let url = changed_url.as_deref().unwrap_or(template.request.url());
        self.mark_sent(admission);
        let mut result = {
            let mut sent =
                Exchange { sender: self, admission, progress, url }.run(extensions).await;
            if self.gates.isolates_request() {
                sent = sent.and_then(isolation::refuse_stored);
            }
            let upload = template.is_streamed().then(|| Arc::clone(progress));
            sent.map(|response| Box::new(Reply::new(response, timeouts, upload)))
        };

        let mut lacks_explanation = false;
        if let Ok(reply) = &mut result {
            if proxy::is_ambiguous(reply.head.status)
                && let Some(extent) = proxy::to_explain(&reply.head.headers, reply.length)
            {
                reply.read_ahead(extent, timeouts).await;
                lacks_explanation = !reply.has_read(extent);
            }
            if let Some(extent) = self.to_peek(reply) {
                reply.read_ahead(extent, timeouts).await;
            }
        }
        let raw = RawResult { url, result: &result, progress, lacks_explanation };
        let has_rate_limit = admission.permits.as_ref().is_some_and(Permits::has_rate_limit);
        let (mut assessment, is_token_refused) = self.assess(&raw, has_rate_limit, context);
        if let Ok(reply) = &mut result
            && self.verifies_body(&assessment)
        {
            if let Some(extent) = self.to_verify(reply) {
                reply.read_ahead(extent, timeouts).await;
            }
            if let Some(kind) = reply.body_failure() {
                assessment.body_broke(kind);
            }
        }

        let refused_token = admission.credential.as_ref().filter(|_| is_token_refused).cloned();
        let end = Instant::now();
        let feedback = Feedback {
            assessment: &assessment,
            head: result.as_ref().ok().map(|reply| &reply.head),
            latency: end - admission.at,
            end,
            token: match (is_token_refused, context.after_refresh) {
                (false, _) => TokenFeedback::NotRefused,
                (true, false) => TokenFeedback::Refused,
                (true, true) => TokenFeedback::RefusedAgain,
            },
        };
        let (index, latency) = (admission.index, feedback.latency);
        let reserved = self.gates.settle(admission, &feedback);
        if let (Some(permits), Ok(reply)) = (admission.permits.take(), &mut result) {
            reply.hold(permits);
            if let Some(reserved) = reserved {
                reply.head.extensions.insert(reserved);
            }
        }
        AttemptResult { index, endpoint, end, latency, result, assessment, refused_token }
    }

    /// Tells the limits and the endpoint that the request is about to leave.
    #[inline]
    fn mark_sent(&self, admission: &mut Admission<'_>) {
        if let Some(permits) = &mut admission.permits {
            permits.mark_used();
        }
        if let (Some(failover), Some(permit)) = (&self.gates.failover, &mut admission.endpoint) {
            failover.sending_to(permit.endpoint);
            permit.send(admission.at);
        }
    }

    /// Whether a break in the body counts as a failure of this attempt. It does if the answer is
    /// final, and a resend would get the same answer.
    #[inline]
    fn verifies_body(&self, assessment: &Assessment) -> bool {
        matches!(assessment.class, Class::Success | Class::Permanent)
            && !assessment.is_vetoed
            && self.plan.idempotency.answer_repeats()
    }

    #[inline]
    fn to_peek(&self, reply: &Reply) -> Option<ReadAhead> {
        ReadAhead::to_peek(&reply.head.headers, reply.length, self.plan.settings().classifier_peek)
    }

    #[inline]
    fn to_verify(&self, reply: &Reply) -> Option<ReadAhead> {
        ReadAhead::to_verify(
            &reply.head.headers,
            reply.length,
            self.plan.settings().read_ahead_limit,
        )
    }
}
