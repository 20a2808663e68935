//! PostgreSQL fails over to a real standby under load, and a worker freezes with its locks.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::future::pending;
use std::sync::Mutex;
use std::time::Duration;

use futures_util::future::join_all;
use reqwest_resilience::outbox::{Outbox, Status};
use sqlx::postgres::PgPoolOptions;
use sqlx::{Connection, Executor, PgConnection, PgPool};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::block_in_place;
use tokio::time::{Instant, sleep, timeout};

use crate::support::ledger::Ledger;
use crate::support::outcomes::{assert_none, drained};
use crate::support::process::{self, Role};
use crate::support::proxy::{Fault, Proxy};
use crate::support::server::{self, Node};
use crate::support::*;

const RECOVERY: Duration = Duration::from_secs(5);
const GAP: Duration = Duration::from_secs(3);
/// More than a pool has connections.
const ENQUEUERS: usize = 12;

/// Where the database's address leads.
#[derive(Clone, Copy, PartialEq)]
enum Route {
    /// New connections go to this port. Those that are open stay as they are.
    To(u16),
    /// All connections are closed.
    Cut,
    /// The machine has died. Its connections stay open, and never say anything again.
    Silent,
}

/// Returns the URL of an address that follows `route`.
async fn address(route: &watch::Sender<Route>) -> String {
    let (listener, route) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), route.clone());
    let url = server::url(listener.local_addr().unwrap().port());
    tokio::spawn(async move {
        while let Ok((mut client, _)) = listener.accept().await {
            let mut route = route.subscribe();
            tokio::spawn(async move {
                let first = *route.borrow();
                let relay = async {
                    let Route::To(port) = first else { return pending().await };
                    let mut server = TcpStream::connect(("127.0.0.1", port)).await?;
                    client.set_nodelay(true).and(server.set_nodelay(true))?;
                    tokio::io::copy_bidirectional(&mut client, &mut server).await
                };
                let end =
                    async { *route.wait_for(|to| !matches!(to, Route::To(_))).await.unwrap() };
                let end = tokio::select! {
                    biased;
                    end = end => end,
                    _ = relay => Route::Cut,
                };
                if end == Route::Silent {
                    pending::<()>().await;
                }
            });
        }
    });
    url
}

#[derive(Clone, Copy)]
enum Failover {
    /// The primary crashes, and the address moves before the standby is promoted.
    Crash,
    /// The primary's machine dies, so that it closes no connection.
    Silence,
    /// The address leads to the standby for a while, and then to the primary again.
    Detour,
}

impl Failover {
    /// Returns when a primary can be reached.
    async fn run(self, route: &watch::Sender<Route>, primary: &Node, standby: &Node) {
        let (first, meanwhile, last) = match self {
            Self::Crash => (Route::To(standby.port), Route::To(standby.port), standby),
            Self::Silence => (Route::Silent, Route::Silent, standby),
            Self::Detour => (Route::Cut, Route::To(standby.port), primary),
        };
        route.send_replace(first);
        sleep(Duration::from_millis(200)).await;
        let is_replaced = last.port != primary.port;
        block_in_place(|| is_replaced.then(|| primary.crash()));
        route.send_replace(meanwhile);
        sleep(GAP).await;
        block_in_place(|| is_replaced.then(|| standby.promote()));
        route.send_replace(Route::To(last.port));
    }
}

async fn under_load(failover: Failover, open: impl AsyncFnOnce(&str) -> Outbox) {
    let _alone = Db::postgres_alone().await;
    let primary = block_in_place(Node::primary);
    let standby = block_in_place(|| primary.standby());
    let mut admin = PgConnection::connect(&server::url(primary.port)).await.unwrap();
    admin.execute("ALTER SYSTEM SET synchronous_standby_names = '*'").await.unwrap();
    admin.execute("SELECT pg_reload_conf()").await.unwrap();
    let in_sync = "SELECT FROM pg_stat_replication WHERE sync_state = 'sync'";
    until("it is in sync", async || admin.fetch_all(in_sync).await.unwrap().len() == 1).await;

    let route = watch::Sender::new(Route::To(primary.port));
    let outbox = open(&address(&route).await).await;
    let ledger = Ledger::start(Duration::from_millis(20)).await;
    let running = start(outbox.worker(client_with(Default::default())));
    // Each enqueue's path, when it began, and whether it succeeded.
    let enqueues = Mutex::new(Vec::new());
    let has_met_it = Cell::new(false);
    let enqueue = async |enqueuer| {
        for n in 0.. {
            let (path, began) = (format!("/{enqueuer}/{n}"), Instant::now());
            let is_stored = outbox.enqueue(ledger.post(&path)).await.is_ok();
            has_met_it.set(has_met_it.get() || !is_stored || began.elapsed() > GAP);
            enqueues.lock().unwrap().push((path, began, is_stored));
            sleep(Duration::from_millis(50)).await;
        }
    };
    let paths = |since: Instant, stored: bool| {
        let enqueues = enqueues.lock().unwrap();
        let chosen = enqueues.iter().filter(|(_, began, is)| *began >= since && *is == stored);
        BTreeSet::from_iter(chosen.map(|(path, ..)| path.clone()))
    };
    let began = Instant::now();
    let test = async {
        until("there is load", async || ledger.count(|_| true) >= 100).await;
        failover.run(&route, &primary, &standby).await;
        let reachable = Instant::now();
        let has_resumed = async || !paths(reachable, true).is_disjoint(&ledger.paths(|_| true));
        timeout(RECOVERY, until("it resumes", has_resumed)).await.expect("it took too long");
        println!("a new message arrived after {:?}", reachable.elapsed());
        let resumed = Instant::now();
        until("it goes on", async || paths(resumed, true).len() >= 100).await;
        assert_none(&paths(resumed, false), "enqueues failed after the recovery");
    };
    tokio::select! {
        _ = join_all((0..ENQUEUERS).map(enqueue)) => unreachable!(),
        () = test => {}
    }
    drained(&outbox).await;
    running.stop().await;

    assert!(has_met_it.get(), "no enqueue met the failover");
    assert_none(paths(began, true).difference(&ledger.paths(|_| true)), "were lost");
    assert_none(&ledger.applied_twice(), "were sent twice");
    assert_eq!(outbox.counts().await.unwrap().get(Status::Failed), 0);
}

async fn own_pool(url: &str) -> Outbox {
    Outbox::connect(url).await.unwrap()
}

async fn users_pool(url: &str) -> Outbox {
    Outbox::with_pool(PgPool::connect(url).await.unwrap()).await.unwrap()
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs the server that .ci/postgres starts"]
async fn a_primary_that_crashes_is_replaced() {
    under_load(Failover::Crash, own_pool).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs the server that .ci/postgres starts"]
async fn so_is_one_that_closes_no_connection() {
    under_load(Failover::Silence, own_pool).await;
    under_load(Failover::Silence, users_pool).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs the server that .ci/postgres starts"]
async fn connections_to_a_standby_are_not_kept() {
    under_load(Failover::Detour, own_pool).await;
    under_load(Failover::Detour, users_pool).await;
}

#[tokio::test]
#[ignore = "needs the server that .ci/postgres starts"]
async fn nor_is_a_read_only_one_that_a_users_transaction_has() {
    let (db, api) = (Db::postgres().await, Api::start().await);
    let pool = PgPoolOptions::new().max_connections(1).connect(&db.url).await.unwrap();
    let outbox = Outbox::with_pool(pool.clone()).await.unwrap();
    pool.execute("SET default_transaction_read_only = on").await.unwrap();
    let enqueue = async || {
        let mut tx = pool.begin().await.unwrap();
        outbox.enqueue_in(&mut tx, api.post("/200")).await.map(drop).map_err(|e| e.to_string())
    };
    assert_eq!(enqueue().await, Err("the database is read-only (code 25006)".into()));
    assert_eq!(enqueue().await, Ok(()));
}

#[tokio::test]
#[ignore = "needs the server that .ci/postgres starts"]
async fn a_statement_that_only_waits_for_a_users_lock_is_left_alone_and_so_is_the_user() {
    let (db, api) = (Db::postgres().await, Api::start().await);
    let (outbox, pool) = (db.open().await, PgPool::connect(&db.url).await.unwrap());
    let message = || api.post("/200").entity("a").ordered();
    let mut tx = pool.begin().await.unwrap();
    outbox.enqueue_in(&mut tx, message()).await.unwrap();
    let commit_late = async {
        sleep(GAP).await;
        tx.commit().await.unwrap();
    };
    tokio::join!(outbox.enqueue(message()), commit_late).0.unwrap();
    assert_eq!(outbox.counts().await.unwrap().get(Status::New), 2);
}

#[tokio::test]
#[ignore = "needs the server that .ci/postgres starts"]
async fn a_worker_that_freezes_while_it_records_a_failure_does_not_stop_another() {
    let (mut db, api) = (Db::postgres().await, Api::start().await);
    let (outbox, proxy) = (db.open().await, Proxy::before(&db).await);
    outbox.enqueue(api.post("/429,200/first")).await.unwrap();
    // This is the reply to the statement that locks the destination's row.
    proxy.arm("INSERT 0 1", Fault::Silence, 1);
    db.url = proxy.url.clone();
    let role = Role::Deliver { name: "frozen".into(), per_second: 1000, max_in_flight: None };
    let frozen = process::spawn(&db, role);
    until("it holds the lock", async || proxy.is_spent()).await;
    process::freeze(&frozen);

    let _worker = start(worker(&outbox));
    let id = outbox.enqueue(api.post("/429,200/second")).await.unwrap();
    // PostgreSQL's own timeout would free the lock after 30 s.
    timeout(3 * RECOVERY, reaches(&outbox, id, Status::Success)).await.unwrap();
}
