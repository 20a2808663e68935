//! Creating the tables, and adding to those of the first release.
//!
//! sqlx's own migrator takes no lock on SQLite, so it is not safe when processes start together.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::outbox::error::{Error, ErrorKind};
use crate::outbox::store::db::{Access, Pool, Session, Statement, Transaction, one_row};

/// The newest format that this release reads and writes.
pub(in crate::outbox) const FORMAT: u32 = 2;

/// How long a change of the tables keeps trying for its locks.
const LOCK_WAIT: Duration = Duration::from_secs(60);

const CREATE_FORMAT: &str =
    "CREATE TABLE IF NOT EXISTS resilience_outbox_format (version BIGINT NOT NULL)";
const ADD_FORMAT: &str = "INSERT INTO resilience_outbox_format (version) VALUES ($1)";
const ADD_IDENTITY: &str = "INSERT INTO resilience_outbox_identity (id) VALUES ($1)";
const READ_IDENTITY: &str = "SELECT coalesce((SELECT min(id) FROM resilience_outbox_identity), 0) AS id, {location} AS location";

/// Only the first release's claims read this index.
const DROP_OLD_INDEX: &str = "DROP INDEX IF EXISTS resilience_outbox_by_due";

/// Tells one outbox from another.
pub(in crate::outbox) struct Identity {
    /// Random, since two servers may have a database of the same name.
    pub(in crate::outbox) id: i64,
    /// The file or the schema, since a copy of an outbox has the same `id`.
    pub(in crate::outbox) location: String,
}

/// Gives the outbox's identity. Only with [`Access::Read`] can there be none, if the tables are
/// still exactly as the first release made them.
///
/// A database that lacks nothing is only read, so a role that may not create tables can use it.
pub(in crate::outbox) async fn open(
    mut pool: &dyn Pool,
    access: Access,
) -> Result<Option<Identity>, Error> {
    let exists =
        has_table(&mut pool, "resilience_outbox_format").await? && check(&mut pool).await? > 0;
    if !exists && access != Access::Create {
        return Err(Error::new(ErrorKind::Config, "this database has no outbox"));
    }
    if !exists || !is_extended(&mut pool).await? {
        if access == Access::Read {
            return Ok(None);
        }
        until_unlocked(|| extend(pool)).await.map_err(|error| match error.may_pass() {
            true => error.explained("the outbox's tables could not be created or extended"),
            false => error,
        })?;
    }
    let row = one_row(&mut pool, Statement::new(READ_IDENTITY)).await?;
    Ok(Some(Identity { id: row.get("id")?, location: row.get("location")? }))
}

/// One transaction, so that a process that is killed leaves the tables as they were.
async fn extend(pool: &dyn Pool) -> Result<(), Error> {
    let mut tx = lock(pool).await?;
    tx.run_script(CREATE_FORMAT).await?;
    // Another process may have done the work while this one waited for the lock.
    let is_new = check(&mut *tx).await? == 0;
    if is_new {
        tx.run_script(pool.dialect().format_1).await?;
        tx.fetch(Statement::new(ADD_FORMAT).bind(1_u32)).await?;
    }
    if !is_extended(&mut *tx).await? {
        tx.run_script(pool.dialect().format_2).await?;
        tx.fetch(Statement::new(ADD_IDENTITY).bind(rand::random_range(1..i64::MAX))).await?;
    }
    if is_new {
        shut_out_first_release(&mut *tx).await?;
    }
    tx.commit().await
}

pub(super) async fn shut_out_first_release(tx: &mut dyn Transaction) -> Result<(), Error> {
    tx.run_script(DROP_OLD_INDEX).await?;
    tx.fetch(Statement::new(ADD_FORMAT).bind(FORMAT)).await.map(drop)
}

/// Opens a transaction in which no other process changes the tables.
pub(super) async fn lock(pool: &dyn Pool) -> Result<Box<dyn Transaction>, Error> {
    let mut tx = pool.begin().await?;
    if let Some(lock) = pool.dialect().lock_schema {
        tx.run_script(lock).await?;
    }
    Ok(tx)
}

pub(super) async fn until_unlocked<F>(change: impl Fn() -> F) -> Result<(), Error>
where
    F: Future<Output = Result<(), Error>>,
{
    let started = Instant::now();
    loop {
        match change().await {
            Err(error) if error.is_locked() && started.elapsed() < LOCK_WAIT => {}
            result => return result,
        }
        sleep(Duration::from_millis(500)).await;
    }
}

async fn is_extended(session: &mut dyn Session) -> Result<bool, Error> {
    has_table(session, "resilience_outbox_identity").await
}

async fn has_table(session: &mut dyn Session, name: &str) -> Result<bool, Error> {
    one_row(session, Statement::new("SELECT {has_table} AS found").bind(name)).await?.get("found")
}

/// Opens a transaction to write in, unless a newer release has upgraded the database meanwhile.
pub(in crate::outbox) async fn begin(pool: &dyn Pool) -> Result<Box<dyn Transaction>, Error> {
    let mut tx = pool.begin().await?;
    check(&mut *tx).await?;
    Ok(tx)
}

/// The database's format, or an error if it is one that this release does not know.
pub(in crate::outbox) async fn check(session: &mut dyn Session) -> Result<u32, Error> {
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

/// As [`check`], but also refuses `feature`, if there is one, while the first release may be
/// running.
pub(in crate::outbox) async fn check_for(
    session: &mut dyn Session,
    feature: Option<&str>,
) -> Result<(), Error> {
    match (check(session).await?, feature) {
        (..FORMAT, Some(feature)) => Err(Error::new(
            ErrorKind::NeedsUpgrade,
            format!(
                "{feature} needs format 2, since the first release would ignore it; upgrade the \
                 database with `Outbox::upgrade` or `resilience-outbox migrate`"
            ),
        )),
        _ => Ok(()),
    }
}
