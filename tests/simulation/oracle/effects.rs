//! What a client can know about a request's effect, and whether the history tells the truth of it.

use reqwest_resilience::History;

use super::{Ruling, Story, ensure};
use crate::fault::{Answer, Flow};
use crate::page::Page;
use crate::server::CHUNK_GAP;
use crate::trace::Exchange;

pub(super) fn check(story: &Story<'_>, history: &History) -> Ruling {
    let mut exchanges = story.exchanges.iter();
    if history.may_have_acted() {
        return ensure(
            !exchanges.all(|it| story.must_count_as_rejected(it)),
            "the history says if nothing left, or the server turned everything down",
        );
    }
    ensure(
        exchanges.clone().all(|it| !it.applied),
        "an applied request is never reported as not acted on",
    )?;
    ensure(
        exchanges.all(|it| story.may_count_as_rejected(it)),
        "the history says if the server may have acted",
    )
}

impl Story<'_> {
    /// Whether there is a proof that the server did not act.
    pub(crate) fn may_count_as_rejected(&self, exchange: &Exchange) -> bool {
        match exchange.answer() {
            None => !exchange.step.reaches_the_server(),
            Some(Answer { redirected: true, .. }) => false,
            Some(Answer { code: Some(_), .. }) => true,
            Some(answer) if exchange.was_unavailable() => {
                answer.shows_refusal() && !self.settings.strict_rejections
            }
            Some(answer) => (400..499).contains(&answer.status),
        }
    }

    /// Whether the client was sure to see that proof.
    pub(crate) fn must_count_as_rejected(&self, exchange: &Exchange) -> bool {
        self.may_count_as_rejected(exchange)
            && match exchange.answer() {
                None if self.sees_connects() || exchange.was_postponed() => true,
                // A write may have been redirected unseen before its connect failed.
                None => exchange.acted.is_some() && self.call.method.is_safe(),
                Some(answer) => answer.flow == Flow::AtOnce || self.heard_out(exchange, answer),
            }
    }

    /// For an answer whose body is slow. The client may have left while it read the body, and
    /// Envoy's answer is a refusal only by what its body says.
    fn heard_out(&self, exchange: &Exchange, answer: Answer) -> bool {
        let may_have_left = self.was_cancelled() || self.exchanges.iter().any(|it| it.is_hedge);
        !may_have_left && (answer.page == Page::Document || self.had_body(exchange, answer))
    }

    /// Whether the answer's body was sure to be whole before the deadline.
    fn had_body(&self, exchange: &Exchange, answer: Answer) -> bool {
        match answer.flow {
            Flow::AtOnce => true,
            Flow::Trickle => self.deadline().is_none_or(|it| exchange.ended() + 2 * CHUNK_GAP < it),
            Flow::Cut | Flow::Stall => false,
        }
    }
}

impl Exchange {
    /// It got a 503 or a 408 that the user's classifier has no word on.
    pub(crate) fn was_unavailable(&self) -> bool {
        self.answer().is_some_and(|it| it.code.is_none() && matches!(it.counts_as(), 408 | 503))
    }

    pub(crate) fn was_lost_by_envoy(&self) -> bool {
        self.answer().is_some_and(|it| matches!(it.page, Page::Envoy { forwarded: true, .. }))
    }
}
