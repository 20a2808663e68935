//! What a client can know about a request's effect, and whether the history tells the truth of it.
//!
//! The server knows whether it applied a request, and the client knows only what the answer shows.
//! The two differ in one place, where the promise ends: see [`Story::was_misled_by`].

use std::time::Duration;

use super::{Ruling, Story, ensure};
use crate::History;
use crate::simulation::fault::{Answer, Flow};
use crate::simulation::page::{CDN, Page};
use crate::simulation::server::CHUNK_GAP;
use crate::simulation::trace::Exchange;

/// A 503 that takes this long, and names no wait, is taken for a timeout.
const SLOW: Duration = Duration::from_secs(2);

pub(super) fn check(story: &Story<'_>, history: &History) -> Ruling {
    let mut exchanges = story.exchanges.iter();
    if history.may_have_acted() {
        return ensure(
            !exchanges.all(|it| story.must_count_as_rejected(it)),
            "the history says if nothing left, or the server turned everything down",
        );
    }
    ensure(
        exchanges.clone().all(|it| !it.applied || story.was_misled_by(it)),
        "an applied request is never reported as not acted on",
    )?;
    ensure(
        exchanges.all(|it| story.may_count_as_rejected(it)),
        "the history says if the server may have acted",
    )
}

impl Story<'_> {
    /// Where the promise ends: the server applied the request, but a 503 or a 408 showed nothing of
    /// that, and the user did not ask for `strict_rejections`.
    pub(crate) fn was_misled_by(&self, exchange: &Exchange) -> bool {
        exchange.applied && self.shows_nothing(exchange) && !self.settings.strict_rejections
    }

    /// Whether the client may take it that the server did not act.
    pub(crate) fn may_count_as_rejected(&self, exchange: &Exchange) -> bool {
        match exchange.answer() {
            None => !exchange.step.reaches_the_server(),
            Some(Answer { redirected: true, .. }) => false,
            Some(Answer { code: Some(_), .. }) => true,
            Some(_) if exchange.was_unavailable() => {
                self.shows_nothing(exchange) && !self.settings.strict_rejections
            }
            Some(answer) => (400..500).contains(&answer.status),
        }
    }

    /// Whether it also had all the evidence for that.
    pub(crate) fn must_count_as_rejected(&self, exchange: &Exchange) -> bool {
        self.may_count_as_rejected(exchange)
            && match exchange.answer() {
                None => exchange.acted.is_some() || self.sees_connects(),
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

    /// Whether the request got a 503 or a 408 with no sign that the handler ran.
    pub(crate) fn shows_nothing(&self, exchange: &Exchange) -> bool {
        let Some(answer) = exchange.answer() else { return false };
        let looks_like_a_timeout = exchange.was_slow() && answer.retry_after.is_none();
        // Behind a CDN, only the body shows that the answer is Envoy's.
        let shows_envoy = answer.page.server() != Some(CDN) || self.had_body(exchange, answer);
        let shows_a_reset = exchange.was_lost_by_envoy() && shows_envoy;
        exchange.was_unavailable() && !(answer.redirected || looks_like_a_timeout || shows_a_reset)
    }
}

impl Exchange {
    /// It got a 503 or a 408 that the user's classifier has no word on.
    pub(crate) fn was_unavailable(&self) -> bool {
        self.answer().is_some_and(|it| it.code.is_none() && matches!(it.counts_as(), 408 | 503))
    }

    pub(crate) fn was_slow(&self) -> bool {
        self.ended() - self.last_read >= SLOW
    }

    pub(crate) fn was_lost_by_envoy(&self) -> bool {
        self.answer().is_some_and(|it| matches!(it.page, Page::Envoy { forwarded: true, .. }))
    }
}
