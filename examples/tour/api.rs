//! An API that misbehaves in a different way on each path.

use std::collections::HashSet;
use std::future::pending;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::Router;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};

#[derive(Default)]
pub(crate) struct Api {
    flaky: AtomicU32,
    throttled: AtomicU32,
    pub(crate) charges: Mutex<HashSet<Vec<u8>>>,
    pub(crate) during_outage: AtomicU32,
    admitted: Mutex<Vec<Instant>>,
    pub(crate) over_quota: AtomicU32,
}

pub(crate) fn router(api: Arc<Api>) -> Router {
    Router::new()
        .route("/flaky", get(flaky))
        .route("/throttled", get(throttled))
        .route("/charges", post(charge))
        .route("/profile", get(profile))
        .route("/silent", get(pending::<()>))
        .route("/down", get(down))
        .route("/metered", get(metered))
        .with_state(api)
}

async fn flaky(State(api): State<Arc<Api>>) -> StatusCode {
    match api.flaky.fetch_add(1, SeqCst) {
        0 => StatusCode::SERVICE_UNAVAILABLE,
        _ => StatusCode::OK,
    }
}

async fn throttled(State(api): State<Arc<Api>>) -> Response {
    match api.throttled.fetch_add(1, SeqCst) {
        0 => (StatusCode::TOO_MANY_REQUESTS, [("retry-after", "1")]).into_response(),
        _ => StatusCode::OK.into_response(),
    }
}

/// Charges once for each key, and loses the reply to the request that did it.
async fn charge(State(api): State<Arc<Api>>, headers: HeaderMap) -> StatusCode {
    let Some(key) = headers.get("idempotency-key") else {
        return StatusCode::BAD_REQUEST;
    };
    if api.charges.lock().unwrap().insert(key.as_bytes().to_vec()) {
        pending().await
    }
    StatusCode::CREATED
}

async fn profile(headers: HeaderMap) -> StatusCode {
    match headers.get("authorization") {
        Some(token) if token == "Bearer fresh" => StatusCode::OK,
        _ => StatusCode::UNAUTHORIZED,
    }
}

async fn down(State(api): State<Arc<Api>>) -> StatusCode {
    api.during_outage.fetch_add(1, SeqCst);
    StatusCode::SERVICE_UNAVAILABLE
}

/// Allows 50 requests in any second.
async fn metered(State(api): State<Arc<Api>>) -> StatusCode {
    let mut admitted = api.admitted.lock().unwrap();
    admitted.retain(|at| at.elapsed() < Duration::from_secs(1));
    if admitted.len() >= 50 {
        api.over_quota.fetch_add(1, SeqCst);
        return StatusCode::TOO_MANY_REQUESTS;
    }
    admitted.push(Instant::now());
    StatusCode::OK
}
