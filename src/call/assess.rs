//! Gathering what is known about an attempt's result, and asking the user's hooks about it.

use http::StatusCode;
use reqwest_middleware::Result;
use url::Url;

use super::admission::Admission;
use super::plan::Plan;
use super::throttling;
use crate::idempotency::Idempotency;
use crate::limit::{Permits, is_throttling};
use crate::report::{Assessment, Class, Effect, ErrorKind};
use crate::retry::{AssessOptions, Outcome, Verdict};
use crate::transport::{AttemptProgress, KnownError, Observed, Reply, Sign, has_changed};
use crate::util::hook::Hook;
use crate::util::origin;

/// What an attempt must know about the call so far.
#[derive(Clone, Copy)]
pub(crate) struct AttemptContext {
    /// What the earlier attempts may have done.
    pub(crate) effect: Effect,
    /// The call has already refreshed the token that this attempt sends.
    pub(crate) after_refresh: bool,
    /// If the connection refuses the request, the call may resend it without a backoff.
    pub(crate) may_resend_at_once: bool,
}

pub(crate) struct RawResult<'a> {
    /// The URL that was sent, which an endpoint or a signer may have changed.
    pub(crate) url: &'a Url,
    pub(crate) result: &'a Result<Box<Reply>>,
    pub(crate) progress: &'a AttemptProgress,
    /// The body of a 503 or a 408 may say what happened, but did not arrive.
    pub(crate) lacks_explanation: bool,
}

impl<'a> RawResult<'a> {
    #[inline]
    pub(crate) fn assess(
        &self,
        admission: &Admission<'_>,
        verdict: Option<Verdict>,
        context: AttemptContext,
    ) -> Assessment {
        let plan = admission.gates.plan;
        let outcome = outcome(plan, self.result, self.progress);
        let options = AssessOptions {
            verdict,
            is_throttled: admission.permits.as_ref().is_some_and(Permits::has_rate_limit)
                && is_throttling(&outcome, plan.settings.throttled_when.as_ref()),
            conflict_may_pass: plan.idempotency == Idempotency::KeyedWrite
                && context.effect != Effect::None,
            strict_rejections: plan.settings.strict_rejections,
        };
        let mut assessment = Assessment::of(&outcome, options, || self.observed());
        if assessment.class != Class::Success {
            if verdict.is_none() && is_worth_a_new_connection(admission, &outcome) {
                assessment.class = Class::InternalError;
            }
            assessment.is_resent_at_once = context.may_resend_at_once
                && assessment.class == Class::Transient
                && may_resend(plan, &assessment, context)
                && self.needs_our_resend(plan, &outcome);
            assessment.refuses_token =
                admission.credential.is_some() && self.refuses_token(verdict);
        }
        if let (Some(failover), Some(at), Some(headers)) =
            (&admission.gates.failover, admission.endpoint(), outcome.headers())
        {
            throttling::record(failover, at, admission.at, headers, &mut assessment);
        }
        assessment
    }

    /// Whether the connection refused the request, and reqwest has not resent it itself.
    #[cold]
    fn needs_our_resend(&self, plan: &Plan<'_>, outcome: &Outcome<'_>) -> bool {
        plan.template.is_replayable()
            && match outcome.known_error() {
                // reqwest resends these if it can clone the body, unless that is turned off.
                Some(KnownError::StreamRefused | KnownError::BeyondGoaway) => {
                    self.progress.is_tracked() || self.progress.signs.has(Sign::OurClient)
                }
                known_error => known_error == Some(KnownError::NeverWritten),
            }
    }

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

/// Asks the user's classifier, if there is one.
#[inline]
pub(crate) fn classify<'a>(
    plan: &Plan<'_>,
    outcome: impl FnOnce() -> Outcome<'a>,
) -> Option<Verdict> {
    plan.settings.classifier.as_ref().and_then(|Hook(classify)| classify(&outcome()))
}

#[inline]
pub(crate) fn outcome<'a>(
    plan: &'a Plan<'_>,
    result: &'a Result<Box<Reply>>,
    progress: &AttemptProgress,
) -> Outcome<'a> {
    let error = match result {
        Ok(reply) => return outcome_of_reply(plan, reply),
        Err(error) => error,
    };
    let mut outcome = Outcome::new(plan.request().method(), plan.request().url(), Err(error));
    if progress.upload_failed() {
        outcome.error_kind = Some(ErrorKind::RequestBody);
    }
    outcome
}

#[inline]
pub(crate) fn outcome_of_reply<'a>(plan: &'a Plan<'_>, reply: &'a Reply) -> Outcome<'a> {
    let (body, peek) = (reply.start_of_body(), plan.settings.classifier_peek);
    let head = Ok((reply.head.status, &reply.head.headers));
    Outcome {
        body: &body[..body.len().min(peek)],
        has_whole_body: body.len() <= peek && reply.is_whole(),
        ..Outcome::new(plan.request().method(), plan.request().url(), head)
    }
}

/// Bytes that are not HTTP may be left over from the connection's last response, such as a body after
/// a 304. A new connection cures that. But the server may never speak HTTP, so like a 500 this gets
/// only one retry. A call that can move to another endpoint does that instead.
#[cold]
fn is_worth_a_new_connection(admission: &Admission<'_>, outcome: &Outcome<'_>) -> bool {
    let failover = admission.gates.failover.as_ref().filter(|failover| failover.moves_freely);
    outcome.error_kind == Some(ErrorKind::InvalidResponse)
        && outcome.known_error() != Some(KnownError::NotHttp2)
        && failover.is_none_or(|failover| failover.untried(admission.at).is_empty())
}

#[cold]
fn may_resend(plan: &Plan<'_>, assessment: &Assessment, context: AttemptContext) -> bool {
    let repeat = plan.repeat.with_strong_proof(assessment.never_left);
    let effect = assessment.effect.max(context.effect);
    repeat.allows(plan.idempotency, effect == Effect::Possible)
}
