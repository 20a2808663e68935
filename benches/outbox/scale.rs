//! The cost of a claim, and a worker's memory, with a million rows beside ten thousand.
//!
//! The client is a stub, commits are not synced and messages go one at a time, so what is timed is
//! little but one claim and one report. No `ANALYZE` is run after the load.

use std::future::pending;
use std::time::{Duration, Instant};

use http::Extensions;
use reqwest::{Request, Response};
use reqwest_middleware::{ClientBuilder, Middleware, Next};
use reqwest_resilience::outbox::Outbox;
use tokio::sync::mpsc;

use crate::database::{Commits, Server};
use crate::{HEAP, Pairs, ROUNDS, Result, message};

const CLAIMS: usize = 300;
const LIVE: &str = "http://live.invalid";
const DEAD: &str = "http://dead.invalid";

const BACKLOGS: [(&str, &str, &str); 4] = [
    ("finished", LIVE, "'success', NULL, NULL"),
    ("waiting", LIVE, "'new', i, NULL"),
    ("for an API that hangs", DEAD, "'new', i, NULL"),
    ("of a blocked entity", LIVE, "'new', CASE i WHEN 1 THEN 1e15 END, CAST('e' AS BLOB)"),
];

pub(crate) async fn run(server: &Server) -> Result<()> {
    println!("  with 1,000,000 rows, against 10,000:");
    for (name, origin, state) in BACKLOGS {
        let (large, large_plain) = server.create(Commits::Unsynced).await?;
        let (small, small_plain) = server.create(Commits::Unsynced).await?;
        large_plain.fill(1_000_000, origin, state).await?;
        small_plain.fill(10_000, origin, state).await?;
        let (mut time, mut memory) = (Pairs::default(), Pairs::default());
        for _ in 0..ROUNDS {
            let (large, small) = (measure(&large).await?, measure(&small).await?);
            time.0.push((large.micros_per_claim, small.micros_per_claim));
            memory.0.push((large.peak_kib, small.peak_kib));
        }
        time.print(&format!("  {name}: claim"), "µs");
        memory.print(&format!("  {name}: heap"), "KiB");
        large_plain.discard().await?;
        small_plain.discard().await?;
    }
    Ok(())
}

struct Measured {
    micros_per_claim: f64,
    peak_kib: f64,
}

async fn measure(outbox: &Outbox) -> Result<Measured> {
    for n in 0..CLAIMS {
        outbox.enqueue(message(LIVE, n)?).await?;
    }
    let (calls, mut called) = mpsc::unbounded_channel();
    let http = reqwest::Client::builder().tls_certs_only([]).build()?;
    let client = ClientBuilder::new(http).with(Stub(calls)).build();
    let (before, mut peak, mut times) = (heap_in_use(), 0, Vec::with_capacity(CLAIMS));
    let watch = async {
        while times.len() < CLAIMS {
            times.extend(called.recv().await);
            peak = peak.max(heap_in_use());
        }
    };
    // Two slots are one for each origin. Dropping the worker abandons the call that hangs.
    tokio::select! {
        ended = outbox.worker(client).concurrency(2).run(pending::<()>()) => ended?,
        () = watch => {}
    }
    let each: Duration = (times[CLAIMS - 1] - times[0]) / (CLAIMS as u32 - 1);
    Ok(Measured {
        micros_per_claim: each.as_secs_f64() * 1e6,
        peak_kib: (peak - before) as f64 / 1024.0,
    })
}

fn heap_in_use() -> isize {
    let stats = HEAP.stats();
    stats.bytes_allocated as isize - stats.bytes_deallocated as isize
}

/// Answers for the live API at once, and for the dead one never. Nothing reaches the network.
struct Stub(mpsc::UnboundedSender<Instant>);

#[async_trait::async_trait]
impl Middleware for Stub {
    async fn handle(
        &self,
        request: Request,
        _: &mut Extensions,
        _: Next<'_>,
    ) -> reqwest_middleware::Result<Response> {
        if request.url().as_str().starts_with(DEAD) {
            return pending().await;
        }
        let _ = self.0.send(Instant::now());
        Ok(http::Response::new("").into())
    }
}
