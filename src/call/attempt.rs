//! One attempt: stamp the token, send under the timeouts, classify, and tell the partition.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use http::Extensions;
use reqwest::{Request, Response};
use reqwest_middleware::Result;
use tokio::time::{Instant, Sleep, sleep_until};

use super::admission::Ticket;
use super::plan::Plan;
use super::result::Tried;
use crate::limit::pacer::Signal;
use crate::report::{ErrorKind, Timeout};
use crate::retry::classify::Class;
use crate::scope::peer;
use crate::transport::read_ahead::ReadAhead;
use crate::transport::{Enclosing, Reply, Sentry, Watch, send};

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
    pub(super) watch: Arc<Watch>,
}

impl Plan<'_> {
    pub(super) async fn attempt(
        &self,
        mut ticket: Ticket<'_>,
        context: Context,
        extensions: &mut Extensions,
    ) -> Tried {
        let watch = self.watch(extensions, context.start);
        let request = self.stamp(&mut ticket, context);
        let result = self.send(request, extensions, &watch, pin!(self.alarm(context.start))).await;
        let upload = self.template.is_streamed().then(|| Arc::clone(&watch));
        let result = result.map(|response| Box::new(Reply::new(response, &self.timeouts, upload)));
        self.judge(Sent { result, watch }, ticket, context).await
    }

    #[inline]
    pub(super) fn watch(&self, extensions: &Extensions, start: Instant) -> Arc<Watch> {
        let enclosing = Enclosing::new(self.repeat, extensions);
        Watch::new(&self.timeouts, self.shared.prepared.load(Relaxed), enclosing, start)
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
        watch: &'s Arc<Watch>,
        alarm: Pin<&'s mut Sleep>,
    ) -> impl Future<Output = Result<Response>> {
        let sentry = Sentry { timeouts: &self.timeouts, watch, alarm, url: self.request().url() };
        send(self.next.clone(), request, extensions, sentry)
    }

    /// The half of an attempt that follows sending.
    pub(super) async fn judge(&self, sent: Sent, ticket: Ticket<'_>, context: Context) -> Tried {
        let Sent { mut result, watch } = sent;
        if let Ok(reply) = &mut result {
            let peek = self.shared.settings.classifier_peek;
            self.read_ahead(ReadAhead::to_peek(&reply.head.headers, reply.length, peek), reply)
                .await;
        }
        let mut tried = self.classify(result, &watch, ticket.credential.as_ref(), context);
        self.verify_body(&mut tried).await;
        tried.end = Instant::now();
        self.settle(ticket, &tried, context);
        tried
    }

    pub(super) async fn read_ahead(&self, extent: Option<ReadAhead>, reply: &mut Reply) {
        if let Some(extent) = extent {
            reply.read_ahead(extent, self.wait_limit().at).await;
        }
    }

    fn stamp(&self, ticket: &mut Ticket<'_>, context: Context) -> Request {
        if let Some(permit) = &mut ticket.permit {
            permit.mark_used();
        }
        let mut request = self.template.instantiate(ticket.upload.take());
        if let Some(credential) = &ticket.credential {
            request.headers_mut().insert(&credential.header, credential.value.clone());
        }
        if self.is_to_peer {
            let time_left = self.timeouts.deadline.map(|it| it.at.duration_since(context.start));
            peer::write(request.headers_mut(), time_left, context.index + 1);
        }
        request
    }

    /// Reads a small final answer whole, so that a break in it is a failure of this attempt.
    async fn verify_body(&self, tried: &mut Tried) {
        let is_final = matches!(tried.class, Class::Success | Class::Permanent);
        let Ok(reply) = &mut tried.result else { return };
        if !is_final || tried.vetoed || !self.nature.answer_repeats() {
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

    fn settle(&self, ticket: Ticket<'_>, tried: &Tried, context: Context) {
        if let (Some(tokens), Some(credential)) = (&self.tokens, &ticket.credential) {
            if tried.refused.is_some() {
                tokens.refused(credential, context.after_refresh, tried.end);
            } else if tried.is_answer() {
                tokens.accepted(credential);
            }
        }
        if let (Some(permit), Ok(reply)) = (&ticket.permit, &tried.result) {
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
            self.announce(ticket.pass.settle(failed, tried.end));
        }
    }

    /// What the breaker should make of an attempt. `None` if it says nothing of the server.
    fn server_failed(&self, tried: &Tried, context: Context) -> Option<bool> {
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
