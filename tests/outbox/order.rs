//! Messages of one entity, in the order of their enqueueing.

use std::time::Duration;

use futures_util::future::join_all;
use reqwest_resilience::outbox::{Settlement, Status};

use crate::support::*;

on_both_databases!(
    order_holds_through_retries_on_several_workers,
    a_failure_holds_up_its_own_line_until_it_is_requeued,
    settling_the_first_lets_the_next_go,
    more_entities_than_one_round_can_wake_all_get_their_turn,
    a_line_does_not_wait_for_a_backlog_that_came_after_it,
    a_message_that_a_late_success_did_not_see_gets_its_turn,
);

async fn order_holds_through_retries_on_several_workers(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    let _workers = [start(worker(&outbox)), start(worker(&db.open().await))];
    let produce = async |entity: &'static str| {
        let mut expected = Vec::new();
        for n in 0..30 {
            let (script, tries) = if n % 7 == 3 { ("429,200", 2) } else { ("200", 1) };
            let path = format!("/{script}/{n}/{entity}");
            outbox.enqueue(api.post(&path).entity(entity).ordered()).await.unwrap();
            expected.extend(vec![path; tries]);
        }
        (entity, expected)
    };
    let lines = join_all(["a", "b", "c", "d"].map(produce)).await;
    succeed(&outbox, 120).await;
    for (entity, expected) in lines {
        let arrived = api.paths().into_iter().filter(|path| path.ends_with(entity));
        assert_eq!(Vec::from_iter(arrived), expected);
    }
}

async fn a_failure_holds_up_its_own_line_until_it_is_requeued(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    let first = outbox.enqueue(api.post("/404,200").entity("a").ordered()).await.unwrap();
    let second = outbox.enqueue(api.post("/200/second").entity("a").ordered()).await.unwrap();
    outbox.enqueue(api.post("/200/unordered").entity("a")).await.unwrap();
    outbox.enqueue(api.post("/200/other").entity("b").ordered()).await.unwrap();
    let _worker = start(worker(&outbox));
    reaches(&outbox, first, Status::Failed).await;
    succeed(&outbox, 2).await;
    assert_eq!(outbox.purge(Status::Failed, Duration::ZERO).await.unwrap(), 0);
    flush(&outbox).await;
    let waiting = record(&outbox, second).await;
    assert_eq!((waiting.status(), waiting.next_try_at()), (Status::New, None));

    outbox.requeue(first).await.unwrap();
    reaches(&outbox, second, Status::Success).await;
    assert_eq!(api.paths()[3..], ["/404,200", "/200/second"]);
}

async fn settling_the_first_lets_the_next_go(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    let enqueue =
        async |script| outbox.enqueue(api.post(script).entity("a").ordered()).await.unwrap();
    let (failed, cancelled, last) =
        (enqueue("/502").await, enqueue("/201").await, enqueue("/200").await);
    let _worker = start(worker(&outbox));
    reaches(&outbox, failed, Status::Failed).await;
    outbox.settle(cancelled, Settlement::Abandoned).await.unwrap();
    flush(&outbox).await;
    assert_eq!(api.paths(), ["/502"]);

    outbox.settle(failed, Settlement::Delivered).await.unwrap();
    reaches(&outbox, last, Status::Success).await;
    assert_eq!(api.paths(), ["/502", "/200"]);
}

async fn more_entities_than_one_round_can_wake_all_get_their_turn(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    for n in 0..150 {
        outbox.enqueue(api.post("/200").entity(n.to_string()).ordered()).await.unwrap();
    }
    let _worker = start(worker(&outbox).poll_interval(HOUR));
    succeed(&outbox, 150).await;
    assert_eq!(api.count(), 150);
}

async fn a_line_does_not_wait_for_a_backlog_that_came_after_it(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    outbox.enqueue_all((0..5).map(|_| api.post("/200/line").entity("a").ordered())).await.unwrap();
    outbox.enqueue_all((0..500).map(|_| api.post("/200"))).await.unwrap();
    let _worker = start(worker(&outbox).concurrency(4).poll_interval(HOUR));
    succeed(&outbox, 505).await;
    let last = api.paths().iter().rposition(|path| path == "/200/line").unwrap();
    assert!(last < 250, "the line ended with request {last}");
}

async fn a_message_that_a_late_success_did_not_see_gets_its_turn(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    let in_line = async || outbox.enqueue(api.post("/200").entity("a").ordered()).await.unwrap();
    let first = in_line().await;
    db.update(first, "status = 'failed', failure = 'outcome_unknown', last_error = 'lease_lost'")
        .await;
    let (second, _worker) = (in_line().await, start(worker(&outbox)));
    flush(&outbox).await;
    // The commit of a report that began before the second message was stored.
    db.update(first, "status = 'success', failure = NULL, last_error = NULL, line = NULL").await;
    reaches(&outbox, second, Status::Success).await;
}
