//! Signs each attempt with a timestamp, for an API that refuses a signature more than 2 s old.
//!
//! ```text
//! cargo run -p integrations --example signing
//! ```

#[path = "../support/mod.rs"]
mod support;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::UNIX_EPOCH;

use axum::Router;
use axum::body::Bytes;
use axum::http::{HeaderMap, StatusCode};
use axum::routing::put;
use hmac::{Hmac, KeyInit, Mac};
use reqwest::Request;
use reqwest_middleware::ClientBuilder;
use reqwest_resilience::{BoxError, History, Resilience, SignContext};
use sha2::Sha256;

const SECRET: &[u8] = b"shared with the API";

fn mac(timestamp: u64, body: &[u8]) -> Result<Hmac<Sha256>, BoxError> {
    Ok(Hmac::new_from_slice(SECRET)?.chain_update(format!("{timestamp}.")).chain_update(body))
}

async fn sign(context: SignContext) -> Result<Request, BoxError> {
    let mut request = context.into_request();
    let body = request.body().map_or(Some(&[][..]), |body| body.as_bytes());
    let timestamp = UNIX_EPOCH.elapsed()?.as_secs();
    let signature = mac(timestamp, body.ok_or("a stream cannot be signed")?)?.finalize();
    println!("signing at {timestamp}");

    let headers = request.headers_mut();
    headers.insert("x-timestamp", timestamp.into());
    headers.insert("x-signature", hex::encode(signature.into_bytes()).parse()?);
    Ok(request)
}

/// The API's side.
fn verify(headers: &HeaderMap, body: &[u8]) -> Result<(), BoxError> {
    let header = |name| headers.get(name).ok_or("a header is missing");
    let timestamp = header("x-timestamp")?.to_str()?.parse()?;
    if UNIX_EPOCH.elapsed()?.as_secs().abs_diff(timestamp) > 2 {
        return Err("the signature is too old".into());
    }
    Ok(mac(timestamp, body)?.verify_slice(&hex::decode(header("x-signature")?)?)?)
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    // The API first asks for a wait that the first signature would not outlast.
    let is_busy = Arc::new(AtomicBool::new(true));
    let store = move |headers: HeaderMap, body: Bytes| async move {
        let status = match verify(&headers, &body) {
            Err(_) => StatusCode::FORBIDDEN,
            Ok(()) if is_busy.swap(false, Ordering::SeqCst) => StatusCode::SERVICE_UNAVAILABLE,
            Ok(()) => StatusCode::OK,
        };
        (status, [("retry-after", "3")])
    };
    let origin = support::serve(Router::new().route("/orders/7", put(store))).await?;

    let resilience = Resilience::builder().signer(&origin, sign).build()?;
    let http = resilience.client_builder().no_proxy().build()?;
    let client = ClientBuilder::new(http).with(resilience).build();

    let response = client.put(format!("{origin}/orders/7")).body("2 chairs").send().await?;
    println!("{}", History::of(&response).ok_or("no history")?);
    assert_eq!(response.status(), StatusCode::OK);
    Ok(())
}
