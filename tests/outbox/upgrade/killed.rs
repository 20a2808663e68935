//! A process that is killed half-way through opening a database of format 1, or upgrading it.

use std::time::Duration;

use reqwest_resilience::outbox::Status;
use sqlx::sqlite::SqliteConnectOptions;
use sqlx::{ConnectOptions, Executor};
use tokio::time::sleep;

use super::{formats, is_extended};
use crate::support::first_release::FirstRelease;
use crate::support::outcomes::drained;
use crate::support::process::{self, Role};
use crate::support::*;

with_the_first_release!(a_kill_during_the_opening_loses_nothing, nor_does_one_during_the_upgrade);

const DUE: usize = 10;

const DOUBLE: &str = "
    INSERT INTO resilience_outbox (status, lane, created_at, updated_at, not_before, due_at, entity,
                                   key_lifetime, repeat, method, url, headers, body)
    SELECT status, lane, created_at, updated_at, not_before, due_at, entity,
           key_lifetime, repeat, method, url, headers, body
    FROM resilience_outbox;";

const TOTALS: &str = "
    SELECT status || ' ' || count(*) || ' ' || sum(id) || ' ' || coalesce(sum(due_at), 0)
                  || ' ' || sum(updated_at) || ' ' || sum(length(body))
    FROM resilience_outbox GROUP BY status ORDER BY status";

/// Makes PostgreSQL wait after it has built an index, for as long as `brake` has a row.
const BRAKE: &str = "
    CREATE TABLE brake AS SELECT 1 AS applied;
    CREATE FUNCTION brake() RETURNS event_trigger LANGUAGE plpgsql AS $$ BEGIN
        WHILE EXISTS (SELECT FROM brake) LOOP PERFORM pg_sleep(0.05); END LOOP;
    END $$;
    CREATE EVENT TRIGGER brake ON ddl_command_end WHEN TAG IN ('CREATE INDEX')
        EXECUTE FUNCTION brake()";

async fn a_kill_during_the_opening_loses_nothing(mut db: Db) {
    let api = Api::start().await;
    let mut misses = 0;
    let totals = loop {
        fill(&db, &api).await;
        let totals = sql::texts(&db, TOTALS).await;
        if !db.is_sqlite() {
            kill_after_an_index(&db).await;
            break totals;
        }
        // Nothing can hold SQLite up inside a transaction, so the kill may come too late.
        if kill_with_the_write_lock(&db).await && !is_extended(&db).await {
            break totals;
        }
        misses += 1;
        assert!(misses < 5, "no kill came half-way");
        db = Db::sqlite();
    };
    assert!(!is_extended(&db).await);
    assert_eq!(formats(&db).await, ["1"]);
    assert_eq!(sql::texts(&db, TOTALS).await, totals);
    FirstRelease::open(&db).await.unwrap();

    let outbox = db.open().await;
    outbox.upgrade().await.unwrap();
    assert_eq!(formats(&db).await, ["1", "2"]);
    assert_eq!(sql::texts(&db, TOTALS).await, totals);
    let running = start(worker(&outbox));
    api.receives(DUE).await;
    running.stop().await;
    assert_eq!(sql::count(&db, "resilience_outbox WHERE response_status = 200").await, DUE as u64);
    assert_eq!(api.paths(), ["/200/due"; DUE]);
}

/// 65,536 settled messages, as many delayed ones, and a few that are due.
async fn fill(db: &Db, api: &Api) {
    let mut old = FirstRelease::open(db).await.unwrap();
    let settled = old.enqueue(&api.origin, "/200/settled entity=a").await.unwrap();
    old.ask(&format!("settle {settled} delivered")).await.unwrap();
    old.enqueue(&api.origin, "/200/delayed entity=b delay=3600000").await.unwrap();
    db.execute(&DOUBLE.repeat(16)).await;
    for _ in 0..DUE {
        old.enqueue(&api.origin, "/200/due").await.unwrap();
    }
    old.kill().await;
}

async fn kill_after_an_index(db: &Db) {
    db.execute(BRAKE).await;
    let child = process::spawn(db, Role::Exit);
    let braking = "pg_stat_activity WHERE datname = current_database() AND wait_event = 'PgSleep'";
    until("the opening has built an index", async || sql::count(db, braking).await > 0).await;
    process::kill(child).await;
    db.execute("DELETE FROM brake").await;
}

/// Returns whether the process was seen to hold the lock for a while.
async fn kill_with_the_write_lock(db: &Db) -> bool {
    let options = db.url.parse::<SqliteConnectOptions>().unwrap().busy_timeout(Duration::ZERO);
    let mut probe = options.connect().await.unwrap();
    probe.execute("BEGIN IMMEDIATE; ROLLBACK").await.unwrap();
    let (mut child, mut sightings) = (process::spawn(db, Role::Exit), 0);
    while sightings < 3 {
        if let Some(status) = child.try_wait().unwrap() {
            assert!(status.success(), "the opening failed");
            return false;
        }
        sleep(Duration::from_millis(2)).await;
        let is_locked = probe.execute("BEGIN IMMEDIATE; ROLLBACK").await.is_err();
        sightings = if is_locked { sightings + 1 } else { 0 };
    }
    child.kill().await.unwrap();
    true
}

/// A delivery that the API holds keeps the upgrade between its first step and its last.
async fn nor_does_one_during_the_upgrade(db: Db) {
    let (api, mut old) = (Api::start().await, FirstRelease::working(&db, "").await);
    let held = old.enqueue(&api.origin, "/hold").await.unwrap();
    api.receives(1).await;
    let outbox = db.open().await;
    let (mut child, mut accepted) = (process::spawn(&db, Role::Upgrade), 1);
    until("the first release no longer claims", async || {
        assert_eq!(child.try_wait().unwrap(), None, "the upgrade did not wait");
        let probe = old.enqueue(&api.origin, &format!("/200/{accepted}")).await.unwrap();
        accepted += 1;
        sleep(Duration::from_secs(1)).await;
        record(&outbox, probe).await.status() == Status::New
    })
    .await;
    process::kill(child).await;
    assert_eq!(formats(&db).await, ["1"]);

    api.release(1);
    assert_eq!(finished(&outbox, held).await.status(), Status::Success);
    old.enqueue(&api.origin, "/200/after").await.unwrap();
    let outbox = db.open().await;
    outbox.upgrade().await.unwrap();
    assert_eq!(formats(&db).await, ["1", "2"]);
    let _worker = start(worker(&outbox));
    drained(&outbox).await;
    assert_eq!(outbox.counts().await.unwrap().get(Status::Success), accepted + 1);
    assert_eq!(api.count() as u64, accepted + 1);
}
