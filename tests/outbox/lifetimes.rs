//! Expiry, retention, and the log of tries.

use std::time::Duration;

use reqwest_resilience::outbox::{Failure, Filter, Settlement, Status};
use reqwest_resilience::{Backoff, Resilience};
use tokio::sync::mpsc;

use crate::support::*;

on_both_databases!(
    a_message_expires_behind_a_pause_and_can_be_requeued,
    an_expired_message_remembers_that_it_may_have_acted,
    an_ordered_message_that_expired_early_still_waits_for_its_turn,
    retention_spares_what_is_not_settled_and_other_queues,
    every_try_is_logged_and_the_log_survives_a_requeue,
    the_log_keeps_the_last_hundred_tries,
);

const SOON: Duration = Duration::from_millis(300);

async fn a_message_expires_behind_a_pause_and_can_be_requeued(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    let error = outbox.enqueue(api.post("/200").delay(HOUR).expire_after(SOON)).await.unwrap_err();
    assert!(error.to_string().contains("expire before it is due"), "{error}");

    let (origin, (tell, mut heard)) =
        (Filter::new().origin(&api.origin), mpsc::unbounded_channel());
    outbox.pause(&origin).await.unwrap();
    let hook = move |record| {
        let _ = tell.send(record);
        async {}
    };
    let _worker = start(worker(&outbox).on_finish(hook));
    let id = outbox.enqueue(api.post("/200").expire_after(SOON)).await.unwrap();
    let expired = heard.recv().await.unwrap();
    assert_eq!((expired.id(), expired.failure(), api.count()), (id, Some(Failure::Expired), 0));
    assert_eq!(expired.expires_at(), Some(expired.created_at() + SOON));

    outbox.resume(&origin).await.unwrap();
    outbox.requeue(id).await.unwrap();
    assert_eq!(heard.recv().await.unwrap().status(), Status::Success);
}

async fn an_expired_message_remembers_that_it_may_have_acted(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    let worker = worker(&outbox).backoff(Backoff::schedule([HOUR]));
    let id = worker.send_now(api.post("/502").keyed().expire_after(HOUR)).await.unwrap().id();
    reaches(&outbox, id, Status::Retry).await;
    db.update(id, "expires_at = 0").await;
    let _worker = start(worker);
    let record = finished(&outbox, id).await;
    assert_eq!((record.failure(), record.may_have_acted()), (Some(Failure::Expired), true));
}

async fn an_ordered_message_that_expired_early_still_waits_for_its_turn(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    let _worker = start(worker(&outbox));
    outbox.enqueue(api.post("/hold").entity("a").ordered()).await.unwrap();
    let second = api.post("/200").entity("a").ordered().expire_after(SOON);
    let second = outbox.enqueue(second).await.unwrap();
    reaches(&outbox, second, Status::Failed).await;
    outbox.requeue(second).await.unwrap();
    flush(&outbox).await;
    assert_eq!(api.paths(), ["/hold"]);
    api.release(1);
    reaches(&outbox, second, Status::Success).await;
}

async fn retention_spares_what_is_not_settled_and_other_queues(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    let elsewhere = outbox.enqueue(api.post("/200").queue("other")).await.unwrap();
    outbox.settle(elsewhere, Settlement::Delivered).await.unwrap();
    let kept =
        [api.post("/502"), api.post("/404").entity("a").ordered(), api.post("/200").delay(HOUR)];
    let kept = outbox.enqueue_all(kept).await.unwrap();
    let _worker = start(worker(&outbox).retention(SOON));
    for it in &kept[..2] {
        finished(&outbox, it.id()).await;
    }
    let in_doubt = outbox.enqueue(api.post("/500").keyed().expire_after(4 * SOON)).await.unwrap();
    assert!(finished(&outbox, in_doubt).await.may_have_acted());
    let api = Api::start().await;
    let [rejected, settled] = [(); 2].map(|()| outbox.enqueue(api.post("/404")));
    let (rejected, settled) = (rejected.await.unwrap(), settled.await.unwrap());
    for id in [rejected, settled] {
        finished(&outbox, id).await;
    }
    outbox.settle(settled, Settlement::Abandoned).await.unwrap();
    outbox.enqueue(api.post("/200")).await.unwrap();
    until("two are deleted", async || outbox.count(&Filter::new()).await.unwrap() <= 6).await;
    let left = outbox.list(&Filter::new(), None, 10).await.unwrap();
    let expected = [elsewhere, kept[0].id(), kept[1].id(), kept[2].id(), in_doubt, rejected];
    assert_eq!(Vec::from_iter(left.iter().map(|record| record.id())), expected);
}

async fn every_try_is_logged_and_the_log_survives_a_requeue(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    let impatient = Resilience::builder().read_timeout(Duration::from_secs(2)).build().unwrap();
    let _worker = start(worker_with(&outbox, bare_client().with(impatient).build()));
    let id = outbox.enqueue(api.post("/429,hold,404,200").keyed()).await.unwrap();
    finished(&outbox, id).await;
    outbox.requeue(id).await.unwrap();
    let record = finished(&outbox, id).await;
    let log = record.try_log();
    let tries = log.iter().map(|tried| {
        (tried.number(), tried.status().map(u16::from), tried.error(), tried.may_have_acted())
    });
    assert_eq!(
        Vec::from_iter(tries),
        [
            (1, Some(429), None, false),
            (2, None, Some("read_timeout"), true),
            (3, Some(404), None, false),
            (1, Some(200), None, true),
        ]
    );
    assert!(log[1].duration() >= Duration::from_secs(2));
    assert!(log[0].started_at() >= record.created_at());
    assert!(log[2].started_at() > log[1].started_at() + Duration::from_secs(1));
}

async fn the_log_keeps_the_last_hundred_tries(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    let moment = Duration::from_millis(1);
    let worker =
        worker(&outbox).poll_interval(moment).backoff(Backoff::exponential(moment, moment));
    let _worker = start(worker.max_tries(105));
    let record = finished(&outbox, outbox.enqueue(api.post("/502").keyed()).await.unwrap()).await;
    assert!(record.try_log().iter().map(|tried| tried.number()).eq(6..=105));
}
