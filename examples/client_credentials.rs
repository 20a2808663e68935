//! OAuth 2 client credentials with the `oauth2` crate: the first token is fetched when it is needed,
//! and a revoked one is replaced once for all the calls that meet it.
//!
//! ```text
//! cargo run --example client_credentials
//! ```

mod support;

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::routing::{get, post};
use axum::{Json, Router};
use futures_util::future::try_join_all;
use oauth2::basic::BasicClient;
use oauth2::{
    ClientId, ClientSecret, EndpointNotSet, EndpointSet, HttpRequest, HttpResponse, TokenResponse,
    TokenUrl,
};
use reqwest_middleware::ClientBuilder;
use reqwest_resilience::{Auth, BoxError, RefreshContext, Resilience, Token, TokenRefresher};

struct ClientCredentials {
    oauth: BasicClient<EndpointNotSet, EndpointNotSet, EndpointNotSet, EndpointNotSet, EndpointSet>,
    http: reqwest::Client,
}

impl TokenRefresher for ClientCredentials {
    async fn refresh(&self, context: RefreshContext) -> Result<Token, BoxError> {
        println!("fetching a token: {:?}", context.reason());
        let send = |request| send(self.http.clone(), request);
        let granted = self.oauth.exchange_client_credentials().request_async(&send).await?;
        let token = Token::new(granted.access_token().secret());
        Ok(match granted.expires_in() {
            Some(life) => token.expires_in(life),
            None => token,
        })
    }
}

/// `oauth2` takes any function from an `http` request to an `http` response.
async fn send(http: reqwest::Client, request: HttpRequest) -> reqwest::Result<HttpResponse> {
    let response = http.execute(request.try_into()?).await?;
    let (head, body) = http::Response::from(response).into_parts();
    let body = http_body_util::BodyExt::collect(body).await?.to_bytes();
    Ok(HttpResponse::from_parts(head, body.into()))
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let server = Arc::new(Server::default());
    let app = Router::new().route("/token", post(token)).route("/orders", get(orders));
    let origin = support::serve(app.with_state(Arc::clone(&server))).await?;

    let to_issuer =
        reqwest::Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none());
    let refresher = ClientCredentials {
        oauth: BasicClient::new(ClientId::new("shop".into()))
            .set_client_secret(ClientSecret::new("client secret".into()))
            .set_token_uri(TokenUrl::new(format!("{origin}/token"))?),
        http: to_issuer.build()?,
    };
    let resilience = Resilience::builder().auth(Auth::bearer(&origin, refresher)).build()?;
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
