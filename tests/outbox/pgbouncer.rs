//! PostgreSQL behind PgBouncer in transaction mode, where each transaction may get another
//! connection.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::future::join_all;
use reqwest_resilience::outbox::{Error, Filter, Outbox, Sent, Status};
use sqlx::PgPool;
use sqlx::postgres::PgConnectOptions;

use crate::support::outcomes::drained;
use crate::support::*;

/// Runs each `async fn name(outbox: Outbox)` on an outbox from `connect`, and on one from
/// `with_pool`.
macro_rules! opened_both_ways {
    ($($name:ident),* $(,)?) => {$(
        mod $name {
            use super::*;

            #[tokio::test]
            #[ignore = "needs the servers that .ci/postgres starts"]
            async fn connect() {
                let db = Db::postgres().await;
                $name(Outbox::builder().pgbouncer(true).connect(&url(&db)).await.unwrap()).await;
            }

            #[tokio::test]
            #[ignore = "needs the servers that .ci/postgres starts"]
            async fn with_pool() {
                let db = Db::postgres().await;
                $name(open_with(pool(&db).await).await).await;
            }
        }
    )*};
}

opened_both_ways!(
    two_workers_deliver_400_concurrent_enqueues_once_each,
    batches_are_stored_whole,
    send_now_delivers,
    failures_can_be_listed_requeued_and_purged,
);

fn url(db: &Db) -> String {
    let port = std::env::var("OUTBOX_PGBOUNCER_PORT").expect("run this under .ci/postgres");
    let mut url = reqwest::Url::parse(&db.url).unwrap();
    url.set_port(Some(port.parse().unwrap())).unwrap();
    url.into()
}

/// PgBouncer refuses the start-up parameter that sqlx sends by default.
async fn pool(db: &Db) -> PgPool {
    let options = url(db).parse::<PgConnectOptions>().unwrap().extra_float_digits(None);
    PgPool::connect_with(options).await.unwrap()
}

async fn open_with(pool: PgPool) -> Outbox {
    Outbox::builder().pgbouncer(true).with_pool(pool).await.unwrap()
}

async fn two_workers_deliver_400_concurrent_enqueues_once_each(outbox: Outbox) {
    let api = Api::start().await;
    let workers = [start(worker(&outbox)), start(worker(&outbox))];
    // 100 are ordered, in 5 entities; 100 share 25 dedupe keys; and 200 are plain.
    let path = |n| match n % 4 {
        0 => format!("/200/ordered/{}/{n}", n % 5),
        1 => format!("/200/deduped/{}", n % 25),
        _ => format!("/200/plain/{n}"),
    };
    let message = |n| match n % 4 {
        0 => api.post(&path(n)).entity(format!("lead-{}", n % 5)).ordered(),
        1 => api.post(&path(n)).dedupe_key(path(n)),
        _ => api.post(&path(n)),
    };
    let enqueue = async |n| (outbox.enqueue(message(n)).await.unwrap(), path(n));
    let stored = BTreeSet::from_iter(join_all((0..400).map(enqueue)).await);
    assert_eq!(stored.len(), 325);
    drained(&outbox).await;
    join_all(workers.map(Running::stop)).await;

    assert_eq!(outbox.count(&Filter::new().status(Status::Success)).await.unwrap(), 325);
    assert_eq!(api.count(), 325);
    let (by_id, arrived) = (Vec::from_iter(stored.into_iter().map(|(_, path)| path)), api.paths());
    assert_eq!(BTreeSet::from_iter(&arrived), BTreeSet::from_iter(&by_id));
    for entity in 0..5 {
        let prefix = format!("/200/ordered/{entity}/");
        let [arrived, by_id] = [&arrived, &by_id]
            .map(|paths| Vec::from_iter(paths.iter().filter(|path| path.starts_with(&prefix))));
        assert_eq!(arrived, by_id);
    }
}

async fn batches_are_stored_whole(outbox: Outbox) {
    let api = Api::start().await;
    // Of different sizes, each with one message that all the others have too.
    let enqueue = async |batch: usize| {
        let own = (0..batch * 5).map(|n| api.post(&format!("/200/{batch}/{n}")));
        let messages = Vec::from_iter(own.chain([api.post("/200/shared").dedupe_key("shared")]));
        outbox.enqueue_all(messages).await.unwrap()
    };
    let enqueued = Vec::from_iter(join_all((1..=8).map(enqueue)).await.into_iter().flatten());
    assert_eq!(enqueued.len(), 188);
    assert_eq!(enqueued.iter().filter(|stored| stored.is_duplicate()).count(), 7);
    assert_eq!(BTreeSet::from_iter(enqueued.iter().map(|stored| stored.id())).len(), 181);

    let _worker = start(worker(&outbox));
    succeed(&outbox, 181).await;
    assert_eq!(api.count(), 181);
}

async fn send_now_delivers(outbox: Outbox) {
    let (api, worker) = (Api::start().await, worker(&outbox));
    for sent in join_all((0..30).map(|_| worker.send_now(api.post("/200")))).await {
        let sent = sent.unwrap();
        assert!(matches!(sent, Sent::Delivered { .. }), "{sent:?}");
    }
    assert_eq!(outbox.counts().await.unwrap().get(Status::Success), 30);
    assert_eq!(api.count(), 30);
}

async fn failures_can_be_listed_requeued_and_purged(outbox: Outbox) {
    let (api, mut ids) = (Api::start().await, Vec::new());
    for n in 0..30 {
        ids.push(outbox.enqueue(api.post(&format!("/400,200/{n}"))).await.unwrap());
    }
    let _worker = start(worker(&outbox));
    drained(&outbox).await;

    let failed = Filter::new().status(Status::Failed);
    for count in join_all((0..30).map(|_| outbox.count(&failed))).await {
        assert_eq!(count.unwrap(), 30);
    }
    let first = outbox.list(&failed, None, 20).await.unwrap();
    let second = outbox.list(&failed, Some(first[19].id()), 20).await.unwrap();
    assert_eq!(Vec::from_iter(first.iter().chain(&second).map(|record| record.id())), ids);

    for requeued in join_all(ids.iter().map(|id| outbox.requeue(*id))).await {
        requeued.unwrap();
    }
    succeed(&outbox, 30).await;
    assert_eq!(outbox.purge(Status::Success, Duration::ZERO).await.unwrap(), 30);
    assert_eq!(outbox.count(&Filter::new()).await.unwrap(), 0);
}

#[tokio::test]
#[ignore = "needs the servers that .ci/postgres starts"]
async fn enqueue_in_commits_and_rolls_back_with_its_transaction() {
    let (db, api) = (Db::postgres().await, Api::start().await);
    let pool = pool(&db).await;
    let outbox = open_with(pool.clone()).await;
    let transact = async |n: u32| {
        let commits = n.is_multiple_of(2);
        let message = api.post(if commits { "/200/committed" } else { "/200/rolled-back" });
        let message = message.entity(format!("lead-{}", n % 5)).ordered();
        let mut tx = pool.begin().await.unwrap();
        outbox.enqueue_in(&mut tx, message).await.unwrap();
        if commits { tx.commit().await } else { tx.rollback().await }.unwrap();
    };
    join_all((0..40).map(transact)).await;
    let _worker = start(worker(&outbox));
    drained(&outbox).await;
    assert_eq!(api.paths(), ["/200/committed"; 20]);
}

#[tokio::test]
#[ignore = "needs the servers that .ci/postgres starts"]
async fn without_the_setting_the_error_of_connect_names_it() {
    let db = Db::postgres().await;
    assert_names_the_setting(&Outbox::connect(&url(&db)).await.unwrap_err());
}

#[tokio::test]
#[ignore = "needs the servers that .ci/postgres starts"]
async fn so_do_the_errors_on_a_pool_of_your_own() {
    let (db, api) = (Db::postgres().await, Api::start().await);
    let errors = match Outbox::with_pool(pool(&db).await).await {
        Ok(outbox) => {
            let enqueued = join_all((0..100).map(|_| outbox.enqueue(api.post("/200")))).await;
            enqueued.into_iter().filter_map(Result::err).collect()
        }
        Err(error) => vec![error],
    };
    assert!(!errors.is_empty(), "no prepared statement went astray");
    errors.iter().for_each(assert_names_the_setting);
}

fn assert_names_the_setting(error: &Error) {
    assert!(error.to_string().contains("pgbouncer"), "{error}");
}
