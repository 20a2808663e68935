//! No harm to a struggling server, call by call: retries are few, spaced, and stop when it asks.

use std::time::Duration;

use super::facts::Round;
use super::{Ruling, Story, ensure};
use crate::simulation::fault::Answer;
use crate::simulation::settings::Waits;
use crate::simulation::trace::Exchange;

pub(super) fn check(story: &Story<'_>) -> Ruling {
    let Story { settings, rules, .. } = story;
    for (n, (failed, retry)) in (0..).zip(story.retries()) {
        ensure(n + 2 <= rules.max_attempts, "a call makes at most `max_attempts`")?;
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
        ensure(waited >= shortest_wait(&settings.waits, n), "a retry waits out the backoff")?;
        ensure(waited >= asked, "a retry waits out `Retry-After`")?;
        ensure(asked <= settings.max_retry_after, "a wait over the maximum ends the call")?;
    }
    let after_500 = story.retries().filter(|(failed, _)| failed.iter().all(|it| is_bare_500(it)));
    ensure(after_500.count() <= 1, "a 500 is retried once")?;
    story.rounds().try_for_each(|round| check_hedge(story, round))
}

pub(super) fn is_bare_500(exchange: &Exchange) -> bool {
    matches!(exchange.answer(), Some(Answer { status: 500, should_retry: None, .. }))
}

fn is_worth_a_retry(story: &Story<'_>, exchange: &Exchange) -> bool {
    let answer_repeats = story.call.method.is_safe() || story.is_keyed();
    let mut earlier = story.exchanges.iter().filter(|it| it.id < exchange.id);
    // To the client, a connect that hangs unseen is an unknown outcome too.
    let may_be_running = earlier.any(|it| !it.was_rejected() || it.acted.is_none());
    exchange.failed_transiently()
        || (answer_repeats && exchange.answer().is_some_and(Answer::breaks_off))
        || (exchange.status() == Some(409) && story.is_keyed() && may_be_running)
}

fn shortest_wait(waits: &Waits, n: u32) -> Duration {
    match waits {
        Waits::Exponential { base, cap } => ((*base * 2_u32.pow(n + 1)).min(*cap) / 2).max(*base),
        Waits::Schedule(waits) => waits[(n as usize).min(waits.len() - 1)],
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
