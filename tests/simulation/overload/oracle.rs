//! What must hold in an overload, as rules over what the callers and the server saw.

use std::time::Duration;

use reqwest_resilience::ErrorKind;

use super::run::Call;
use super::scenario::{JUDGED, Scenario};
use crate::ms;
use crate::oracle::{Ruling, ensure};

/// Timers count in milliseconds, and the pacer makes up for a few.
const SLACK: Duration = ms(6);

pub(super) fn judge(scenario: &Scenario, calls: &[Call]) -> Ruling {
    let mut sent = Vec::from_iter(calls.iter().filter_map(|call| Some((call.sent?, call))));
    sent.sort_by_key(|&(at, _)| at);
    check_limits(scenario, calls, &sent)?;

    let judged = Vec::from_iter(sent.iter().filter(|it| JUDGED.contains(&it.0)).map(|it| it.1));
    let possible = (JUDGED.end - JUDGED.start).div_duration_f64(scenario.mean_gap());
    ensure(judged.iter().all(|it| it.result.is_ok()), "no call that was sent ends in doubt")?;
    ensure(judged.len() as f64 >= 0.95 * possible, "goodput stays at the limit")?;

    let unsent = calls.iter().filter(|call| call.sent.is_none());
    ensure(
        unsent
            .clone()
            .all(|it| matches!(it.result, Err(ErrorKind::RateLimited | ErrorKind::Cancelled))),
        "only a limit refuses a call, and the circuit stays closed",
    )?;
    let refused = unsent
        .filter(|it| JUDGED.contains(&it.arrived) && it.result == Err(ErrorKind::RateLimited));
    let (all, late) = (refused.clone().count(), refused.filter(|it| it.ended > it.arrived).count());
    ensure(all > 0, "the load is more than the limits allow")?;
    // The wait is harder to foresee if later calls can pass, or if limits take turns to hold it up.
    let is_simple = scenario.percent_in_background == 0 && scenario.limit_count() == 1;
    let one_in = if is_simple { 5 } else { 2 };
    ensure(late * one_in <= all, "most refused calls learn of it at once")?;
    ensure(
        scenario
            .max_queue_wait
            .is_none_or(|max| sent.iter().all(|(at, it)| *at <= it.arrived + max)),
        "no call queues for longer than `max_queue_wait`",
    )
}

/// Each request leaves no sooner than the limits allow, and no later if a call is waiting.
fn check_limits(scenario: &Scenario, calls: &[Call], sent: &[(Duration, &Call)]) -> Ruling {
    for (index, &(at, _)) in sent.iter().enumerate().skip(1) {
        let (earlier, last) = (&sent[index.saturating_sub(50)..index], sent[index - 1].0);
        let mut ends = Vec::from_iter(earlier.iter().map(|(_, call)| call.ended));
        ends.sort();
        let slot_free = scenario.cap().and_then(|cap| ends.into_iter().nth_back(cap as usize - 1));
        let room = slot_free.unwrap_or_default().max(last + scenario.interval());
        ensure(at + SLACK >= room, "requests keep to every limit")?;

        let waited_in_vain =
            |it: &Call| it.arrived.max(room) + SLACK < it.sent.unwrap_or(it.ended).min(at);
        ensure(
            at <= room + SLACK || !calls.iter().any(waited_in_vain),
            "no call waits while every limit has room",
        )?;
    }
    let order = |is_background| {
        let of_kind = sent.iter().filter(move |it| it.1.is_background == is_background);
        of_kind.clone().zip(of_kind.skip(1)).all(|(a, b)| a.0 == b.0 || a.1.arrived <= b.1.arrived)
    };
    ensure(order(false) && order(true), "calls of one priority go in the order in which they came")
}
