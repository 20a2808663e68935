//! Thousands of destinations, and a process that has no file descriptor left.

use std::fs::File;
use std::iter;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use futures_util::future::{BoxFuture, join_all};
use reqwest_middleware::{ClientBuilder, Next};
use reqwest_resilience::outbox::{Message, Status};
use reqwest_resilience::{CircuitBreaker, Resilience};

use crate::support::*;

on_both_databases!(
    one_poll_finds_a_due_message_behind_thousands_of_idle_destinations,
    more_origins_than_slots_hang_and_the_others_go_on,
);

async fn one_poll_finds_a_due_message_behind_thousands_of_idle_destinations(db: Db) {
    let (api, outbox) = (Api::start().await, db.open().await);
    let idle = (0..5000).map(|n| api.post("/200").partition(format!("a{n}")).delay(24 * HOUR));
    outbox.enqueue_all(idle).await.unwrap();
    let last = outbox.enqueue(api.post("/200").partition("z").delay(24 * HOUR)).await.unwrap();
    outbox.enqueue(api.post("/200").partition("y")).await.unwrap();
    let _worker = start(worker(&outbox).poll_interval(HOUR));
    succeed(&outbox, 1).await;

    // No hint names this message. Resuming anything asks for one poll.
    db.update(last, "due_at = 0").await;
    let other = reqwest_resilience::outbox::Filter::new().partition("other");
    outbox.pause(&other).await.unwrap();
    outbox.resume(&other).await.unwrap();
    reaches(&outbox, last, Status::Success).await;
}

async fn more_origins_than_slots_hang_and_the_others_go_on(db: Db) {
    let (hanging, outbox) = (join_all([(); 70].map(|()| Api::start())).await, db.open().await);
    outbox.enqueue_all(hanging.iter().map(|api| api.post("/hold"))).await.unwrap();
    let _worker = start(worker(&outbox));
    until("all hang", async || hanging.iter().all(|api| api.count() == 1)).await;
    let healthy = Api::start().await;
    outbox.enqueue_all((0..100).map(|_| healthy.post("/200"))).await.unwrap();
    succeed(&outbox, 100).await;
    assert_eq!(outbox.counts().await.unwrap().get(Status::Processing), 70);
}

type Sending<'a> = BoxFuture<'a, reqwest_middleware::Result<reqwest::Response>>;

/// Takes every free file descriptor during each of the first `times` requests.
fn hoard(
    times: usize,
    requests: Arc<AtomicUsize>,
) -> impl for<'a> Fn(reqwest::Request, &'a mut http::Extensions, Next<'a>) -> Sending<'a> {
    move |request, extensions, next| {
        let is_greedy = requests.fetch_add(1, SeqCst) < times;
        Box::pin(async move {
            let files = iter::from_fn(|| File::open("/dev/null").ok());
            let _held = Vec::from_iter(files.take_while(|_| is_greedy));
            next.run(request, extensions).await
        })
    }
}

/// It runs again in a process of its own, so that the other tests keep their descriptors.
#[tokio::test]
async fn a_lack_of_file_descriptors_costs_no_try_and_opens_no_circuit() {
    const NAME: &str = "destinations::a_lack_of_file_descriptors_costs_no_try_and_opens_no_circuit";
    if std::env::var("OUTBOX_TEST_LIMITED").is_err() {
        let script = format!(r#"ulimit -n 128 && OUTBOX_TEST_LIMITED=1 "$0" --exact {NAME}"#);
        let mut shell = tokio::process::Command::new("sh");
        let ran = shell.args(["-c", &script]).arg(std::env::current_exe().unwrap()).output();
        let output = String::from_utf8(ran.await.unwrap().stdout).unwrap();
        return assert!(output.contains("1 passed"), "{output}");
    }
    for host in ["127.0.0.1", "localhost"] {
        let (db, api, requests) = (Db::sqlite(), Api::start().await, Arc::default());
        let breaker = CircuitBreaker::default()
            .min_attempts(5)
            .min_duration(std::time::Duration::ZERO)
            .open_for(HOUR);
        let resilience = Resilience::builder().circuit_breaker(breaker).build().unwrap();
        let http = resilience.client_builder().no_proxy().tls_certs_only([]).build().unwrap();
        let client =
            ClientBuilder::new(http).with(resilience).with(hoard(30, Arc::clone(&requests)));
        let url = format!("{}/200", api.origin.replace("127.0.0.1", host));
        let (outbox, client) = (db.open().await, client.build());
        let id = outbox.enqueue(Message::new(client.post(url).build().unwrap())).await.unwrap();
        let _worker = start(worker_with(&outbox, client).max_tries(1));
        api.receives(1).await;
        let record = finished(&outbox, id).await;
        assert_eq!((record.failure(), record.tries(), requests.load(SeqCst)), (None, 1, 31));
    }
}
