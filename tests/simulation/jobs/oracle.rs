//! What must hold of a job.

use reqwest_resilience::StopReason;

use super::run::{Call, Job, is_bad};
use super::scenario::{CALLS, Fault, Scenario, Trouble};
use crate::ms;
use crate::oracle::{Ruling, ensure};

pub(super) fn judge(scenario: &Scenario, job: &Job) -> Ruling {
    let successes = job.calls.iter().filter(|call| call.has_succeeded).count();
    let retries = job.calls.iter().map(|call| call.history.attempts().len() - 1).sum::<usize>();
    for call in &job.calls {
        ensure(call.history.attempts()[0].wait().is_zero(), "no first attempt is held back")?;
        ensure(
            call.history.stop_reason() != StopReason::BudgetSpent || has_waited(scenario, call),
            "no call fails for want of a credit sooner than its own retries would have taken",
        )?;
    }
    let by_default = scenario.backoff.is_none();
    match scenario.trouble {
        Trouble::Restart { fault, .. } => {
            ensure(!by_default || successes == CALLS, "a job outlasts a restart")?;
            let writes = if fault == Fault::Refused { successes } else { 0 };
            ensure(job.writes_applied == writes, "each write that succeeds is applied once")?;
            ensure(
                !by_default || retries <= scenario.at_a_time + 15,
                "a restart costs a retry for each call that met it, and a few probes",
            )
        }
        Trouble::Outage(_) => {
            let budget = 30.0 + job.took.as_secs_f64() / 2.0;
            ensure(retries as f64 <= budget, "failed retries stay within the budget")?;
            let is_prompt = job.calls.iter().all(|call| call.took < ms(8000));
            let has_defaults = by_default && scenario.max_attempts == 3;
            ensure(is_prompt || !has_defaults || scenario.calls_in_body, "a call fails within 8 s")
        }
        Trouble::Quota { .. } => {
            ensure(!by_default || successes * 100 >= CALLS * 99, "99% get through a quota")
        }
        Trouble::BadUrl(_) => ensure(
            job.calls.iter().all(|call| call.has_succeeded != is_bad(call.number)),
            "a URL that always fails costs the others nothing",
        ),
    }
}

/// Whether the call took as long as its backoffs add up to, and 6 s with the default one.
fn has_waited(scenario: &Scenario, call: &Call) -> bool {
    let retries =
        if scenario.trouble == Trouble::BadUrl(500) { 1 } else { scenario.max_attempts - 1 };
    call.took >= scenario.backoff.map_or(ms(6000), |wait| wait * retries)
}
