//! Named queues, batches, and keeping outboxes apart.

use std::future::pending;

use futures_util::future::join_all;
use reqwest_resilience::outbox::{Database, ErrorKind, Filter, Outbox, Status};
use reqwest_resilience::{Auth, Resilience, Token};

use crate::support::*;

on_both_databases!(
    two_applications_send_their_own_messages_with_their_own_tokens,
    each_queue_has_its_own_dedupe_keys_and_order,
    bad_queues_are_named,
    a_batch_tells_its_duplicates_and_keeps_its_order,
    a_batch_with_a_bad_message_stores_nothing,
    a_transaction_on_another_outbox_is_refused,
    a_worker_hears_of_another_handles_messages_without_polling,
    a_worker_passes_on_the_turn_of_another_queues_message,
);

async fn two_applications_send_their_own_messages_with_their_own_tokens(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    let _workers = ["default", "shop"].map(|name| {
        let auth = Auth::bearer(&api.origin, move |_| async move { Ok(Token::new(name)) });
        let worker = worker_with(&outbox, client_with(Resilience::builder().auth(auth)));
        start(if name == "shop" { worker.queues([name]) } else { worker })
    });
    let unserved = outbox.enqueue(api.post("/200/other").queue("other")).await.unwrap();
    for _ in 0..20 {
        outbox.enqueue(api.post("/200/default")).await.unwrap();
        outbox.enqueue(api.post("/200/shop").queue("shop")).await.unwrap();
    }
    succeed(&outbox, 40).await;
    for seen in api.seen() {
        assert_eq!(seen.headers["authorization"], seen.uri.path().replace("/200/", "Bearer "));
    }
    let unserved = record(&outbox, unserved).await;
    assert_eq!((unserved.queue(), unserved.status()), ("other", Status::New));
}

async fn each_queue_has_its_own_dedupe_keys_and_order(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    let message = |queue| api.post("/200").queue(queue).dedupe_key("k").entity("e").ordered();
    let stored = outbox.enqueue_all(["default", "a", "b", "a"].map(message)).await.unwrap();
    assert_eq!(
        Vec::from_iter(stored.iter().map(|stored| stored.is_duplicate())),
        [false, false, false, true]
    );
    let _worker = start(worker(&outbox).queues(["a", "b"]));
    succeed(&outbox, 2).await;
}

async fn bad_queues_are_named(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    for name in ["", "a\nb", &"x".repeat(65)] {
        let error = outbox.enqueue(api.post("/200").queue(name)).await.unwrap_err();
        assert!(error.to_string().contains("name of its queue"), "{error}");
        let error = worker(&outbox).queues([name]).run(pending::<()>()).await.unwrap_err();
        assert!(error.to_string().contains("`queues`"), "{error}");
    }
    let error = worker(&outbox).queues([""; 0]).run(pending::<()>()).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Config);
    let error = worker(&outbox).send_now(api.post("/200").queue("hooks")).await.unwrap_err();
    assert!(error.to_string().contains("does not serve the queue `hooks`"), "{error}");
    assert_eq!(outbox.count(&Filter::new()).await.unwrap(), 0);
}

async fn a_batch_tells_its_duplicates_and_keeps_its_order(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    assert_eq!(outbox.enqueue_all([]).await.unwrap(), []);
    let earlier = outbox.enqueue(api.post("/200").dedupe_key("1500")).await.unwrap();
    let message = |n: usize| {
        let message = api.post("/200").entity(n.to_string());
        if n.is_multiple_of(3) { message.dedupe_key((n % 2100).to_string()) } else { message }
    };
    let stored = outbox.enqueue_all((0..2500).map(message)).await.unwrap();
    for (n, it) in stored.iter().enumerate() {
        match n {
            1500 => assert_eq!((it.id(), it.is_duplicate()), (earlier, true)),
            2100.. if n % 3 == 0 => {
                assert_eq!((it.id(), it.is_duplicate()), (stored[n - 2100].id(), true))
            }
            _ if n % 50 == 1 => {
                assert_eq!(record(&outbox, it.id()).await.entity(), Some(&*n.to_string()))
            }
            _ => assert!(!it.is_duplicate(), "{n}"),
        }
    }

    let in_line = Api::start().await;
    let paths = Vec::from_iter((0..70).map(|n| format!("/200/{n}")));
    let ordered = paths.iter().map(|path| in_line.post(path).queue("q").entity("e").ordered());
    outbox.enqueue_all(ordered).await.unwrap();
    let _worker = start(worker(&outbox).queues(["q"]));
    succeed(&outbox, 70).await;
    assert_eq!(in_line.paths(), paths);
}

async fn a_batch_with_a_bad_message_stores_nothing(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    let error =
        outbox.enqueue_all([api.post("/200"), api.post("/200").ordered()]).await.unwrap_err();
    assert!(error.to_string().contains("index 1"), "{error}");
    let error = outbox.enqueue_all(std::iter::repeat_with(|| api.post("/200"))).await.unwrap_err();
    assert!(error.to_string().contains("more than 100000"), "{error}");
    assert_eq!(outbox.count(&Filter::new()).await.unwrap(), 0);
}

/// The other outbox is a copy, so that only its place tells it apart.
async fn a_transaction_on_another_outbox_is_refused(db: Db) {
    const COPY: &str = "UPDATE other.resilience_outbox_identity SET id = ";

    async fn check<DB: Database>(db: &Db, other_url: &str) {
        let (api, outbox) = (Api::start().await, db.open().await);
        Outbox::connect(other_url).await.unwrap();
        let id = sql::texts(db, "SELECT CAST(id AS TEXT) FROM resilience_outbox_identity").await;
        if db.is_sqlite() {
            let attach = format!("ATTACH '{}' AS other", other_url.trim_start_matches("sqlite://"));
            db.execute(&format!("{attach}; {COPY}{}", id[0])).await;
        } else {
            db.execute(&format!("{COPY}{}", id[0])).await;
        }

        let pool = sqlx::Pool::<DB>::connect(other_url).await.unwrap();
        let other = Outbox::with_pool(pool.clone()).await.unwrap();
        let mut tx = pool.begin().await.unwrap();
        let error = outbox.enqueue_in(&mut tx, api.post("/200")).await.unwrap_err();
        assert!(error.to_string().contains("another outbox"), "{error}");
        other.enqueue_all_in(&mut tx, [api.post("/200"), api.post("/200")]).await.unwrap();
        tx.commit().await.unwrap();
        let counts = join_all(
            [&outbox, &other].map(async |outbox| outbox.count(&Filter::new()).await.unwrap()),
        );
        assert_eq!(counts.await, [0, 2]);
    }

    match &db.dir {
        Some(dir) => {
            check::<sqlx::Sqlite>(&db, &format!("sqlite://{}/other.db", dir.path().display())).await
        }
        #[cfg(feature = "outbox-postgres")]
        None => {
            db.execute("CREATE SCHEMA other").await;
            check::<sqlx::Postgres>(&db, &format!("{}?options[search_path]=other", db.url)).await;
        }
        #[cfg(not(feature = "outbox-postgres"))]
        None => unreachable!("only SQLite is on"),
    }
}

async fn a_worker_hears_of_another_handles_messages_without_polling(db: Db) {
    let (api, outbox, other) = (Api::start().await, db.open().await, db.open().await);
    let _worker = start(worker(&other).poll_interval(HOUR).queues(["q"]));
    let message = || api.post("/200").queue("q").partition("a\nb");
    for (count, message) in (1..).zip([message(), message(), message().entity("e").ordered()]) {
        outbox.enqueue(message).await.unwrap();
        succeed(&outbox, count).await;
    }
    outbox.enqueue_all((0..200).map(|n| message().partition(n.to_string()))).await.unwrap();
    succeed(&outbox, 203).await;
}

async fn a_worker_passes_on_the_turn_of_another_queues_message(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    let _workers =
        ["a", "b"].map(|queue| start(worker(&outbox).poll_interval(HOUR).queues([queue])));
    for n in 1..=20 {
        let queue = if n % 4 < 2 { "a" } else { "b" };
        let message = api.post("/200").queue(queue).entity(n.to_string()).ordered();
        outbox.enqueue(message).await.unwrap();
        succeed(&outbox, n).await;
    }
}
