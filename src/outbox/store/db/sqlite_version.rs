//! Refuses the versions of SQLite that can lose commits.
//!
//! In those, a checkpoint that races with another connection's write can skip part of the
//! write-ahead log (<https://sqlite.org/wal.html#walresetbug>). Cargo.toml rules out a bundled
//! SQLite with this fault, but a program can still link the system's, or SQLCipher.

use sqlx::SqlitePool;

use crate::outbox::error::Error;

/// The journal mode makes no difference here, because any process can change it at any time.
pub(crate) async fn check(pool: &SqlitePool) -> Result<(), Error> {
    let select = sqlx::query_scalar("SELECT sqlite_version()");
    let version: String = select.fetch_one(pool).await.map_err(Error::database)?;
    #[cfg(test)]
    let version = tests::PRETENDED.get().map_or(version, String::from);
    if has_wal_fix(&version) {
        return Ok(());
    }
    Err(Error::config(format!(
        "this program is linked to SQLite {version}, which can lose commits in WAL mode; \
         link 3.51.3 or later (or the backport 3.50.7 or 3.44.6), or use the bundled SQLite: \
         build without `LIBSQLITE3_SYS_USE_PKG_CONFIG` and without SQLCipher"
    )))
}

fn has_wal_fix(version: &str) -> bool {
    let mut numbers = version.split('.').map(|number| number.parse::<u32>().unwrap_or(0));
    match [(); 3].map(|()| numbers.next().unwrap_or(0)) {
        [3, 44, patch] => patch >= 6,
        [3, 50, patch] => patch >= 7,
        version => version >= [3, 51, 3],
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;
    use crate::outbox::{ErrorKind, Outbox};

    thread_local! {
        /// Replaces SQLite's answer, since a test binary can link only one SQLite.
        pub(crate) static PRETENDED: Cell<Option<&'static str>> = const { Cell::new(None) };
    }

    #[test]
    fn the_fix_is_in_later_versions_and_in_two_backports() {
        for fixed in ["3.44.6", "3.44.10", "3.50.7", "3.51.3", "3.52.0", "3.100.0", "4.0.0"] {
            assert!(has_wal_fix(fixed), "{fixed}");
        }
        for faulty in ["3.7.17", "3.8.11.1", "3.43.9", "3.44.5", "3.45.7", "3.50.6", "3.51.2"] {
            assert!(!has_wal_fix(faulty), "{faulty}");
        }
        for unclear in ["", "3", "3.51", "3.x.9"] {
            assert!(!has_wal_fix(unclear), "{unclear}");
        }
    }

    #[tokio::test]
    async fn both_ways_to_open_refuse_a_faulty_version_before_they_write() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("outbox.db");
        let url = format!("sqlite://{}?mode=rwc", file.display());
        let pool = SqlitePool::connect(&url).await.unwrap();

        PRETENDED.set(Some("3.51.2"));
        for opened in [Outbox::connect(&url).await, Outbox::with_pool(pool.clone()).await] {
            let error = opened.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Config);
            assert!(error.to_string().contains("SQLite 3.51.2, which can lose commits"), "{error}");
        }
        assert_eq!(file.metadata().unwrap().len(), 0);

        PRETENDED.set(None);
        Outbox::connect(&url).await.unwrap();
        Outbox::with_pool(pool).await.unwrap();
    }
}
