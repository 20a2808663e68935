//! No harm to a struggling server, over all the calls of a partition.

use std::time::Duration;

use super::{Ruling, Story, ensure};
use crate::CircuitState;
use crate::simulation::call::Partition;
use crate::simulation::ms;
use crate::simulation::scenario::Scenario;
use crate::simulation::settings::{Breaker, Budget, Hedging, Limit};
use crate::simulation::trace::{Change, Exchange, Refresh, Trace};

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
        settings.breaker.map_or(Ok(()), |breaker| of_circuit.check_breaker(breaker))?;
        settings.hedging.map_or(Ok(()), |hedging| own.check_hedges(hedging))?;
        load(&|it| settings.limiter_of(it)).check_limit(scenario)?;
        own.check_route_limit(scenario)?;
    }
    let is_killed = |it: &Exchange| {
        scenario
            .version(it.reloads)
            .is_some_and(|version| version.kills(&scenario.calls[it.call].1))
    };
    ensure(!seen.exchanges.iter().any(is_killed), "nothing is sent while the kill switch is on")?;
    check_refreshes(&seen.refreshes)
}

impl Load<'_> {
    /// In any span of time, the retries that fail are paid for by the bucket and its income.
    fn check_budget(&self, budget: Budget) -> Ruling {
        // A retry takes its credit between the failure before it and its own arrival.
        let mut loans = Vec::new();
        for story in self.stories.iter().filter(|story| !story.was_cancelled()) {
            for (before, retry) in story.retries() {
                if retry.iter().all(|it| it.failed_transiently()) {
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
            let income = budget.earned * answers.count() as f64 + trickled;
            lost as f64 <= f64::from(budget.capacity) + income + 1e-9
        });
        ensure(is_paid_for, "failed retries stay within the budget")
    }

    /// Each request keeps to the limit in force when it is sent, even if its call began earlier.
    fn check_limit(&self, scenario: &Scenario) -> Ruling {
        let Some(first) = scenario.settings.limit else { return Ok(()) };
        let limit_at =
            |it: &Exchange| scenario.version(it.reloads).and_then(|it| it.limit).unwrap_or(first);
        for run in self.exchanges.chunk_by(|a, b| limit_at(a) == limit_at(b)) {
            let Limit { per_second, burst, max_in_flight } = limit_at(run[0]);
            ensure(
                per_second.is_none_or(|rate| is_paced(run, rate, burst)),
                "requests keep to the rate, retries and hedges included",
            )?;
            ensure(
                max_in_flight.is_none_or(|max| run.iter().all(|it| it.in_flight <= max as usize)),
                "requests in flight keep to the cap",
            )?;
        }
        let max_pause = scenario.settings.max_retry_after;
        for throttled in self.exchanges.iter().filter(|it| it.status() == Some(429)) {
            let from = throttled.ended();
            let until = from + throttled.retry_after().unwrap_or_default().min(max_pause);
            ensure(
                !self.exchanges.iter().any(|it| from < it.arrived && it.arrived < until),
                "a 429 pauses the whole partition",
            )?;
        }
        Ok(())
    }

    fn check_route_limit(&self, scenario: &Scenario) -> Ruling {
        let rate_at = |it: &Exchange| scenario.version(it.reloads)?.route_rate;
        let on_route =
            self.exchanges.iter().copied().filter(|it| scenario.calls[it.call].1.is_on_route);
        let keeps_to_it = Vec::from_iter(on_route)
            .chunk_by(|a, b| rate_at(a) == rate_at(b))
            .all(|run| rate_at(run[0]).is_none_or(|rate| is_paced(run, rate, 1)));
        ensure(keeps_to_it, "requests keep to their route's rate too")
    }

    fn check_breaker(&self, breaker: Breaker) -> Ruling {
        for (index, change) in self.changes.iter().enumerate() {
            let next = self.changes.get(index + 1);
            let ids = change.after_exchanges..next.map_or(usize::MAX, |it| it.after_exchanges);
            let during: Vec<_> = self.exchanges.iter().filter(|it| ids.contains(&it.id)).collect();
            match change.state {
                CircuitState::Open => ensure(
                    during.is_empty()
                        && next.is_none_or(|it| it.at >= change.at + breaker.open_for),
                    "an open circuit lets nothing through for its whole period",
                )?,
                CircuitState::HalfOpen => ensure(
                    during.is_sorted_by(|probe, next| probe.ended() <= next.arrived),
                    "a half-open circuit has one probe out at a time",
                )?,
                CircuitState::Closed => {}
            }
        }
        Ok(())
    }

    fn check_hedges(&self, hedging: Hedging) -> Ruling {
        let hedges = self.exchanges.iter().filter(|it| it.is_hedge).count();
        let reads = self.stories.iter().filter(|story| story.call.method.is_safe()).count();
        ensure(hedges as f64 <= 1.0 + hedging.share * reads as f64, "hedges keep to their share")
    }
}

fn is_paced(exchanges: &[&Exchange], per_second: u32, burst: u32) -> bool {
    let interval = ms(1000) / per_second;
    exchanges.iter().enumerate().all(|(index, first)| {
        let beyond_burst = exchanges.iter().skip(index + burst as usize);
        (1..).zip(beyond_burst).all(|(n, it)| it.arrived + CATCH_UP >= first.arrived + interval * n)
    })
}

fn check_refreshes(refreshes: &[Refresh]) -> Ruling {
    for (index, refresh) in refreshes.iter().enumerate() {
        let Some(issued) = refresh.issued else { continue };
        for later in refreshes[index + 1..].iter().filter(|it| it.partition == refresh.partition) {
            ensure(later.began >= issued, "concurrent calls share one refresh")?;
            ensure(
                later.refused.is_none_or(|token| token >= index),
                "a 401 for a token already replaced causes no refresh",
            )?;
        }
    }
    Ok(())
}
