//! From format 1 to format 2, with a real build of the first release.
//!
//! ```text
//! .ci/first-release .ci/postgres cargo test --all-features --test outbox upgrade -- --ignored
//! ```

/// Like `on_both_databases`, for tests that run the first release.
macro_rules! with_the_first_release {
    ($($name:ident),* $(,)?) => {$(
        mod $name {
            #[tokio::test]
            #[ignore = "needs the program that .ci/first-release builds"]
            async fn sqlite() {
                super::$name(crate::support::Db::sqlite()).await;
            }

            #[cfg(feature = "outbox-postgres")]
            #[tokio::test]
            #[ignore = "needs .ci/first-release and .ci/postgres"]
            async fn postgres() {
                super::$name(crate::support::Db::postgres().await).await;
            }
        }
    )*};
}

mod beside;
mod gate;
mod killed;
mod stored;

use crate::support::{Db, sql};

/// The formats that the database says it has.
async fn formats(db: &Db) -> Vec<String> {
    sql::texts(db, "SELECT CAST(version AS TEXT) FROM resilience_outbox_format ORDER BY 1").await
}

/// Whether an opening by this release has added format 2's tables and columns.
async fn is_extended(db: &Db) -> bool {
    sql::has_table(db, "resilience_outbox_identity").await
}
