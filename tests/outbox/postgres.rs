//! Transactions that overlap, and connections that break: what SQLite never has.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use reqwest_resilience::outbox::{Outbox, Status};
use sqlx::PgPool;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::support::*;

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
    let (url, armed) = lose_one_commit_reply(&db.url).await;
    let through_proxy = Outbox::connect(&url).await.unwrap();
    armed.store(true, SeqCst);
    let _worker = start(worker(&through_proxy).lease(HOUR));
    let record = finished(&outbox, id).await;
    assert_eq!((record.status(), record.tries(), api.count()), (Status::Success, 1, 1));
    assert!(!armed.load(SeqCst), "no reply was lost");
}

/// A proxy that, once armed, drops the connection in place of the next reply to a `COMMIT`.
async fn lose_one_commit_reply(url: &str) -> (String, Arc<AtomicBool>) {
    let mut url = reqwest::Url::parse(url).unwrap();
    let server = url.socket_addrs(|| None).unwrap()[0];
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    url.set_port(Some(listener.local_addr().unwrap().port())).unwrap();
    let armed = Arc::new(AtomicBool::new(false));
    let relay = move |mut client: TcpStream, armed: Arc<AtomicBool>| async move {
        let mut server = TcpStream::connect(server).await?;
        let ((mut from_client, mut to_client), (mut from_server, mut to_server)) =
            (client.split(), server.split());
        let replies = async {
            let mut buffer = Vec::new();
            while from_server.read_buf(&mut buffer).await? > 0 {
                if buffer.windows(7).any(|it| it == b"COMMIT\0") && armed.swap(false, SeqCst) {
                    break;
                }
                to_client.write_all(&std::mem::take(&mut buffer)).await?;
            }
            Ok(0)
        };
        tokio::select! {
            ended = tokio::io::copy(&mut from_client, &mut to_server) => ended,
            ended = replies => ended,
        }
    };
    let shared = armed.clone();
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(relay(client, shared.clone()));
        }
    });
    (url.into(), armed)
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
