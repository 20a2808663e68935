//! The database layer: SQLite and PostgreSQL, through sqlx, behind one small interface.
//!
//! The two agree on nearly all the SQL that the outbox needs, so each statement is written once
//! and a [`Dialect`] fills in the rest.

#[cfg(feature = "outbox-postgres")]
mod postgres;
mod row;
#[cfg(feature = "outbox-sqlite")]
mod sqlite;
#[cfg(feature = "outbox-sqlite")]
mod sqlite_version;
mod statement;

use std::ops::DerefMut;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;

pub(in crate::outbox) use self::row::{Decode, Row};
pub(in crate::outbox) use self::statement::{Arg, Statement, millis};
use crate::outbox::error::{Error, ErrorKind};

/// The longest wait for a connection, a statement or a commit.
const TIMEOUT: Duration = Duration::from_secs(30);

/// A database that can hold an outbox: `sqlx::Sqlite` with the feature `outbox-sqlite`, and
/// `sqlx::Postgres` with `outbox-postgres`.
///
/// It cannot be implemented outside this crate.
#[expect(private_bounds, reason = "the private supertrait seals this one")]
pub trait Database: sqlx::Database + Driver {}

/// The SQL in which the databases differ.
pub(in crate::outbox) struct Dialect {
    /// Replaces `{now}`: the database's clock, in milliseconds since 1970.
    pub(in crate::outbox) now: &'static str,
    /// Replaces `{skip_locked}`: locks the selected rows, and skips those that are already locked.
    pub(in crate::outbox) skip_locked: &'static str,
    /// Replaces `{is_chosen}`: true of the rows whose ids the statement's table `chosen` lists.
    pub(in crate::outbox) is_chosen: &'static str,
    /// Opens a transaction that will write.
    pub(in crate::outbox) begin: &'static str,
    /// Yields a row if the table named by `$1` exists.
    pub(in crate::outbox) find_table: &'static str,
    /// Within a transaction, waits for every other process that is migrating.
    pub(in crate::outbox) lock_schema: Option<&'static str>,
    /// The script at index `n` turns format `n` into format `n + 1`.
    pub(in crate::outbox) migrations: &'static [&'static str],
}

pub(in crate::outbox) trait Driver: sqlx::Database {
    const DIALECT: &'static Dialect;

    /// Refuses a version of the database that is known to lose commits.
    fn check_version(_: &sqlx::Pool<Self>) -> BoxFuture<'_, Result<(), Error>> {
        Box::pin(async { Ok(()) })
    }

    fn fetch(
        connection: &mut Self::Connection,
        statement: Statement,
    ) -> BoxFuture<'_, sqlx::Result<Vec<Row>>>;
}

/// A connection, inside a transaction or not.
pub(in crate::outbox) trait Session: Send {
    fn fetch(&mut self, statement: Statement) -> BoxFuture<'_, Result<Vec<Row>, Error>>;
}

/// A transaction, rolled back when dropped.
pub(in crate::outbox) trait Transaction: Session {
    fn commit(self: Box<Self>) -> BoxFuture<'static, Result<(), Error>>;
}

pub(in crate::outbox) trait Pool: Send + Sync {
    fn dialect(&self) -> &'static Dialect;
    fn acquire(&self) -> BoxFuture<'_, Result<Box<dyn Session>, Error>>;
    fn begin(&self) -> BoxFuture<'_, Result<Box<dyn Transaction>, Error>>;
}

/// The pools of one outbox. Both are the same pool, except for a SQLite file that we opened.
#[derive(Clone)]
pub(in crate::outbox) struct Pools {
    pub(in crate::outbox) reader: Arc<dyn Pool>,
    pub(in crate::outbox) writer: Arc<dyn Pool>,
}

impl Pools {
    pub(in crate::outbox) fn shared<DB: Driver>(pool: sqlx::Pool<DB>) -> Self {
        let pool = Arc::new(pool);
        Self { reader: pool.clone(), writer: pool }
    }

    /// Opens the database at `url` and brings it to the current format.
    pub(in crate::outbox) async fn connect(url: &str) -> Result<Self, Error> {
        match url.split_once(':') {
            #[cfg(feature = "outbox-sqlite")]
            Some(("sqlite", _)) => sqlite::connect(url).await,
            #[cfg(feature = "outbox-postgres")]
            Some(("postgres" | "postgresql", _)) => postgres::connect(url).await,
            _ => Err(Error::new(
                ErrorKind::Config,
                "the database URL must start with `sqlite:` (feature `outbox-sqlite`) or \
                 `postgres:` (feature `outbox-postgres`), and that feature must be on",
            )),
        }
    }
}

impl<DB: Driver> Pool for sqlx::Pool<DB> {
    fn dialect(&self) -> &'static Dialect {
        DB::DIALECT
    }

    fn acquire(&self) -> BoxFuture<'_, Result<Box<dyn Session>, Error>> {
        Box::pin(async { Ok(Box::new(bounded(self.acquire()).await?) as _) })
    }

    fn begin(&self) -> BoxFuture<'_, Result<Box<dyn Transaction>, Error>> {
        Box::pin(async { Ok(Box::new(bounded(self.begin_with(DB::DIALECT.begin)).await?) as _) })
    }
}

impl<DB: Driver> Session for sqlx::pool::PoolConnection<DB> {
    fn fetch(&mut self, statement: Statement) -> BoxFuture<'_, Result<Vec<Row>, Error>> {
        Box::pin(bounded(DB::fetch(self.deref_mut(), statement)))
    }
}

impl<DB: Driver> Session for sqlx::Transaction<'_, DB> {
    fn fetch(&mut self, statement: Statement) -> BoxFuture<'_, Result<Vec<Row>, Error>> {
        Box::pin(bounded(DB::fetch(self.deref_mut(), statement)))
    }
}

impl<DB: Driver> Transaction for sqlx::Transaction<'static, DB> {
    fn commit(self: Box<Self>) -> BoxFuture<'static, Result<(), Error>> {
        Box::pin(bounded(sqlx::Transaction::commit(*self)))
    }
}

/// Adds a timeout, because sqlx waits forever for a server that has stopped answering.
async fn bounded<T>(work: impl Future<Output = sqlx::Result<T>>) -> Result<T, Error> {
    match tokio::time::timeout(TIMEOUT, work).await {
        Ok(result) => result.map_err(Error::database),
        Err(_) => Err(Error::new(
            ErrorKind::Database,
            format!("the database gave no answer in {TIMEOUT:?}; it may be down or locked"),
        )),
    }
}
