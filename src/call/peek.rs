//! Showing the classifier the start of a body, and more of it for as long as it asks for more.
//!
//! No byte has reached the caller meanwhile, so a stream that fails here can still be retried.

use futures_util::future::BoxFuture;

use super::assess::{self, outcome_of_reply};
use super::plan::Plan;
use crate::retry::Verdict;
use crate::transport::{Framing, PartCounter, ReadAhead, Reply};

/// Gives the classifier's last verdict.
#[inline(never)]
pub(crate) fn classify<'a>(
    plan: &'a Plan<'_>,
    reply: &'a mut Reply,
) -> BoxFuture<'a, Option<Verdict>> {
    Box::pin(async move {
        let Plan { timeouts, template, .. } = plan;
        let (bytes, framing) = (plan.settings.classifier_peek, Framing::of(&reply.head.headers));
        let next_part = ReadAhead { bytes, time: Some(timeouts.read_or_default()) };
        let mut parts = PartCounter::default();
        // Beside a streamed upload, the first part may answer chunks that have yet to be sent.
        if framing == Framing::Bytes || template.is_streamed() {
            let of_round = plan.round().and_then(|round| round.read_ahead);
            let extent = ReadAhead::to_peek(reply.length, bytes).in_time_of(of_round);
            reply.read_ahead(extent, timeouts).await;
        } else {
            reply.read_part(&mut parts, 0, next_part, timeouts).await;
        }
        loop {
            let verdict = assess::classify(plan, || outcome_of_reply(plan, reply));
            let seen = parts.count(framing, reply.start_of_body());
            if verdict != Some(Verdict::ReadMore)
                || !reply.can_read_more(bytes)
                || !reply.read_part(&mut parts, seen, next_part, timeouts).await
            {
                return verdict;
            }
        }
    })
}
