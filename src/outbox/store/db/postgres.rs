//! PostgreSQL: workers on many machines, coordinated by row locks.

use std::io;
use std::time::Duration;

use futures_util::future::BoxFuture;
use sqlx::postgres::PgPoolOptions;
use sqlx::{Connection, PgConnection, Postgres};
use tokio::time::timeout;

use super::{Database, Dialect, Driver, Pools, Row, Statement};
use crate::outbox::error::Error;
use crate::outbox::store::schema;

const PING_TIMEOUT: Duration = Duration::from_secs(5);

impl Database for Postgres {}

impl Driver for Postgres {
    const DIALECT: &'static Dialect = &Dialect {
        now: "CAST(floor(date_part('epoch', statement_timestamp()) * 1000) AS BIGINT)",
        skip_locked: "FOR UPDATE SKIP LOCKED",
        // `IN` would be a join, which may run the selection twice, or read the whole table for it.
        is_chosen: "id = ANY (ARRAY(SELECT id FROM chosen))",
        // A queue's statistics go stale in seconds, and a plan made for an empty table would then
        // scan a full one. Every statement here needs only a short index scan, so these settings
        // disable the other plans and avoid replanning. The timeout frees the row locks of a
        // process that has frozen.
        begin: "BEGIN ISOLATION LEVEL READ COMMITTED;
                SET LOCAL enable_seqscan = off;
                SET LOCAL enable_bitmapscan = off;
                SET LOCAL enable_sort = off;
                SET LOCAL enable_hashjoin = off;
                SET LOCAL enable_mergejoin = off;
                SET LOCAL plan_cache_mode = force_generic_plan;
                SET LOCAL jit = off;
                SET LOCAL idle_in_transaction_session_timeout = '30s'",
        find_table: "SELECT 1 FROM pg_class WHERE relname = $1 AND pg_table_is_visible(oid)",
        // The key is "resilout" in ASCII. Releases must agree on it.
        lock_schema: Some("SELECT pg_advisory_xact_lock(x'726573696c6f7574'::bigint)"),
        migrations: &[include_str!("format-1.postgres.sql")],
    };

    fn fetch(
        connection: &mut PgConnection,
        statement: Statement,
    ) -> BoxFuture<'_, sqlx::Result<Vec<Row>>> {
        Box::pin(statement.run::<Self>(connection))
    }
}

pub(super) async fn connect(url: &str) -> Result<Pools, Error> {
    let pool = PgPoolOptions::new().after_release(|connection, _| Box::pin(answers(connection)));
    let pool = pool.connect_lazy(url).map_err(Error::database)?;
    schema::migrate(&pool).await?;
    Ok(Pools::shared(pool))
}

/// sqlx pings each connection that is returned to the pool, with no timeout, so connections that
/// hang after a failover would fill the pool. An error here makes sqlx drop the connection.
async fn answers(connection: &mut PgConnection) -> sqlx::Result<bool> {
    timeout(PING_TIMEOUT, connection.ping()).await.map_err(io::Error::from)?.map(|()| true)
}
