//! The outbox's behaviour, on both databases.
//!
//! The tests that need PostgreSQL or a build of the first release are ignored unless asked for:
//!
//! ```text
//! .ci/first-release .ci/postgres cargo test --all-features --test outbox -- --ignored
//! ```

/// Turns each `async fn name(db: Db)` into the tests `name::sqlite` and `name::postgres`.
macro_rules! on_both_databases {
    ($($name:ident),* $(,)?) => {$(
        mod $name {
            #[tokio::test]
            async fn sqlite() {
                super::$name(crate::support::Db::sqlite()).await;
            }

            #[cfg(feature = "outbox-postgres")]
            #[tokio::test]
            #[ignore = "needs the server that .ci/postgres starts"]
            async fn postgres() {
                super::$name(crate::support::Db::postgres().await).await;
            }
        }
    )*};
}

mod call_settings;
mod chaos;
mod clients;
#[cfg(feature = "cli")]
mod command;
mod crashes;
mod doubt;
mod endpoints;
mod enqueue;
mod fairness;
mod filter;
mod leases;
mod lifetimes;
mod limits;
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
mod upgrade;
#[cfg(feature = "webhooks")]
mod webhooks;
mod workers;
