//! The limiter and downloads against a real nginx.

use std::fs;

use futures_util::TryStreamExt;
use reqwest::StatusCode;
use reqwest_resilience::{Download, RateLimit, Resilience};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;

use crate::support::nginx::Nginx;
use crate::support::*;

const LIMIT: &str =
    "limit_req_zone $server_port zone=api:1m rate=50r/s; limit_req zone=api burst=10 nodelay;";
const MIB: usize = 1 << 20;

#[tokio::test]
#[ignore = "needs nginx on the PATH"]
async fn a_fixed_limit_under_nginxs_is_never_throttled() {
    let nginx = Nginx::start(&format!("{LIMIT} limit_req_status 429;")).await;
    let (client, url) =
        (ours(quick().rate_limit(RateLimit::per_second(40))), format!("{}/index.html", nginx.url));
    assert_eq!((successes(&client, &url, 80, 80).await, nginx.answered(429)), (80, 0));

    assert!(
        successes(&ours(quick()), &url, 80, 80).await < 80,
        "without the limiter, nginx does throttle"
    );
}

#[tokio::test]
#[ignore = "needs nginx on the PATH"]
async fn the_adaptive_limit_learns_from_429_and_from_nginxs_default_503() {
    let on_503 = RateLimit::adaptive()
        .throttled_when(|it| it.status() == Some(StatusCode::SERVICE_UNAVAILABLE));
    for (directive, limit, status) in
        [("limit_req_status 429;", RateLimit::adaptive(), 429), ("", on_503, 503)]
    {
        let nginx = Nginx::start(&format!("{LIMIT} {directive}")).await;
        let client = ours(Resilience::builder().rate_limit(limit));
        assert_eq!(successes(&client, &format!("{}/index.html", nginx.url), 200, 200).await, 200);
        assert!(
            (1..=25).contains(&nginx.answered(status)),
            "{} of {status}",
            nginx.answered(status)
        );
    }
}

/// An nginx with a file of 8 MiB, and its URL through a proxy that cuts each connection after 1 MiB.
async fn cut_every_mebibyte() -> (Nginx, String) {
    let nginx = Nginx::start("gzip on; gzip_types *;").await;
    fs::write(nginx.path("file"), pattern(8 * MIB)).unwrap();
    let address = nginx.url.replace("http://", "");
    let proxy = net::serve(move |_, mut client| {
        let connect = TcpStream::connect(address.clone());
        async move {
            let mut server = connect.await.unwrap();
            let ((mut from_client, mut to_client), (from_server, mut to_server)) =
                (client.split(), server.split());
            let mut from_server = from_server.take(MIB as u64);
            tokio::select! {
                _ = tokio::io::copy(&mut from_client, &mut to_server) => {}
                _ = tokio::io::copy(&mut from_server, &mut to_client) => {}
            }
        }
    });
    (nginx, format!("{}/file", proxy.await.http()))
}

#[tokio::test]
#[ignore = "needs nginx on the PATH"]
async fn a_download_resumes() {
    let (nginx, url) = cut_every_mebibyte().await;
    Download::new(ours(quick()).get(url)).to_file(nginx.path("copy")).await.unwrap();
    assert!(fs::read(nginx.path("copy")).unwrap() == pattern(8 * MIB));
    assert!(nginx.answered(206) >= 7);
}

/// A download whose file is replaced by zeros during its second resume.
fn changing_midway(nginx: &Nginx, url: String) -> Download {
    let (new, served) = (nginx.path("new"), nginx.path("file"));
    fs::write(&new, vec![0; 8 * MIB]).unwrap();
    // nginx makes its ETag of the length and the time, and only the time differs.
    fs::File::open(&new).unwrap().set_modified(std::time::UNIX_EPOCH + secs(1_000_000)).unwrap();

    Download::new(ours(quick()).get(url)).on_progress(move |progress| {
        if progress.resumes() == 2 && new.exists() {
            fs::rename(&new, &served).unwrap();
        }
    })
}

#[tokio::test]
#[ignore = "needs nginx on the PATH"]
async fn a_file_that_changes_midway_is_a_clear_error() {
    let (nginx, url) = cut_every_mebibyte().await;
    let chunks = changing_midway(&nginx, url).into_stream();
    let error = chunks.try_collect::<Vec<_>>().await.unwrap_err();
    assert_eq!(error.to_string(), "the file changed on the server during the download");
    assert!(error.is_changed());
}

#[tokio::test]
#[ignore = "needs nginx on the PATH"]
async fn a_download_to_a_file_starts_over_with_the_new_version() {
    let (nginx, url) = cut_every_mebibyte().await;
    changing_midway(&nginx, url).to_file(nginx.path("copy")).await.unwrap();
    assert!(fs::read(nginx.path("copy")).unwrap() == vec![0; 8 * MIB]);
}
