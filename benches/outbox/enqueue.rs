//! Enqueueing from one task, one at a time and in batches. No worker runs.

use std::ops::Range;
use std::time::Duration;

use crate::bare::Bare;
use crate::database::Server;
use crate::figures::{Pairs, per_second, timed};
use crate::peer::{Peer, Pool};
use crate::queue::{Queue, Side};
use crate::{ROUNDS, Result};

/// Only stored, never called.
const URL: &str = "http://live.invalid/leads";
/// How often the sides change places within a round.
const TURNS: usize = 10;

struct Shape {
    name: &'static str,
    batch: usize,
    calls_a_turn: usize,
}

const SHAPES: [Shape; 2] = [
    Shape { name: "enqueue one at a time", batch: 1, calls_a_turn: 100 },
    Shape { name: "enqueue in batches of 1,000", batch: 1000, calls_a_turn: 1 },
];

enum Store {
    Queue(Queue),
    Bare(Bare),
}

pub(crate) async fn run(server: &Server) -> Result<()> {
    let baselines: &[_] = match server {
        Server::Sqlite => &[("a bare INSERT", None)],
        Server::Postgres(_) => {
            &[("the peer", Some(Pool::Tuned)), ("its default pool", Some(Pool::Default))]
        }
    };
    for shape in SHAPES {
        for &(baseline, peer) in baselines {
            let mut rates = Pairs::default();
            for _ in 0..ROUNDS {
                let [ours, baseline] = round(server, &shape, peer).await?;
                rates.push(ours, baseline);
            }
            rates.print(&format!("{}, against {baseline}", shape.name), "/s");
        }
    }
    Ok(())
}

async fn round(server: &Server, shape: &Shape, peer: Option<Pool>) -> Result<[f64; 2]> {
    let ours = server.create().await?;
    let theirs = server.create().await?;
    let baseline = match peer {
        None => Store::Bare(Bare::create(&theirs).await?),
        Some(pool) => Store::Queue(Queue::Peer(Box::new(Peer::connect(&theirs.url, pool).await?))),
    };
    let stores = [Store::Queue(Side::Ours.connect(&ours.url).await?), baseline];
    // An untimed turn opens connections and prepares statements.
    for store in &stores {
        store.take_turn(shape, 0).await?;
    }
    let mut times = [Duration::ZERO; 2];
    for turn in 1..=TURNS {
        for (store, time) in stores.iter().zip(&mut times) {
            *time += timed(store.take_turn(shape, turn)).await?;
        }
    }
    drop(stores);
    ours.discard().await?;
    theirs.discard().await?;
    Ok(times.map(|time| per_second(TURNS * shape.calls_a_turn * shape.batch, time)))
}

impl Store {
    async fn take_turn(&self, shape: &Shape, turn: usize) -> Result<()> {
        for call in turn * shape.calls_a_turn..(turn + 1) * shape.calls_a_turn {
            self.add(call * shape.batch..(call + 1) * shape.batch).await?;
        }
        Ok(())
    }

    async fn add(&self, numbers: Range<usize>) -> Result<()> {
        match self {
            Self::Queue(queue) if numbers.len() == 1 => queue.enqueue(URL, numbers.start).await,
            Self::Queue(queue) => queue.enqueue_all(URL, numbers).await,
            Self::Bare(bare) => bare.insert(numbers.len()).await,
        }
    }
}
