//! A failure has the same predicates, and only a safe request is sent again.

use std::io;

use futures_util::{StreamExt, stream};
use h2::Reason;
use reqwest::Body;
use reqwest_middleware::RequestBuilder;

use crate::exception::Exception::*;
use crate::harness::compare;
use crate::net;
use crate::outcome::Reading;
use crate::program::*;
use crate::responses::gzip;
use crate::server::Wire::*;
use crate::server::*;

#[test]
fn a_request_that_cannot_be_sent() {
    let breaking = |request: RequestBuilder| {
        let chunks = stream::iter([Ok("a"), Err(io::Error::other("the disk failed"))]);
        request.body(Body::wrap_stream(chunks.then(|chunk| async {
            tokio::time::sleep(ms(200)).await;
            chunk
        })))
    };
    let rows = [
        get("bad URL", [ok()]).url("first"),
        get("bad scheme", [ok()]).url("ftp://{address}/a"),
        get("bad header", [ok()]).header("x a", "b"),
        get("bad version", [ok()]).request(|request| request.version(http::Version::HTTP_2)),
        get("untrusted", [ok()]).over(Http1Tls).url("https://localhost/").client(
            |builder, site| {
                builder.resolve("localhost", site.home["https://".len()..].parse().unwrap())
            },
        ),
        program("failing source", "PUT", [ok()]).request(breaking),
        program("failing source", "PUT", [ok()]).request(breaking).over(Http2),
    ];
    compare(rows.map(Program::fails));
}

#[test]
fn a_refused_connection() {
    let (url, _port) = net::refusing();
    compare([get("read", [ok()]), post("write", [ok()])].map(|row| row.url(&url).fails()));
}

#[test]
fn no_answer() {
    let (lost, refused) = (reset(Reason::INTERNAL_ERROR), reset(Reason::REFUSED_STREAM));
    let rows = [
        get("always", [lost.clone()]).fails().except(Attempts(3)),
        get("once", [lost.clone(), ok()]).except(Attempts(2)),
        post("once", [lost.clone(), ok()]).fails(),
        post("with a key", [lost, ok()]).header("idempotency-key", "7").except(Attempts(2)),
    ];
    compare(rows.into_iter().flat_map(|row| row.over_each(&[Http1, Http2])));
    compare([
        get("refused stream", [refused.clone(), refused.clone(), ok()]).over(Http2),
        post("refused stream", [refused.clone(), ok()]).over(Http2).except_on_ours(NotResent),
        program("refused stream, no body", "POST", [refused, ok()]).over(Http2).except(NotResent),
        get("not HTTP", [raw("SSH-2.0\n\n").cut()]).over(Raw).except(Attempts(2)).fails(),
    ]);
}

#[test]
fn a_status_that_lasts() {
    compare([
        get("500", [status(500).body("a")]).except(Attempts(2)),
        get("503", [status(503).body("a")]).except(Attempts(3)),
        get("a long wait", [status(429).header("retry-after", 3600).body("a")]),
        post("a long page", [status(503).body(pattern(100_000))]),
        post("a slow page", [status(503).chunk(NOW, "a").chunk(secs(1), "b")]),
    ]);
}

#[test]
fn a_broken_body() {
    let cut = |length| status(200).header("content-length", length).chunk(NOW, "a").cut();
    let zipped = status(200).json().header("content-encoding", "gzip");
    let half = zipped.clone().chunk(NOW, gzip(b"[1, 2, 3]")[..15].to_vec()).cut();
    let rows = [
        get("small", [cut(9), ok()]).except(Attempts(2)),
        get("small, always", [cut(9)]).fails().except(Attempts(3)),
        get("large", [cut(1 << 20)]).fails(),
        get("a stream", [status(200).chunk(NOW, "a").cut()]).fails(),
        post("a write's", [cut(9)]).fails(),
        get("gzip", [half, zipped.clone().body(gzip(b"[]"))]).except(Attempts(2)),
        get("not gzip", [zipped.body("not gzip at all")]).fails(),
    ];
    let rows = rows.into_iter().flat_map(|row| [row.clone(), row.reading(Reading::Frames)]);
    compare(rows.flat_map(|row| row.over_each(&[Http1, Http2])));
}

#[test]
fn the_users_own_timeouts() {
    let late = || [ok().after(secs(5))];
    let stalled = || [status(200).chunk(NOW, "a").chunk(secs(5), "b")];
    let of_request = |row: Program| row.request(|request| request.timeout(secs(2)));
    let total = |row: Program| row.client(|builder, _| builder.timeout(secs(2)));
    let read = |row: Program| row.client(|builder, _| builder.read_timeout(secs(2)));
    let rows = [
        of_request(get("the request's", late())).except(ExplainedTimeout),
        of_request(post("the request's", late())).except(ExplainedTimeout),
        of_request(get("the request's, in the body", stalled())),
        total(get("the client's", late())).except(Attempts(3)),
        total(post("the client's", late())),
        total(get("the client's, in the body", stalled())),
        read(post("a silence", late())),
        read(get("a silence in the body", stalled())),
        post("connect", [ok()])
            .over(Http1Tls)
            .prelude(Prelude::Wait(secs(60)))
            .client(|builder, _| builder.connect_timeout(secs(1)))
            .except_on_ours(Attempts(3)),
    ];
    compare(rows.map(Program::fails));
}

#[test]
fn a_slow_server() {
    let trickle = |answer| (0..5).fold(answer, |it: Answer, _| it.chunk(secs(8), "a"));
    compare([
        get("within the read timeout", [ok().after(secs(8))]),
        post("beyond it", [ok().after(secs(12))]).except(Timeout(1, "`read_timeout`")),
        get("a longer timeout", [ok().after(secs(40))]).request(|it| it.timeout(secs(60))),
        get("a trickle", [trickle(status(200))]),
        get("a trickle with a length", [trickle(status(200).header("content-length", 5))]),
    ]);
}
