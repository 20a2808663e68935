//! A failure explains itself: what was tried, why it stopped, and whether the server may have
//! acted.

use reqwest_resilience::{Attempt, CircuitState, ErrorKind, History, Repeat, StopReason};

use super::facts::MAX_LOCAL_WAIT;
use super::retries::{is_bare_500, is_passing_conflict};
use super::{Ruling, Story, effects, ensure, retries};
use crate::call::Payload;
use crate::fault::Act;
use crate::signer::SignerAct;
use crate::trace::{Exchange, Told};

pub(super) fn check(story: &Story<'_>) -> Ruling {
    let Story { exchanges, ending, .. } = story;
    let history = ending.history.as_ref().ok_or("the handle has a history however a call ends")?;
    let carries_history = match &ending.told {
        Told::Response(response) => response.has_history,
        Told::Error(error) => error.has_history || !(error.is_timeout || exchanges.is_empty()),
        Told::Cancelled | Told::Hung => true,
    };
    ensure(carries_history, "every response, timeout and refusal carries the history")?;

    let attempts = history.attempts();
    ensure(
        attempts.len() == exchanges.len()
            && attempts.iter().zip(exchanges).all(|(attempt, seen)| describes(attempt, seen)),
        "the history lists the requests that the server saw",
    )?;
    ensure(
        exchanges.iter().all(|it| it.key.as_deref() == history.idempotency_key()),
        "the history has the key",
    )?;
    let was_not_sent = matches!(&ending.told, Told::Error(it) if it.kind == ErrorKind::NotSent);
    ensure(!was_not_sent || history.cause().is_some(), "the history has the hook's error")?;
    effects::check(story, history)?;
    ensure(is_true_reason(story, history), "the history says truly why the call stopped")
}

fn describes(attempt: &Attempt, exchange: &Exchange) -> bool {
    let status = attempt.status().map(|status| status.as_u16());
    // An attempt can be dropped while its body is read ahead.
    let was_dropped = attempt.error_kind() == Some(ErrorKind::Cancelled);
    attempt.is_hedge() == exchange.is_hedge
        && (status == exchange.status() || was_dropped)
        && (status.is_some() || attempt.error_kind().is_some())
        && attempt.duration() >= exchange.ended() - exchange.arrived
}

/// This also shows that a call does not stop without a reason, and so that it does retry.
fn is_true_reason(story: &Story<'_>, history: &History) -> bool {
    let Story { trace, settings, call, rules, exchanges, ending, .. } = story;
    let last_was =
        |holds: &dyn Fn(&Exchange) -> bool| story.last_round().iter().any(|it| holds(it));
    let did_body_break = matches!(&ending.told, Told::Response(it) if it.body.is_err());
    match history.stop_reason() {
        reason if story.was_cancelled() => reason == StopReason::Cancelled,
        StopReason::Cancelled => false,
        StopReason::Success => !did_body_break && last_was(&|it| it.status() == Some(200)),
        StopReason::BodyBroke => did_body_break && last_was(&|it| it.status() == Some(200)),
        StopReason::Permanent => last_was(&|it| {
            it.outcome() == Some(Act::FailForGood)
                || (it.status() >= Some(400)
                    && !it.failed_transiently()
                    && !it.was_unauthorized()
                    && !is_passing_conflict(story, it))
        }),
        StopReason::Unauthorized => {
            let refusals = exchanges.iter().filter(|it| it.refused_our_token()).count();
            last_was(&Exchange::was_unauthorized) && refusals != 1
        }
        StopReason::UnsafeToResend => {
            let is_in_doubt = exchanges.iter().any(|it| !story.must_count_as_rejected(it));
            !story.may_send_after(exchanges)
                || (story.is_bare_write() && rules.repeat != Repeat::Always && is_in_doubt)
        }
        StopReason::BodyNotReplayable => {
            matches!(call.payload, Some(Payload::LongStream | Payload::FactoryThatFailsLater))
        }
        StopReason::AttemptsExhausted => {
            let left = (rules.max_attempts as usize).saturating_sub(story.retries().count() + 1);
            story.put_off_by_signer().contains(&left)
                || exchanges.iter().filter(|it| is_bare_500(it)).count() > 1
        }
        StopReason::ServerDeclined => {
            last_was(&|it| it.answer().is_some_and(|answer| answer.should_retry == Some(false)))
        }
        StopReason::RetryAfterTooLong => {
            history.retry_after() > Some(settings.max_retry_after)
                && last_was(&|it| it.retry_after() == history.retry_after())
        }
        StopReason::Deadline => {
            rules.deadline.is_some() || ending.ended - ending.began >= MAX_LOCAL_WAIT
        }
        StopReason::BudgetSpent => settings.budget.is_some() && retries::has_waited_enough(story),
        StopReason::CircuitOpen => {
            let mut changes = trace
                .seen
                .changes
                .iter()
                .filter(|it| it.partition == settings.circuit_of(call.partition));
            history.retry_after().is_some()
                && (story.met_the_kill_switch()
                    || changes.any(|it| it.state == CircuitState::Open && it.at <= ending.ended))
        }
        StopReason::RateLimited => story.meets_a_limit() && history.retry_after().is_some(),
        StopReason::NoToken => settings.auth && history.cause().is_some(),
        StopReason::NotSent => history.cause().is_some() && signer_stopped(story, history),
        reason => panic!("the oracle has no rule for {reason:?}"),
    }
}

/// The signer failed, or it asked for a wait that the call had no attempt or time for.
fn signer_stopped(story: &Story<'_>, history: &History) -> bool {
    let Story { settings, rules, signings, ending, .. } = story;
    let Some(last) = signings.last().filter(|it| it.ended == Some(ending.ended)) else {
        return false;
    };
    let Some(wait) = last.postponed_by() else { return last.act == SignerAct::Fail };
    let attempts = story.rounds().count() + story.put_off_by_signer().end() + 1;
    let is_late = |deadline| {
        ending.ended + wait.max(settings.waits.longest()) + story.time_for_an_attempt() >= deadline
    };
    history.retry_after() == Some(wait)
        && (attempts >= rules.max_attempts as usize
            || wait > settings.max_retry_after
            || story.deadline().is_some_and(is_late))
}
