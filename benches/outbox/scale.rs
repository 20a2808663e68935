//! The cost of a claim, and a worker's memory, with many rows or destinations beside few.
//!
//! The client is a stub and messages go one at a time, so what is timed is little but one claim and
//! one report, with their commits. No `ANALYZE` is run after the load.
//!
//! A round can end before the worker's second poll, so the cost of looking for work would not show
//! in that figure. The time from the worker's start to its first answered call shows it.

use std::future::pending;
use std::time::{Duration, Instant};

use reqwest_resilience::outbox::{Filter, Outbox};
use tokio::time::timeout;

use crate::backlog::{self, Origins, State};
use crate::database::{Database, Server};
use crate::figures::Pairs;
use crate::queue::messages;
use crate::stub::{self, Call, DEAD, LIVE};
use crate::{ROUNDS, Result, heap_in_use};

const CLAIMS: usize = 300;
/// The same for few destinations as for many, and enough that none runs out.
const SHARED_ROWS: usize = 100_000;
const PATIENCE: Duration = Duration::from_secs(60);

/// What the destinations of a backlog do.
#[derive(Clone, Copy, PartialEq)]
enum Condition {
    Answer,
    Hang,
    Rest,
    /// Only for [`Origins::One`].
    Pause,
}

impl Condition {
    fn host(self) -> &'static str {
        if self == Self::Answer { LIVE } else { DEAD }
    }
}

const BY_ROWS: &[(&str, State, Condition)] = &[
    ("finished", State::FINISHED, Condition::Answer),
    ("waiting", State::WAITING, Condition::Answer),
    ("for a resting destination", State::WAITING, Condition::Rest),
    ("for a paused origin", State::WAITING, Condition::Pause),
    ("for an API that hangs", State::WAITING, Condition::Hang),
    ("behind a blocked entity", State::BLOCKED, Condition::Answer),
];

const BY_DESTINATIONS: &[(&str, Condition)] =
    &[("all resting", Condition::Rest), ("all due and answering", Condition::Answer)];

pub(crate) async fn run(server: &Server) -> Result<()> {
    println!("  with 1,000,000 messages, against 10,000:");
    for &(name, state, condition) in BY_ROWS {
        let with =
            |rows| Loaded::new(server, rows, Origins::One(condition.host()), state, condition);
        compare(name, with(1_000_000).await?, with(10_000).await?).await?;
    }
    println!("  with 10,000 destinations, against 100:");
    for &(name, condition) in BY_DESTINATIONS {
        let with = |count| {
            let origins = Origins::Many(count, condition.host());
            Loaded::new(server, SHARED_ROWS, origins, State::WAITING, condition)
        };
        compare(name, with(10_000).await?, with(100).await?).await?;
    }
    Ok(())
}

async fn compare(name: &str, large: Loaded, small: Loaded) -> Result<()> {
    let (mut each, mut first, mut memory) = <(Pairs, Pairs, Pairs)>::default();
    for _ in 0..ROUNDS {
        let (large, small) = (large.measure().await?, small.measure().await?);
        each.push(large.micros_per_claim, small.micros_per_claim);
        first.push(large.millis_to_first, small.millis_to_first);
        memory.push(large.peak_kib, small.peak_kib);
    }
    each.print(&format!("  {name}: claim"), "µs");
    first.print(&format!("  {name}: first call"), "ms");
    memory.print(&format!("  {name}: heap"), "KiB");
    large.database.discard().await?;
    small.database.discard().await
}

struct Loaded {
    database: Database,
    outbox: Outbox,
    condition: Condition,
}

struct Measured {
    micros_per_claim: f64,
    millis_to_first: f64,
    peak_kib: f64,
}

impl Loaded {
    async fn new(
        server: &Server,
        rows: usize,
        origins: Origins,
        state: State,
        condition: Condition,
    ) -> Result<Self> {
        // A large backlog takes long to count for the metrics. That must not hold the only
        // connection, as it would not with `Outbox::connect`.
        let database = server.create_with_sqlite_connections(5).await?;
        let outbox = database.outbox().await?;
        backlog::fill(&database, rows, origins, state).await?;
        match condition {
            Condition::Answer | Condition::Hang => {}
            Condition::Rest => backlog::rest(&database, origins).await?,
            Condition::Pause => {
                outbox.pause(&Filter::new().origin(format!("http://{DEAD}").as_str())).await?;
            }
        }
        Ok(Self { database, outbox, condition })
    }

    async fn measure(&self) -> Result<Measured> {
        self.outbox.enqueue_all(messages(&format!("http://{LIVE}"), 0..CLAIMS)?).await?;
        let (client, mut calls) = stub::client()?;
        let mut times = Vec::with_capacity(CLAIMS);
        let (before, mut peak, started) = (heap_in_use(), 0, Instant::now());
        let watch = async {
            while times.len() < CLAIMS {
                match calls.recv().await {
                    Some(Call::Answered(at)) => times.push(at),
                    Some(Call::Hanging) => assert!(
                        self.condition == Condition::Hang,
                        "a destination that should be left alone was called"
                    ),
                    None => break,
                }
                peak = peak.max(heap_in_use());
            }
        };
        // Two slots leave one for the live API. Dropping the worker abandons a call that hangs.
        let worker = self.outbox.worker(client).concurrency(2);
        tokio::select! {
            biased;
            ended = worker.run(pending::<()>()) => ended?,
            watched = timeout(PATIENCE, watch) => watched.map_err(|_| "the worker stalled")?,
        }
        let each = (times[CLAIMS - 1] - times[0]) / (CLAIMS as u32 - 1);
        Ok(Measured {
            micros_per_claim: each.as_secs_f64() * 1e6,
            millis_to_first: (times[0] - started).as_secs_f64() * 1e3,
            peak_kib: (peak - before) as f64 / 1024.0,
        })
    }
}
