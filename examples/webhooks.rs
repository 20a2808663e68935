//! Webhooks from the outbox to customers' URLs, with a partition and a secret for each customer.
//!
//! ```text
//! cargo run --example webhooks --features outbox-sqlite,webhooks
//! ```

mod support;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use axum::Router;
use axum::body::Bytes;
use axum::http::{HeaderMap, StatusCode};
use axum::routing::post;
use reqwest_resilience::outbox::{Message, Outbox, Record};
use reqwest_resilience::webhooks::{AddressGuard, Secret, SecretContext};
use reqwest_resilience::{Backoff, BoxError, Resilience};
use tokio::sync::mpsc;

/// A row of your own table of subscriptions.
struct Customer {
    url: String,
    secret: Secret,
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let customers = Arc::new(HashMap::from([
        ("acme", customer(StatusCode::NO_CONTENT).await?),
        ("globex", customer(StatusCode::SERVICE_UNAVAILABLE).await?),
        ("initech", customer(StatusCode::GONE).await?),
    ]));

    let table = Arc::clone(&customers);
    let secrets = move |context: SecretContext| {
        let secret = table.get(context.partition()).map(|it| it.secret.clone());
        async move { Ok(Vec::from_iter(secret)) }
    };
    // These customers are on loopback. In production, leave the guard as it is.
    let guard = AddressGuard::new().allow("127.0.0.1")?;
    let client = Resilience::builder().webhook_client(secrets)?.guard(guard).build()?;

    let dir = tempfile::tempdir()?;
    let outbox = Outbox::connect(&format!("sqlite://{}/outbox.db", dir.path().display())).await?;
    for (name, customer) in &*customers {
        let event = serde_json::json!({ "type": "invoice.paid", "data": { "customer": name } });
        let request = client.post(&customer.url).json(&event).build()?;
        outbox.enqueue(Message::new(request).webhook().partition(*name).queue("hooks")).await?;
    }

    let (finished, mut records) = mpsc::unbounded_channel();
    let worker = outbox
        .worker(client)
        .queues(["hooks"])
        // The default waits are 5 s, 5 minutes, and so on up to a day.
        .backoff(Backoff::schedule([Duration::from_millis(200)]))
        .on_finish(move |record| {
            let _ = finished.send(record);
            async {}
        });
    let all_finished = async {
        for _ in 0..customers.len() {
            records.recv().await.iter().for_each(report);
        }
    };
    Ok(worker.run(all_finished).await?)
}

fn report(record: &Record) {
    let name = record.partition().unwrap_or_default();
    match record.response_status() {
        Some(StatusCode::GONE) => println!("{name}: wants no more webhooks, and is paused"),
        _ => println!("{name}: {} on try {}", record.status(), record.tries()),
    }
}

/// Starts a receiver that checks each signature. It gives the `first` answer, and then accepts.
async fn customer(first: StatusCode) -> Result<Customer, BoxError> {
    let secret = Secret::generate();
    let verifier = Arc::new(standardwebhooks::Webhook::new(&secret.expose_secret())?);
    let is_first = Arc::new(AtomicBool::new(true));
    let receive =
        async move |headers: HeaderMap, body: Bytes| match verifier.verify(&body, &headers) {
            Err(_) => StatusCode::UNAUTHORIZED,
            Ok(()) if is_first.swap(false, Relaxed) => first,
            Ok(()) => StatusCode::NO_CONTENT,
        };
    let origin = support::serve(Router::new().route("/hooks", post(receive))).await?;
    Ok(Customer { url: format!("{origin}/hooks"), secret })
}
