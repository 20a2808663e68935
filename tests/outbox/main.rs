//! The outbox's behaviour, on both databases.
//!
//! The tests that need PostgreSQL are ignored unless asked for:
//!
//! ```text
//! .ci/postgres cargo test --workspace --all-features --test outbox -- --ignored
//! ```

#[macro_use]
#[path = "support/both_databases.rs"]
mod both_databases;

mod call_settings;
mod chaos;
mod clients;
mod clock;
mod crashes;
mod destinations;
mod doubt;
mod endpoints;
mod enqueue;
#[cfg(feature = "outbox-postgres")]
mod failover;
mod fairness;
mod filter;
mod leases;
mod lifetimes;
mod limits;
mod migration;
mod operate;
mod order;
#[cfg(feature = "outbox-postgres")]
mod outages;
#[cfg(feature = "outbox-postgres")]
mod pgbouncer;
#[cfg(feature = "outbox-postgres")]
mod postgres;
mod queues;
mod rests;
mod schema;
mod secrets;
mod send_now;
mod spacing;
mod sqlite;
mod support;
mod telemetry;
mod tries;
mod unsent;
#[cfg(feature = "webhooks")]
mod webhooks;
mod workers;
