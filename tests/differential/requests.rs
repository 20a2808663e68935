//! Every kind of request reaches the server as reqwest sends it, on a retry too.

use futures_util::stream;
use http::Version;
use http_body::Frame;
use http_body_util::{Full, StreamBody};
use reqwest::Body;
use reqwest::multipart::{Form, Part};
use reqwest_middleware::RequestBuilder;

use crate::exception::Exception::*;
use crate::harness::compare;
use crate::program::*;
use crate::server::Wire::*;
use crate::server::*;

type WithBody = fn(RequestBuilder) -> RequestBuilder;

/// Those that can be sent again.
const BODIES: [(&str, WithBody); 14] = [
    ("none", |request| request),
    ("empty", |request| request.body("")),
    ("bytes", |request| request.body("pay")),
    ("form", |request| request.form(&[("a", "b c")])),
    ("JSON", |request| request.json(&[1, 2])),
    ("large", |request| request.body(pattern(3 << 20))),
    ("stream", |request| request.body(chunks(3, 5, NOW))),
    ("empty stream", |request| request.body(chunks(0, 0, NOW))),
    ("empty chunks", |request| request.body(chunks(2, 0, NOW))),
    ("stated length", |request| request.header("content-length", 15).body(chunks(3, 5, NOW))),
    ("known length", |request| request.body(Body::wrap(Full::new(pattern(300_000))))),
    ("file", |request| request.body(file())),
    ("multipart", |request| {
        request.multipart(Form::new().text("a", "b").part("c", Part::stream(chunks(2, 5, NOW))))
    }),
    ("trailers", |request| {
        let frames = [Frame::data(pattern(5)), Frame::trailers(checksum())];
        let body = StreamBody::new(stream::iter(frames.map(std::io::Result::Ok)));
        request.header("trailer", "x-sum").body(Body::wrap(body))
    }),
];

fn file() -> tokio::fs::File {
    std::fs::File::open(concat!(env!("CARGO_MANIFEST_DIR"), "/Cargo.toml")).unwrap().into()
}

#[test]
fn every_body_with_every_method() {
    for method in ["GET", "POST", "PUT", "DELETE"] {
        compare(BODIES.into_iter().flat_map(|(name, body)| {
            program(name, method, [ok()]).request(body).twice().over_each(&[Http1, Http2])
        }));
    }
}

#[test]
fn every_body_on_a_retry() {
    compare(BODIES.into_iter().flat_map(|(name, body)| {
        let put = program(name, "PUT", [status(500), ok()]).request(body);
        put.except(Attempts(2)).over_each(&[Http1, Http2])
    }));
}

#[test]
fn a_stream_too_long_to_keep() {
    let long =
        |script| program("long", "PUT", script).request(|it| it.body(chunks(3, 1 << 20, NOW)));
    let wires = [Http1, Http2, Http1Tls, Http2Tls];
    compare([long([ok()]), long([status(503)])].into_iter().flat_map(|it| it.over_each(&wires)));
}

#[test]
fn methods_urls_and_headers() {
    let methods = ["HEAD", "OPTIONS", "TRACE", "PATCH", "PROPFIND", "QUERY", "purge"];
    let rows = [
        get("URL credentials", [ok()]).url("http://ada:p%40ss@{address}/"),
        get("fragment", [ok()]).url("{home}/a#part"),
        get("odd target", [ok()]).url("{home}//a/%2e%2E%2F/ü?x=%zz&&y=a+b&api_key=X"),
        get("bearer", [ok()]).request(|request| request.bearer_auth("t")),
        get("repeated", [ok()]).header("x-b", "1").header("x-a", "ü").header("x-b", ""),
        get("host", [ok()]).header("host", "other.test"),
        get("range", [status(206).body("b")]).header("range", "bytes=1-1"),
        get("stated empty", [ok()]).header("content-length", "0"),
        post("key", [ok()]).header("idempotency-key", "\"7\""),
        post("empty key", [ok()]).header("idempotency-key", ""),
        get("key on a read", [ok()]).header("idempotency-key", "7"),
        post("expect", [ok()]).header("expect", "100-continue"),
    ];
    let rows = methods.map(|method| program("method", method, [ok()])).into_iter().chain(rows);
    compare(rows.flat_map(|row| row.over_each(&[Http1, Http2])));

    let old = |request: RequestBuilder| request.version(Version::HTTP_10);
    compare([
        get("HTTP/1.0", [ok()]).request(old).twice(),
        post("HTTP/1.0", [ok()]).request(old).twice(),
        get("close", [ok()]).header("connection", "close").twice(),
        post("chunked", [ok()]).header("transfer-encoding", "chunked"),
        program("chunked", "POST", [ok()]).header("transfer-encoding", "chunked"),
    ]);
}
