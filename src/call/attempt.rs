//! One attempt: stamp the token, send under the timeouts, classify, and tell the partition.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use http::{Extensions, StatusCode};
use reqwest::Request;
use reqwest_middleware::Result;
use tokio::time::Instant;
use url::Url;

use super::admit::Ticket;
use super::plan::Plan;
use crate::auth::Credential;
use crate::hook::Hook;
use crate::origin;
use crate::policy::classify::{Class, Outcome, Verdict, is_rejection, precedes_sending};
use crate::policy::pacer::Signal;
use crate::policy::read_ahead::ReadAhead;
use crate::policy::resend::Nature;
use crate::policy::retry_after;
use crate::report::ErrorKind;
use crate::scope::peer;
use crate::transport::{self, Enclosing, Reply, Watch, is_redirected};

/// What an attempt must know of the call so far.
#[derive(Clone, Copy)]
pub(super) struct Context {
    /// Its place in the history, from 0.
    pub(super) index: usize,
    pub(super) start: Instant,
    pub(super) may_have_acted: bool,
    pub(super) after_refresh: bool,
}

/// A finished attempt.
pub(super) struct Tried {
    pub(super) index: usize,
    pub(super) end: Instant,
    pub(super) result: Result<Reply>,
    pub(super) error_kind: Option<ErrorKind>,
    pub(super) class: Class,
    pub(super) throttled: bool,
    pub(super) may_have_acted: bool,
    pub(super) retry_after: Option<Duration>,
    /// Our token, if the answer was a 401 to it.
    pub(super) refused: Option<Arc<Credential>>,
}

impl Plan<'_> {
    pub(super) async fn attempt(
        &self,
        mut ticket: Ticket<'_>,
        context: Context,
        extensions: &mut Extensions,
    ) -> Tried {
        let Self { shared, timeouts, .. } = self;
        let enclosing = Enclosing::new(self.repeat, extensions);
        let watch = Watch::new(timeouts, shared.prepared.load(Relaxed), enclosing, context.start);
        let url = self.request().url();
        let request = self.stamp(&mut ticket, context);
        let sent =
            transport::send(self.next.clone(), request, extensions, url, timeouts, &watch).await;

        let upload = self.template.is_streamed().then(|| Arc::clone(&watch));
        let mut result = sent.map(|response| Reply::new(response, timeouts, upload));
        if let Ok(reply) = &mut result
            && let Some(peek) = ReadAhead::to_peek(
                &reply.head.headers,
                reply.length,
                shared.settings.classifier_peek,
            )
        {
            reply.read_ahead(peek, timeouts.wait_limit(Instant::now()).at).await;
        }
        let mut tried = self.classify(result, &watch, &ticket, context);
        self.verify_body(&mut tried).await;
        tried.end = Instant::now();
        self.settle(ticket, &tried, context);
        tried
    }

    fn stamp(&self, ticket: &mut Ticket<'_>, context: Context) -> Request {
        ticket.permit.iter_mut().for_each(|permit| permit.mark_used());
        let mut request = self.template.instantiate(ticket.upload.take().map(|upload| *upload));
        if let Some(credential) = &ticket.credential {
            request.headers_mut().insert(&credential.header, credential.value.clone());
        }
        if self.is_to_peer {
            let time_left = self.timeouts.deadline.map(|it| it.at.duration_since(context.start));
            peer::write(request.headers_mut(), time_left, context.index + 1);
        }
        request
    }

    fn classify(
        &self,
        result: Result<Reply>,
        watch: &Watch,
        ticket: &Ticket<'_>,
        context: Context,
    ) -> Tried {
        let (settings, url) = (&self.shared.settings, self.request().url());
        let error_kind = result.as_ref().err().map(|error| {
            if watch.upload_failed() { ErrorKind::RequestBody } else { ErrorKind::of(error) }
        });
        let body = result.as_ref().map_or(&[][..], Reply::start_of_body);
        let outcome = Outcome {
            method: self.request().method(),
            url,
            head: result.as_ref().map(|reply| (reply.head.status, &reply.head.headers)),
            error_kind,
            body: &body[..body.len().min(settings.classifier_peek)],
        };
        let verdict = settings.classifier.as_ref().and_then(|Hook(classify)| classify(&outcome));
        let throttled =
            self.limiter.as_ref().is_some_and(|limiter| limiter.settings.is_throttling(&outcome));
        let conflict_may_pass = self.nature == Nature::KeyedWrite && context.may_have_acted;
        let class = Class::of(&outcome, verdict, throttled, conflict_may_pass);

        // After a redirect, the first server has answered, and may have acted whatever came next.
        let redirected = |to: Option<&Url>| to.is_some_and(|to| is_redirected(url, to));
        let may_have_acted = match &result {
            Ok(reply) => !is_rejection(reply.head.status) || redirected(Some(&reply.url)),
            Err(error) => {
                !error_kind.is_some_and(precedes_sending)
                    || watch.has_connected()
                    || redirected(error.url())
            }
        };
        let by_header = outcome.headers().filter(|_| class != Class::Success);
        let by_header =
            by_header.and_then(|headers| retry_after::parse(headers, SystemTime::now()));
        let overruled = matches!(verdict, Some(Verdict::Success | Verdict::Permanent));
        let is_401 = result.as_ref().is_ok_and(|reply| {
            reply.head.status == StatusCode::UNAUTHORIZED
                && (!redirected(Some(&reply.url)) || origin::of(&reply.url) == origin::of(url))
        });
        Tried {
            index: context.index,
            end: context.start,
            error_kind,
            class,
            throttled: throttled && class.is_transient(),
            may_have_acted,
            retry_after: by_header.max(verdict.and_then(Verdict::wait)),
            refused: ticket.credential.clone().filter(|_| is_401 && !overruled),
            result,
        }
    }

    /// Reads a small final answer whole, so that a break in it is a failure of this attempt.
    async fn verify_body(&self, tried: &mut Tried) {
        let Ok(reply) = &mut tried.result else { return };
        let is_final = matches!(tried.class, Class::Success | Class::Permanent);
        let answer_repeats = matches!(self.nature, Nature::Read | Nature::KeyedWrite);
        let limit = self.shared.settings.read_ahead_limit;
        if is_final
            && answer_repeats
            && let Some(all) = ReadAhead::to_verify(&reply.head.headers, reply.length, limit)
        {
            reply.read_ahead(all, self.timeouts.wait_limit(Instant::now()).at).await;
            tried.error_kind = reply.body_failure();
            if tried.error_kind.is_some_and(|kind| Class::of_error(kind).is_transient()) {
                tried.class = Class::Transient;
            }
        }
    }

    fn settle(&self, ticket: Ticket<'_>, tried: &Tried, context: Context) {
        let (status, failed) = (tried.status(), tried.class.is_transient());
        if let (Some(tokens), Some(credential)) = (&self.tokens, &ticket.credential) {
            if tried.refused.is_some() {
                tokens.refused(credential, context.after_refresh, tried.end);
            } else if tried.is_answer() {
                tokens.accepted(credential);
            }
        }
        if let (Some(permit), Ok(reply)) = (&ticket.permit, &tried.result) {
            let signal = match (tried.throttled, failed) {
                (true, _) => Signal::Throttled { retry_after: tried.retry_after },
                (false, true) => Signal::Failed,
                (false, false) => Signal::Passed,
            };
            permit.record(signal, &reply.head.headers, tried.end);
        }
        if tried.is_answer() {
            self.health.earn();
        }
        // A final error, such as a malformed request, says nothing of the server's health.
        if status.is_some() || failed {
            let is_alive = tried.throttled || status.is_some_and(|status| status.is_client_error());
            self.announce(ticket.pass.settle(failed && !is_alive, tried.end));
        }
    }
}

impl Tried {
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
}
