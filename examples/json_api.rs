//! Calls to a JSON API that is busy once, and cuts one body.
//!
//! ```text
//! cargo run --example json_api
//! ```

mod support;

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware};
use reqwest_resilience::{BoxError, CallOptions, RequestBuilderExt, Resilience};
use serde_json::{Value, json};

async fn order(client: &ClientWithMiddleware, api: &str, id: u64) -> Result<Value, BoxError> {
    let response = client.get(format!("{api}/orders/{id}")).send().await?;
    Ok(response.error_for_status()?.json().await?)
}

async fn search(client: &ClientWithMiddleware, api: &str, text: &str) -> Result<Value, BoxError> {
    let request = client.post(format!("{api}/search")).json(&json!({ "text": text }));
    // This POST changes nothing, so it may be retried.
    let response = request.options(CallOptions::new().read_only()).send().await?;
    Ok(response.error_for_status()?.json().await?)
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let app = Router::new().route("/orders/7", get(cut_once)).route("/search", post(busy_once));
    let api = support::serve(app).await?;

    let resilience = Resilience::builder().on_retry(|failed| println!("{failed}")).build()?;
    let http = resilience.client_builder().no_proxy().build()?;
    let client = ClientBuilder::new(http).with(resilience).build();

    let (found, order) = (search(&client, &api, "tea").await?, order(&client, &api, 7).await?);
    println!("found {found}, which is {order}");
    assert_eq!(found, json!([7]));
    assert_eq!(order["item"], "tea");
    Ok(())
}

async fn busy_once() -> Response {
    static REQUESTS: AtomicU32 = AtomicU32::new(0);
    match REQUESTS.fetch_add(1, SeqCst) {
        0 => StatusCode::SERVICE_UNAVAILABLE.into_response(),
        _ => Json(json!([7])).into_response(),
    }
}

async fn cut_once() -> Response {
    static REQUESTS: AtomicU32 = AtomicU32::new(0);
    match REQUESTS.fetch_add(1, SeqCst) {
        0 => ([("content-type", "application/json")], support::cut(r#"{"item":"#)).into_response(),
        _ => Json(json!({ "item": "tea" })).into_response(),
    }
}
