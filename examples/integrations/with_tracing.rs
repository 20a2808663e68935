//! Beside `reqwest-tracing`: one span for the whole call, with this crate's events inside it.
//!
//! ```text
//! cargo run --example with_tracing
//! ```

use reqwest_middleware::ClientBuilder;
use reqwest_resilience::{BoxError, CallOptions, RequestBuilderExt, Resilience};
use reqwest_tracing::TracingMiddleware;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;
use wiremock::matchers::any;
use wiremock::{Mock, MockServer, ResponseTemplate};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let targets = Targets::new()
        .with_default(LevelFilter::INFO)
        .with_target("reqwest_resilience", LevelFilter::DEBUG);
    tracing_subscriber::registry().with(tracing_subscriber::fmt::layer()).with(targets).init();

    let server = MockServer::start().await;
    Mock::given(any())
        .respond_with(ResponseTemplate::new(503))
        .up_to_n_times(1)
        .mount(&server)
        .await;
    Mock::given(any()).respond_with(ResponseTemplate::new(200)).mount(&server).await;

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
        .get(format!("{}/leads/123?api_key=secret", server.uri()))
        .options(options)
        .send()
        .await?
        .error_for_status()?;
    Ok(())
}
