//! Beside `reqwest-tracing`: one span for the whole call, with this crate's events inside it.
//!
//! ```text
//! cargo run -p integrations --example with_tracing
//! ```

#[path = "../support/mod.rs"]
mod support;

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use axum::Router;
use axum::http::StatusCode;
use reqwest_middleware::ClientBuilder;
use reqwest_resilience::{BoxError, CallOptions, RequestBuilderExt, Resilience};
use reqwest_tracing::TracingMiddleware;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let targets = Targets::new()
        .with_default(LevelFilter::INFO)
        .with_target("reqwest_resilience", LevelFilter::DEBUG);
    tracing_subscriber::registry().with(tracing_subscriber::fmt::layer()).with(targets).init();

    let origin = support::serve(Router::new().fallback(fail_once)).await?;

    let resilience = Resilience::builder().service("crm").build()?;
    let http = resilience.client_builder().no_proxy().build()?;
    let client = ClientBuilder::new(http)
        // First, so that it runs once a call and sees errors with their URLs already cut. Placed
        // after `resilience` it makes a span for each attempt, and records errors with whole URLs.
        .with(TracingMiddleware::default())
        .with(resilience)
        .build();

    let options = CallOptions::new().operation("find_lead").entity_id("lead-123");
    client
        .get(format!("{origin}/leads/123?api_key=secret"))
        .options(options)
        .send()
        .await?
        .error_for_status()?;
    Ok(())
}

async fn fail_once() -> StatusCode {
    static HAS_FAILED: AtomicBool = AtomicBool::new(false);
    if HAS_FAILED.swap(true, SeqCst) { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }
}
