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

pub(in crate::outbox) use self::arg::Arg;
pub(in crate::outbox) use self::pool::{
    Pool, Pools, Session, Transaction, UserTransaction, one_row, retry_conflicts,
};
pub(in crate::outbox) use self::row::{Decode, Row};
pub(in crate::outbox) use self::statement::{Query, Statement};
use crate::outbox::error::Error;

/// A database that can hold an outbox: `sqlx::Sqlite` with the feature `outbox-sqlite`, and
/// `sqlx::Postgres` with `outbox-postgres`.
///
/// It cannot be implemented outside this crate.
#[expect(private_bounds, reason = "the private supertrait seals this one")]
pub trait Database: sqlx::Database + Driver {}

/// The SQL in which the databases differ.
pub(in crate::outbox) struct Dialect {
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
    pub(in crate::outbox) fragments: &'static [(&'static str, &'static str)],
    pub(in crate::outbox) has_arrays: bool,
    /// Sends each of `{values}` on the channel `$1`, if the database has channels.
    pub(in crate::outbox) notify: Option<&'static str>,
    /// Opens a transaction that will write, and whose commit is durable.
    pub(in crate::outbox) begin: &'static str,
    /// Erases the old copies of deleted rows from the write-ahead log, if the database can.
    pub(in crate::outbox) erase_log: Option<&'static str>,
    /// Within a transaction, waits for every other process that is changing the tables.
    pub(in crate::outbox) lock_schema: Option<&'static str>,
    pub(in crate::outbox) format_1: &'static str,
    pub(in crate::outbox) format_2: &'static str,
    pub(in crate::outbox) fence: &'static str,
}

/// Scripts that give the outbox's own transactions other settings than a user's pool has.
#[derive(Clone)]
pub(in crate::outbox) struct Overrides {
    /// It takes the place of [`Dialect::begin`].
    begin: SqlStr,
    /// Commits, restores the settings, and opens an empty transaction for sqlx to commit.
    commit: SqlStr,
}

/// What may be done to a database when it is opened.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::outbox) enum Access {
    /// Create the outbox if there is none, and add what this release needs.
    Create,
    /// Add what this release needs to an outbox that exists.
    #[cfg_attr(not(feature = "cli"), expect(dead_code))]
    Extend,
    /// Change nothing.
    Read,
}

/// A callback for each notification's payload. `None` means that some may have been missed.
pub(in crate::outbox) type OnNotify<'a> = &'a (dyn Fn(Option<&str>) + Sync);

pub(in crate::outbox) trait Driver: sqlx::Database {
    const DIALECT: &'static Dialect;

    /// Refuses a version of the database that is known to lose commits.
    fn check_version(_: &sqlx::Pool<Self>) -> BoxFuture<'_, Result<(), Error>> {
        Box::pin(async { Ok(()) })
    }

    /// For a database whose settings cannot be changed for one transaction.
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
