//! The contract's terms, defined on what the server saw.

use std::ops::RangeInclusive;
use std::time::Duration;

use http::Method;
use reqwest_resilience::Repeat;

use crate::apis::Version;
use crate::call::{Call, Payload, Rules};
use crate::fault::{Act, Answer, Code};
use crate::scenario::Phase;
use crate::settings::Settings;
use crate::signer::SignerAct;
use crate::trace::{Ending, Exchange, Refresh, Seen, Signing, Told, Trace};

/// The limit on one wait in a call without a deadline.
pub(super) const MAX_LOCAL_WAIT: Duration = Duration::from_secs(5 * 60);
/// No wait ends closer than this to the deadline.
const TIME_FOR_AN_ATTEMPT: Duration = Duration::from_millis(20);

/// All that concerns one call.
pub(crate) struct Story<'a> {
    pub(crate) id: usize,
    pub(crate) trace: &'a Trace,
    pub(crate) settings: &'a Settings,
    pub(crate) phase: Phase,
    pub(crate) call: &'a Call,
    pub(crate) rules: Rules,
    pub(crate) exchanges: Vec<&'a Exchange>,
    pub(crate) signings: Vec<&'a Signing>,
    pub(crate) ending: &'a Ending,
}

/// A request, and its hedge if it had one.
pub(super) type Round<'a> = &'a [&'a Exchange];

impl<'a> Story<'a> {
    pub(crate) fn all(trace: &'a Trace) -> Vec<Self> {
        let settings = &trace.scenario.settings;
        let calls = trace.scenario.calls.iter().zip(&trace.endings).enumerate();
        let stories = calls.map(|(id, ((phase, call), ending))| {
            let exchanges = trace.seen.exchanges.iter().filter(|it| it.call == id).collect();
            let signings = trace.seen.signings.iter().filter(|it| it.call == id).collect();
            let (phase, rules) =
                (*phase, call.rules(settings, trace.scenario.version(*ending.reloads.start())));
            Self { id, trace, settings, phase, call, rules, exchanges, signings, ending }
        });
        stories.collect()
    }

    /// Each config that was in force during the call.
    pub(crate) fn versions(&self) -> impl Iterator<Item = &'a Version> + use<'a> {
        let scenario = &self.trace.scenario;
        self.ending.reloads.clone().filter_map(|reloads| scenario.version(reloads))
    }

    /// The refreshes of the call's token that had begun when it ended.
    pub(crate) fn refreshes(&self) -> impl Iterator<Item = &'a Refresh> + use<'a> {
        let owner = self.call.partition.token_owner();
        let begun = &self.trace.seen.refreshes[..self.ending.refreshes];
        begun.iter().filter(move |it| it.partition == owner)
    }

    pub(super) fn meets_a_limit(&self) -> bool {
        self.settings.limit.is_some()
            || self.settings.concurrency.is_some()
            || (self.call.is_on_route && self.versions().any(|it| it.route_rate.is_some()))
    }

    pub(crate) fn met_the_kill_switch(&self) -> bool {
        self.versions().any(|version| version.kills(self.call))
    }

    pub(super) fn rounds(&self) -> impl DoubleEndedIterator<Item = Round<'_>> {
        self.exchanges.chunk_by(|_, next| next.is_hedge)
    }

    pub(super) fn last_round(&self) -> Round<'_> {
        self.rounds().next_back().unwrap_or_default()
    }

    /// Each retry, with the round that it follows. The one resend after a 401 is no retry.
    pub(super) fn retries(&self) -> impl Iterator<Item = (Round<'_>, Round<'_>)> {
        retries_among(self.rounds().collect())
    }

    /// The same, as the server sees them: without the rounds that a middleware put off.
    pub(super) fn sent_retries(&self) -> impl Iterator<Item = (Round<'_>, Round<'_>)> {
        retries_among(self.rounds().filter(|it| !it.iter().all(|it| it.was_postponed())).collect())
    }

    pub(super) fn may_be_hedged(&self) -> bool {
        self.settings.hedging.is_some() && self.call.method.is_safe()
    }

    /// How often the call tried again after the signer had put it off, at least and at most. The
    /// signer may have put off a hedge, which costs no attempt.
    pub(super) fn put_off_by_signer(&self) -> RangeInclusive<usize> {
        let count = self.signings.iter().rev().skip(1).filter_map(|it| it.postponed_by()).count();
        if self.may_be_hedged() { 0..=count } else { count..=count }
    }

    /// The most time that the call may think an attempt needs.
    pub(super) fn time_for_an_attempt(&self) -> Duration {
        let Seen { exchanges, signings, .. } = &self.trace.seen;
        let starts =
            exchanges.iter().map(|it| it.arrived).chain(signings.iter().map(|it| it.began));
        let has_samples = starts.min().is_some_and(|first| first < self.ending.ended);
        let half = self.rules.deadline.filter(|_| has_samples).unwrap_or_default() / 2;
        half.max(TIME_FOR_AN_ATTEMPT)
    }

    pub(crate) fn deadline(&self) -> Option<Duration> {
        Some(self.ending.began.saturating_add(self.rules.deadline?))
    }

    /// The same, unless a streamed upload may have started the default deadline again.
    pub(super) fn latest_deadline(&self) -> Option<Duration> {
        let (rules, began) = (&self.rules, self.ending.began);
        let is_streamed = self.call.payload.is_some_and(|payload| payload != Payload::Memory);
        let moved = self.exchanges.iter().filter(|_| is_streamed).map(|it| it.last_read).max();
        let default = rules.default_deadline.map(|limit| moved.unwrap_or(began) + limit);
        let hard = rules.hard_deadline.map(|limit| began.saturating_add(limit));
        hard.into_iter().chain(default).min()
    }

    pub(crate) fn was_cancelled(&self) -> bool {
        matches!(self.ending.told, Told::Cancelled)
    }

    pub(crate) fn is_keyed(&self) -> bool {
        self.exchanges.first().is_some_and(|first| first.key.is_some())
    }

    /// A write that takes effect as often as it is applied.
    pub(crate) fn is_bare_write(&self) -> bool {
        !self.is_keyed() && matches!(self.call.method, Method::POST | Method::PATCH)
    }

    /// The `Repeat` table, for a request after `earlier` ones. One that was put off does not count.
    pub(super) fn may_send_after(&self, earlier: &[&Exchange]) -> bool {
        let earlier = Vec::from_iter(earlier.iter().filter(|it| !it.was_postponed()));
        let is_idempotent = !self.is_bare_write();
        let all_rejected = earlier.iter().all(|it| self.may_count_as_rejected(it));
        match self.rules.repeat {
            _ if earlier.is_empty() => true,
            Repeat::Never => false,
            Repeat::IfIdempotent => {
                let arrived = Vec::from_iter(earlier.iter().filter(|it| it.answer().is_some()));
                let only_lacked_a_token = arrived.iter().all(|it| it.refused_our_token());
                is_idempotent || (all_rejected && arrived.len() <= 1 && only_lacked_a_token)
            }
            Repeat::IfRejected => is_idempotent || all_rejected,
            Repeat::Always => true,
            repeat => panic!("the oracle has no rule for {repeat:?}"),
        }
    }

    /// On the user's own client, a body in memory hides the connect, unless the user has asked that
    /// it leave only once.
    pub(super) fn sees_connects(&self) -> bool {
        let leaves_once = match self.rules.repeat {
            Repeat::Never => !self.is_keyed() || self.call.method.is_safe(),
            Repeat::Always => false,
            _ => self.settings.strict_rejections && self.is_bare_write(),
        };
        self.call.payload != Some(Payload::Memory) || leaves_once
    }

    /// When the client must stop waiting for the head of a response.
    pub(super) fn timeout_of(&self, exchange: &Exchange) -> Duration {
        let is_connecting = self.sees_connects() && !exchange.step.reaches_the_server();
        let earlier = self.exchanges.iter().filter(|other| other.id < exchange.id).count();
        let limit = if is_connecting {
            self.settings.connect_timeout(earlier)
        } else {
            self.rules.read_timeout
        };
        exchange
            .last_read
            .saturating_add(limit)
            .min(self.latest_deadline().unwrap_or(Duration::MAX))
    }
}

fn retries_among(rounds: Vec<Round<'_>>) -> impl Iterator<Item = (Round<'_>, Round<'_>)> {
    let refusal = rounds.iter().position(|round| round.iter().any(|it| it.refused_our_token()));
    let retries = (1..rounds.len()).filter(move |index| Some(index - 1) != refusal);
    retries.map(move |index| (rounds[index - 1], rounds[index]))
}

impl Trace {
    pub(crate) fn refresh_of(&self, exchange: &Exchange) -> Option<&Refresh> {
        Some(&self.seen.refreshes[exchange.token?])
    }

    pub(super) fn signing_of(&self, exchange: &Exchange) -> Option<&Signing> {
        Some(&self.seen.signings[exchange.signature?])
    }
}

impl Signing {
    pub(crate) fn postponed_by(&self) -> Option<Duration> {
        let SignerAct::Postpone(wait) = self.act else { return None };
        self.ended.and(Some(wait))
    }
}

impl Answer {
    /// The registered status that this one counts as.
    pub(crate) fn counts_as(self) -> u16 {
        let is_registered = matches!(self.status, ..500 | 500..=508 | 510 | 511);
        match self.status {
            529 => 503,
            520..=528 | 530 => 502,
            status if is_registered => status,
            _ => 500,
        }
    }
}

impl Exchange {
    /// What the server did, unless the client had gone by then.
    pub(crate) fn outcome(&self) -> Option<Act> {
        self.acted.map(|_| self.step.act)
    }

    pub(crate) fn answer(&self) -> Option<Answer> {
        match self.outcome()? {
            Act::Answer(answer) => Some(answer),
            _ => None,
        }
    }

    pub(crate) fn status(&self) -> Option<u16> {
        Some(self.answer()?.status)
    }

    pub(crate) fn was_postponed(&self) -> bool {
        matches!(self.outcome(), Some(Act::Postpone(_)))
    }

    /// The wait that the server, or the middleware in its place, asked for.
    pub(super) fn retry_after(&self) -> Option<Duration> {
        match self.outcome()? {
            Act::Postpone(wait) => Some(wait),
            _ => self.answer()?.retry_after,
        }
    }

    /// When the client had its answer or its error, or went away.
    pub(crate) fn ended(&self) -> Duration {
        self.acted.or(self.closed).unwrap_or(Duration::MAX)
    }

    /// It got a 401, or what the user's classifier takes for one.
    pub(super) fn was_unauthorized(&self) -> bool {
        self.answer().is_some_and(|it| it.status == 401 || it.code == Some(Code::TokenLapsed))
    }

    pub(super) fn refused_our_token(&self) -> bool {
        self.token.is_some() && self.was_unauthorized()
    }

    /// The table of transient failures. A request that the client gave up on counts as a timeout.
    pub(crate) fn failed_transiently(&self) -> bool {
        match self.outcome() {
            Some(Act::Answer(answer)) => {
                answer.should_retry == Some(true)
                    || answer.code == Some(Code::Busy)
                    || matches!(answer.counts_as(), 408 | 429 | 500 | 502..=504)
            }
            outcome => !matches!(outcome, Some(Act::FailForGood | Act::Postpone(_))),
        }
    }

    pub(crate) fn declined_a_retry(&self) -> bool {
        self.failed_transiently() && self.answer().is_some_and(|it| it.should_retry == Some(false))
    }
}
