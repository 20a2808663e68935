//! PostgreSQL: workers on many machines, coordinated by row locks.

use std::io;
use std::time::Duration;

use sqlx::postgres::{PgArguments, PgConnectOptions, PgListener, PgPoolOptions};
use sqlx::{AssertSqlSafe, Connection, Executor, FromRow, PgConnection, PgPool, Postgres, SqlStr};
use tokio::time::timeout;

use super::connection::PING_TIMEOUT;
use super::{Arg, Database, Dialect, Driver, OnNotify, Pools, Query, Row, Scripts, Server};
use crate::outbox::error::Error;

/// A connection that answered this recently is used without another ping.
const FRESH: Duration = Duration::from_millis(100);

/// A queue's statistics go stale in seconds, and a plan made for an empty table would then scan a
/// full one. Every statement here needs only a short index scan, so these settings disable the
/// other plans and avoid replanning.
///
/// The timeout frees the locks of a frozen process if [`END_FROZEN`] cannot, as for another role.
/// The commit is synchronous, since a request is sent again if a crash or a failover loses its
/// mark.
const BEGIN: &str = "
    BEGIN ISOLATION LEVEL READ COMMITTED;
    SET LOCAL enable_seqscan = off;
    SET LOCAL enable_bitmapscan = off;
    SET LOCAL enable_sort = off;
    SET LOCAL enable_hashjoin = off;
    SET LOCAL enable_mergejoin = off;
    SET LOCAL plan_cache_mode = force_generic_plan;
    SET LOCAL jit = off;
    SET LOCAL idle_in_transaction_session_timeout = '30s';
    SELECT set_config('synchronous_commit', 'on', true)
    WHERE current_setting('synchronous_commit') IN ('off', 'local')";

/// The key of the advisory lock that labels a worker's transaction.
macro_rules! worker_label {
    () => {
        "(x'7265736f'::int, x'6f70656e'::int)"
    };
}

/// A worker's transactions wait for nothing but the database. So one whose client has been silent
/// for a second belongs to a process that is frozen or gone. Ending it rolls it back, and no request
/// leaves before its transaction has been committed.
const END_FROZEN: &str = concat!(
    "SELECT pg_terminate_backend(pid) FROM pg_stat_activity JOIN pg_locks USING (pid)
     WHERE datname = current_database()
        AND wait_event_type = 'Client' AND state_change < now() - interval '1 s'
        AND pid IN (SELECT unnest(pg_blocking_pids(pid)) FROM pg_locks WHERE NOT granted)
        AND locktype = 'advisory' AND (classid, objid) = ",
    worker_label!()
);

const SERVER: &str = "
    SELECT CAST(date_part('epoch', pg_postmaster_start_time()) * 1e6 AS BIGINT),
        NOT pg_is_in_recovery() AND NOT EXISTS (
            SELECT FROM pg_stat_activity
            WHERE usename = session_user AND datname = current_database()
                AND state = 'active' AND query_start < now() - interval '0.5 s'
                AND query ~ 'resilience_outbox|^COMMIT')";

type PgQuery = sqlx::query::Query<'static, Postgres, PgArguments>;

impl Database for Postgres {}

impl Driver for Postgres {
    const DIALECT: &'static Dialect = &Dialect {
        fragments: &[
            ("now", "CAST(floor(date_part('epoch', statement_timestamp()) * 1000) AS BIGINT)"),
            ("skip_locked", "FOR UPDATE SKIP LOCKED"),
            // `IN` would be a join, which may run the selection twice, or read the whole table.
            ("is_chosen", "id = ANY (ARRAY(SELECT id FROM chosen))"),
            (
                "for_each",
                "SELECT m.* FROM w, LATERAL (
                    SELECT {columns} FROM resilience_outbox WHERE {which} {skip_locked}
                ) AS m",
            ),
            ("bytewise", r#"COLLATE "C""#),
            ("least", "least"),
            ("position", "strpos"),
            (
                "location",
                "(SELECT current_database() || '.' || relnamespace::regnamespace FROM pg_class
                  WHERE oid = 'resilience_outbox'::regclass)",
            ),
            (
                "has_table",
                "EXISTS (SELECT 1 FROM pg_class WHERE relname = $1 AND pg_table_is_visible(oid))",
            ),
        ],
        has_arrays: true,
        notify: Some("WITH r (payload) AS ({values}) SELECT pg_notify($1, payload) FROM r"),
        // Nothing waits for a shared lock. It only shows in `pg_locks`.
        label_worker: concat!("SELECT pg_advisory_xact_lock_shared", worker_label!()),
        disconnect: Some("ROLLBACK; SELECT pg_terminate_backend(pg_backend_pid())"),
        enable_log: None,
        erase_log: None,
        // The key is "resilout" in ASCII, and every release must use it. While a migration waits
        // for a table's lock, all other users of the table wait too, so it gives up after 1 s and
        // tries again. New tables go into the schema of the old ones.
        lock_schema: Some(
            "SELECT pg_advisory_xact_lock(x'726573696c6f7574'::bigint);
             SET LOCAL lock_timeout = '1s';
             SELECT set_config('search_path', relnamespace::regnamespace::text, true)
             FROM pg_class WHERE relname = 'resilience_outbox' AND pg_table_is_visible(oid)",
        ),
        format_1: include_str!("format-1.postgres.sql"),
        format_2: include_str!("format-2.postgres.sql"),
    };

    async fn scripts(_: &PgPool) -> sqlx::Result<Scripts> {
        Ok(Scripts::new(BEGIN, ""))
    }

    async fn server(connection: &mut PgConnection) -> Option<Server> {
        let row = connection.fetch_all(SERVER).await.ok()?.pop()?;
        let (id, is_ready) = FromRow::from_row(&row).ok()?;
        Some(Server { id, is_ready })
    }

    async fn end_frozen_sessions(connection: &mut PgConnection) {
        if connection.fetch_all(END_FROZEN).await.is_ok_and(|ended| !ended.is_empty()) {
            tracing::warn!("the outbox has rolled back the transaction of a frozen process");
        }
    }

    async fn fetch(
        connection: &mut PgConnection,
        Query { sql, args, rows }: Query,
        keep_prepared: bool,
    ) -> sqlx::Result<Vec<Row>> {
        let query = sqlx::query(AssertSqlSafe(sql)).persistent(keep_prepared);
        let query = args.into_iter().fold(query, |query, arg| match arg {
            Arg::Bool(value) => query.bind(value),
            Arg::Int(value) => query.bind(value),
            Arg::Text(value) => query.bind(value),
            Arg::Blob(value) => query.bind(value.as_deref()),
        });
        let columns = 0..rows.first().map_or(0, Vec::len);
        let query = columns.fold(query, |query, column| bind_array(query, &rows, column));
        // The query has its own copy of the values now.
        drop(rows);
        Ok(query.fetch_all(connection).await?.into_iter().map(Row::new).collect())
    }

    async fn run_script(connection: &mut PgConnection, script: SqlStr) -> sqlx::Result<()> {
        connection.execute(script).await.map(drop)
    }

    async fn listen(pool: &PgPool, channel: &str, on_notify: OnNotify<'_>) -> sqlx::Result<()> {
        // A listener never gives its connection back, so it must not take one from the shared pool.
        let own = PgPoolOptions::new().max_connections(1).max_lifetime(None).idle_timeout(None);
        let own = own.connect_lazy_with(PgConnectOptions::clone(&pool.connect_options()));
        let mut listener = PgListener::connect_with(&own).await?;
        listener.eager_reconnect(false);
        listener.listen(channel).await?;
        on_notify(None);
        while let Some(notification) = listener.try_recv().await? {
            on_notify(Some(notification.payload()));
        }
        Ok(())
    }
}

fn bind_array(query: PgQuery, rows: &[Vec<Arg>], column: usize) -> PgQuery {
    macro_rules! array_of {
        ($variant:ident($value:ident) => $item:expr) => {
            Vec::from_iter(rows.iter().map(|row| match &row[column] {
                Arg::$variant($value) => $item,
                _ => unreachable!("one expression gives every value of a column"),
            }))
        };
    }
    match rows[0][column] {
        Arg::Bool(_) => query.bind(array_of!(Bool(value) => *value)),
        Arg::Int(_) => query.bind(array_of!(Int(value) => *value)),
        Arg::Text(_) => query.bind(array_of!(Text(value) => value.as_deref())),
        Arg::Blob(_) => query.bind(array_of!(Blob(value) => value.as_deref())),
    }
}

pub(crate) async fn connect(url: &str, pgbouncer: bool) -> Result<Pools, Error> {
    let mut options = url.parse::<PgConnectOptions>().map_err(Error::database)?;
    if pgbouncer {
        // PgBouncer refuses this start-up parameter.
        options = options.extra_float_digits(None);
    }
    // sqlx's own ping has no timeout. An error here makes it drop the connection.
    let pool =
        PgPoolOptions::new().test_before_acquire(false).before_acquire(|connection, meta| {
            Box::pin(async move {
                if meta.idle_for >= FRESH {
                    timeout(PING_TIMEOUT, connection.ping()).await.map_err(io::Error::from)??;
                }
                Ok(true)
            })
        });
    Pools::shared(pool.connect_lazy_with(options), pgbouncer).await
}
