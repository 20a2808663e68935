//! What must hold in an overload, as rules over what the callers and the server saw.

use std::ops::Range;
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
        .filter(|it| JUDGED.contains(&it.arrived) && it.result == Err(ErrorKind::RateLimited))
        .filter(|it| it.absent.is_none());
    // It takes a moment to find that a call in the queue is absent.
    let at_once = if scenario.percent_absent > 0 { SLACK } else { Duration::ZERO };
    let all = refused.clone().count();
    let late = refused.filter(|it| it.ended > it.arrived + at_once).count();
    ensure(all > 0, "the load is more than the limits allow")?;
    // The wait is harder to foresee if later calls can pass, or if limits take turns to hold it up.
    let is_simple = scenario.percent_in_background == 0
        && scenario.percent_absent == 0
        && scenario.limit_count() == 1;
    let one_in = if is_simple { 5 } else { 2 };
    ensure(late * one_in <= all, "most refused calls learn of it at once")?;
    ensure(
        scenario.max_queue_wait.is_none_or(|max| {
            sent.iter().all(|(_, it)| polled_waits(it).map(length).sum::<Duration>() <= max)
        }),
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

        let waited_in_vain = |it: &Call| {
            polled_waits(it).any(|wait| wait.start.max(room) + SLACK < wait.end.min(at))
        };
        ensure(
            at <= room + SLACK || !calls.iter().any(waited_in_vain),
            "no call waits while every limit has room",
        )?;
    }
    let passes = |&(at, call): &(Duration, &Call), &(other_at, other): &(Duration, &Call)| {
        other.arrived < call.arrived
            && at < other_at
            && other.is_background == call.is_background
            && other.absent.as_ref().is_none_or(|time| !(time.start..=time.end).contains(&at))
    };
    ensure(
        (0..sent.len()).all(|n| !sent[n..].iter().any(|later| passes(&sent[n], later))),
        "calls of one priority go in the order in which they came, but for those that are absent",
    )
}

/// The times in which the call was waiting and was being polled.
fn polled_waits(call: &Call) -> impl Iterator<Item = Range<Duration>> {
    let end = call.sent.unwrap_or(call.ended);
    let absent = call.absent.clone().unwrap_or(end..end);
    [call.arrived..absent.start, absent.end..end].into_iter()
}

fn length(time: Range<Duration>) -> Duration {
    time.end.saturating_sub(time.start)
}
