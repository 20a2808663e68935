//! OAuth 2 client credentials: the first token is fetched when it is needed, and a revoked one is
//! replaced once for all the calls that meet it.
//!
//! ```text
//! cargo run --example client_credentials --features oauth2
//! ```

mod support;

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::routing::{get, post};
use axum::{Json, Router};
use futures_util::future::try_join_all;
use reqwest_middleware::ClientBuilder;
use reqwest_resilience::{Auth, BoxError, OAuth2, Resilience};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let server = Arc::new(Server::default());
    let app = Router::new().route("/token", post(token)).route("/orders", get(orders));
    let origin = support::serve(app.with_state(Arc::clone(&server))).await?;

    let issuer = OAuth2::client_credentials(format!("{origin}/token"), "shop", "client secret")?
        .scopes(["orders:read"]);
    let resilience = Resilience::builder().auth(Auth::bearer(&origin, issuer)).build()?;
    let http = resilience.client_builder().no_proxy().build()?;
    let client = ClientBuilder::new(http).with(resilience).build();

    for _ in 0..2 {
        let responses =
            try_join_all((0..20).map(|_| client.get(format!("{origin}/orders")).send())).await?;
        assert!(responses.iter().all(|response| response.status().is_success()));
        println!("20 calls succeeded; now the server revokes the token");
        server.valid.fetch_add(1, SeqCst);
    }
    assert_eq!(server.issued.load(SeqCst), 2);
    Ok(())
}

#[derive(Default)]
struct Server {
    valid: AtomicU32,
    issued: AtomicU32,
}

async fn token(State(server): State<Arc<Server>>) -> Json<serde_json::Value> {
    server.issued.fetch_add(1, SeqCst);
    let token = format!("token-{}", server.valid.load(SeqCst));
    Json(serde_json::json!({ "access_token": token, "token_type": "bearer", "expires_in": 3600 }))
}

async fn orders(State(server): State<Arc<Server>>, headers: HeaderMap) -> StatusCode {
    let valid = format!("Bearer token-{}", server.valid.load(SeqCst));
    if headers.get("authorization").is_some_and(|token| *token == valid) {
        StatusCode::OK
    } else {
        StatusCode::UNAUTHORIZED
    }
}
