//! One attempt: stamp the token, send under the timeouts, classify, and tell the partition.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use http::Extensions;
use reqwest::{Request, Response};
use reqwest_middleware::Result;
use tokio::time::{Instant, Sleep, sleep_until};

use super::admission::Admission;
use super::plan::Plan;
use super::result::AttemptResult;
use crate::limit::pacer::Signal;
use crate::report::{ErrorKind, Timeout};
use crate::retry::classify::Class;
use crate::scope::peer;
use crate::transport::read_ahead::ReadAhead;
use crate::transport::{AttemptProgress, AttemptTimer, OuterAttempt, Reply, send};

/// An attempt that a scope's deadline cuts sooner than this was not given a fair chance.
const FAIR_CHANCE: Duration = Duration::from_secs(1);

/// What an attempt must know of the call so far.
#[derive(Clone, Copy)]
pub(super) struct Context {
    /// Its place in the history, from 0.
    pub(super) index: usize,
    pub(super) start: Instant,
    pub(super) may_have_acted: bool,
    pub(super) after_refresh: bool,
}

/// What came back from sending, not yet judged.
pub(super) struct Sent {
    pub(super) result: Result<Box<Reply>>,
    pub(super) progress: Arc<AttemptProgress>,
}

impl Plan<'_> {
    pub(super) async fn attempt(
        &self,
        mut admission: Admission<'_>,
        context: Context,
        extensions: &mut Extensions,
    ) -> AttemptResult {
        let progress = self.progress(extensions, context.start);
        let request = self.stamp(&mut admission, context);
        let result =
            self.send(request, extensions, &progress, pin!(self.alarm(context.start))).await;
        let upload = self.template.is_streamed().then(|| Arc::clone(&progress));
        let result = result.map(|response| Box::new(Reply::new(response, &self.timeouts, upload)));
        self.judge(Sent { result, progress }, admission, context).await
    }

    #[inline]
    pub(super) fn progress(&self, extensions: &Extensions, start: Instant) -> Arc<AttemptProgress> {
        let outer = OuterAttempt::new(self.repeat, extensions);
        AttemptProgress::new(&self.timeouts, self.shared.prepared.load(Relaxed), outer, start)
    }

    #[inline]
    pub(super) fn alarm(&self, start: Instant) -> Sleep {
        sleep_until(self.timeouts.first_alarm(start))
    }

    #[inline(always)]
    pub(super) fn send<'s>(
        &'s self,
        request: Request,
        extensions: &'s mut Extensions,
        progress: &'s Arc<AttemptProgress>,
        alarm: Pin<&'s mut Sleep>,
    ) -> impl Future<Output = Result<Response>> {
        let timer =
            AttemptTimer { timeouts: &self.timeouts, progress, alarm, url: self.request().url() };
        send(self.next.clone(), request, extensions, timer)
    }

    /// The half of an attempt that follows sending.
    pub(super) async fn judge(
        &self,
        sent: Sent,
        admission: Admission<'_>,
        context: Context,
    ) -> AttemptResult {
        let Sent { mut result, progress } = sent;
        if let Ok(reply) = &mut result {
            let peek = self.shared.settings.classifier_peek;
            self.read_ahead(ReadAhead::to_peek(&reply.head.headers, reply.length, peek), reply)
                .await;
        }
        let mut tried = self.classify(result, &progress, admission.credential.as_ref(), context);
        self.verify_body(&mut tried).await;
        tried.end = Instant::now();
        self.settle(admission, &tried, context);
        tried
    }

    pub(super) async fn read_ahead(&self, extent: Option<ReadAhead>, reply: &mut Reply) {
        if let Some(extent) = extent {
            reply.read_ahead(extent, self.wait_limit().at).await;
        }
    }

    fn stamp(&self, admission: &mut Admission<'_>, context: Context) -> Request {
        if let Some(permit) = &mut admission.permit {
            permit.mark_used();
        }
        let mut request = self.template.instantiate(admission.upload.take());
        if let Some(credential) = &admission.credential {
            request.headers_mut().insert(&credential.header, credential.value.clone());
        }
        if self.is_to_peer {
            let time_left = self.timeouts.deadline.map(|it| it.at.duration_since(context.start));
            peer::write(request.headers_mut(), time_left, context.index + 1);
        }
        request
    }

    /// Reads a small final answer whole, so that a break in it is a failure of this attempt.
    async fn verify_body(&self, tried: &mut AttemptResult) {
        let is_final = matches!(tried.class, Class::Success | Class::Permanent);
        let Ok(reply) = &mut tried.result else { return };
        if !is_final || tried.vetoed || !self.idempotency.answer_repeats() {
            return;
        }
        self.read_ahead(self.to_verify(reply), reply).await;
        tried.error_kind = reply.body_failure();
        if tried.error_kind.is_some_and(|kind| Class::of_error(kind).is_transient()) {
            tried.class = Class::Transient;
        }
    }

    #[inline]
    pub(super) fn to_verify(&self, reply: &Reply) -> Option<ReadAhead> {
        ReadAhead::to_verify(
            &reply.head.headers,
            reply.length,
            self.shared.settings.read_ahead_limit,
        )
    }

    fn settle(&self, admission: Admission<'_>, tried: &AttemptResult, context: Context) {
        if let (Some(tokens), Some(credential)) = (&self.tokens, &admission.credential) {
            if tried.refused.is_some() {
                tokens.refused(credential, context.after_refresh, tried.end);
            } else if tried.is_answer() {
                tokens.accepted(credential);
            }
        }
        if let (Some(permit), Ok(reply)) = (&admission.permit, &tried.result) {
            let signal = match (tried.throttled, tried.is_answer()) {
                (true, _) => Signal::Throttled { retry_after: tried.retry_after },
                (false, true) => Signal::Passed,
                (false, false) => Signal::Failed,
            };
            permit.record(signal, &reply.head.headers, tried.end);
        }
        if tried.is_answer() {
            self.health.earn();
        }
        if let Some(failed) = self.server_failed(tried, context) {
            self.announce(admission.pass.settle(failed, tried.end));
        }
    }

    /// What the breaker should make of an attempt. `None` if it says nothing of the server.
    fn server_failed(&self, tried: &AttemptResult, context: Context) -> Option<bool> {
        let failed = tried.class.is_transient();
        if let Some(status) = tried.status() {
            return Some(failed && !tried.throttled && !status.is_client_error());
        }
        // Callers with a sliver of their time left must not open the circuit for all the others.
        let was_hurried = tried.error_kind == Some(ErrorKind::Deadline)
            && self.timeouts.deadline.is_some_and(|it| matches!(it.timeout, Timeout::Scope(_)))
            && tried.end - context.start < FAIR_CHANCE;
        (failed && !was_hurried).then_some(true)
    }
}
