//! No harm to a struggling server, over all the calls of a partition.

use std::time::Duration;

use super::{Ruling, Story, circuits, ensure};
use crate::call::Partition;
use crate::ms;
use crate::settings::{Budget, Hedging, Limit};
use crate::signer::SignerAct;
use crate::trace::{Change, Exchange, Seen, Trace};

/// The budget gains a credit this often by itself.
const TRICKLE: Duration = Duration::from_secs(2);
/// How far the limiter may make up for a timer that rang late.
const CATCH_UP: Duration = ms(5);

/// What one partition's server saw.
struct Load<'a> {
    stories: Vec<&'a Story<'a>>,
    exchanges: Vec<&'a Exchange>,
    changes: Vec<&'a Change>,
}

pub(super) fn check(trace: &Trace, stories: &[Story<'_>]) -> Ruling {
    let Trace { scenario, seen, .. } = trace;
    let settings = &scenario.settings;
    for partition in Partition::ALL {
        // `owner` gives the partition whose state a call uses.
        let load = |owner: &dyn Fn(Partition) -> Partition| Load {
            stories: stories.iter().filter(|it| owner(it.call.partition) == partition).collect(),
            exchanges: seen
                .exchanges
                .iter()
                .filter(|it| owner(it.partition) == partition)
                .collect(),
            changes: seen.changes.iter().filter(|it| it.partition == partition).collect(),
        };
        let (own, of_circuit) = (load(&|it| it), load(&|it| settings.circuit_of(it)));
        settings.budget.map_or(Ok(()), |budget| own.check_budget(budget))?;
        settings.breaker.map_or(Ok(()), |breaker| {
            circuits::check(breaker, &of_circuit.exchanges, &of_circuit.changes)
        })?;
        settings.hedging.map_or(Ok(()), |hedging| own.check_hedges(hedging))?;
        load(&|it| settings.limiter_of(it)).check_limit(trace)?;
        own.check_route_limit(trace)?;
    }
    let keeps_to_cap = |cap| seen.exchanges.iter().all(|it| it.in_flight <= cap as usize);
    ensure(
        settings.concurrency.is_none_or(keeps_to_cap),
        "requests keep to the concurrency limit",
    )?;
    let is_killed = |it: &Exchange| {
        scenario
            .version(it.reloads)
            .is_some_and(|version| version.kills(&scenario.calls[it.call].1))
    };
    ensure(!seen.exchanges.iter().any(is_killed), "nothing is sent while the kill switch is on")
}

impl Load<'_> {
    /// In any span of time, the retries that fail are paid for by the bucket and its income.
    fn check_budget(&self, budget: Budget) -> Ruling {
        // A retry takes its credit between the failure before it and its own arrival.
        let mut loans = Vec::new();
        for story in self.stories.iter().filter(|story| !story.was_cancelled()) {
            for (before, retry) in story.sent_retries() {
                if retry.iter().all(|it| it.failed_transiently() || it.was_postponed())
                    && !self.was_well(before[0].ended(), retry[0].arrived)
                {
                    loans.push((before[0].ended(), retry[0].arrived));
                }
            }
        }
        let mut spans =
            loans.iter().flat_map(|&(from, _)| loans.iter().map(move |&(_, to)| (from, to)));
        let is_paid_for = spans.all(|(from, to)| {
            let lost = loans.iter().filter(|loan| from <= loan.0 && loan.1 <= to).count();
            let answers = self.exchanges.iter().filter(|it| {
                !it.failed_transiently() && it.ended() <= to && it.closed >= Some(from)
            });
            let trickled = to.saturating_sub(from).div_duration_f64(TRICKLE);
            let is_resend = |it: &Exchange| {
                self.exchanges.iter().any(|earlier| earlier.call == it.call && earlier.id < it.id)
            };
            let reward = |it| if is_resend(it) { (10.0 * budget.earned).min(1.0) } else { 0.0 };
            let income = answers.map(|it| budget.earned + reward(it)).sum::<f64>() + trickled;
            lost as f64 <= f64::from(budget.capacity) + income + 1e-9
        });
        ensure(is_paid_for, "failed retries stay within the budget")
    }

    /// Whether in this span an answer came, and then no failure for a second. Retries are free then.
    fn was_well(&self, from: Duration, to: Duration) -> bool {
        let (failures, answers): (Vec<&Exchange>, Vec<_>) =
            self.exchanges.iter().partition(|it| it.failed_transiently());
        answers.iter().filter(|it| it.closed >= Some(from)).any(|answer| {
            let (start, end) = (answer.ended(), answer.ended() + ms(1000));
            end <= to && !failures.iter().any(|it| start < it.ended() && it.ended() < end)
        })
    }

    /// Each request keeps to the limit in force at its turn, even if its call began earlier.
    fn check_limit(&self, trace: &Trace) -> Ruling {
        let scenario = &trace.scenario;
        let Some(first) = scenario.settings.limit else { return Ok(()) };
        let limit_at = |reloads| scenario.version(reloads).and_then(|it| it.limit).unwrap_or(first);
        let turns = turns(trace, self.exchanges.iter().copied());
        for run in turns.chunk_by(|a, b| limit_at(a.reloads) == limit_at(b.reloads)) {
            let Limit { per_second, burst, .. } = limit_at(run[0].reloads);
            ensure(
                per_second.is_none_or(|rate| is_paced(run, rate, burst)),
                "requests keep to the rate, retries and hedges included",
            )?;
        }
        for exchange in &self.exchanges {
            let reloads = Turn::of(trace, exchange).reloads..=exchange.reloads;
            let mut caps = reloads.map(|reloads| limit_at(reloads).max_in_flight);
            ensure(
                caps.any(|cap| cap.is_none_or(|cap| exchange.in_flight <= cap as usize)),
                "requests in flight keep to the cap",
            )?;
        }
        let max_pause = scenario.settings.max_retry_after;
        for throttled in self.exchanges.iter().filter(|it| it.status() == Some(429)) {
            let from = throttled.ended();
            let until = from + throttled.retry_after().unwrap_or_default().min(max_pause);
            ensure(
                !turns.iter().any(|it| from < it.at && it.at < until),
                "a 429 pauses the whole partition",
            )?;
        }
        Ok(())
    }

    fn check_route_limit(&self, trace: &Trace) -> Ruling {
        let scenario = &trace.scenario;
        let rate_at = |it: &Turn| scenario.version(it.reloads)?.route_rate;
        let on_route =
            self.exchanges.iter().copied().filter(|it| scenario.calls[it.call].1.is_on_route);
        let keeps_to_it = turns(trace, on_route)
            .chunk_by(|a, b| rate_at(a) == rate_at(b))
            .all(|run| rate_at(&run[0]).is_none_or(|rate| is_paced(run, rate, 1)));
        ensure(keeps_to_it, "requests keep to their route's rate too")
    }

    fn check_hedges(&self, hedging: Hedging) -> Ruling {
        let hedges = self.exchanges.iter().filter(|it| it.is_hedge).count();
        let reads = self.stories.iter().filter(|story| story.call.method.is_safe()).count();
        ensure(hedges as f64 <= 1.0 + hedging.share * reads as f64, "hedges keep to their share")
    }
}

/// When a request passed its rate limits. The signer comes after them, so it is not always when
/// the request arrived.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Turn {
    at: Duration,
    reloads: usize,
}

impl Turn {
    fn of(trace: &Trace, exchange: &Exchange) -> Self {
        let Some(last) = exchange.signature else {
            return Self { at: exchange.arrived, reloads: exchange.reloads };
        };
        // A request keeps its turn if it is signed again because its token was replaced.
        let Seen { signings, exchanges, .. } = &trace.seen;
        let mut first = &signings[last];
        let earlier_ones = signings[..last].iter().enumerate().rev();
        for (number, earlier) in earlier_ones.filter(|(_, it)| it.call == exchange.call) {
            let was_signed_again = earlier.act == SignerAct::Sign
                && earlier.ended == Some(first.began)
                && exchanges.iter().all(|it| it.signature != Some(number));
            if !was_signed_again {
                break;
            }
            first = earlier;
        }
        Self { at: first.began, reloads: first.reloads }
    }
}

fn turns<'a>(trace: &Trace, exchanges: impl Iterator<Item = &'a Exchange>) -> Vec<Turn> {
    let mut turns = Vec::from_iter(exchanges.map(|it| Turn::of(trace, it)));
    turns.sort();
    turns
}

fn is_paced(turns: &[Turn], per_second: u32, burst: u32) -> bool {
    let interval = ms(1000) / per_second;
    turns.iter().enumerate().all(|(index, first)| {
        let beyond_burst = turns.iter().skip(index + burst as usize);
        (1..).zip(beyond_burst).all(|(n, it)| it.at + CATCH_UP >= first.at + interval * n)
    })
}
