//! An axum service in front of a backend that is down. It tells its callers not to pile their
//! retries on its own, and serves a fallback once the circuit is open.
//!
//! ```text
//! cargo run --example axum_service --features server
//! ```

mod support;

use std::time::Duration;

use axum::Router;
use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::get;
use reqwest::Url;
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware};
use reqwest_resilience::{BoxError, CircuitBreaker, ErrorKind, Resilience, Scope, ScopeLayer};

#[derive(Clone)]
struct App {
    backend: Url,
    client: ClientWithMiddleware,
    resilience: Resilience,
}

async fn recommendations(State(app): State<App>) -> Result<String, StatusCode> {
    match app.client.get(app.backend).send().await {
        Ok(response) if response.status().is_success() => {
            response.text().await.or(Err(StatusCode::BAD_GATEWAY))
        }
        Err(error) if ErrorKind::of(&error) == ErrorKind::CircuitOpen => Ok("bestsellers".into()),
        _ => Err(StatusCode::BAD_GATEWAY),
    }
}

async fn health(State(app): State<App>) -> String {
    format!("backend circuit: {:?}", app.resilience.circuit_state(&app.backend))
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let backend =
        support::serve(Router::new().fallback(StatusCode::SERVICE_UNAVAILABLE)).await?.parse()?;

    let resilience =
        Resilience::builder().circuit_breaker(CircuitBreaker::default().min_attempts(6)).build()?;
    let http = resilience.client_builder().no_proxy().build()?;
    let client = ClientBuilder::new(http).with(resilience.clone()).build();
    let app = Router::new()
        .route("/recommendations", get(recommendations))
        .route("/health", get(health))
        .layer(ScopeLayer::new(Scope::new().deadline(Duration::from_secs(2))))
        .with_state(App { backend, client, resilience });
    let origin = support::serve(app).await?;

    let caller = reqwest::Client::builder().no_proxy().build()?;
    for _ in 0..10 {
        let response = caller.get(format!("{origin}/recommendations")).send().await?;
        let status = response.status();
        if status.is_success() {
            println!("{status}: {}", response.text().await?);
            println!("{}", caller.get(format!("{origin}/health")).send().await?.text().await?);
            return Ok(());
        }
        println!("{status}, x-should-retry: {}", response.headers()["x-should-retry"].to_str()?);
    }
    Err("the circuit never opened".into())
}
