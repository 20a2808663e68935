//! The database layer: SQLite and PostgreSQL, through sqlx, behind one small interface.
//!
//! The two agree on nearly all the SQL that the outbox needs, so each statement is written once
//! and a [`Dialect`] fills in the rest.

mod arg;
mod connection;
mod pool;
#[cfg(feature = "outbox-postgres")]
mod postgres;
mod row;
#[cfg(feature = "outbox-sqlite")]
mod sqlite;
#[cfg(feature = "outbox-sqlite")]
mod sqlite_version;
mod statement;
mod watchdog;

use sqlx::{AssertSqlSafe, SqlSafeStr, SqlStr};

pub(crate) use self::arg::Arg;
pub(crate) use self::connection::UserTransaction;
pub(crate) use self::pool::{
    Pool, Pools, Session, Transaction, one_row, retry_rollbacks, retry_while_locked,
};
pub(crate) use self::row::Row;
pub(crate) use self::statement::{Query, Statement};
use self::watchdog::Server;
use crate::outbox::error::Error;

/// A database that can hold an outbox: `sqlx::Sqlite` with the feature `outbox-sqlite`, and
/// `sqlx::Postgres` with `outbox-postgres`.
///
/// It cannot be implemented outside this crate.
#[expect(private_bounds, reason = "the private supertrait seals this one")]
pub trait Database: sqlx::Database + Driver {}

/// The SQL in which the databases differ.
pub(crate) struct Dialect {
    /// What replaces these placeholders:
    ///
    /// | Name | Meaning |
    /// | --- | --- |
    /// | `now` | The database's clock, in milliseconds since 1970. |
    /// | `skip_locked` | Locks the selected rows, and skips those that are already locked. |
    /// | `is_chosen` | True of the rows whose ids the statement's table `chosen` lists. |
    /// | `for_each` | For each row of `w`, locks the messages that `{which}` picks, and yields their `{columns}`. |
    /// | `bytewise` | Makes the text before it compare byte by byte. |
    /// | `least` | The function that gives the smaller of two values. |
    /// | `position` | The function that finds its second argument in its first. |
    /// | `location` | Names the file or the schema that holds the tables. |
    /// | `has_table` | True if the table named by `$1` exists. |
    pub(crate) fragments: &'static [(&'static str, &'static str)],
    pub(crate) has_arrays: bool,
    /// Sends each of `{values}` on the channel `$1`, if the database has channels.
    pub(crate) notify: Option<&'static str>,
    /// Labels the open transaction as a worker's, for [`Driver::end_frozen_sessions`].
    pub(crate) label_worker: &'static str,
    /// Makes the server close this connection, even one that a pooler holds.
    pub(crate) disconnect: Option<&'static str>,
    /// Turns the write-ahead log on, if the database does not always have one.
    pub(crate) enable_log: Option<&'static str>,
    /// Erases the old copies of deleted rows from the write-ahead log, if the database can.
    pub(crate) erase_log: Option<&'static str>,
    /// Within a transaction, waits for every other process that is changing the tables.
    pub(crate) lock_schema: Option<&'static str>,
    pub(crate) format_1: &'static str,
    pub(crate) format_2: &'static str,
}

/// The scripts that open and end a transaction.
#[derive(Clone)]
pub(crate) struct Scripts {
    begin: SqlStr,
    commit: SqlStr,
    rollback: SqlStr,
}

impl Scripts {
    /// `restore` runs after the transaction, to undo the settings that `begin` has made.
    fn new(begin: &str, restore: &str) -> Self {
        let scripts = [begin.into(), format!("COMMIT;{restore}"), format!("ROLLBACK;{restore}")];
        let [begin, commit, rollback] = scripts.map(|sql| AssertSqlSafe(sql).into_sql_str());
        Self { begin, commit, rollback }
    }

    fn beginning_with(&self, more: &str) -> Self {
        let begin = AssertSqlSafe(format!("{};{more}", self.begin.as_str())).into_sql_str();
        Self { begin, ..self.clone() }
    }
}

/// A callback for each notification's payload. `None` means that some may have been missed.
pub(crate) type OnNotify<'a> = &'a (dyn Fn(Option<&str>) + Sync);

/// The calls in which the databases differ.
pub(crate) trait Driver: sqlx::Database {
    const DIALECT: &'static Dialect;

    /// Refuses a version of the database that is known to lose commits.
    fn check_version(_: &sqlx::Pool<Self>) -> impl Future<Output = Result<(), Error>> + Send {
        async { Ok(()) }
    }

    /// Returns the scripts of a write transaction with a durable commit, whatever the pool's
    /// settings.
    fn scripts(pool: &sqlx::Pool<Self>) -> impl Future<Output = sqlx::Result<Scripts>> + Send;

    /// Asks the database about its server, if it has one.
    fn server(_: &mut Self::Connection) -> impl Future<Output = Option<Server>> + Send {
        async { None }
    }

    /// Ends the transaction of each worker that blocks another session and has gone silent.
    fn end_frozen_sessions(_: &mut Self::Connection) -> impl Future<Output = ()> + Send {
        async {}
    }

    /// Runs one query. If `keep_prepared` is false, it leaves no prepared statement on the server.
    fn fetch(
        connection: &mut Self::Connection,
        query: Query,
        keep_prepared: bool,
    ) -> impl Future<Output = sqlx::Result<Vec<Row>>> + Send;

    /// Runs several statements, with no arguments and no results.
    fn run_script(
        connection: &mut Self::Connection,
        script: SqlStr,
    ) -> impl Future<Output = sqlx::Result<()>> + Send;

    /// Listens to a channel until the connection fails.
    fn listen(
        _: &sqlx::Pool<Self>,
        _channel: &str,
        _: OnNotify<'_>,
    ) -> impl Future<Output = sqlx::Result<()>> + Send {
        std::future::pending()
    }
}
