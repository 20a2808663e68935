//! Creating the tables, and migrating those of an earlier format.
//!
//! sqlx's own migrator takes no lock on SQLite, so it is not safe when processes start together.

use std::time::Duration;

use super::db::{Pool, Session, Statement, one_row, retry_while_locked};
use crate::outbox::error::{Error, ErrorKind};

/// The format that this release reads and writes.
pub(crate) const FORMAT: u32 = 2;

/// How long a migration keeps trying for its locks.
const LOCK_WAIT: Duration = Duration::from_secs(60);
const LOCK_RETRY_PAUSE: Duration = Duration::from_millis(500);

const CREATE_FORMAT: &str =
    "CREATE TABLE IF NOT EXISTS resilience_outbox_format (version BIGINT NOT NULL)";
const ADD_FORMAT: &str = "INSERT INTO resilience_outbox_format (version) VALUES ($1)";
const ADD_IDENTITY: &str = "INSERT INTO resilience_outbox_identity (id) VALUES ($1)";
const READ_IDENTITY: &str = "
    SELECT coalesce((SELECT min(id) FROM resilience_outbox_identity), 0) AS id,
        {location} AS location";
const DROP_FORMAT_1_INDEX: &str = "DROP INDEX IF EXISTS resilience_outbox_by_due";

/// What may be done to a database when it is opened.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    /// Create the outbox if there is none, and migrate one of an earlier format.
    Create,
    /// Migrate an outbox that exists.
    Migrate,
    /// Change no table.
    Existing,
}

/// Tells one outbox from another.
pub(crate) struct Identity {
    /// It is random, since two servers may have a database of the same name.
    pub(crate) id: i64,
    /// The file or the schema, since a copy of an outbox has the same `id`.
    pub(crate) location: String,
}

impl Identity {
    pub(crate) async fn read(mut pool: &dyn Pool) -> Result<Self, Error> {
        let row = one_row(&mut pool, Statement::new(READ_IDENTITY)).await?;
        Ok(Self { id: row.get("id")?, location: row.get("location")? })
    }
}

/// Brings the database to [`FORMAT`]. Returns the format that it had, or 0 if it had no outbox.
///
/// A database that is up to date is only read, so a role that may not create tables can use it.
pub(crate) async fn prepare(mut pool: &dyn Pool, access: Access) -> Result<u32, Error> {
    let exists = has_table(&mut pool, "resilience_outbox_format").await?;
    let found = if exists { check(&mut pool).await? } else { 0 };
    match (found, access) {
        (FORMAT, _) => Ok(found),
        (0, Access::Migrate | Access::Existing) => {
            Err(Error::config("this database has no outbox"))
        }
        (_, Access::Existing) => Err(Error::config(format!(
            "the outbox has format {found}, and this release needs format {FORMAT}; stop the \
             workers of format {found}, and then run `resilience-outbox migrate`"
        ))),
        _ => match retry_while_locked(LOCK_WAIT, LOCK_RETRY_PAUSE, || migrate(pool)).await {
            Err(error) if error.is_transient() => {
                Err(error.explained("the outbox's tables could not be created or migrated"))
            }
            result => result,
        },
    }
}

/// Uses one transaction, so that a process that is killed leaves the tables as they were.
async fn migrate(pool: &dyn Pool) -> Result<u32, Error> {
    let dialect = pool.dialect();
    let mut tx = pool.begin().await?;
    if let Some(lock) = dialect.lock_schema {
        tx.run_script(lock).await?;
    }
    tx.run_script(CREATE_FORMAT).await?;
    // Another process may have done the work while this one waited for the lock.
    let found = check(&mut *tx).await?;
    if found < 1 {
        tx.run_script(dialect.format_1).await?;
        tx.fetch(Statement::new(ADD_FORMAT).bind(1_u32)).await?;
    }
    if found < 2 {
        // An earlier release may have added these tables without recording the format. It may also
        // have added a trigger, which stays, since it fires only for a worker of format 1.
        if !has_table(&mut *tx, "resilience_outbox_identity").await? {
            tx.run_script(dialect.format_2).await?;
            tx.fetch(Statement::new(ADD_IDENTITY).bind(rand::random_range(1..i64::MAX))).await?;
        }
        tx.run_script(DROP_FORMAT_1_INDEX).await?;
        tx.fetch(Statement::new(ADD_FORMAT).bind(2_u32)).await?;
    }
    tx.commit().await.map(|()| found)
}

async fn has_table(session: &mut dyn Session, name: &str) -> Result<bool, Error> {
    one_row(session, Statement::new("SELECT {has_table} AS found").bind(name)).await?.get("found")
}

/// Returns the database's format, or an error if this release does not know it.
pub(crate) async fn check(session: &mut dyn Session) -> Result<u32, Error> {
    let select = Statement::new("SELECT max(version) AS version FROM resilience_outbox_format");
    match one_row(session, select).await?.optional("version")?.unwrap_or(0) {
        known @ ..=FORMAT => Ok(known),
        newer => Err(Error::new(
            ErrorKind::NewerFormat,
            format!(
                "the outbox has format {newer}, from a newer release of reqwest-resilience; \
                 this one knows formats up to {FORMAT}, so upgrade the program"
            ),
        )),
    }
}
