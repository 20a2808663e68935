//! No harm to a struggling server, over all the calls of a partition.

use std::time::Duration;

use super::{Ruling, Story, ensure};
use crate::CircuitState;
use crate::simulation::call::Partition;
use crate::simulation::ms;
use crate::simulation::settings::{Breaker, Budget, Hedging, Limit};
use crate::simulation::trace::{Change, Exchange, Refresh, Trace};

/// The budget gains a token this often by itself.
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
        let load = Load {
            stories: stories.iter().filter(|it| it.call.partition == partition).collect(),
            exchanges: seen.exchanges.iter().filter(|it| it.partition == partition).collect(),
            changes: seen.changes.iter().filter(|it| it.partition == partition).collect(),
        };
        settings.budget.map_or(Ok(()), |budget| load.check_budget(budget))?;
        settings.limit.map_or(Ok(()), |limit| load.check_limit(limit, settings.max_retry_after))?;
        settings.breaker.map_or(Ok(()), |breaker| load.check_breaker(breaker))?;
        settings.hedging.map_or(Ok(()), |hedging| load.check_hedges(hedging))?;
    }
    check_refreshes(&seen.refreshes)
}

impl Load<'_> {
    /// In any span of time, the retries that fail are paid for by the bucket and its income.
    fn check_budget(&self, budget: Budget) -> Ruling {
        // A retry takes its token between the failure before it and its own arrival.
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

    fn check_limit(&self, limit: Limit, max_pause: Duration) -> Ruling {
        let arrivals: Vec<_> = self.exchanges.iter().map(|it| it.arrived).collect();
        if let Some(rate) = limit.per_second {
            let interval = ms(1000) / rate;
            let is_paced = arrivals.iter().enumerate().all(|(first, &from)| {
                let beyond_burst = arrivals.iter().skip(first + limit.burst as usize);
                (1..).zip(beyond_burst).all(|(n, &at)| at + CATCH_UP >= from + interval * n)
            });
            ensure(is_paced, "requests keep to the rate, retries and hedges included")?;
        }
        if let Some(max) = limit.max_in_flight {
            let is_capped = self.exchanges.iter().all(|it| it.in_flight <= max as usize);
            ensure(is_capped, "requests in flight keep to the cap")?;
        }
        for throttled in self.exchanges.iter().filter(|it| it.status() == Some(429)) {
            let from = throttled.ended();
            let until = from + throttled.retry_after().unwrap_or_default().min(max_pause);
            ensure(
                !arrivals.iter().any(|&at| from < at && at < until),
                "a 429 pauses the whole partition",
            )?;
        }
        Ok(())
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
