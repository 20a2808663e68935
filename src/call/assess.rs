//! Gathering what is known about an attempt's result, and asking the user's hooks about it.

use http::StatusCode;
use reqwest_middleware::Result;
use url::Url;

use super::attempt::{AttemptContext, Sender};
use crate::limit::is_throttling;
use crate::report::ErrorKind;
use crate::retry::{
    AssessOptions, Assessment, Class, Effect, Idempotency, Observed, Outcome, Verdict,
};
use crate::transport::{AttemptProgress, KnownError, Reply, Sign, has_changed};
use crate::util::hook::Hook;
use crate::util::origin;

pub(super) struct RawResult<'a> {
    /// The URL that was sent, which an endpoint or a signer may have changed.
    pub(super) url: &'a Url,
    pub(super) result: &'a Result<Box<Reply>>,
    pub(super) progress: &'a AttemptProgress,
    /// The body of a 503 or a 408 may say what happened, but did not arrive.
    pub(super) lacks_explanation: bool,
}

impl Sender<'_> {
    /// Also tells whether the result refuses this attempt's token.
    #[inline]
    pub(super) fn assess(
        &self,
        raw: &RawResult<'_>,
        has_rate_limit: bool,
        context: AttemptContext,
    ) -> (Assessment, bool) {
        let settings = self.plan.settings();
        let outcome = self.outcome(raw);
        let verdict = settings.classifier.as_ref().and_then(|Hook(classify)| classify(&outcome));
        let options = AssessOptions {
            verdict,
            is_throttled: has_rate_limit
                && is_throttling(&outcome, settings.throttled_when.as_ref()),
            conflict_may_pass: self.plan.idempotency == Idempotency::KeyedWrite
                && context.effect != Effect::None,
            strict_rejections: settings.strict_rejections,
        };
        let mut assessment = Assessment::of(&outcome, options, || raw.observed());
        if assessment.class == Class::Success {
            return (assessment, false);
        }
        assessment.is_resent_at_once = context.may_resend_at_once
            && assessment.class == Class::Transient
            && self.may_resend(&assessment, context)
            && self.needs_our_resend(&outcome, raw.progress);
        (assessment, raw.refuses_token(verdict))
    }

    #[inline]
    fn outcome<'o>(&'o self, &RawResult { result, progress, .. }: &RawResult<'o>) -> Outcome<'o> {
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

    #[cold]
    fn may_resend(&self, assessment: &Assessment, context: AttemptContext) -> bool {
        let repeat = self.plan.repeat.with_strong_proof(assessment.never_left);
        let effect = assessment.effect.max(context.effect);
        repeat.allows(self.plan.idempotency, effect == Effect::Possible)
    }

    /// Whether the connection turned the request away, and reqwest has not resent it itself.
    #[cold]
    fn needs_our_resend(&self, outcome: &Outcome<'_>, progress: &AttemptProgress) -> bool {
        self.plan.template.is_replayable()
            && match outcome.known_error() {
                // reqwest resends these if it can clone the body, unless that is turned off.
                Some(KnownError::StreamRefused | KnownError::BeyondGoaway) => {
                    progress.is_tracked() || progress.signs.has(Sign::OurClient)
                }
                known_error => known_error == Some(KnownError::NeverWritten),
            }
    }
}

impl<'a> RawResult<'a> {
    #[cold]
    fn observed(&self) -> Observed<'a> {
        let reached =
            self.result.as_ref().map_or_else(|error| error.url(), |reply| Some(&reply.url));
        let reply = self.result.as_ref().ok().filter(|_| !self.lacks_explanation);
        let body = reply.map(|reply| reply.start_of_body());
        Observed { body, ..self.progress.observed(self.url, reached) }
    }

    /// An answer from another origin, which a redirect led to, is not about our token.
    #[cold]
    fn refuses_token(&self, verdict: Option<Verdict>) -> bool {
        let reply = self.result.as_ref().ok();
        let is_refusal = match verdict {
            Some(Verdict::RefreshToken) => true,
            Some(Verdict::Success | Verdict::Permanent) => false,
            _ => reply.is_some_and(|reply| reply.head.status == StatusCode::UNAUTHORIZED),
        };
        let is_foreign =
            |to: &Url| has_changed(self.url, to) && origin::of(self.url) != origin::of(to);
        is_refusal && !reply.is_some_and(|reply| is_foreign(&reply.url))
    }
}
