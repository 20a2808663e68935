//! What must hold for each call, as rules over what the endpoints saw.

use reqwest_resilience::{Repeat, StopReason};

use super::run::Call;
use super::scenario::{FIRST_PORT, Kind, Scenario, State};
use crate::oracle::{Ruling, ensure};

pub(super) fn judge(scenario: &Scenario, call: &Call) -> Ruling {
    let Call { kind, visits, history } = call;
    let applied = Vec::from_iter(visits.iter().filter(|it| it.applied).map(|it| it.endpoint));
    let succeeded = history.stop_reason() == StopReason::Success;
    if kind.is_post() {
        ensure(applied.iter().all(|it| *it == applied[0]), "no write is applied at two endpoints")?;
        let may_double = *kind == Kind::Post && scenario.repeat == Repeat::Always;
        ensure(applied.len() <= 1 || may_double, "no write is applied twice")?;
        ensure(
            applied.is_empty() || history.may_have_acted(),
            "the caller is told if it may have acted",
        )?;
    }

    let ports = history.attempts().iter().map(|it| it.endpoint()?.port());
    let seen = visits.iter().map(|it| Some(FIRST_PORT + it.endpoint as u16));
    ensure(ports.eq(seen), "the history names the endpoint of each attempt")?;

    let can_try_all = scenario.max_attempts as usize >= scenario.states.len();
    let has_a_well_one = scenario.states.iter().any(|it| it.iter().all(|it| *it == State::Well));
    let moves_freely = !kind.is_post() || (*kind == Kind::KeyedPost && scenario.share_keys);
    ensure(
        succeeded || !(moves_freely && can_try_all && has_a_well_one),
        "a call that may move gets to an endpoint that is well",
    )
}
