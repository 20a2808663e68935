//! Every kind of response reaches the program as reqwest gives it.

use std::io::Write;

use futures_util::future::LocalBoxFuture;
use futures_util::{FutureExt, stream};
use reqwest::Body;
use reqwest_middleware::{RequestBuilder, Result};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};

use crate::exception::Exception::*;
use crate::harness::compare;
use crate::outcome::Reading;
use crate::program::*;
use crate::server::Wire::*;
use crate::server::*;

pub fn gzip(data: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(data).unwrap();
    encoder.finish().unwrap()
}

fn read_both_ways(program: Program) -> [Program; 2] {
    [program.clone().twice(), program.twice().reading(Reading::Frames)]
}

#[test]
fn every_body() {
    let zipped = |answer: Answer| answer.header("content-encoding", "gzip");
    // The middleware reads JSON ahead, and leaves other types of unknown length alone.
    for media_type in ["application/json", "text/event-stream", "text/plain"] {
        let head = |code| status(code).header("content-type", media_type);
        // Over HTTP/2, the head then leaves the stream open, and an empty frame ends it.
        let open = |code| head(code).header("content-length", 9).chunk(NOW, "");
        let rows = [
            get("empty", [head(200)]),
            get("small", [head(200).body("{}").header("x-a", 1).header("x-a", "ü")]),
            get("as long as is read ahead", [head(200).body(pattern(256 << 10))]),
            get("large", [head(200).body(pattern(1 << 20))]),
            get("large chunks", [head(200).chunk(NOW, pattern(300_000)).chunk(NOW, "x")]),
            get("a value a chunk", [head(200).chunk(NOW, "[1]").chunk(ms(20), "[2, 3]")]),
            get("a pause", [head(200).chunk(NOW, "1").chunk(NOW, "22").chunk(ms(700), "333")]),
            get("trailers", [head(200).chunk(NOW, "{}").trailers(checksum())])
                .header("te", "trailers"),
            get("only trailers", [head(200).chunk(NOW, "").trailers(checksum())])
                .header("te", "trailers"),
            get("gzip", [zipped(head(200)).body(gzip(b"[1, 2]"))]),
            get("large gzip", [zipped(head(200)).body(gzip(&pattern(300_000)))]),
            get("204", [head(204)]),
            get("304", [head(304)]),
            get("304 of gzip", [zipped(head(304))]),
            get("404", [head(404).body("{}")]),
            post("201", [head(201).chunk(NOW, "{").chunk(NOW, "}")]),
            program("a length", "HEAD", [head(200).header("content-length", 9)]),
            program("an open stream", "HEAD", [open(200)]),
            program("gzip", "HEAD", [zipped(head(200)).header("content-length", 9)]),
        ];
        let rows = rows.map(|row| Program { name: format!("{} {media_type}", row.name), ..row });
        compare(
            rows.into_iter().flat_map(read_both_ways).flat_map(|it| it.over_each(&[Http1, Http2])),
        );
    }
}

#[test]
fn what_only_http_1_can_say() {
    let ok = "HTTP/1.1 200 OK\ncontent-length: 2\n\n{}";
    let rows = [
        get("100", [raw(&format!("HTTP/1.1 100 Continue\n\n{ok}"))]),
        get("103", [raw(&format!("HTTP/1.1 103 Early Hints\nlink: </a>\n\n{ok}"))]),
        get("reason", [raw("HTTP/1.1 299 Fine By Me\ncontent-length: 0\n\n")]),
        get("304 with a length", [raw("HTTP/1.1 304 Not Modified\ncontent-length: 9\n\n")]),
        get("204 with a length", [raw("HTTP/1.1 204 No Content\ncontent-length: 9\n\n")]),
        get("until close", [raw("HTTP/1.1 200 OK\n\nall").cut()]),
        get(
            "JSON until close",
            [raw("HTTP/1.0 200 OK\ncontent-type: application/json\n\n{}").cut()],
        ),
        get("closed when idle", [raw(ok).cut()]),
        get("HTTP/1.0", [raw("HTTP/1.0 200 OK\ncontent-length: 2\n\n{}").cut()]),
    ];
    compare(rows.into_iter().flat_map(read_both_ways).map(|row| row.over(Raw)));
}

#[test]
fn every_status() {
    let codes = (200..=208).chain(300..=308).chain(400..=431).chain(500..=511);
    compare(codes.chain([451, 499, 520, 529, 599, 999]).flat_map(|code| {
        let attempts = match code {
            408 | 429 | 500 | 502..=504 | 509 | 520.. => 2,
            _ => 1,
        };
        let read = get(code, [status(code), ok()]).except(Attempts(attempts));
        [read, post(code, [status(code), ok()])]
    }));
}

#[test]
fn a_credential_in_the_url_is_blanked_only_beside_an_error_status() {
    let url = "{home}/a?q=1&api_key=SECRET";
    compare([
        get("200", [ok()]).url(url),
        get("404", [status(404)]).url(url).except(Blanked("SECRET")),
    ]);
}

#[test]
fn upgrades() {
    let talk = |request: RequestBuilder| {
        async {
            let mut socket = request.send().await?.upgrade().await?;
            // The connection is the program's now, so no timeout applies.
            sleep(secs(35)).await;
            socket.write_u8(7).await.unwrap();
            Ok(socket.read_u8().await.unwrap().to_string())
        }
        .boxed_local()
    };
    let switch = status(101).header("connection", "upgrade").header("upgrade", "echo");
    let row = get("101", [switch]).header("connection", "upgrade").header("upgrade", "echo");
    compare(row.by(talk).over_each(&[Http1, Http1Tls]));
}

/// Sends each chunk only when the server has answered the one before.
fn converse(request: RequestBuilder) -> LocalBoxFuture<'static, Result<String>> {
    let (say, mut said) = mpsc::unbounded_channel::<std::io::Result<&str>>();
    let request = request.body(Body::wrap_stream(stream::poll_fn(move |cx| said.poll_recv(cx))));
    Box::pin(async move {
        say.send(Ok("a")).unwrap();
        let Ok(response) = timeout(secs(5), request.send()).await else {
            return Ok("no head within 5 s".to_owned());
        };
        let mut response = response?;
        let first = response.chunk().await?;
        say.send(Ok("b")).unwrap();
        drop(say);
        Ok(format!("{first:?} {:?}", response.text().await?))
    })
}

#[test]
fn full_duplex() {
    // The middleware reads ahead only if it could ask again, as for a query or with a key.
    for (method, header) in [("POST", "x-a"), ("POST", "idempotency-key"), ("QUERY", "x-a")] {
        let echo = status(200).echo();
        let rows = [
            program("a stream", method, [echo.clone()]),
            program("JSON", method, [echo.clone().json()]),
            program("a length", method, [echo.header("content-length", 2)]),
        ];
        compare(
            rows.into_iter()
                .flat_map(|row| row.header(header, "7").by(converse).over_each(&[Http1, Http2])),
        );
    }
}

#[test]
fn a_caller_that_reads_late_or_never() {
    let late = |request: RequestBuilder| {
        async {
            let response = request.send().await?;
            sleep(secs(35)).await;
            Ok(response.bytes().await?.len().to_string())
        }
        .boxed_local()
    };
    let paused = status(200).json().chunk(NOW, "[").chunk(secs(1), "]");
    compare([
        get("late", [ok()]).by(late),
        get("late, after a pause", [paused.clone()]).by(late),
        get("later than the client's read timeout", [paused.clone()])
            .client(|builder, _| builder.read_timeout(secs(5)))
            .by(late),
        get("late and large", [ok().body(pattern(1 << 20))]).by(late).over(Http2),
        get("never", [ok()]).reading(Reading::Nothing),
        get("never, with a pause", [paused]).reading(Reading::Nothing),
    ]);
}
