//! What the user sets on the reqwest client works as it did.

use std::net::SocketAddr;

use http::HeaderMap;
use reqwest::{ClientBuilder, Proxy};
use tower::limit::ConcurrencyLimitLayer;

use crate::exception::Exception::*;
use crate::harness::compare;
use crate::program::*;
use crate::responses::gzip;
use crate::server::Wire::*;
use crate::server::*;

type Setting = fn(ClientBuilder, &Site) -> ClientBuilder;

fn read_and_write(name: &str, setting: Setting) -> [Program; 2] {
    [get(name, [ok()]), post(name, [ok()])].map(|row| row.client(setting).twice())
}

#[test]
fn settings() {
    let settings: [(_, Setting); 7] = [
        ("none", |builder, _| builder),
        ("default headers", |builder, _| {
            let token = [("authorization".parse().unwrap(), 7.into())];
            builder.user_agent("shop/1.4").default_headers(HeaderMap::from_iter(token))
        }),
        ("no pool", |builder, _| builder.pool_max_idle_per_host(0)),
        ("TLS info", |builder, _| builder.tls_info(true)),
        ("local address", |builder, _| builder.local_address(Some([127, 0, 0, 1].into()))),
        ("connector layer", |builder, _| builder.connector_layer(ConcurrencyLimitLayer::new(1))),
        ("timeouts", |it, _| it.timeout(secs(9)).read_timeout(secs(8)).connect_timeout(secs(7))),
    ];
    let rows = settings.into_iter().flat_map(|(name, setting)| read_and_write(name, setting));
    compare(rows.flat_map(|row| row.over_each(&[Http1, Http2, Http1Tls, Http2Tls])));

    let zipped = ok().json().header("content-encoding", "gzip").body(gzip(b"{}"));
    let named: Setting = |builder, site| {
        builder.resolve("localhost", site.home["http://".len()..].parse::<SocketAddr>().unwrap())
    };
    compare([
        get("no gzip", [zipped]).client(|builder, _| builder.no_gzip()),
        get("title case", [raw("HTTP/1.1 204 No Content\n\n")])
            .over(Raw)
            .client(|builder, _| builder.http1_title_case_headers()),
        get("a name", [ok()]).url("http://localhost/").client(named),
        get("HTTPS only", [ok()]).client(|builder, _| builder.https_only(true)).fails(),
    ]);
}

#[test]
fn a_retry_policy_of_reqwests_own() {
    let on_409: Setting = |builder, _| {
        builder.retry(reqwest::retry::for_host("127.0.0.1").classify_fn(|it| match it.status() {
            Some(http::StatusCode::CONFLICT) => it.retryable(),
            _ => it.success(),
        }))
    };
    let script = [status(409), ok()];
    let rows = [get("409", script.clone()).except_on_own(WrappedEmptyBody), post("409", script)];
    compare(rows.map(|row| row.client(on_409)));
}

#[test]
fn cookies() {
    let set = |answer: Answer| answer.header("set-cookie", "session=7");
    let rows = [
        get("kept", [set(ok()), ok()]).twice(),
        get("replaced", [set(ok()), ok()]).header("cookie", "mine=1").twice(),
        get("on a redirect", [set(redirect(302, "/new")), ok()]),
        post("on a redirect", [set(redirect(307, "/new")), ok()]),
        post("on a 303", [set(redirect(303, "/new")), ok()]).twice().except_on_ours(SeeOther),
        post("on a redirect of a stream", [set(redirect(307, "/new")), ok()])
            .request(|request| request.body(chunks(2, 5, NOW)))
            .except_on_ours(FollowedWithStream),
        get("on a retried answer", [set(status(500)), ok()]).except(Attempts(2)),
    ];
    compare(rows.map(|row| row.client(|builder, _| builder.cookie_store(true))));
}

fn through(scheme: &str, builder: ClientBuilder, site: &Site) -> ClientBuilder {
    let proxy =
        Proxy::all(format!("{scheme}://{}", site.away.split_once("//").unwrap().1)).unwrap();
    builder.proxy(if scheme == "http" { proxy.basic_auth("ada", "pass") } else { proxy })
}

#[test]
fn proxies() {
    let http: Setting = |builder, site| through("http", builder, site);
    let socks: Setting = |builder, site| through("socks5", builder, site);
    compare(read_and_write("forward", http));
    compare([
        get("407", [status(407)]).client(http),
        get("redirect", [redirect(302, "/new"), ok()]).client(http),
    ]);
    let tunnels = read_and_write("CONNECT", http).map(|row| row.prelude(Prelude::Tunnel(200)));
    compare(tunnels.into_iter().flat_map(|row| row.over_each(&[Http1Tls, Http2Tls])));
    let rows = read_and_write("SOCKS", socks).map(|row| row.prelude(Prelude::Socks));
    compare(rows.into_iter().flat_map(|row| row.over_each(&[Http1, Http2Tls])));

    let refused =
        |code| get(code, [ok()]).client(http).over(Http1Tls).prelude(Prelude::Tunnel(code));
    compare([refused(407).fails(), refused(502).fails().except(Attempts(3))]);
}
