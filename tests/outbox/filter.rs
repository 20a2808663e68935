//! One filter for listing, counting, changing and pausing.

use std::time::SystemTime;

use reqwest_resilience::outbox::{ErrorKind, Failure, Filter, Sent, Settlement, Status};

use crate::support::*;

on_both_databases!(
    each_condition_chooses_its_messages,
    changes_reach_every_match_however_far_apart,
    a_bulk_requeue_spares_doubt_unless_asked,
    a_pause_holds_back_exactly_what_it_names,
    a_bad_pause_or_origin_is_refused,
);

async fn each_condition_chooses_its_messages(db: Db) {
    let (api, other, outbox) = (Api::start().await, Api::start().await, db.open().await);
    let ids = [
        outbox.enqueue(api.post("/200").queue("hooks").partition("acme")).await.unwrap(),
        outbox.enqueue(other.post("/200").service("crm").entity("lead")).await.unwrap(),
        worker(&outbox).send_now(api.post("/404")).await.unwrap().id(),
        worker(&outbox).send_now(api.post("/502")).await.unwrap().id(),
    ];
    finished(&outbox, ids[3]).await;
    db.update(ids[0], "created_at = created_at - 7200000, updated_at = updated_at - 7200000").await;
    let (all, hour_ago) = (Filter::new, SystemTime::now() - HOUR);
    for (filter, expected) in [
        (all(), &[0, 1, 2, 3][..]),
        (all().queue("hooks"), &[0]),
        (all().queue("default"), &[1, 2, 3]),
        (all().origin(format!("{}/", other.origin.to_uppercase())), &[1]),
        (all().partition("acme"), &[0]),
        (all().service("crm"), &[1]),
        (all().entity("lead"), &[1]),
        (all().status(Status::Failed), &[2, 3]),
        (all().failure(Failure::Permanent), &[2]),
        (all().may_have_acted(true), &[3]),
        (all().enqueued_before(hour_ago), &[0]),
        (all().enqueued_after(hour_ago).origin(&api.origin), &[2, 3]),
        (all().unchanged_for(HOUR), &[0]),
        (all().service("a\0' OR {now}"), &[]),
    ] {
        let listed = outbox.list(&filter, None, 10).await.unwrap();
        let listed = Vec::from_iter(listed.iter().map(|record| record.id()));
        assert_eq!(listed, Vec::from_iter(expected.iter().map(|&n| ids[n])), "{filter:?}");
        assert_eq!(outbox.count(&filter).await.unwrap(), expected.len() as u64);
    }
}

async fn changes_reach_every_match_however_far_apart(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    let messages = || (0..1200).map(|n| api.post("/200").service(["a", "b"][n % 2]));
    outbox.enqueue_all(messages()).await.unwrap();
    db.execute(match db.is_sqlite() {
        true => "UPDATE sqlite_sequence SET seq = 5000000000",
        false => "ALTER TABLE resilience_outbox ALTER id RESTART WITH 5000000000",
    })
    .await;
    outbox.enqueue_all(messages()).await.unwrap();

    let a = Filter::new().service("a");
    assert_eq!(outbox.purge_all(&a).await.unwrap(), 0);
    assert_eq!(outbox.settle_all(&a, Settlement::Abandoned).await.unwrap(), 1200);
    assert_eq!(outbox.requeue_all(&a).await.unwrap(), 0);
    assert_eq!(outbox.purge_all(&Filter::new()).await.unwrap(), 1200);
    assert_eq!(outbox.count(&Filter::new().service("b").status(Status::New)).await.unwrap(), 1200);
}

async fn a_bulk_requeue_spares_doubt_unless_asked(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    let _worker = start(worker(&outbox));
    for script in ["/404,200", "/502,200"] {
        finished(&outbox, outbox.enqueue(api.post(script)).await.unwrap()).await;
    }
    assert_eq!(outbox.requeue_all(&Filter::new()).await.unwrap(), 1);
    succeed(&outbox, 1).await;
    assert_eq!(api.paths()[2..], ["/404,200"]);
    assert_eq!(outbox.requeue_all(&Filter::new().may_have_acted(true)).await.unwrap(), 1);
    succeed(&outbox, 2).await;
}

async fn a_pause_holds_back_exactly_what_it_names(db: Db) {
    let (api, other, outbox) = (Api::start().await, Api::start().await, db.open().await);
    let pauses = [
        Filter::new().queue("hooks"),
        Filter::new().origin(&other.origin),
        Filter::new().partition("acme"),
        Filter::new().origin(&api.origin).partition("beta"),
    ];
    for pause in &pauses {
        assert!(outbox.pause(pause).await.unwrap());
        assert!(!outbox.pause(pause).await.unwrap());
    }
    let worker = worker(&db.open().await).queues(["default", "hooks"]);
    let _worker = start(worker.clone());
    let held = [
        api.post("/200").queue("hooks"),
        other.post("/200"),
        api.post("/200").partition("acme"),
        api.post("/200").partition("beta"),
    ];
    let mut ids = Vec::new();
    for message in held {
        let Sent::Saved { id, .. } = worker.send_now(message).await.unwrap() else {
            panic!("sent")
        };
        ids.push(id);
    }
    outbox.enqueue_all([api.post("/200"), api.post("/200").partition("gamma")]).await.unwrap();
    succeed(&outbox, 2).await;
    for (pause, id) in pauses.iter().zip(ids) {
        flush(&outbox).await;
        assert_eq!(record(&outbox, id).await.status(), Status::New);
        assert!(outbox.resume(pause).await.unwrap());
        assert!(!outbox.resume(pause).await.unwrap());
        reaches(&outbox, id, Status::Success).await;
    }
}

async fn a_bad_pause_or_origin_is_refused(db: Db) {
    let outbox = db.open().await;
    for (filter, cause) in [
        (Filter::new(), "must name a queue"),
        (Filter::new().queue("a").entity("b"), "and nothing else"),
        (Filter::new().queue(""), "name of a queue"),
        (Filter::new().partition(""), "name of a partition"),
        (Filter::new().origin("example.com"), "an origin is"),
        (Filter::new().origin("https://example.com/v2"), "with no path"),
    ] {
        let error = outbox.pause(&filter).await.unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
    let error = outbox.purge_all(&Filter::new().origin("example.com")).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Config);
}
