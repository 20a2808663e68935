//! What happened in a run. These are observations only: the oracle draws the conclusions.

use std::fmt;
use std::ops::RangeInclusive;
use std::time::Duration;

use bytes::Bytes;
use reqwest_resilience::{CircuitState, ErrorKind, History};

use super::call::{Call, Partition};
use super::fault::Step;
use super::issuer::Grant;
use super::scenario::{Phase, Scenario};
use super::signer::SignerAct;

pub(super) struct Trace {
    pub(super) scenario: Scenario,
    pub(super) seen: Seen,
    /// One for each of the scenario's calls.
    pub(super) endings: Vec<Ending>,
    pub(super) logs: String,
    /// Of the middleware, after the run.
    pub(super) debug_output: String,
    pub(super) tasks_left: usize,
}

/// What the server, the token endpoint, the signer and the breaker's hook saw, each in order.
#[derive(Default)]
pub(super) struct Seen {
    pub(super) phase: Phase,
    /// The time of each.
    pub(super) reloads: Vec<Duration>,
    pub(super) exchanges: Vec<Exchange>,
    pub(super) refreshes: Vec<Refresh>,
    pub(super) signings: Vec<Signing>,
    pub(super) changes: Vec<Change>,
}

/// One request, and what came of it.
#[derive(Clone, Debug)]
pub(super) struct Exchange {
    pub(super) id: usize,
    pub(super) call: usize,
    pub(super) partition: Partition,
    pub(super) step: Step,
    /// It arrived while another request of its call was open.
    pub(super) is_hedge: bool,
    /// How many reloads came before it.
    pub(super) reloads: usize,
    /// Its limiter's unanswered requests when it arrived, itself included.
    pub(super) in_flight: usize,
    pub(super) key: Option<String>,
    /// The refresh that its token came from.
    pub(super) token: Option<usize>,
    /// The signing that its signature came from.
    pub(super) signature: Option<usize>,
    /// The handler ran. No client can see this.
    pub(super) applied: bool,
    pub(super) upload_is_intact: bool,
    pub(super) arrived: Duration,
    pub(super) last_read: Duration,
    /// When the step's response or error was handed over, unless the client had gone by then.
    pub(super) acted: Option<Duration>,
    pub(super) closed: Option<Duration>,
}

#[derive(Debug)]
pub(super) struct Refresh {
    pub(super) partition: Partition,
    pub(super) refused: Option<usize>,
    pub(super) began: Duration,
    pub(super) grant: Grant,
    /// It gave its token or its error, and was not cut off.
    pub(super) has_answered: bool,
    pub(super) ended: Option<Duration>,
}

/// One run of the signer.
#[derive(Clone, Debug)]
pub(super) struct Signing {
    pub(super) call: usize,
    pub(super) act: SignerAct,
    pub(super) key: Option<String>,
    pub(super) token: Option<usize>,
    /// How many reloads came before it.
    pub(super) reloads: usize,
    pub(super) began: Duration,
    /// `None` if it was cut off.
    pub(super) ended: Option<Duration>,
}

#[derive(Debug)]
pub(super) struct Change {
    pub(super) partition: Partition,
    pub(super) state: CircuitState,
    pub(super) at: Duration,
    /// How many requests had arrived, which orders it among those of the same instant.
    pub(super) after_exchanges: usize,
}

/// A call as its caller saw it.
pub(super) struct Ending {
    /// How many reloads came before the call began, and before it ended.
    pub(super) reloads: RangeInclusive<usize>,
    /// How many refreshes had begun when it ended.
    pub(super) refreshes: usize,
    pub(super) began: Duration,
    pub(super) ended: Duration,
    pub(super) told: Told,
    /// From the handle.
    pub(super) history: Option<History>,
    /// The options, the history and any error, in every form that a program might print.
    pub(super) printed: String,
}

#[derive(Debug)]
pub(super) enum Told {
    Response(Received),
    Error(Failure),
    Cancelled,
    Hung,
}

#[derive(Debug)]
pub(super) struct Received {
    pub(super) exchange: Option<usize>,
    pub(super) status: u16,
    pub(super) url: String,
    pub(super) length: Option<u64>,
    pub(super) has_history: bool,
    pub(super) body: Result<Bytes, ErrorKind>,
    pub(super) read_by: Duration,
}

#[derive(Debug)]
pub(super) struct Failure {
    pub(super) kind: ErrorKind,
    pub(super) is_reqwest: bool,
    pub(super) is_timeout: bool,
    pub(super) is_connect: bool,
    pub(super) has_history: bool,
}

impl fmt::Display for Trace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { scenario, seen, endings, .. } = self;
        writeln!(f, "{:?}\n{:?}", scenario.settings, scenario.grants)?;
        writeln!(f, "{:?}\nreloaded at {:?}", scenario.apis, seen.reloads)?;
        for (id, ((phase, call), ending)) in scenario.calls.iter().zip(endings).enumerate() {
            let Ending { began, ended, told, history, .. } = ending;
            // The steps that were played are shown with their exchanges.
            let call = Call { script: Vec::new(), signer: Vec::new(), ..call.clone() };
            writeln!(f, "\ncall {id}, {phase:?}, {began:?} to {ended:?}: {call:?}")?;
            for exchange in seen.exchanges.iter().filter(|it| it.call == id) {
                // A generated key is the one thing that a replay does not repeat.
                let key = exchange.key.as_ref().map(|_| "..".into());
                writeln!(f, "  {:?}", Exchange { key, ..exchange.clone() })?;
            }
            for signing in seen.signings.iter().filter(|it| it.call == id) {
                let key = signing.key.as_ref().map(|_| "..".into());
                writeln!(f, "  {:?}", Signing { key, ..signing.clone() })?;
            }
            writeln!(f, "  {told:?}\n  {history:?}")?;
        }
        writeln!(f, "\n{:?}\n{:?}", seen.refreshes, seen.changes)
    }
}
