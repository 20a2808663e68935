//! Migrating a database that has a million rows in format 1.

use std::time::Instant;

use reqwest_resilience::outbox::{Outbox, Status};

use crate::Result;
use crate::backlog::{self, Origins, State};
use crate::database::{Database, Server};
use crate::stub::LIVE;

const ROWS: usize = 1_000_000;
const SQLITE: &str = include_str!("../../src/outbox/store/db/format-1.sqlite.sql");
const POSTGRES: &str = include_str!("../../src/outbox/store/db/format-1.postgres.sql");
const VERSION: &str = "CREATE TABLE resilience_outbox_format (version BIGINT NOT NULL);
                       INSERT INTO resilience_outbox_format (version) VALUES (1)";

pub(crate) async fn run(server: &Server) -> Result<()> {
    println!("  from format 1 with 1,000,000 messages, one run each:");
    for (name, state, status) in
        [("waiting", State::WAITING, Status::New), ("finished", State::FINISHED, Status::Success)]
    {
        let database = format_1(server, state).await?;
        let started = Instant::now();
        let outbox = Outbox::connect(&database.url).await?;
        println!("    all {name}: opening takes {:.1?}", started.elapsed());
        assert_eq!(outbox.counts().await?.get(status), ROWS as u64);
        drop(outbox);
        database.discard().await?;
    }
    Ok(())
}

async fn format_1(server: &Server, state: State) -> Result<Database> {
    let database = server.create().await?;
    let (tables, checkpoint) = match server {
        Server::Sqlite => (SQLITE, "PRAGMA wal_checkpoint(TRUNCATE)"),
        Server::Postgres(_) => (POSTGRES, "CHECKPOINT"),
    };
    database.execute(tables).await?;
    database.execute(VERSION).await?;
    backlog::fill(&database, ROWS, Origins::One(LIVE), state).await?;
    // Otherwise the first commits would wait for the load to reach the disk.
    database.execute(checkpoint).await?;
    Ok(database)
}
