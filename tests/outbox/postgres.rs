//! Transactions that overlap, and connections that break: what SQLite never has.

use futures_util::future::join_all;
use reqwest_resilience::outbox::{Filter, Outbox, Settlement, Status};
use sqlx::PgPool;

use crate::support::proxy::{Fault, Proxy};
use crate::support::*;

async fn lock_waits(pool: &PgPool) -> i64 {
    let count = "SELECT count(*) FROM pg_stat_activity
                 WHERE datname = current_database() AND wait_event_type = 'Lock'";
    sqlx::query_scalar(count).fetch_one(pool).await.unwrap()
}

async fn setup() -> (Db, Api, PgPool, Outbox) {
    let db = Db::postgres().await;
    let pool = PgPool::connect(&db.url).await.unwrap();
    let outbox = Outbox::with_pool(pool.clone()).await.unwrap();
    (db, Api::start().await, pool, outbox)
}

#[tokio::test]
#[ignore = "needs the server that .ci/postgres starts"]
async fn an_ordered_enqueue_waits_for_an_earlier_open_transaction() {
    let (_db, api, pool, outbox) = setup().await;
    let _worker = start(worker(&outbox));
    let mut tx = pool.begin().await.unwrap();
    outbox.enqueue_in(&mut tx, api.post("/200/1").entity("a").ordered()).await.unwrap();
    let commit_late = async {
        flush(&outbox).await;
        assert_eq!(api.count(), 0);
        tx.commit().await.unwrap();
    };
    let (second, ()) =
        tokio::join!(outbox.enqueue(api.post("/200/2").entity("a").ordered()), commit_late);
    reaches(&outbox, second.unwrap(), Status::Success).await;
    assert_eq!(api.paths(), ["/200/1", "/200/2"]);
}

#[tokio::test]
#[ignore = "needs the server that .ci/postgres starts"]
async fn a_message_that_commits_after_the_one_before_was_delivered_still_gets_its_turn() {
    let (_db, api, pool, outbox) = setup().await;
    let _worker = start(worker(&outbox));
    for (n, level) in ["READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"].into_iter().enumerate()
    {
        let first = outbox.enqueue(api.post("/hold").entity("a").ordered()).await.unwrap();
        api.receives(2 * n + 1).await;
        let begin = sqlx::AssertSqlSafe(format!("BEGIN ISOLATION LEVEL {level}"));
        let mut tx = pool.begin_with(begin).await.unwrap();
        let second = outbox.enqueue_in(&mut tx, api.post("/200").entity("a").ordered()).await;
        api.release(1);
        reaches(&outbox, first, Status::Success).await;
        tx.commit().await.unwrap();
        assert_eq!(finished(&outbox, second.unwrap()).await.status(), Status::Success);
    }
}

#[tokio::test]
#[ignore = "needs the server that .ci/postgres starts"]
async fn a_claim_whose_commit_went_unconfirmed_is_not_in_doubt() {
    let (db, api, _pool, outbox) = setup().await;
    let id = outbox.enqueue(api.post("/200")).await.unwrap();
    let proxy = Proxy::before(&db).await;
    let through_proxy = Outbox::connect(&proxy.url).await.unwrap();
    proxy.arm("COMMIT\0", Fault::Close, 1);
    let _worker = start(worker(&through_proxy).lease(HOUR));
    let record = finished(&outbox, id).await;
    assert_eq!((record.status(), record.tries(), api.count()), (Status::Success, 1, 1));
    assert!(proxy.is_spent(), "no reply was lost");
}

#[tokio::test]
#[ignore = "needs the server that .ci/postgres starts"]
async fn nor_is_that_of_send_now() {
    let (db, api, _pool, outbox) = setup().await;
    let proxy = Proxy::before(&db).await;
    let through_proxy = Outbox::connect(&proxy.url).await.unwrap();
    proxy.arm("COMMIT\0", Fault::Close, 1);
    worker(&through_proxy).lease(HOUR).send_now(api.post("/200")).await.unwrap_err();
    let _worker = start(worker(&outbox));
    succeed(&outbox, 1).await;
    assert_eq!(api.count(), 1);
}

#[tokio::test]
#[ignore = "needs the server that .ci/postgres starts"]
async fn silent_connections_do_not_fill_the_pool() {
    const POOL: u32 = 10;
    let (db, api) = (Db::postgres().await, Api::start().await);
    let proxy = Proxy::before(&db).await;
    let outbox = Outbox::connect(&proxy.url).await.unwrap();
    proxy.arm("INSERT 0 1", Fault::Silence, POOL);
    tokio::select! {
        _ = join_all((0..POOL).map(|_| outbox.enqueue(api.post("/200")))) => panic!("an answer"),
        () = until("all are silent", async || proxy.is_spent()) => {}
    }
    outbox.enqueue(api.post("/200")).await.unwrap();
}

#[tokio::test]
#[ignore = "needs the server that .ci/postgres starts"]
async fn a_message_that_is_settled_as_its_turn_comes_is_not_sent() {
    let (_db, api, pool, outbox) = setup().await;
    let in_line = async |path| outbox.enqueue(api.post(path).entity("a").ordered()).await.unwrap();
    let (_, second, third) =
        (in_line("/hold").await, in_line("/200/2").await, in_line("/200/3").await);
    let _worker = start(worker(&outbox));
    api.receives(1).await;

    // The settlement and then the worker queue for the second message's row.
    let mut holder = pool.begin().await.unwrap();
    let lock = sqlx::query("SELECT FROM resilience_outbox WHERE id = $1 FOR UPDATE");
    lock.bind(i64::from(second)).execute(&mut *holder).await.unwrap();
    let waiting = async || -> i64 {
        let count = "SELECT count(*) FROM pg_stat_activity
                     WHERE datname = current_database() AND wait_event_type = 'Lock'";
        sqlx::query_scalar(count).fetch_one(&pool).await.unwrap()
    };
    let race = async {
        until("the settlement waits", async || waiting().await == 1).await;
        api.release(1);
        until("the worker waits", async || waiting().await == 2).await;
        holder.rollback().await.unwrap();
    };
    tokio::join!(outbox.settle(second, Settlement::Delivered), race).0.unwrap();

    reaches(&outbox, third, Status::Success).await;
    flush(&outbox).await;
    assert_eq!(api.paths(), ["/hold", "/200/3"]);
    assert_eq!(record(&outbox, second).await.status(), Status::Success);
}

#[tokio::test]
#[ignore = "needs the server that .ci/postgres starts"]
async fn a_message_that_fails_while_it_is_being_settled_lets_the_next_go() {
    let (db, api, pool, outbox) = setup().await;
    let in_line = async || outbox.enqueue(api.post("/200").entity("a").ordered()).await.unwrap();
    let (first, second) = (in_line().await, in_line().await);
    db.update(first, "status = 'processing'").await;
    db.execute("DELETE FROM resilience_outbox_bells").await;

    // The settlement can read the old status, but cannot write before there is a new one.
    let mut report = pool.begin().await.unwrap();
    let fail = "LOCK resilience_outbox IN SHARE MODE;
                UPDATE resilience_outbox SET status = 'failed', failure = 'permanent'
                WHERE status = 'processing'";
    sqlx::raw_sql(fail).execute(&mut *report).await.unwrap();
    let race = async {
        until("the settlement waits", async || lock_waits(&pool).await == 1).await;
        report.commit().await.unwrap();
    };
    tokio::join!(outbox.settle(first, Settlement::Abandoned), race).0.unwrap();
    let _worker = start(worker(&outbox));
    reaches(&outbox, second, Status::Success).await;
}

#[tokio::test]
#[ignore = "needs the server that .ci/postgres starts"]
async fn a_locked_table_is_an_error() {
    let (db, api, pool, _) = setup().await;
    let impatient = format!("{}?options[lock_timeout]=50", db.url);
    let outbox = Outbox::connect(&impatient).await.unwrap();
    let _holder = pool.begin_with("BEGIN; LOCK resilience_outbox IN SHARE MODE").await.unwrap();
    let error = outbox.enqueue(api.post("/200")).await.unwrap_err();
    assert_eq!(error.to_string(), "the database is locked (code 55P03)");
    assert_eq!(outbox.counts().await.unwrap().get(Status::New), 0);
}

#[tokio::test]
#[ignore = "needs the server that .ci/postgres starts"]
async fn racing_enqueues_work_at_every_default_isolation_level() {
    let (db, api) = (Db::postgres().await, Api::start().await);
    for (round, level) in (1..).zip(["repeatable read", "serializable"]) {
        let options = [("default_transaction_isolation", level)];
        let options = db.url.parse::<sqlx::postgres::PgConnectOptions>().unwrap().options(options);
        let outbox = Outbox::with_pool(PgPool::connect_with(options).await.unwrap()).await.unwrap();
        let running = start(worker(&outbox));
        let message = |n: u32| match n % 2 {
            0 => api.post("/200").dedupe_key(format!("{level} {}", n / 10)),
            _ => api.post("/200").entity("a").ordered(),
        };
        for result in join_all((0..200).map(|n| outbox.enqueue(message(n)))).await {
            result.unwrap();
        }
        succeed(&outbox, round * (20 + 100)).await;
        running.stop().await;
    }
}

#[tokio::test]
#[ignore = "needs the server that .ci/postgres starts"]
async fn a_users_transaction_notifies_only_if_asked() {
    let (db, api, pool, quiet) = setup().await;
    let loud =
        Outbox::builder().notify_in_transactions(true).with_pool(pool.clone()).await.unwrap();
    let id = sql::texts(&db, "SELECT to_hex(id) FROM resilience_outbox_identity").await;
    let mut listener = sqlx::postgres::PgListener::connect(&db.url).await.unwrap();
    listener.listen(&format!("resilience_outbox_{}", id[0])).await.unwrap();
    for (outbox, queue) in [(&quiet, "quiet"), (&loud, "loud")] {
        let mut tx = pool.begin().await.unwrap();
        outbox.enqueue_in(&mut tx, api.post("/200").queue(queue)).await.unwrap();
        tx.commit().await.unwrap();
    }
    let first = listener.recv().await.unwrap();
    assert!(first.payload().contains("loud"), "{first:?}");
}

#[tokio::test]
#[ignore = "needs the server that .ci/postgres starts"]
async fn a_worker_listens_again_after_its_connection_is_cut_and_needs_none_of_the_pool() {
    let (db, api) = (Db::postgres().await, Api::start().await);
    let one = sqlx::postgres::PgPoolOptions::new().max_connections(1).connect(&db.url);
    let (own, other) = (Outbox::with_pool(one.await.unwrap()).await.unwrap(), db.open().await);
    let _worker = start(worker(&own).poll_interval(HOUR));
    let listeners = "pg_stat_activity WHERE datname = current_database() AND query LIKE 'LISTEN%'";
    for count in 1..=2 {
        until("the worker listens", async || sql::count(&db, listeners).await == 1).await;
        other.enqueue(api.post("/200")).await.unwrap();
        succeed(&other, count).await;
        db.execute(&format!("SELECT pg_terminate_backend(pid, 5000) FROM {listeners}")).await;
    }
}

#[tokio::test]
#[ignore = "needs the server that .ci/postgres starts"]
async fn a_role_that_owns_no_table_can_enqueue_deliver_and_repair() {
    let (db, api, _pool, _owner) = setup().await;
    let role = format!("app_{}", rand::random::<u64>());
    db.execute(&format!(
        "CREATE ROLE {role} LOGIN PASSWORD 'test';
         GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO {role}"
    ))
    .await;
    let mut url = reqwest::Url::parse(&db.url).unwrap();
    url.set_username(&role).and(url.set_password(Some("test"))).unwrap();
    let (outbox, all) = (Outbox::connect(url.as_str()).await.unwrap(), Filter::new());

    let origin = all.clone().origin(&api.origin);
    outbox.pause(&origin).await.unwrap();
    let id = outbox.enqueue(api.post("/429,404,200").entity("a").ordered()).await.unwrap();
    outbox.resume(&origin).await.unwrap();
    let _worker = start(worker(&outbox));
    reaches(&outbox, id, Status::Failed).await;
    assert_eq!(outbox.requeue_all(&all).await.unwrap(), 1);
    reaches(&outbox, id, Status::Success).await;
    assert_eq!(outbox.purge_all(&all).await.unwrap(), 1);
}

#[tokio::test]
#[ignore = "needs the server that .ci/postgres starts"]
async fn a_role_that_owns_no_table_opens_format_1_once_the_owner_has_migrated_it() {
    let (db, role) = (Db::postgres().await, format!("app_{}", rand::random::<u64>()));
    let grant =
        format!("GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO {role}");
    db.execute(include_str!("fixtures/format-1.postgres.sql")).await;
    db.execute(&format!("CREATE ROLE {role} LOGIN PASSWORD 'test'; {grant}")).await;
    let mut url = reqwest::Url::parse(&db.url).unwrap();
    url.set_username(&role).and(url.set_password(Some("test"))).unwrap();
    let error = Outbox::connect(url.as_str()).await.unwrap_err();
    assert!(error.to_string().contains("lacks a privilege"), "{error}");

    assert_eq!(Outbox::builder().migrate(&db.url).await.unwrap(), 1);
    db.execute(&grant).await;
    let outbox = Outbox::connect(url.as_str()).await.unwrap();
    assert_eq!(outbox.count(&Filter::new()).await.unwrap(), 7);
}
