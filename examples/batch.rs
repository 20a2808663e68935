//! A batch of downloads with no settings. The server restarts, and then cuts every file.
//!
//! ```text
//! cargo run --example batch
//! ```

mod support;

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
    let start = Instant::now();
    let origin = support::serve(Router::new().fallback(file).with_state(start)).await?;
    let folder = tempfile::tempdir()?;

    let resilience = Resilience::default();
    let http = resilience.client_builder().no_proxy().build()?;
    let client = ClientBuilder::new(http).with(resilience).build();

    let fetch = async |name: usize| {
        let path = folder.path().join(name.to_string());
        Download::new(client.get(format!("{origin}/{name}"))).to_file(&path).await.map(|_| path)
    };
    let mut results = stream::iter(0..FILES).map(fetch).buffer_unordered(16);
    while let Some(path) = results.next().await {
        assert!(std::fs::read(path?)? == [[b'a'; HALF], [b'b'; HALF]].concat());
    }
    println!("{FILES} files are whole, after {:.1?}", start.elapsed());
    Ok(())
}

/// Is down for 2 s. After that, it sends a file's second half only for a `Range`.
async fn file(State(started): State<Instant>, headers: HeaderMap) -> Response {
    if started.elapsed() < Duration::from_secs(2) {
        return StatusCode::SERVICE_UNAVAILABLE.into_response();
    }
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
