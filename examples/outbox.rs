//! Leads are saved while the CRM is down, outlive a restart, and arrive once it is back.
//!
//! ```text
//! cargo run --example outbox --features outbox-sqlite
//! ```

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use axum::http::{HeaderMap, StatusCode};
use axum::routing::post;

use reqwest_middleware::ClientBuilder;
use reqwest_resilience::outbox::{Counts, Message, Outbox, Sent, Status, Worker};
use reqwest_resilience::{Backoff, BoxError, Resilience};
use tokio::net::TcpListener;
use tokio::time::sleep;

const LEADS: [&str; 3] = ["Ada", "Grace", "Edsger"];

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let dir = tempfile::tempdir()?;
    let database = format!("sqlite://{}", dir.path().join("outbox.db").display());
    let crm_is_up = Arc::new(AtomicBool::new(false));
    let url = start_crm(crm_is_up.clone()).await?;

    println!("The CRM is down.");
    let (outbox, worker) = start(&database).await?;
    for name in LEADS {
        let mut request = reqwest::Request::new(http::Method::POST, url.parse()?);
        *request.body_mut() = Some(name.into());
        let message = Message::new(request).service("crm").entity(name).keyed();
        match worker.send_now(message).await? {
            Sent::Saved { id, .. } => println!("  form: thank you, {name}; saved as message {id}"),
            other => println!("  form: {other:?}"),
        }
    }
    worker.run(sleep(Duration::from_secs(1))).await?;
    show(&outbox).await?;
    drop(outbox);

    println!("The worker has stopped. The CRM comes back, and a new worker opens the same file.");
    crm_is_up.store(true, Relaxed);
    let (outbox, worker) = start(&database).await?;
    let all_arrived = async {
        let pending = |counts: Counts| counts.get(Status::Success) < LEADS.len() as u64;
        while outbox.counts().await.is_ok_and(pending) {
            sleep(Duration::from_millis(50)).await;
        }
    };
    worker.run(all_arrived).await?;
    show(&outbox).await
}

/// What a program does as it starts.
async fn start(database: &str) -> Result<(Outbox, Worker), BoxError> {
    let resilience = Resilience::default();
    let http = resilience.client_builder().no_proxy().build()?;
    let client = ClientBuilder::new(http).with(resilience).build();
    let outbox = Outbox::connect(database).await?;
    let quickly = Backoff::exponential(Duration::from_millis(100), Duration::from_millis(400));
    let worker = outbox.worker(client).backoff(quickly);
    Ok((outbox, worker))
}

async fn show(outbox: &Outbox) -> Result<(), BoxError> {
    for name in LEADS {
        for record in outbox.by_entity(name, None, 10).await? {
            let (status, tries) = (record.status(), record.tries());
            let answer = record.response_status().map_or("none".into(), |it| it.to_string());
            println!("  outbox: {name:<6} {status:<7} tries: {tries}, last answer: {answer}");
        }
    }
    Ok(())
}

async fn start_crm(is_up: Arc<AtomicBool>) -> Result<String, BoxError> {
    let create_lead = async move |headers: HeaderMap, name: String| {
        if !is_up.load(Relaxed) {
            return StatusCode::SERVICE_UNAVAILABLE;
        }
        println!("  crm: got {name} under the key {:?}", headers["idempotency-key"]);
        StatusCode::CREATED
    };
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}/leads", listener.local_addr()?);
    let app = axum::Router::new().route("/leads", post(create_lead));
    tokio::spawn(axum::serve(listener, app).into_future());
    Ok(url)
}
