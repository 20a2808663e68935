//! A circuit opens on the server's failures and on nothing else, and then lets nothing through.

use std::time::Duration;

use reqwest_resilience::CircuitState;

use super::{Ruling, ensure};
use crate::fault::{Act, Flow};
use crate::settings::Breaker;
use crate::trace::{Change, Exchange};

/// A closed circuit forgets a failure after this long.
const MEMORY: Duration = Duration::from_secs(5 * 60);

/// `exchanges` and `changes` are those of one circuit.
pub(super) fn check(breaker: Breaker, exchanges: &[&Exchange], changes: &[&Change]) -> Ruling {
    for (index, change) in changes.iter().enumerate() {
        let next = changes.get(index + 1);
        let ids = change.after_exchanges..next.map_or(usize::MAX, |it| it.after_exchanges);
        let during: Vec<_> = exchanges.iter().copied().filter(|it| ids.contains(&it.id)).collect();
        match change.state {
            CircuitState::Open => {
                let mut earlier = exchanges.iter().filter(|it| it.id < change.after_exchanges);
                ensure(
                    earlier.any(|it| it.may_count_as_failure()),
                    "only failures open a circuit",
                )?;
                ensure(
                    during.is_empty()
                        && next.is_none_or(|it| it.at >= change.at + breaker.open_for),
                    "an open circuit lets nothing through for its whole period",
                )?;
            }
            CircuitState::HalfOpen => check_probes(breaker, &during, next.copied())?,
            CircuitState::Closed => {}
            state => panic!("the oracle has no rule for {state:?}"),
        }
    }
    ensure(
        must_open_by(breaker, exchanges)
            .is_none_or(|time| changes.first().is_some_and(|it| it.at <= time)),
        "a circuit opens if the server does nothing but fail",
    )
}

/// `next` is the change that followed the probes.
fn check_probes(breaker: Breaker, probes: &[&Exchange], next: Option<&Change>) -> Ruling {
    ensure(
        probes.is_sorted_by(|probe, next| {
            probe.ended().min(probe.arrived + breaker.open_for) <= next.arrived
        }),
        "a half-open circuit has one probe out at a time, unless that is slow",
    )?;
    let opened = next.is_some_and(|it| it.state == CircuitState::Open);
    // Of two probes that are out together, the first to end decides.
    let is_heeded = |failed: &&Exchange| {
        let ended_sooner = |it: &&Exchange| it.id != failed.id && it.ended() <= failed.ended();
        next.is_some_and(|it| it.at <= failed.ended())
            && (opened || probes.iter().any(ended_sooner))
    };
    ensure(
        probes.iter().filter(|it| it.must_count_as_failure()).all(is_heeded),
        "a probe that fails opens the circuit again",
    )?;
    ensure(
        !opened
            || probes
                .iter()
                .any(|it| it.may_count_as_failure() && Some(it.ended()) <= next.map(|it| it.at)),
        "only a probe that fails opens the circuit again",
    )
}

/// When a circuit's first `min_attempts` had ended, if all of them failed.
fn must_open_by(breaker: Breaker, exchanges: &[&Exchange]) -> Option<Duration> {
    let mut ends = Vec::from_iter(exchanges.iter().map(|it| it.ended()));
    ends.sort();
    let time = *ends.get(breaker.min_attempts as usize - 1)?;
    let mut first = exchanges.iter().filter(|it| it.ended() <= time);
    let all_failed = first.all(|it| it.must_count_as_failure());
    (all_failed && breaker.min_duration.is_zero() && time < MEMORY).then_some(time)
}

impl Exchange {
    /// A transient 5xx or a transport failure, which the client had at once and in full.
    pub(crate) fn must_count_as_failure(&self) -> bool {
        match self.outcome() {
            Some(Act::Answer(answer)) => {
                answer.status >= 500 && answer.flow == Flow::AtOnce && self.failed_transiently()
            }
            outcome => matches!(outcome, Some(Act::FailToConnect | Act::Reset)),
        }
    }

    fn may_count_as_failure(&self) -> bool {
        match self.answer() {
            Some(answer) => {
                answer.breaks_off() || (answer.status >= 500 && self.failed_transiently())
            }
            None => self.failed_transiently(),
        }
    }
}
