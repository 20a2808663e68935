//! The database layer: SQLite and PostgreSQL, through sqlx, behind one small interface.
//!
//! The two agree on nearly all the SQL that the outbox needs, so each statement is written once
//! and a [`Dialect`] fills in the rest.

mod arg;
mod pool;
#[cfg(feature = "outbox-postgres")]
mod postgres;
mod row;
#[cfg(feature = "outbox-sqlite")]
mod sqlite;
#[cfg(feature = "outbox-sqlite")]
mod sqlite_version;
mod statement;

use futures_util::future::BoxFuture;
use sqlx::SqlStr;

pub(crate) use self::arg::Arg;
pub(crate) use self::pool::{
    Pool, Pools, Session, Transaction, UserTransaction, one_row, retry_conflicts,
    retry_while_locked,
};
pub(crate) use self::row::Row;
pub(crate) use self::statement::{Query, Statement};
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
    /// | `position` | The function that finds its second argument in its first. |
    /// | `location` | Names the file or the schema that holds the tables. |
    /// | `has_table` | True if the table named by `$1` exists. |
    pub(crate) fragments: &'static [(&'static str, &'static str)],
    pub(crate) has_arrays: bool,
    /// Sends each of `{values}` on the channel `$1`, if the database has channels.
    pub(crate) notify: Option<&'static str>,
    /// Opens a transaction that will write, and whose commit is durable.
    pub(crate) begin: &'static str,
    /// Turns the write-ahead log on, if the database does not always have one.
    pub(crate) enable_log: Option<&'static str>,
    /// Erases the old copies of deleted rows from the write-ahead log, if the database can.
    pub(crate) erase_log: Option<&'static str>,
    /// Within a transaction, waits for every other process that is changing the tables.
    pub(crate) lock_schema: Option<&'static str>,
    pub(crate) format_1: &'static str,
    pub(crate) format_2: &'static str,
}

/// Scripts that give the outbox's own transactions other settings than a user's pool has.
#[derive(Clone)]
pub(crate) struct Overrides {
    /// It takes the place of [`Dialect::begin`].
    begin: SqlStr,
    /// Commits, restores the settings, and opens an empty transaction for sqlx to commit.
    commit: SqlStr,
}

/// A callback for each notification's payload. `None` means that some may have been missed.
pub(crate) type OnNotify<'a> = &'a (dyn Fn(Option<&str>) + Sync);

pub(crate) trait Driver: sqlx::Database {
    const DIALECT: &'static Dialect;

    /// Refuses a version of the database that is known to lose commits.
    fn check_version(_: &sqlx::Pool<Self>) -> BoxFuture<'_, Result<(), Error>> {
        Box::pin(async { Ok(()) })
    }

    /// Only a database that cannot change its settings for one transaction needs these.
    fn overrides(_: &sqlx::Pool<Self>) -> BoxFuture<'_, sqlx::Result<Option<Overrides>>> {
        Box::pin(async { Ok(None) })
    }

    /// Without `keep_prepared`, nothing of the query stays on the server's connection.
    fn fetch(
        connection: &mut Self::Connection,
        query: Query,
        keep_prepared: bool,
    ) -> BoxFuture<'_, sqlx::Result<Vec<Row>>>;

    /// Runs several statements, with no arguments and no results.
    fn run_script(
        connection: &mut Self::Connection,
        script: SqlStr,
    ) -> BoxFuture<'_, sqlx::Result<()>>;

    /// Listens to a channel until the connection fails.
    fn listen<'a>(
        _: &'a sqlx::Pool<Self>,
        _channel: &'a str,
        _: OnNotify<'a>,
    ) -> BoxFuture<'a, sqlx::Result<()>> {
        Box::pin(std::future::pending())
    }
}
