//! A payment under a key of your own, which protects it across calls and restarts.
//!
//! ```text
//! cargo run --example payment
//! ```

mod support;

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::Router;
use axum::http::{HeaderMap, StatusCode};
use axum::routing::post;
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware};
use reqwest_resilience::{BoxError, CallOptions, HistoryHandle, RequestBuilderExt, Resilience};

#[derive(Debug, PartialEq)]
enum Payment {
    Paid,
    Declined,
    /// No money moved, so it can be tried again later.
    NotPaid,
    /// It may have gone through. Ask again with the same key, and never with a new one.
    Unknown,
}

async fn pay(client: &ClientWithMiddleware, origin: &str, order: u64, so_far: Payment) -> Payment {
    let mut options = CallOptions::new()
        .idempotency_key(format!("order-{order}"))
        .operation("charge")
        .entity_id(order.to_string());
    if so_far == Payment::Unknown {
        // Or a rejection now would read as "not paid", though the earlier call may have paid.
        options = options.after_unknown_outcome();
    }
    let handle = HistoryHandle::new();
    let result = client
        .post(format!("{origin}/charges"))
        .json(&serde_json::json!({ "order": order, "cents": 999 }))
        .options(options)
        .with_extension(handle.clone())
        .send()
        .await;

    let history = handle.get().inspect(|history| println!("  {history}"));
    match result.map(|response| response.status()) {
        Ok(status) if status.is_success() => Payment::Paid,
        Ok(StatusCode::PAYMENT_REQUIRED) => Payment::Declined,
        // Another request with this key is still running.
        Ok(StatusCode::CONFLICT) => Payment::Unknown,
        _ if history.is_some_and(|history| history.may_have_acted()) => Payment::Unknown,
        _ => Payment::NotPaid,
    }
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    // The bank takes each key's money once, but for 8 s its gateway loses every reply.
    let (charged, recovery) =
        (Arc::new(Mutex::new(HashSet::new())), Instant::now() + Duration::from_secs(8));
    let ledger = Arc::clone(&charged);
    let charge = move |headers: HeaderMap| async move {
        ledger.lock().unwrap().insert(headers["idempotency-key"].clone());
        if Instant::now() < recovery { StatusCode::GATEWAY_TIMEOUT } else { StatusCode::CREATED }
    };
    let origin = support::serve(Router::new().route("/charges", post(charge))).await?;

    let resilience = Resilience::default();
    let http = resilience.client_builder().no_proxy().build()?;
    let client = ClientBuilder::new(http).with(resilience).build();

    println!("paying for order 1042");
    assert_eq!(pay(&client, &origin, 1042, Payment::NotPaid).await, Payment::Unknown);
    tokio::time::sleep_until(recovery.into()).await;
    println!("the outcome is unknown, so paying again under the same key");
    assert_eq!(pay(&client, &origin, 1042, Payment::Unknown).await, Payment::Paid);

    let charges = charged.lock().unwrap().len();
    println!("charges made: {charges}");
    assert_eq!(charges, 1);
    Ok(())
}
