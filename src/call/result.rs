//! A finished attempt, and what it means.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use http::StatusCode;
use reqwest_middleware::Result;
use tokio::time::Instant;

use super::attempt::Context;
use super::plan::Plan;
use crate::auth::Credential;
use crate::report::ErrorKind;
use crate::retry::classify::{Class, Outcome, Verdict, may_have_acted};
use crate::retry::repeat::Idempotency;
use crate::retry::retry_after;
use crate::transport::{AttemptProgress, Reply, is_redirected};
use crate::util::hook::Hook;
use crate::util::origin;

pub(super) struct AttemptResult {
    /// Its place in the history.
    pub(super) index: usize,
    pub(super) end: Instant,
    pub(super) result: Result<Box<Reply>>,
    /// Of the error, or of a break in the body.
    pub(super) error_kind: Option<ErrorKind>,
    pub(super) class: Class,
    /// The classifier or the server said not to retry this.
    pub(super) vetoed: bool,
    pub(super) throttled: bool,
    pub(super) may_have_acted: bool,
    pub(super) retry_after: Option<Duration>,
    /// Our token, if the answer was a 401 to it.
    pub(super) refused: Option<Arc<Credential>>,
}

impl Plan<'_> {
    pub(super) fn classify(
        &self,
        result: Result<Box<Reply>>,
        progress: &AttemptProgress,
        credential: Option<&Arc<Credential>>,
        context: Context,
    ) -> AttemptResult {
        let outcome = self.outcome(&result, progress);
        let classifier = self.shared.settings.classifier.as_ref();
        let verdict = classifier.and_then(|Hook(classify)| classify(&outcome));
        let throttled = self.limiter.as_ref().is_some_and(|it| it.settings.is_throttling(&outcome));
        let conflict_may_pass =
            self.idempotency == Idempotency::KeyedWrite && context.may_have_acted;
        let class = Class::of(&outcome, verdict, throttled, conflict_may_pass);

        let failure_headers = outcome.headers().filter(|_| class != Class::Success);
        let asked = failure_headers.and_then(|it| retry_after::parse(it, SystemTime::now()));
        let got_further = || match &result {
            Ok(reply) => is_redirected(outcome.url, &reply.url),
            Err(error) => {
                progress.has_connected()
                    || error.url().is_some_and(|to| is_redirected(outcome.url, to))
            }
        };
        let is_settled = matches!(verdict, Some(Verdict::Success | Verdict::Permanent));
        let is_refusal = !is_settled && result.as_ref().is_ok_and(|reply| self.is_own_401(reply));
        AttemptResult {
            index: context.index,
            end: context.start,
            error_kind: outcome.error_kind,
            class,
            vetoed: outcome.is_vetoed(verdict),
            throttled: throttled && class.is_transient(),
            may_have_acted: may_have_acted(&outcome) || got_further(),
            retry_after: asked.max(verdict.and_then(Verdict::wait)),
            refused: credential.filter(|_| is_refusal).cloned(),
            result,
        }
    }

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
            method: self.request().method(),
            url: self.request().url(),
            head: result.as_ref().map(|reply| (reply.head.status, &reply.head.headers)),
            error_kind: result.as_ref().err().map(|error| kind(error)),
            body: &body[..body.len().min(self.shared.settings.classifier_peek)],
        }
    }

    /// A 401 from an origin that a redirect led to is not about our token.
    fn is_own_401(&self, reply: &Reply) -> bool {
        let (from, to) = (self.request().url(), &reply.url);
        reply.head.status == StatusCode::UNAUTHORIZED
            && (!is_redirected(from, to) || origin::of(from) == origin::of(to))
    }
}

impl AttemptResult {
    pub(super) fn status(&self) -> Option<StatusCode> {
        self.result.as_ref().ok().map(|reply| reply.head.status)
    }

    /// Whether a response came that is no transient failure.
    pub(super) fn is_answer(&self) -> bool {
        self.result.is_ok() && !self.class.is_transient()
    }

    /// Whether this is a final answer whose body broke.
    pub(super) fn is_cut_short(&self) -> bool {
        self.result.is_ok() && self.error_kind.is_some()
    }

    /// Whether this tells the caller more than an `earlier` answer that was cut short.
    pub(super) fn does_better_than(&self, earlier: &Self, idempotency: Idempotency) -> bool {
        let succeeded = |tried: &Self| tried.status().is_some_and(|status| status.is_success());
        // That a write was applied matters more than anything its retry was told.
        let hides_success =
            idempotency != Idempotency::Read && succeeded(earlier) && !succeeded(self);
        (self.is_answer() || self.is_cut_short()) && !hides_success
    }
}
