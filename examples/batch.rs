//! A batch of downloads with no settings. The server restarts, has a quota, and cuts every file.
//!
//! ```text
//! cargo run --example batch
//! ```

mod support;

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::Router;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use reqwest_middleware::ClientBuilder;
use reqwest_resilience::{BoxError, Download, Resilience};

const FILES: usize = 100;
const HALF: usize = 200_000;

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let server = Arc::new(Server { started: Instant::now(), admitted: Mutex::default() });
    let origin = support::serve(Router::new().fallback(file).with_state(server)).await?;
    let folder = tempfile::tempdir()?;

    let resilience = Resilience::default();
    let http = resilience.client_builder().no_proxy().build()?;
    let client = ClientBuilder::new(http).with(resilience).build();

    let fetch = async |name: usize| {
        let path = folder.path().join(name.to_string());
        Download::new(client.get(format!("{origin}/{name}"))).to_file(&path).await.map(|_| path)
    };
    let start = Instant::now();
    let mut results = stream::iter(0..FILES).map(fetch).buffer_unordered(16);
    while let Some(path) = results.next().await {
        assert!(std::fs::read(path?)? == [[b'a'; HALF], [b'b'; HALF]].concat());
    }
    println!("{FILES} files are whole, after {:.1?}", start.elapsed());
    Ok(())
}

struct Server {
    started: Instant,
    /// When the requests of the last second came.
    admitted: Mutex<Vec<Instant>>,
}

/// Is down for 2 s, and then allows 50 requests a second. A file's second half needs a `Range`.
async fn file(State(server): State<Arc<Server>>, headers: HeaderMap) -> Response {
    if server.started.elapsed() < Duration::from_secs(2) {
        return StatusCode::SERVICE_UNAVAILABLE.into_response();
    }
    let mut admitted = server.admitted.lock().unwrap();
    admitted.retain(|at| at.elapsed() < Duration::from_secs(1));
    if admitted.len() >= 50 {
        return StatusCode::TOO_MANY_REQUESTS.into_response();
    }
    admitted.push(Instant::now());

    let (length, etag) = (2 * HALF, [("etag", "\"1\"")]);
    let start = headers.get("range").and_then(|range| {
        range.to_str().ok()?.strip_prefix("bytes=")?.split('-').next()?.parse::<usize>().ok()
    });
    let content = "a".repeat(HALF) + &"b".repeat(HALF);
    match start {
        None => {
            (etag, [("content-length", length)], support::cut(&content[..HALF])).into_response()
        }
        Some(start) => {
            let range = [("content-range", format!("bytes {start}-{}/{length}", length - 1))];
            (StatusCode::PARTIAL_CONTENT, etag, range, content[start..].to_owned()).into_response()
        }
    }
}
