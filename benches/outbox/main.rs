//! The outbox beside `graphile_worker` on PostgreSQL, beside a bare `INSERT` on SQLite, and with
//! large tables beside small ones.
//!
//! ```text
//! cargo bench -p benches --bench outbox --features outbox-sqlite
//! .ci/postgres cargo bench -p benches --bench outbox --features metrics,outbox-sqlite,outbox-postgres
//! .ci/postgres cargo bench -p benches --bench outbox --features metrics,outbox-sqlite,outbox-postgres -- drain postgres
//! ```
//!
//! Words after `--` choose among the [`SECTIONS`] and the [`SERVERS`]. The default is all of each.
//!
//! The two sides of each ratio take turns, so that a busy machine slows both alike.

mod api;
mod backlog;
mod bare;
mod database;
mod drain;
mod enqueue;
mod figures;
mod idle;
mod lateness;
mod peer;
mod pickup;
mod queue;
mod scale;
mod stub;
mod upgrade;
mod webhooks;

use std::alloc::System;
use std::env;

use reqwest_resilience::BoxError;
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};

use self::database::Server;

#[global_allocator]
static HEAP: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const SECTIONS: [&str; 8] =
    ["drain", "enqueue", "pickup", "idle", "scale", "lateness", "webhooks", "upgrade"];
const SERVERS: [&str; 2] = ["sqlite", "postgres"];
const ROUNDS: usize = 7;

type Result<T> = std::result::Result<T, BoxError>;

#[tokio::main]
async fn main() -> Result<()> {
    // Cargo passes `--bench`.
    let words = Vec::from_iter(env::args().skip(1).filter(|word| !word.starts_with('-')));
    let words = Vec::from_iter(words.iter().map(String::as_str));
    if let [pickup::ENQUEUER, side, target] = words[..] {
        return pickup::enqueuer(side, target).await;
    }
    if words == [webhooks::RECEIVERS] {
        return webhooks::receivers().await;
    }
    if let Some(word) = words.iter().find(|it| !SECTIONS.contains(it) && !SERVERS.contains(it)) {
        return Err(format!("`{word}` is not one of {SECTIONS:?} or {SERVERS:?}").into());
    }
    for name in chosen(&SERVERS, &words) {
        let server = match (name, env::var("OUTBOX_POSTGRES_URL")) {
            ("sqlite", _) => Server::Sqlite,
            (_, Ok(url)) if cfg!(feature = "outbox-postgres") => Server::Postgres(url),
            _ => {
                println!("PostgreSQL is left out: it needs .ci/postgres and `outbox-postgres`.");
                continue;
            }
        };
        run(&server, &chosen(&SECTIONS, &words)).await?;
    }
    Ok(())
}

/// Those of `all` that `words` name, or every one if they name none.
fn chosen(all: &[&'static str], words: &[&str]) -> Vec<&'static str> {
    let named = Vec::from_iter(all.iter().copied().filter(|it| words.contains(it)));
    if named.is_empty() { all.to_vec() } else { named }
}

async fn run(server: &Server, sections: &[&str]) -> Result<()> {
    println!("{server}: medians of {ROUNDS} rounds, with the range of the ratio");
    if server.has_peer() && sections.iter().any(|it| ["drain", "enqueue", "pickup"].contains(it)) {
        peer::describe();
    }
    for &section in sections {
        match section {
            "drain" => drain::run(server).await?,
            "enqueue" => enqueue::run(server).await?,
            "pickup" => pickup::run(server).await?,
            "idle" => idle::run(server).await?,
            "scale" => scale::run(server).await?,
            "lateness" => lateness::run(server).await?,
            "webhooks" => webhooks::run(server).await?,
            "upgrade" => upgrade::run(server).await?,
            _ => unreachable!("`{section}` is not a section"),
        }
    }
    println!();
    Ok(())
}

fn heap_in_use() -> isize {
    let stats = HEAP.stats();
    stats.bytes_allocated as isize - stats.bytes_deallocated as isize
}
