//! A short cut for the commonest call: nothing holds its first attempt back, and that succeeds.
//!
//! What a call costs is mostly the code and memory that it touches, and this touches half as much
//! as the retry loop. It decides nothing: whatever is not a whole 2xx goes to the loop, as the
//! loop's own first attempt. The simulation checks that no caller can tell the two ways apart.

use std::mem;
use std::pin::pin;
use std::time::Duration;

use http::Extensions;
use reqwest::Response;
use smallvec::SmallVec;
use tokio::time::Instant;

use super::attempt::Sent;
use super::journal::Journal;
use super::plan::Plan;
use crate::report::{Attempt, History, StopReason};
use crate::transport::Reply;

impl Plan<'_> {
    /// Whether the first attempt needs no leave to go, and nobody but the budget hears of its end.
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

    /// Sends the first attempt, and ends the call if its answer is a whole 2xx.
    #[inline]
    pub(super) async fn express(&self, extensions: &mut Extensions) -> Result<Response, Sent> {
        let (watch, on_cancel) = (self.watch(extensions, self.start), OnCancel(self));
        let request = self.template.instantiate(None);
        let result = self.send(request, extensions, &watch, pin!(self.alarm(self.start))).await;
        mem::forget(on_cancel);

        let mut reply = match result {
            Ok(response) => Reply::new(response, &self.timeouts, None),
            Err(error) => return Err(Sent { result: Err(error), watch }),
        };
        let limit = self.shared.settings.read_ahead_limit;
        if !(reply.head.status.is_success() && reply.is_all_here(limit)) {
            return Err(Sent { result: Ok(Box::new(reply)), watch });
        }
        self.health.earn();
        let history = self.history_of_success(&reply);
        self.publish(&history, Some(0));
        Ok(reply.into_response(history))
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
            may_resend: self.repeat.allows(self.nature, true),
            cause: None,
        }
    }
}

/// Writes the journal of a call that is dropped in its first attempt.
struct OnCancel<'a>(&'a Plan<'a>);

impl Drop for OnCancel<'_> {
    #[cold]
    fn drop(&mut self) {
        Journal::new(self.0).begin(false, self.0.start);
    }
}
