//! Deliveries under the client's limits, and under a server's quota.

use std::time::SystemTime;

use reqwest::Method;
use reqwest_resilience::{Api as NamedApi, Concurrency, Resilience};

use crate::support::*;

on_both_databases!(a_delivery_yields_to_other_calls, a_message_waits_for_the_reset_of_a_quota);

async fn a_delivery_yields_to_other_calls(db: Db) {
    let (outbox, api) = (db.open().await, Api::start().await);
    let named = NamedApi::new("crm", &api.origin).concurrency(Concurrency::fixed(1));
    let builder = Resilience::builder().read_timeout(PATIENCE).deadline(HOUR).api(named);
    let resilience = builder.build().unwrap();
    let client = bare_client().with(resilience.clone()).build();
    let call = |path| {
        let (client, request) = (client.clone(), api.request(Method::GET, path, ""));
        tokio::spawn(async move { client.execute(request).await.unwrap().status() })
    };
    let queued = async |count| {
        until("calls are queued", async || resilience.status()[0].queued() == count).await
    };

    call("/hold");
    api.receives(1).await;
    let _worker = start(worker_with(&outbox, client.clone()));
    outbox.enqueue(api.post("/200/message")).await.unwrap();
    queued(1).await;
    call("/200/call");
    queued(2).await;
    api.release(1);
    succeed(&outbox, 1).await;
    assert_eq!(api.paths(), ["/hold", "/200/call", "/200/message"]);
}

async fn a_message_waits_for_the_reset_of_a_quota(db: Db) {
    let (outbox, api) = (db.open().await, Api::start().await);
    let _worker = start(worker(&outbox));
    let message = api.post("/429?x-ratelimit-remaining=0&x-ratelimit-reset=7200");
    let id = outbox.enqueue(message).await.unwrap();
    until("it has been tried", async || record(&outbox, id).await.response_status().is_some())
        .await;
    assert!(record(&outbox, id).await.next_try_at() > Some(SystemTime::now() + HOUR));
}
