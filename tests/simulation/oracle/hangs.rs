//! No call hangs: every wait and every silence is bounded, even in a call without a deadline.

use super::{Ruling, Story, ensure};
use crate::call::Payload;
use crate::fault::Flow;
use crate::server::CHUNK_GAP;
use crate::trace::{Exchange, Told};

pub(super) fn check(story: &Story<'_>) -> Ruling {
    let Story { rules, exchanges, ending, .. } = story;
    ensure(!matches!(ending.told, Told::Hung), "every call ends, and so does its body")?;
    if let Some(deadline) = story.latest_deadline() {
        ensure(ending.ended <= deadline, "a call ends by its deadline")?;
        ensure(
            exchanges.iter().all(|it| it.arrived < deadline),
            "nothing is sent once the deadline has come",
        )?;
        let was_idle = |it: &&Exchange| {
            it.ended() < deadline && it.answer().is_none_or(|answer| answer.flow == Flow::AtOnce)
        };
        let slept_to_the_end = ending.ended == deadline
            && !exchanges.is_empty()
            && story.last_round().iter().all(was_idle);
        ensure(
            !slept_to_the_end || story.was_cancelled() || waits_for_others(story),
            "no backoff starts that would end past the deadline",
        )?;
    }
    ensure(
        exchanges.iter().all(|it| it.ended() <= story.timeout_of(it)),
        "a silent server is given up on at the connect or read timeout",
    )?;
    match &ending.told {
        // A body's first chunk takes a moment, and only then does it stall.
        Told::Response(response) => ensure(
            response.read_by - ending.ended - story.call.read_after
                <= rules.idle_timeout.saturating_add(CHUNK_GAP),
            "a silent body is given up on at the idle timeout",
        ),
        _ => Ok(()),
    }
}

/// Whether the call can meet a wait whose length is not known when it starts.
fn waits_for_others(story: &Story<'_>) -> bool {
    let Story { settings, call, .. } = story;
    settings.auth
        || settings.signer
        || story.meets_a_limit()
        || settings.budget.is_some()
        || call.payload == Some(Payload::FactoryThatHangsLater)
}
