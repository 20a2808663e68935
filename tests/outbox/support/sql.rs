//! Reading a database behind the outbox's back, so that it need not be opened.

use sqlx::{AssertSqlSafe, Connection};

use super::{Db, until};

/// The rows of a query with one column of text.
pub(crate) async fn texts(db: &Db, query: &str) -> Vec<String> {
    let query = AssertSqlSafe(query);
    #[cfg(feature = "outbox-postgres")]
    if !db.is_sqlite() {
        let mut connection = sqlx::PgConnection::connect(&db.url).await.unwrap();
        let rows = sqlx::query_scalar(query).fetch_all(&mut connection).await.unwrap();
        connection.close().await.unwrap();
        return rows;
    }
    let mut connection = sqlx::SqliteConnection::connect(&db.url).await.unwrap();
    let rows = sqlx::query_scalar(query).fetch_all(&mut connection).await.unwrap();
    connection.close().await.unwrap();
    rows
}

/// The number of `rows`, which is a table and perhaps a `WHERE` clause.
pub(crate) async fn count(db: &Db, rows: &str) -> u64 {
    texts(db, &format!("SELECT CAST(count(*) AS TEXT) FROM {rows}")).await[0].parse().unwrap()
}

pub(crate) async fn until_messages(db: &Db, number: u64, condition: &str) {
    let rows = format!("resilience_outbox WHERE {condition}");
    let what = format!("{number} messages have {condition}");
    until(&what, async || count(db, &rows).await == number).await;
}

pub(crate) async fn has_table(db: &Db, name: &str) -> bool {
    let by_name =
        if db.is_sqlite() { "sqlite_schema WHERE name" } else { "pg_class WHERE relname" };
    count(db, &format!("{by_name} = '{name}'")).await > 0
}
