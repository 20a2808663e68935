//! Creating and upgrading the tables.
//!
//! sqlx's own migrator takes no lock on SQLite, so it is not safe when processes start together.

use crate::outbox::error::{Error, ErrorKind};
use crate::outbox::store::db::{Pool, Session, Statement, Transaction};

/// The format that this release reads and writes.
pub(super) const FORMAT: u32 = 1;

/// Upgrades the database to [`FORMAT`]. A database that is up to date is only read, so that a role
/// without the right to create tables can use it.
pub(in crate::outbox) async fn migrate(pool: &dyn Pool) -> Result<(), Error> {
    if is_current(pool).await? {
        return Ok(());
    }
    let dialect = pool.dialect();
    let mut tx = pool.begin().await?;
    if let Some(lock) = dialect.lock_schema {
        tx.fetch(Statement::script(lock)).await?;
    }
    let create = "CREATE TABLE IF NOT EXISTS resilience_outbox_format (version BIGINT NOT NULL)";
    tx.fetch(Statement::script(create)).await?;
    // Another process may have done the work while this one waited for the lock.
    let found = check(&mut *tx).await?;
    for (version, script) in (1..=FORMAT).zip(dialect.migrations).skip(found as usize) {
        tx.fetch(Statement::script(script)).await?;
        let note = Statement::new("INSERT INTO resilience_outbox_format (version) VALUES ($1)");
        tx.fetch(note.bind(version)).await?;
    }
    tx.commit().await
}

async fn is_current(pool: &dyn Pool) -> Result<bool, Error> {
    let mut session = pool.acquire().await?;
    let find = Statement::new(pool.dialect().find_table).bind("resilience_outbox_format");
    Ok(!session.fetch(find).await?.is_empty() && check(&mut *session).await? == FORMAT)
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
    let rows = session.fetch(select).await?;
    let found = rows.first().map(|row| row.optional("version"));
    match found.transpose()?.flatten().unwrap_or(0) {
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
