//! Large tables, loaded straight into the stored format.

use std::time::UNIX_EPOCH;

use crate::Result;
use crate::database::Database;
use crate::queue::PAYLOAD;

/// SQL for the `status`, `due_at` and `line` of row `i`.
#[derive(Clone, Copy)]
pub(crate) struct State(&'static str);

impl State {
    pub(crate) const FINISHED: Self = Self("'success', NULL, NULL");
    pub(crate) const WAITING: Self = Self("'new', i, NULL");
    pub(crate) const DELAYED: Self = Self("'new', 1e15, NULL");
    /// One entity's ordered messages, of which the first is due in the far future.
    pub(crate) const BLOCKED: Self = Self("'new', CASE i WHEN 1 THEN 1e15 END, CAST('e' AS BLOB)");
}

/// The destinations that the rows are shared among.
#[derive(Clone, Copy)]
pub(crate) enum Origins {
    One(&'static str),
    /// So many subdomains of a host.
    Many(usize, &'static str),
}

impl Origins {
    /// SQL for the origin of row `i`.
    fn sql(self) -> String {
        match self {
            Self::One(host) => format!("'http://{host}'"),
            Self::Many(count, host) => format!("'http://api-' || (i % {count}) || '.{host}'"),
        }
    }
}

pub(crate) async fn fill(
    database: &Database,
    rows: usize,
    origins: Origins,
    State(state): State,
) -> Result<()> {
    let origin = origins.sql();
    let insert = format!(
        "INSERT INTO resilience_outbox (status, due_at, line, lane, created_at, updated_at,
             not_before, key_lifetime, repeat, method, url, headers, body)
         SELECT {state}, CAST({origin} AS BLOB), 0, 0, 0, 0, 'always', 'POST', {origin} || '/',
             CAST('' AS BLOB), CAST('{PAYLOAD}' AS BLOB) FROM n"
    );
    for_rows(database, rows, &insert).await
}

/// Makes each of `origins` rest for a day, as if it had been failing.
pub(crate) async fn rest(database: &Database, origins: Origins) -> Result<()> {
    let count = match origins {
        Origins::One(_) => 1,
        Origins::Many(count, _) => count,
    };
    let (origin, now) = (origins.sql(), UNIX_EPOCH.elapsed()?.as_millis());
    let until = now + 24 * 60 * 60 * 1000;
    let insert = format!(
        "INSERT INTO resilience_outbox_destinations (lane, partition_name, failures, since,
             updated_at, reason, rest_until)
         SELECT CAST({origin} AS BLOB), '', 3, 0, {now}, 'failures', {until} FROM n"
    );
    for_rows(database, count, &insert).await
}

/// Runs `insert` with a table `n` whose column `i` counts from 1 to `rows`.
async fn for_rows(database: &Database, rows: usize, insert: &str) -> Result<()> {
    let sql = format!(
        "WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {rows}) {insert}"
    );
    database.execute(if database.is_sqlite() { sql } else { sql.replace("BLOB", "BYTEA") }).await
}
