//! No harm to a struggling server, call by call: retries are few, spaced, and stop when it asks.

use std::time::Duration;

use super::facts::Round;
use super::{Ruling, Story, ensure};
use crate::fault::Answer;
use crate::settings::Waits;
use crate::trace::Exchange;

pub(super) fn check(story: &Story<'_>) -> Ruling {
    let Story { settings, rules, .. } = story;
    let put_off = story.put_off_by_signer();
    let attempts = story.rounds().take(1).count() + story.retries().count() + put_off.start();
    ensure(attempts <= rules.max_attempts as usize, "a call makes at most `max_attempts`")?;
    for (n, (failed, retry)) in story.retries().enumerate() {
        ensure(
            failed.iter().any(|it| is_worth_a_retry(story, it)),
            "only a transient failure is retried",
        )?;
        ensure(
            !failed.iter().any(|it| it.declined_a_retry()),
            "`x-should-retry: false` stops the retries",
        )?;

        let waited = retry[0].arrived - failed.iter().map(|it| it.ended()).max().unwrap();
        let asked = failed.iter().filter_map(|it| it.retry_after()).max().unwrap_or_default();
        // Each attempt that the signer put off has moved the backoff on by a step.
        let backoff = (n..=n + put_off.end()).map(|n| shortest_wait(&settings.waits, n)).min();
        ensure(Some(waited) >= backoff, "a retry waits out the backoff")?;
        ensure(waited >= asked, "a retry waits out `Retry-After`")?;
        ensure(asked <= settings.max_retry_after, "a wait over the maximum ends the call")?;
    }
    let after_500 = story.retries().filter(|(failed, _)| failed.iter().all(|it| is_bare_500(it)));
    ensure(after_500.count() <= 1, "a 500 is retried once")?;
    story.rounds().try_for_each(|round| check_hedge(story, round))
}

/// No call fails for want of a credit sooner than its own retries would have taken.
pub(super) fn has_waited_enough(story: &Story<'_>) -> bool {
    let Some(failed_at) = story.last_round().iter().map(|it| it.ended()).max() else {
        return false;
    };
    let made = story.retries().count() + story.put_off_by_signer().end();
    let last = story.rules.max_attempts as usize - 1;
    let has_one_left = story.last_round().iter().any(|it| is_bare_500(it));
    let left = made..if has_one_left { last.min(made + 1) } else { last };
    let own_waits: Duration = left.map(|n| shortest_wait(&story.settings.waits, n)).sum();
    let ended = story.ending.ended;
    let is_late = |deadline| ended + story.time_for_an_attempt() >= deadline;
    ended >= failed_at + own_waits || story.deadline().is_some_and(is_late)
}

pub(super) fn is_bare_500(exchange: &Exchange) -> bool {
    exchange
        .answer()
        .is_some_and(|it| it.counts_as() == 500 && it.should_retry.is_none() && it.code.is_none())
}

fn is_worth_a_retry(story: &Story<'_>, exchange: &Exchange) -> bool {
    let answer_repeats = story.call.method.is_safe() || story.is_keyed();
    let mut earlier = story.exchanges.iter().filter(|it| it.id < exchange.id);
    let may_be_running =
        earlier.any(|it| it.was_unavailable() || !story.must_count_as_rejected(it));
    exchange.failed_transiently()
        || exchange.was_postponed()
        || (answer_repeats && exchange.answer().is_some_and(Answer::breaks_off))
        || (is_keyed_conflict(story, exchange) && may_be_running)
}

/// A keyed write's 409 after an unknown outcome, or after any 503 or 408, is worth a retry.
pub(super) fn is_passing_conflict(story: &Story<'_>, exchange: &Exchange) -> bool {
    let mut earlier = story.exchanges.iter().filter(|it| it.id < exchange.id);
    is_keyed_conflict(story, exchange)
        && earlier.any(|it| it.was_unavailable() || !story.may_count_as_rejected(it))
}

fn is_keyed_conflict(story: &Story<'_>, exchange: &Exchange) -> bool {
    exchange.status() == Some(409) && story.is_keyed() && !story.call.method.is_safe()
}

fn shortest_wait(waits: &Waits, n: usize) -> Duration {
    match waits {
        Waits::Exponential { base, cap } => {
            ((*base * 2_u32.pow(n as u32 + 1)).min(*cap) / 2).max(*base)
        }
        Waits::Schedule(waits) => waits[n.min(waits.len() - 1)],
    }
}

fn check_hedge(story: &Story<'_>, round: Round<'_>) -> Ruling {
    let is_allowed = match (round, story.settings.hedging) {
        ([_], _) => true,
        ([original, hedge], Some(hedging)) => {
            hedge.arrived >= original.arrived + hedging.delay
                && story.call.scope.is_none_or(|scope| !scope.no_retries)
        }
        _ => false,
    };
    ensure(is_allowed, "an attempt is hedged only if asked for, once, and after the delay")
}
