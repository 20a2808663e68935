//! The states in which an answer may mislead, or a hook has its say.

use std::time::Duration;

use reqwest_resilience::{CircuitState, Repeat, StopReason};

use super::{IsReached, resent_after, stopped};
use crate::fault::{Answer, Code, Flow};
use crate::issuer::Mark;
use crate::oracle::Story;
use crate::page::{CDN, Page};
use crate::signer::SignerAct;
use crate::trace::{Exchange, Refresh};

pub(super) const STATES: &[(&str, IsReached)] = &[
    ("applied write held back after Envoy's reset", |it| {
        held_back_after(it, |it| it.was_lost_by_envoy())
    }),
    ("applied, then Envoy's reset behind a CDN", |it| {
        applied(it, |it| it.answer().is_some_and(|it| it.page.server() == Some(CDN)))
    }),
    ("applied, then Envoy's reset with a broken body", |it| {
        applied(it, |it| it.was_lost_by_envoy() && it.answer().is_some_and(|it| it.breaks_off()))
    }),
    ("applied write held back after a bare 503 or 408 that came at once", |story| {
        let is_quick = |it: &Exchange| it.was_unavailable() && it.step.delay.is_zero();
        !story.settings.strict_rejections
            && held_back_after(story, |it| is_quick(it) && !it.was_lost_by_envoy())
    }),
    ("applied write held back by `strict_rejections`", |story| {
        held_back_after(story, |it| it.answer().is_some_and(Answer::shows_refusal))
    }),
    ("applied write held back after a 52x or an unregistered 5xx", |it| {
        held_back_after(it, |it| is_of_cdn(it) || is_unregistered(it))
    }),
    ("applied, then a 408", |it| applied(it, |it| it.status() == Some(408))),
    ("applied, then a 499", |it| applied(it, |it| it.status() == Some(499))),
    ("applied, then a 529", |it| applied(it, |it| it.status() == Some(529))),
    ("bare write resent by default, since it never left", |it| {
        let is_default = it.is_bare_write() && it.rules.repeat == Repeat::IfIdempotent;
        is_default && resent_after(it, |it| !it.step.reaches_the_server() && !it.was_postponed())
    }),
    ("bare write resent after Envoy's refusal", |it| {
        let is_envoy = |it: &Exchange| it.answer().is_some_and(|it| it.page != Page::Document);
        needs_rejection(it) && resent_after(it, is_envoy)
    }),
    ("Envoy's refusal read in pieces", |story| {
        story.exchanges.iter().any(|it| {
            it.answer().is_some_and(|it| it.page != Page::Document && it.flow == Flow::Trickle)
                && story.must_count_as_rejected(it)
        })
    }),
    ("rejected by a slow 503 with `Retry-After`", |story| {
        not_acted(story, |it| it.was_unavailable() && it.step.delay >= Duration::from_secs(2))
    }),
    ("keyed write resent after a 503 that shows a refusal and a 409", |story| {
        matches!(story.exchanges[..], [first, second, third, ..] if story.may_count_as_rejected(first)
            && first.was_unavailable()
            && second.status() == Some(409)
            && !second.failed_transiently()
            && !third.is_hedge)
    }),
    ("resent after a 52x", |it| resent_after(it, is_of_cdn)),
    ("resent after an unregistered 5xx", |it| resent_after(it, is_unregistered)),
    ("circuit opened by a 52x or an unregistered 5xx", |story| {
        let opened = story.trace.seen.changes.iter().filter(|it| it.state == CircuitState::Open);
        let is_new = |it: &&&Exchange| is_of_cdn(it) || is_unregistered(it);
        let mut failures = story.exchanges.iter().filter(is_new);
        failures.any(|it| opened.clone().any(|change| change.at == it.ended()))
    }),
    ("deadline during a connect", |story| {
        not_acted(story, |it| it.acted.is_none() && it.closed == story.deadline())
    }),
    ("cancelled during a connect", |story| {
        story.was_cancelled()
            && not_acted(story, |it| it.acted.is_none() && it.closed == Some(story.ending.ended))
    }),
    ("bare write resent on the classifier's word", |it| {
        needs_rejection(it) && resent_after(it, |it| code(it) == Some(Code::Busy))
    }),
    ("token refreshed on the classifier's word", |it| {
        resent_after(it, |it| code(it) == Some(Code::TokenLapsed))
    }),
    ("bare write resent after a middleware's `NotSent`", |it| {
        it.is_bare_write() && resent_after(it, Exchange::was_postponed)
    }),
    ("retry on loan put off by a middleware", |it| {
        it.settings.budget.is_some()
            && matches!(it.exchanges[..], [first, second, _, ..]
                if first.failed_transiently() && second.was_postponed())
    }),
    ("stopped: not sent", |it| stopped(it, StopReason::NotSent)),
    ("sent after the signer's `NotSent`", |it| {
        !it.exchanges.is_empty()
            && it.signings.first().is_some_and(|it| it.postponed_by().is_some())
    }),
    ("signer cut off", |it| it.signings.iter().any(|it| it.act == SignerAct::Hang)),
    ("signed again with another token", |story| {
        matches!(story.signings[..], [first, second, ..] if first.act == SignerAct::Sign
            && first.token != second.token
            && story.exchanges.first().is_some_and(|it| it.token == second.token))
    }),
    ("signed after a wait in the queue", |it| {
        let waited = it.signings.first().is_some_and(|first| first.began > it.ending.began);
        waited && !it.settings.auth && !it.exchanges.is_empty()
    }),
    ("refused by a circuit that opened during the signing", |story| {
        stopped(story, StopReason::CircuitOpen)
            && story.exchanges.is_empty()
            && story.signings.last().is_some_and(|it| it.act == SignerAct::Sign)
    }),
    ("hedge signed", |it| it.exchanges.iter().any(|it| it.is_hedge && it.signature.is_some())),
    ("outwaited a refresher's transient error", |story| {
        outwaited(story, |it| {
            it.has_answered && it.failure(story.settings) == Some(Mark::Transient)
        })
    }),
    ("outwaited a refresher's `NotSent`", |story| {
        outwaited(story, |it| matches!(it.failure(story.settings), Some(Mark::NotSent(_))))
    }),
    ("outwaited a refresh that hit `refresh_timeout`", |it| outwaited(it, |it| !it.has_answered)),
    ("stopped by a refresher's permanent error", |story| {
        let failure = story.refreshes().last().and_then(|it| it.failure(story.settings));
        stopped(story, StopReason::NoToken) && failure == Some(Mark::Permanent)
    }),
    ("sent a token that arrived expired", |story| {
        let mut tokens = story.exchanges.iter().filter_map(|it| story.trace.refresh_of(it));
        tokens.any(|it| it.expires() == it.issued())
    }),
];

/// Whether only a rejection lets the call resend.
fn needs_rejection(story: &Story<'_>) -> bool {
    story.is_bare_write() && story.rules.repeat == Repeat::IfRejected
}

fn applied(story: &Story<'_>, holds: impl Fn(&Exchange) -> bool) -> bool {
    story.is_bare_write() && story.exchanges.iter().any(|it| it.applied && holds(it))
}

fn held_back_after(story: &Story<'_>, holds: impl Fn(&Exchange) -> bool) -> bool {
    needs_rejection(story)
        && stopped(story, StopReason::UnsafeToResend)
        && story.exchanges.last().is_some_and(|it| it.applied && holds(it))
}

fn not_acted(story: &Story<'_>, holds: impl Fn(&Exchange) -> bool) -> bool {
    story.ending.history.as_ref().is_some_and(|it| !it.may_have_acted())
        && story.exchanges.iter().any(|it| holds(it))
}

/// The call was there when its partition's first refresh failed, and still got a token.
fn outwaited(story: &Story<'_>, holds: impl Fn(&Refresh) -> bool) -> bool {
    let failed = story.refreshes().next().filter(|it| holds(it)).and_then(|it| it.ended);
    story.ending.began < failed.unwrap_or(Duration::ZERO)
        && story.exchanges.first().is_some_and(|it| it.token.is_some())
}

fn code(exchange: &Exchange) -> Option<Code> {
    exchange.answer()?.code
}

fn is_of_cdn(exchange: &Exchange) -> bool {
    exchange.answer().is_some_and(|it| it.status > 502 && it.counts_as() == 502)
}

fn is_unregistered(exchange: &Exchange) -> bool {
    exchange.answer().is_some_and(|it| it.status > 500 && it.counts_as() == 500)
}
