//! An API in two regions. The first goes down: reads move to the second, and a payment whose reply
//! was lost stays where it may have been applied.
//!
//! ```text
//! cargo run --example failover
//! ```

mod support;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use axum::Router;
use axum::http::StatusCode;
use reqwest_middleware::ClientBuilder;
use reqwest_resilience::{Api, BoxError, History, Resilience};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let is_down = Arc::new(AtomicBool::new(false));
    let gateway = Arc::clone(&is_down);
    let answer =
        async move || if gateway.load(Relaxed) { StatusCode::BAD_GATEWAY } else { StatusCode::OK };
    let europe = support::serve(Router::new().fallback(answer)).await?;
    let america = support::serve(Router::new().fallback(async || StatusCode::OK)).await?;

    // Calls address the API's URL. It can be that of an endpoint, as here, or only a name.
    let shop = Api::new("shop", &europe).endpoints([&europe, &america]).idempotency_keys(true);
    let resilience = Resilience::builder().api(shop).build()?;
    let http = resilience.client_builder().no_proxy().build()?;
    let client = ClientBuilder::new(http).with(resilience.clone()).build();

    is_down.store(true, Relaxed);
    let payment = client.post(format!("{europe}/charges")).body("999").send().await?;
    let history = History::of(&payment).ok_or("no history")?;
    println!("POST: {history}");
    assert!(history.may_have_acted() && payment.url().as_str().starts_with(&europe));

    for _ in 0..4 {
        let response = client.get(format!("{europe}/orders")).send().await?.error_for_status()?;
        println!("GET:  {}", History::of(&response).ok_or("no history")?);
    }
    for endpoint in resilience.status()[0].endpoints() {
        let state = if endpoint.is_left_out() { "left out" } else { "in use" };
        println!("{} is {state}, after {} attempts", endpoint.origin(), endpoint.attempts());
    }
    assert!(resilience.status()[0].endpoints()[0].is_left_out());
    Ok(())
}
