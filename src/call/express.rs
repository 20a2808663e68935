//! A short cut for the commonest call: nothing holds its first attempt back, and that succeeds.
//!
//! What a call costs is mostly the code and memory that it touches, and this touches far less than
//! the retry loop. It takes the loop's own steps as far as they need no decision. Whatever is not a
//! sound 2xx then goes to the loop, as its first attempt. The simulation compares the two ways.

use std::mem;
use std::ops::ControlFlow;
use std::pin::pin;
use std::time::Duration;

use http::Extensions;
use reqwest::Response;
use smallvec::SmallVec;
use tokio::time::Instant;

use super::attempt::Sent;
use super::plan::Plan;
use super::recorder::Recorder;
use crate::report::{Attempt, History, StopReason};
use crate::transport::Reply;

impl Plan<'_> {
    /// Whether the first attempt needs no leave to go, and nobody but the budget hears of its end.
    ///
    /// This must rule out every refusal in [`Self::admit`], which the loop asks only after the fact.
    #[inline]
    pub(super) fn may_go_express(&self) -> bool {
        let settings = &self.shared.settings;
        settings.classifier.is_none()
            && settings.breaker.is_none()
            && self.tokens.is_none()
            && self.limiter.is_none()
            && self.hedge().is_none()
            && !self.is_to_peer
            && !self.template.is_streamed()
            && self.timeouts.deadline.is_none_or(|deadline| self.start < deadline.at)
            && self.validate().is_ok()
    }

    /// Sends the first attempt, and ends the call if its answer is a sound 2xx.
    #[inline]
    pub(super) async fn express(&self, extensions: &mut Extensions) -> ControlFlow<Response, Sent> {
        let (progress, on_cancel) = (self.progress(extensions, self.start), OnCancel(self));
        let request = self.template.instantiate(None);
        let result = self.send(request, extensions, &progress, pin!(self.alarm(self.start))).await;
        let mut result = result.map(|response| Reply::new(response, &self.timeouts, None));
        let succeeded = result.as_mut().is_ok_and(|reply| self.verify_now(reply));
        mem::forget(on_cancel);

        match result {
            Ok(reply) if succeeded => {
                self.health.earn();
                let history = self.history_of_success(&reply);
                self.publish(&history, Some(0));
                ControlFlow::Break(reply.into_response(history))
            }
            _ => ControlFlow::Continue(Sent { result: result.map(Box::new), progress }),
        }
    }

    /// Whether this is a 2xx whose body needs no waiting for. A body that the loop would not read
    /// must not be polled either, since that starts its read timeout.
    #[inline]
    fn verify_now(&self, reply: &mut Reply) -> bool {
        reply.head.status.is_success()
            && (!self.idempotency.answer_repeats()
                || self.to_verify(reply).is_none_or(|extent| reply.try_read_ahead(extent)))
    }

    #[inline]
    fn history_of_success(&self, reply: &Reply) -> History {
        let attempt = Attempt {
            status: Some(reply.head.status),
            error_kind: None,
            duration: Instant::now() - self.start,
            wait: Duration::ZERO,
            is_hedge: false,
        };
        History {
            attempts: SmallVec::from_buf([attempt]),
            key: self.key.clone(),
            stop_reason: StopReason::Success,
            retry_after: None,
            may_have_acted: true,
            may_resend: self.repeat.allows(self.idempotency, true),
            cause: None,
        }
    }
}

/// Writes the recorder of a call that is dropped in its first attempt.
struct OnCancel<'a>(&'a Plan<'a>);

impl Drop for OnCancel<'_> {
    #[cold]
    fn drop(&mut self) {
        // A recorder that is dropped with an attempt in flight reports it as cancelled.
        Recorder::new(self.0).begin(false, self.0.start);
    }
}
