//! A download with a progress bar, from a server that cuts every connection after 6 MiB.
//!
//! ```text
//! cargo run -p integrations --example download
//! ```

#[path = "../support/mod.rs"]
mod support;

use std::io;
use std::time::Duration;

use axum::Router;
use axum::body::{Body, Bytes};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use futures_util::{StreamExt, stream};
use indicatif::{ProgressBar, ProgressStyle};
use reqwest_middleware::ClientBuilder;
use reqwest_resilience::{BoxError, Download, Resilience};

const MIB: usize = 1 << 20;

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let file: Bytes = (0..32 * MIB).map(|n| (n % 251) as u8).collect();
    let served = file.clone();
    let origin = support::serve(
        Router::new().route("/disk.img", get(|headers| serve_badly(served, headers))),
    )
    .await?;
    let directory = tempfile::tempdir()?;
    let path = directory.path().join("disk.img");

    let http = reqwest::Client::builder().no_proxy().build()?;
    let client = ClientBuilder::new(http).with(Resilience::default()).build();
    let style = ProgressStyle::with_template("{bar:40} {bytes} of {total_bytes}, {msg}")?;
    let bar = ProgressBar::no_length().with_style(style);
    let shown = bar.clone();

    let length = Download::new(client.get(format!("{origin}/disk.img")))
        .on_progress(move |progress| {
            shown.set_length(progress.total().unwrap_or(0));
            shown.set_position(progress.received());
            let (resumes, restarts) = (progress.resumes(), progress.restarts());
            shown.set_message(format!("resumed {resumes} times, started over {restarts} times"));
        })
        .to_file(&path)
        .await?;
    bar.finish();

    assert!(std::fs::read(&path)? == file);
    println!("{length} bytes, the same as the server's, {}", bar.message());
    Ok(())
}

async fn serve_badly(file: Bytes, headers: HeaderMap) -> Response {
    let range = headers.get("range").and_then(|range| range.to_str().ok());
    let start =
        range.and_then(|range| range.strip_prefix("bytes=")?.split_once('-')?.0.parse().ok());
    let (offset, length) = (start.unwrap_or(0), file.len());

    let chunks = stream::iter((offset..length).step_by(MIB / 4)).then(move |at| {
        let chunk = file.slice(at..length.min(at + MIB / 4));
        async move {
            tokio::time::sleep(Duration::from_millis(15)).await;
            if at - offset < 6 * MIB { Ok(chunk) } else { Err(io::Error::other("cut")) }
        }
    });
    let head = [("etag", "\"v1\"".to_owned()), ("content-length", (length - offset).to_string())];
    let body = Body::from_stream(chunks);
    match start {
        None => (head, body).into_response(),
        Some(start) => {
            let range = [("content-range", format!("bytes {start}-{}/{length}", length - 1))];
            (StatusCode::PARTIAL_CONTENT, head, range, body).into_response()
        }
    }
}
