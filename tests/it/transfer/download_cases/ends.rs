//! Bodies whose end cannot be seen, and resumes whose version cannot.

use reqwest_resilience::{Backoff, Download, DownloadError};
use tokio::io::AsyncWriteExt;

use crate::support::*;

const DATE: &str = "Sun, 06 Nov 1994 08:49:37 GMT";

async fn to_file(url: &str) -> Result<Vec<u8>, DownloadError> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("file");
    let download = Download::new(ours(quick().read_ahead_limit(0)).get(url));
    download.backoff(Backoff::exponential(ms(1), ms(2))).to_file(&path).await?;
    Ok(std::fs::read(path).unwrap())
}

/// Sends a file of 1,000 bytes with no length, and dies after `first` of them the first time.
async fn without_length(headers: &'static str, first: usize, has_ranges: bool) -> net::Server {
    net::serve(move |number, mut socket| async move {
        let request = net::read_head(&mut socket).await;
        let range = request.split_once("range: bytes=").filter(|_| has_ranges);
        let start = range.map(|(_, rest)| rest.split('-').next().unwrap().parse().unwrap());
        let (status, bytes) = match start {
            None => ("200 OK".into(), 0..if number == 0 { first } else { 1000 }),
            Some(1000) => ("416 No\r\ncontent-range: bytes */1000".into(), 0..0),
            Some(start) => {
                let range = format!("content-range: bytes {start}-999/1000");
                let length = if headers.contains("close") { "x" } else { "content-length" };
                (format!("206 Part\r\n{range}\r\n{length}: {}", 1000 - start), start..1000)
            }
        };
        let head = format!("HTTP/1.1 {status}\r\n{headers}\r\n\r\n");
        let _ = socket.write_all(&[head.as_bytes(), &pattern(1000)[bytes]].concat()).await;
    })
    .await
}

#[tokio::test]
async fn a_body_that_ends_with_its_connection_is_checked_with_a_range() {
    for headers in
        ["connection: close\r\netag: \"a\"", "etag: \"a\"", "accept-ranges: bytes\r\nx: y"]
    {
        for first in [0, 250, 1000] {
            let server = without_length(headers, first, true).await;
            let file = to_file(&server.http()).await.unwrap();
            assert!(file == pattern(1000), "{headers}, {first}: {} bytes", file.len());
        }
    }
}

#[tokio::test]
async fn a_server_without_ranges_still_gives_its_file() {
    for (headers, requests) in [("etag: \"a\"", 2), ("accept-ranges: none", 1), ("x: y", 1)] {
        let server = without_length(headers, 1000, false).await;
        assert_eq!(to_file(&server.http()).await.unwrap(), pattern(1000));
        assert_eq!(server.connections(), requests, "{headers}");
    }
}

#[tokio::test]
async fn a_file_that_is_new_at_every_check_is_given_up() {
    let server = net::serve(|number, mut socket| async move {
        net::read_head(&mut socket).await;
        let headers = format!("connection: close\r\naccept-ranges: bytes\r\netag: \"{number}\"");
        let _ = socket.write_all(format!("HTTP/1.1 200 OK\r\n{headers}\r\n\r\nx").as_bytes()).await;
    })
    .await;
    assert!(to_file(&server.http()).await.unwrap_err().is_changed());
    assert_eq!(server.connections(), 12);
}

#[tokio::test]
async fn a_file_that_has_changed_by_the_time_of_the_check_starts_over() {
    let server = net::serve(|number, mut socket| async move {
        net::read_head(&mut socket).await;
        let rest = match number {
            0 => "etag: \"a\"\r\n\r\nold",
            _ => "etag: \"b\"\r\ncontent-length: 8\r\n\r\nnew file",
        };
        let answer = format!("HTTP/1.1 200 OK\r\nconnection: close\r\n{rest}");
        socket.write_all(answer.as_bytes()).await.unwrap();
    });
    assert_eq!(to_file(&server.await.http()).await.unwrap(), b"new file");
}

/// Cuts its first answer, ignores `If-Range`, and leaves the date out of a 206 if it `hides_date`.
async fn dated(has_changed: bool, hides_date: fn(bool) -> bool) -> Api {
    let api = Api::from_fn(move |seen| {
        let is_new = has_changed && seen.index > 0;
        let (file, date) = match is_new {
            true => (vec![7; 1000], DATE.replace("1994", "1995")),
            false => (pattern(1000), DATE.into()),
        };
        let part =
            status(206).header("content-range", "bytes 400-999/1000").body(file[400..].to_vec());
        match seen.header("range") {
            None if seen.index == 0 => ok()
                .header("last-modified", date)
                .length(1000)
                .chunk(ms(0), pattern(400))
                .then_cut(),
            None => ok().header("last-modified", date).body(file),
            Some(_) if hides_date(seen.header("if-range").is_some()) => part,
            Some(_) => part.header("last-modified", date),
        }
    });
    api.listen().await
}

#[tokio::test]
async fn a_206_without_the_date_is_never_spliced_on() {
    let hiding: [fn(bool) -> bool; 2] = [|_| true, |has_if_range| has_if_range];
    for hides_date in hiding {
        assert!(to_file(&dated(true, hides_date).await.url).await.unwrap() == [7; 1000]);
    }
}

#[tokio::test]
async fn a_server_that_leaves_the_date_out_only_after_if_range_is_still_resumed() {
    let api = dated(false, |has_if_range| has_if_range).await;
    assert_eq!(to_file(&api.url).await.unwrap(), pattern(1000));
    assert_eq!(api.headers("range"), ["-", "bytes=400-999", "bytes=400-999"]);
}
