//! Counting the runs that reach each state in which a promise is at stake.
//!
//! A rule about hedges holds trivially if no run hedges, so a change to the scenarios or to the
//! crate that makes such a state rare fails the test.

mod outcomes;

use std::fmt;

use reqwest_resilience::{CircuitState, StopReason};

use super::call::{Partition, Payload};
use super::fault::Answer;
use super::oracle::Story;
use super::trace::{Exchange, Told, Trace};

/// Each state must come up in one run of this many.
const ONE_IN: u64 = 1000;

type IsReached = fn(&Story<'_>) -> bool;

const STATES: &[(&str, IsReached)] = &[
    ("stopped: unauthorized", |it| stopped(it, StopReason::Unauthorized)),
    ("stopped: unsafe to resend", |it| stopped(it, StopReason::UnsafeToResend)),
    ("stopped: body not replayable", |it| stopped(it, StopReason::BodyNotReplayable)),
    ("stopped: attempts exhausted", |it| stopped(it, StopReason::AttemptsExhausted)),
    ("stopped: server declined", |it| stopped(it, StopReason::ServerDeclined)),
    ("stopped: wait too long", |it| stopped(it, StopReason::RetryAfterTooLong)),
    ("stopped: budget spent", |it| stopped(it, StopReason::BudgetSpent)),
    ("stopped: circuit open", |it| stopped(it, StopReason::CircuitOpen)),
    ("stopped: rate limited", |it| stopped(it, StopReason::RateLimited)),
    ("stopped: no token", |it| stopped(it, StopReason::NoToken)),
    ("stopped: body broke", |it| stopped(it, StopReason::BodyBroke)),
    ("stopped at the deadline", |it| it.deadline() == Some(it.ending.ended)),
    ("stopped ahead of the deadline", |it| {
        stopped(it, StopReason::Deadline) && it.deadline() > Some(it.ending.ended)
    }),
    ("stopped waiting, with no deadline", |it| {
        stopped(it, StopReason::Deadline) && it.deadline().is_none()
    }),
    ("keyed write resent after an unknown outcome", |it| {
        let is_unknown = |exchange: &Exchange| !it.may_count_as_rejected(exchange);
        it.is_keyed() && !it.call.method.is_safe() && resent_after(it, is_unknown)
    }),
    ("keyed write resent after a plain 409", |it| {
        let is_plain = |it: Answer| it.should_retry.is_none() && !it.breaks_off();
        resent_after(it, |it| it.status() == Some(409) && it.answer().is_some_and(is_plain))
    }),
    ("bare write resent after a 401", |it| {
        it.is_bare_write() && resent_after(it, |it| it.status() == Some(401))
    }),
    ("stream resent after a part was read", |it| {
        it.call.payload == Some(Payload::Stream) && resent_after(it, |it| !it.step.reads_all)
    }),
    ("factory called again", |it| {
        it.call.payload == Some(Payload::Factory) && it.exchanges.len() > 1
    }),
    ("resent after a broken 200", |it| resent_after(it, |it| it.status() == Some(200))),
    ("resent after `Retry-After`", |it| {
        resent_after(it, |it| it.answer().is_some_and(|answer| answer.retry_after.is_some()))
    }),
    ("resent after a hedge", |it| resent_after(it, |it| it.is_hedge)),
    ("hedge told not to retry while its rival failed", |it| match it.exchanges[..] {
        [.., rival, hedge] if hedge.is_hedge && hedge.declined_a_retry() => {
            rival.ended() > hedge.ended() && rival.failed_transiently() && !it.was_cancelled()
        }
        _ => false,
    }),
    ("resent across a reload", |it| {
        it.exchanges.windows(2).any(|it| it[0].reloads < it[1].reloads)
    }),
    ("queued across a change of the limit", |story| {
        let limits = Vec::from_iter(story.versions().map(|it| it.limit));
        let sent_after =
            story.exchanges.first().map_or(0, |it| it.reloads - story.ending.reloads.start());
        !story.settings.auth && sent_after > 0 && limits[0] != limits[sent_after]
    }),
    ("waited for two limits", |story| {
        let has_both = story.call.is_on_route
            && story.versions().any(|it| it.limit.and(it.route_rate).is_some());
        has_both
            && !story.settings.auth
            && story.exchanges.first().is_some_and(|it| it.arrived > story.ending.began)
    }),
    ("stopped by a kill switch that came later", |it| {
        let began_alive = it.versions().next().is_some_and(|first| !first.kills(it.call));
        began_alive && it.met_the_kill_switch() && stopped(it, StopReason::CircuitOpen)
    }),
    ("tenant refused by a circuit that spans partitions", |it| {
        let spans = it.settings.breaker_spans_partitions && it.call.partition == Partition::Tenant;
        spans && !it.met_the_kill_switch() && stopped(it, StopReason::CircuitOpen)
    }),
    ("hedge won", |story| {
        let Told::Response(response) = &story.ending.told else { return false };
        story.exchanges.iter().any(|it| it.is_hedge && response.exchange == Some(it.id))
    }),
    ("cancelled in the limiter's queue", |it| {
        it.was_cancelled() && it.exchanges.is_empty() && !it.settings.auth
    }),
    ("cancelled while holding a slot", |it| {
        dropped_request(it).is_some() && it.settings.max_in_flight().is_some()
    }),
    ("cancelled while holding a loan", |it| {
        let is_retry = dropped_request(it).is_some_and(|it| !it.is_hedge) && it.exchanges.len() > 1;
        is_retry && it.settings.budget.is_some()
    }),
    ("cancelled while probing", |story| {
        dropped_request(story).is_some_and(|probe| {
            let mut changes = story.trace.seen.changes.iter();
            changes.any(|it| it.state == CircuitState::HalfOpen && it.after_exchanges == probe.id)
        })
    }),
];

fn stopped(story: &Story<'_>, reason: StopReason) -> bool {
    story.ending.history.as_ref().is_some_and(|history| history.stop_reason() == reason)
}

fn resent_after(story: &Story<'_>, holds: impl Fn(&Exchange) -> bool) -> bool {
    story.exchanges.windows(2).any(|pair| holds(pair[0]) && !pair[1].is_hedge)
}

/// The request that was in flight when the caller went away.
fn dropped_request<'a>(story: &Story<'a>) -> Option<&'a Exchange> {
    let last = story.exchanges.last().copied().filter(|_| story.was_cancelled());
    last.filter(|it| it.acted.is_none() && it.closed == Some(story.ending.ended))
}

fn states() -> impl Iterator<Item = &'static (&'static str, IsReached)> {
    STATES.iter().chain(outcomes::STATES)
}

#[derive(Default)]
pub(super) struct Coverage {
    pub(super) runs: u64,
    calls: usize,
    requests: usize,
    reached: Vec<u64>,
}

impl Coverage {
    pub(super) fn add(&mut self, trace: &Trace) {
        let stories = Story::all(trace);
        self.runs += 1;
        self.calls += stories.len();
        self.requests += trace.seen.exchanges.len();
        self.reached.resize(states().count(), 0);
        for (runs, (_, is_reached)) in self.reached.iter_mut().zip(states()) {
            *runs += u64::from(stories.iter().any(is_reached));
        }
    }

    pub(super) fn too_rare(&self) -> Vec<&str> {
        self.counts().filter(|(_, runs)| runs * ONE_IN < self.runs).map(|(name, _)| name).collect()
    }

    fn counts(&self) -> impl Iterator<Item = (&str, u64)> {
        states().map(|&(name, _)| name).zip(self.reached.iter().copied())
    }
}

impl fmt::Display for Coverage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{} runs, {} calls, {} requests", self.runs, self.calls, self.requests)?;
        self.counts().try_for_each(|(name, runs)| writeln!(f, "{runs:>8} {name}"))
    }
}
