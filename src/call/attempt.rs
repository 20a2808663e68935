//! One admitted attempt: stamp the token, send under the timeouts, assess the result, and settle.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use http::{Extensions, StatusCode};
use reqwest::Request;
use reqwest_middleware::{Next, Result};
use tokio::time::{Instant, sleep_until};

use super::admission::Admission;
use super::feedback::{Feedback, TokenFeedback};
use super::gates::Gates;
use super::plan::Plan;
use super::result::AttemptResult;
use crate::limit::is_throttling;
use crate::report::ErrorKind;
use crate::retry::{Assessment, Circumstances, Class, Idempotency, Outcome, Verdict};
use crate::scope::peer;
use crate::transport::{
    AttemptProgress, AttemptTimer, OuterAttempt, ReadAhead, Reply, is_redirected, send,
};
use crate::util::hook::Hook;
use crate::util::origin;

pub(super) struct Sender<'a> {
    pub(super) plan: &'a Plan<'a>,
    pub(super) gates: &'a Gates<'a>,
    pub(super) next: Next<'a>,
}

/// What an attempt must know about the call so far.
pub(super) struct AttemptContext {
    /// Its place in the history, from 0.
    pub(super) index: usize,
    pub(super) may_have_acted: bool,
    pub(super) after_refresh: bool,
}

impl Sender<'_> {
    pub(super) async fn attempt(
        &self,
        admission: &mut Admission<'_>,
        context: &AttemptContext,
        extensions: &mut Extensions,
    ) -> AttemptResult {
        let Plan { timeouts, template, .. } = self.plan;
        let progress = self.track(extensions, admission.at);
        let mut result = {
            let alarm = pin!(sleep_until(timeouts.first_alarm(admission.at)));
            let timer =
                AttemptTimer { timeouts, progress: &progress, alarm, url: template.request.url() };
            let sent =
                send(self.next.clone(), self.stamp(admission, context), extensions, timer).await;
            let upload = template.is_streamed().then(|| Arc::clone(&progress));
            sent.map(|response| Box::new(Reply::new(response, timeouts, upload)))
        };

        if let Ok(reply) = &mut result
            && let Some(extent) = self.to_peek(reply)
        {
            reply.read_ahead(extent, timeouts).await;
        }
        let (mut assessment, is_401) = self.assess(&result, &progress, admission, context);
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

        let refused_token = admission.credential.as_ref().filter(|_| is_401).cloned();
        let end = Instant::now();
        let feedback = Feedback {
            assessment: &assessment,
            head: result.as_ref().ok().map(|reply| &reply.head),
            latency: end - admission.at,
            end,
            token: match (is_401, context.after_refresh) {
                (false, _) => TokenFeedback::NotRefused,
                (true, false) => TokenFeedback::Refused,
                (true, true) => TokenFeedback::RefusedAgain,
            },
        };
        self.gates.settle(admission, &feedback);
        let (index, latency) = (context.index, feedback.latency);
        AttemptResult { index, end, latency, result, assessment, refused_token }
    }

    #[inline]
    fn track(&self, extensions: &Extensions, start: Instant) -> Arc<AttemptProgress> {
        let outer = OuterAttempt::new(self.plan.repeat, extensions);
        let is_prepared = self.plan.shared.is_prepared.load(Relaxed);
        AttemptProgress::new(&self.plan.timeouts, is_prepared, outer, start)
    }

    /// Makes the request that this attempt sends.
    #[inline]
    fn stamp(&self, admission: &mut Admission<'_>, context: &AttemptContext) -> Request {
        if let Some(permit) = &mut admission.rate {
            permit.mark_used();
        }
        let mut request = self.plan.template.instantiate(admission.upload.take());
        if let Some(credential) = &admission.credential {
            request.headers_mut().insert(&credential.header, credential.value.clone());
        }
        if self.plan.settings().api.is_peer {
            let time_left =
                self.plan.timeouts.deadline.map(|it| it.at.duration_since(admission.at));
            peer::write(request.headers_mut(), time_left, context.index + 1);
        }
        request
    }

    /// Also tells whether the result is a 401 that refuses this attempt's token.
    #[inline]
    fn assess(
        &self,
        result: &Result<Box<Reply>>,
        progress: &AttemptProgress,
        admission: &Admission<'_>,
        context: &AttemptContext,
    ) -> (Assessment, bool) {
        let (settings, outcome) = (self.plan.settings(), self.outcome(result, progress));
        let verdict = settings.classifier.as_ref().and_then(|Hook(classify)| classify(&outcome));
        let circumstances = Circumstances {
            verdict,
            is_throttled: admission.rate.is_some()
                && is_throttling(&outcome, settings.throttled_when.as_ref()),
            conflict_may_pass: self.plan.idempotency == Idempotency::KeyedWrite
                && context.may_have_acted,
        };
        let got_further = || match result {
            Ok(reply) => is_redirected(outcome.url, &reply.url),
            Err(error) => {
                progress.has_connected()
                    || error.url().is_some_and(|to| is_redirected(outcome.url, to))
            }
        };
        let is_401 = !matches!(verdict, Some(Verdict::Success | Verdict::Permanent))
            && result.as_ref().is_ok_and(|reply| self.is_own_401(reply));
        (Assessment::of(&outcome, circumstances, got_further), is_401)
    }

    #[inline]
    fn outcome<'o>(
        &'o self,
        result: &'o Result<Box<Reply>>,
        progress: &AttemptProgress,
    ) -> Outcome<'o> {
        let kind = |error| {
            if progress.upload_failed() { ErrorKind::RequestBody } else { ErrorKind::of(error) }
        };
        let body = result.as_ref().map_or(&[][..], |reply| reply.start_of_body());
        Outcome {
            method: self.plan.request().method(),
            url: self.plan.request().url(),
            head: result.as_ref().map(|reply| (reply.head.status, &reply.head.headers)),
            error_kind: result.as_ref().err().map(|error| kind(error)),
            body: &body[..body.len().min(self.plan.settings().classifier_peek)],
        }
    }

    /// A 401 from another origin, which a redirect led to, is not about our token.
    #[inline]
    fn is_own_401(&self, reply: &Reply) -> bool {
        let (from, to) = (self.plan.request().url(), &reply.url);
        reply.head.status == StatusCode::UNAUTHORIZED
            && (!is_redirected(from, to) || origin::of(from) == origin::of(to))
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
