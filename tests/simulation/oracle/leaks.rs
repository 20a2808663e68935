//! Once the faults have ended, the client is as good as new: no probe, permit or loan is lost.

use reqwest_resilience::CircuitState;

use super::{Ruling, Story, ensure};
use crate::call::Partition;
use crate::scenario::Phase;
use crate::trace::{Exchange, Told, Trace};

pub(super) fn check(trace: &Trace, stories: &[Story<'_>]) -> Ruling {
    let Trace { scenario, seen, tasks_left, .. } = trace;
    ensure(*tasks_left == 0, "no task is left running")?;
    ensure(seen.exchanges.iter().all(|it| it.closed.is_some()), "no request is left open")?;

    let succeeded =
        |story: &Story<'_>| matches!(&story.ending.told, Told::Response(it) if it.status == 200);
    ensure(
        stories.iter().filter(|story| story.phase != Phase::Storm).all(succeeded),
        "calls to a healthy server succeed",
    )?;
    let last_change = seen.changes.iter().rfind(|change| change.partition == Partition::Api);
    ensure(last_change.is_none_or(|it| it.state == CircuitState::Closed), "the circuit closes")?;

    let full_load = stories.iter().filter(|story| story.phase == Phase::FullLoad);
    let attempts = |n: usize| full_load.clone().map(|story| story.exchanges[n]).collect::<Vec<_>>();
    let slots = scenario.settings.max_in_flight();
    if let Some(slots) = slots {
        ensure(most_at_once(&attempts(0)) == slots, "every slot in flight can be had")?;
    }
    if let Some(budget) = scenario.settings.budget {
        // More can follow, since the bucket fills while these are in flight.
        let expected = budget.capacity.min(slots.unwrap_or(u32::MAX));
        ensure(most_at_once(&attempts(1)) >= expected, "every retry credit can be had")?;
    }
    Ok(())
}

fn most_at_once(exchanges: &[&Exchange]) -> u32 {
    let open_at = |at| exchanges.iter().filter(|it| (it.arrived..it.ended()).contains(&at)).count();
    exchanges.iter().map(|it| open_at(it.arrived) as u32).max().unwrap_or(0)
}
