//! The contract's terms, defined on what the server saw.

use std::time::Duration;

use http::Method;

use crate::Repeat;
use crate::simulation::apis::Version;
use crate::simulation::call::{Call, Payload, Rules};
use crate::simulation::fault::{Act, Answer};
use crate::simulation::scenario::Phase;
use crate::simulation::settings::Settings;
use crate::simulation::trace::{Ending, Exchange, Told, Trace};

/// All that concerns one call.
pub(in crate::simulation) struct Story<'a> {
    pub(crate) id: usize,
    pub(crate) trace: &'a Trace,
    pub(crate) settings: &'a Settings,
    pub(crate) phase: Phase,
    pub(crate) call: &'a Call,
    pub(crate) rules: Rules,
    pub(crate) exchanges: Vec<&'a Exchange>,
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
            let (phase, rules) =
                (*phase, call.rules(settings, trace.scenario.version(*ending.reloads.start())));
            Self { id, trace, settings, phase, call, rules, exchanges, ending }
        });
        stories.collect()
    }

    /// Each config that was in force during the call.
    pub(crate) fn versions(&self) -> impl Iterator<Item = &'a Version> + use<'a> {
        let scenario = &self.trace.scenario;
        self.ending.reloads.clone().filter_map(|reloads| scenario.version(reloads))
    }

    pub(super) fn meets_a_rate_limit(&self) -> bool {
        self.settings.limit.is_some()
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
        let refusal = self.rounds().position(|round| round.iter().any(|it| it.refused_our_token()));
        let resends = self.rounds().zip(self.rounds().skip(1)).enumerate();
        resends.filter(move |&(index, _)| Some(index) != refusal).map(|(_, resend)| resend)
    }

    pub(crate) fn deadline(&self) -> Option<Duration> {
        Some(self.ending.began.saturating_add(self.rules.deadline?))
    }

    pub(crate) fn was_cancelled(&self) -> bool {
        matches!(self.ending.told, Told::Cancelled)
    }

    pub(crate) fn is_keyed(&self) -> bool {
        self.exchanges.first().is_some_and(|first| first.key.is_some())
    }

    /// The `Repeat` table, for a resend after `earlier` requests.
    pub(super) fn may_resend_after(&self, earlier: &[&Exchange]) -> bool {
        let is_idempotent =
            self.is_keyed() || !matches!(self.call.method, Method::POST | Method::PATCH);
        let all_rejected = earlier.iter().all(|it| it.was_rejected());
        match self.rules.repeat {
            Repeat::Never => false,
            Repeat::IfIdempotent => {
                is_idempotent
                    || (all_rejected && matches!(earlier, [only] if only.refused_our_token()))
            }
            Repeat::IfRejected => is_idempotent || all_rejected,
            Repeat::Always => true,
        }
    }

    /// When the client must stop waiting for the head of a response.
    pub(super) fn timeout_of(&self, exchange: &Exchange) -> Duration {
        // On a client that was not prepared, a body in memory hides the connect.
        let sees_connect = self.call.payload != Some(Payload::Memory);
        let limit = match exchange.step.act {
            Act::FailToConnect | Act::NeverConnect if sees_connect => self.settings.connect_timeout,
            _ => self.rules.read_timeout,
        };
        exchange.last_read.saturating_add(limit).min(self.deadline().unwrap_or(Duration::MAX))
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

    pub(super) fn retry_after(&self) -> Option<Duration> {
        self.answer()?.retry_after
    }

    /// When the client had its answer or its error, or went away.
    pub(crate) fn ended(&self) -> Duration {
        self.acted.or(self.closed).unwrap_or(Duration::MAX)
    }

    pub(super) fn refused_our_token(&self) -> bool {
        self.token.is_some() && self.status() == Some(401)
    }

    /// Whether the server is sure not to have applied the request.
    pub(crate) fn was_rejected(&self) -> bool {
        match self.answer() {
            Some(answer) => !answer.redirected && matches!(answer.status, 400..500 | 503),
            None => matches!(self.step.act, Act::FailToConnect | Act::NeverConnect),
        }
    }

    /// The table of transient failures. A request that the client gave up on counts as a timeout.
    pub(crate) fn failed_transiently(&self) -> bool {
        match self.outcome() {
            Some(Act::Answer(Answer { status, should_retry, .. })) => {
                should_retry == Some(true) || matches!(status, 408 | 429 | 500 | 502..=504)
            }
            outcome => outcome != Some(Act::FailForGood),
        }
    }

    pub(crate) fn declined_a_retry(&self) -> bool {
        self.failed_transiently() && self.answer().is_some_and(|it| it.should_retry == Some(false))
    }
}
