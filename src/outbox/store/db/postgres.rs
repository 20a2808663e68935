//! PostgreSQL: workers on many machines, coordinated by row locks.

use std::io;
use std::time::Duration;

use futures_util::future::BoxFuture;
use sqlx::postgres::{PgArguments, PgConnectOptions, PgListener, PgPoolOptions};
use sqlx::{AssertSqlSafe, Connection, Executor, PgConnection, PgPool, Postgres, SqlStr};
use tokio::time::timeout;

use super::{Arg, Database, Dialect, Driver, OnNotify, Pools, Query, Row};
use crate::outbox::error::Error;

const PING_TIMEOUT: Duration = Duration::from_secs(5);
/// A connection that answered this recently is used without another ping.
const FRESH: Duration = Duration::from_millis(100);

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
        // A queue's statistics go stale in seconds, and a plan made for an empty table would then
        // scan a full one. Every statement here needs only a short index scan, so these settings
        // disable the other plans and avoid replanning. The timeout frees the row locks of a
        // process that has frozen. A mark must survive a crash, or its request is sent again.
        begin: "BEGIN ISOLATION LEVEL READ COMMITTED;
                SET LOCAL enable_seqscan = off;
                SET LOCAL enable_bitmapscan = off;
                SET LOCAL enable_sort = off;
                SET LOCAL enable_hashjoin = off;
                SET LOCAL enable_mergejoin = off;
                SET LOCAL plan_cache_mode = force_generic_plan;
                SET LOCAL jit = off;
                SET LOCAL idle_in_transaction_session_timeout = '30s';
                SELECT set_config('synchronous_commit', 'on', true)
                WHERE current_setting('synchronous_commit') = 'off'",
        enable_log: None,
        erase_log: None,
        // The key is "resilout" in ASCII. Releases must agree on it. A change that waits for a
        // table's lock makes all its other users wait too, so it soon gives up and tries again.
        // New tables go beside the old ones, wherever those are on the search path.
        lock_schema: Some(
            "SELECT pg_advisory_xact_lock(x'726573696c6f7574'::bigint);
             SET LOCAL lock_timeout = '1s';
             SELECT set_config('search_path', relnamespace::regnamespace::text, true)
             FROM pg_class WHERE relname = 'resilience_outbox' AND pg_table_is_visible(oid)",
        ),
        format_1: include_str!("format-1.postgres.sql"),
        format_2: include_str!("format-2.postgres.sql"),
    };

    fn fetch(
        connection: &mut PgConnection,
        Query { sql, args, rows }: Query,
        keep_prepared: bool,
    ) -> BoxFuture<'_, sqlx::Result<Vec<Row>>> {
        let query = sqlx::query(AssertSqlSafe(sql)).persistent(keep_prepared);
        let query = args.into_iter().fold(query, |query, arg| match arg {
            Arg::Bool(value) => query.bind(value),
            Arg::Int(value) => query.bind(value),
            Arg::Text(value) => query.bind(value),
            Arg::Blob(value) => query.bind(value.as_deref()),
        });
        let columns = 0..rows.first().map_or(0, Vec::len);
        let query = columns.fold(query, |query, column| bind_array(query, &rows, column));
        Box::pin(async {
            Ok(query.fetch_all(connection).await?.into_iter().map(Row::new).collect())
        })
    }

    fn run_script(
        connection: &mut PgConnection,
        script: SqlStr,
    ) -> BoxFuture<'_, sqlx::Result<()>> {
        Box::pin(async move { connection.execute(script).await.map(drop) })
    }

    fn listen<'a>(
        pool: &'a PgPool,
        channel: &'a str,
        on_notify: OnNotify<'a>,
    ) -> BoxFuture<'a, sqlx::Result<()>> {
        Box::pin(async move {
            // A listener never gives its connection back, so it must not take one of `pool`'s.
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
        })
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

pub(crate) fn connect(url: &str, pgbouncer: bool) -> Result<Pools, Error> {
    let mut options = url.parse::<PgConnectOptions>().map_err(Error::database)?;
    if pgbouncer {
        // PgBouncer refuses this start-up parameter.
        options = options.extra_float_digits(None);
    }
    let pool = PgPoolOptions::new()
        .test_before_acquire(false)
        .before_acquire(|connection, metadata| {
            Box::pin(async move { Ok(metadata.idle_for < FRESH || answers(connection).await?) })
        })
        .after_release(|connection, _| Box::pin(answers(connection)));
    Ok(Pools::shared(pool.connect_lazy_with(options), pgbouncer))
}

/// sqlx pings each connection that is returned to the pool, with no timeout, so connections that
/// hang after a failover would fill the pool. An error here makes sqlx drop the connection.
async fn answers(connection: &mut PgConnection) -> sqlx::Result<bool> {
    timeout(PING_TIMEOUT, connection.ping()).await.map_err(io::Error::from)?.map(|()| true)
}
