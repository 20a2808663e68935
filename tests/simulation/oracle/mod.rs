//! The promises, as rules over a trace.
//!
//! The rules restate the documented contract in terms of what the server saw and did. They share no
//! code with the crate, and the history is checked against the server, never trusted in its place.

mod circuits;
mod compatibility;
mod duplicates;
mod effects;
mod explanations;
mod facts;
mod hangs;
mod leaks;
mod load;
mod retries;
mod secrets;
mod signatures;
mod tokens;

use std::fmt;

pub(super) use self::facts::Story;
use super::trace::Trace;

#[derive(Clone, Copy, Debug)]
enum Promise {
    NoDuplicateSideEffect,
    NoCallHangs,
    NoHarmToTheServer,
    NoSecretShows,
    ReqwestCodeKeepsWorking,
    FailuresExplainThemselves,
    NothingLeaks,
    HooksAreHeeded,
}

pub(super) struct Breach {
    promise: Promise,
    call: Option<usize>,
    rule: &'static str,
}

/// The rule that was broken, if any.
pub(super) type Ruling = Result<(), &'static str>;

pub(super) fn ensure(holds: bool, rule: &'static str) -> Ruling {
    if holds { Ok(()) } else { Err(rule) }
}

pub(super) fn judge(trace: &Trace) -> Result<(), Breach> {
    use Promise::*;
    let stories = Story::all(trace);
    for story in &stories {
        let broke = |promise| move |rule| Breach { promise, call: Some(story.id), rule };
        duplicates::check(story).map_err(broke(NoDuplicateSideEffect))?;
        hangs::check(story).map_err(broke(NoCallHangs))?;
        retries::check(story).map_err(broke(NoHarmToTheServer))?;
        compatibility::check(story).map_err(broke(ReqwestCodeKeepsWorking))?;
        explanations::check(story).map_err(broke(FailuresExplainThemselves))?;
        signatures::check(story).map_err(broke(HooksAreHeeded))?;
        tokens::check_waiter(story).map_err(broke(HooksAreHeeded))?;
    }
    let broke = |promise| move |rule| Breach { promise, call: None, rule };
    load::check(trace, &stories).map_err(broke(NoHarmToTheServer))?;
    tokens::check_refreshes(trace).map_err(broke(NoHarmToTheServer))?;
    secrets::check(trace).map_err(broke(NoSecretShows))?;
    leaks::check(trace, &stories).map_err(broke(NothingLeaks))
}

impl fmt::Display for Breach {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.promise)?;
        if let Some(call) = self.call {
            write!(f, " in call {call}")?;
        }
        write!(f, ": {}", self.rule)
    }
}
