//! A process that is killed half-way through a migration.

use std::time::Duration;

use sqlx::sqlite::SqliteConnectOptions;
use sqlx::{ConnectOptions, Executor};
use tokio::time::sleep;

use super::{EXTENDED, FENCED, FORMAT_1, Fixture, formats, relations};
use crate::support::process::{self, Role};
use crate::support::*;

on_both_databases!(
    a_kill_during_the_migration_of_format_1_loses_nothing,
    nor_does_one_with_the_added_columns,
    nor_does_one_with_the_fence,
);

/// Doubles the messages that are delivered or delayed.
const DOUBLE: &str = "
    INSERT INTO resilience_outbox (status, lane, created_at, updated_at, not_before, due_at, entity,
                                   key_lifetime, repeat, method, url, headers, body)
    SELECT status, lane, created_at, updated_at, not_before, due_at, entity,
           key_lifetime, repeat, method, url, headers, body
    FROM resilience_outbox WHERE entity IN ('delivered', 'delayed');";

const TOTALS: &str = "
    SELECT status || ' ' || count(*) || ' ' || sum(id) || ' ' || coalesce(sum(due_at), 0)
                  || ' ' || sum(updated_at) || ' ' || sum(length(body))
    FROM resilience_outbox GROUP BY status ORDER BY status";

/// Holds up the migration's last statement on PostgreSQL, for as long as `brake` has a row.
const POSTGRES_BRAKE: &str = "
    CREATE TABLE brake AS SELECT 1 AS applied;
    CREATE FUNCTION brake() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        WHILE EXISTS (SELECT FROM brake) LOOP PERFORM pg_sleep(0.05); END LOOP;
        RETURN NULL;
    END $$;
    CREATE TRIGGER brake AFTER INSERT ON resilience_outbox_format EXECUTE FUNCTION brake()";

/// The same on SQLite, which cannot sleep. It counts the rows of a huge join instead.
const SQLITE_BRAKE: &str = "
    PRAGMA journal_mode = WAL;
    CREATE TABLE brake AS SELECT 1 AS applied;
    CREATE TRIGGER brake AFTER INSERT ON resilience_outbox_format WHEN EXISTS (SELECT 1 FROM brake)
    BEGIN
        SELECT count(*) FROM resilience_outbox, resilience_outbox AS b, resilience_outbox AS c;
    END";

async fn a_kill_during_the_migration_of_format_1_loses_nothing(db: Db) {
    survives_a_kill(&db, FORMAT_1).await;
}

async fn nor_does_one_with_the_added_columns(db: Db) {
    survives_a_kill(&db, EXTENDED).await;
}

async fn nor_does_one_with_the_fence(db: Db) {
    survives_a_kill(&db, FENCED).await;
}

async fn survives_a_kill(db: &Db, fixture: Fixture) {
    let api = Api::start().await;
    fixture.load(db, &api).await;
    // So many that SQLite writes part of the transaction to its log before the commit.
    db.execute(&DOUBLE.repeat(16)).await;
    db.execute(if db.is_sqlite() { SQLITE_BRAKE } else { POSTGRES_BRAKE }).await;
    let (totals, tables) = (sql::texts(db, TOTALS).await, relations(db).await);

    let child = process::spawn(db, Role::Exit);
    until_half_way(db).await;
    process::kill(child).await;
    db.execute("DELETE FROM brake").await;
    assert_eq!(formats(db).await, ["1"]);
    assert_eq!(relations(db).await, tables);
    assert_eq!(sql::texts(db, TOTALS).await, totals);

    let outbox = db.open().await;
    assert_eq!(formats(db).await, ["1", "2"]);
    assert_eq!(sql::texts(db, TOTALS).await, totals);
    let running = start(worker(&outbox));
    api.receives(4).await;
    running.stop().await;
    let mut paths = api.paths();
    paths.sort();
    let due = ["200/new", "200/ordered/1", "200/ordered/2", "hold/in-flight-keyed"];
    assert_eq!(paths, due.map(|path| format!("/200/{path}")));
}

async fn until_half_way(db: &Db) {
    if !db.is_sqlite() {
        let asleep =
            "pg_stat_activity WHERE datname = current_database() AND wait_event = 'PgSleep'";
        return until("the migration waits", async || sql::count(db, asleep).await > 0).await;
    }
    let options = db.url.parse::<SqliteConnectOptions>().unwrap().busy_timeout(Duration::ZERO);
    let mut probe = options.connect().await.unwrap();
    let is_locked = async || probe.execute("BEGIN IMMEDIATE; ROLLBACK").await.is_err();
    until("the migration has the write lock", is_locked).await;
    // The brake keeps it from committing, however far it gets in this time.
    sleep(Duration::from_secs(1)).await;
}
