//! The baseline on SQLite, where there is no peer: an `INSERT` of the body alone, just as durable.

use sqlx::{AssertSqlSafe, SqlitePool};

use crate::Result;
use crate::database::{Database, Plain};
use crate::queue::PAYLOAD;

pub(crate) struct Bare(SqlitePool);

impl Bare {
    pub(crate) async fn create(database: &Database) -> Result<Self> {
        let Plain::Sqlite(pool, _) = &database.plain else {
            return Err("the bare table is for SQLite".into());
        };
        database.execute("CREATE TABLE bare (id INTEGER PRIMARY KEY, body BLOB)").await?;
        Ok(Self(pool.clone()))
    }

    /// In one statement, and so in one commit.
    pub(crate) async fn insert(&self, rows: usize) -> Result<()> {
        let sql = format!("INSERT INTO bare (body) VALUES {}", vec!["(?)"; rows].join(", "));
        let query = sqlx::query(AssertSqlSafe(sql));
        (0..rows).fold(query, |query, _| query.bind(PAYLOAD.as_bytes())).execute(&self.0).await?;
        Ok(())
    }
}
