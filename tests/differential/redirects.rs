//! On the user's client a redirect goes as it did. On ours, only the listed ones differ.

use reqwest::redirect::Policy;

use crate::exception::Exception::{self, *};
use crate::harness::compare;
use crate::program::*;
use crate::server::Wire::*;
use crate::server::*;

const CODES: [u16; 5] = [301, 302, 303, 307, 308];
const AWAY: &str = "{away}/new";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Sent {
    Nothing,
    Bytes,
    Stream,
}

fn on_our_client(code: u16, method: &str, sent: Sent, to: &str) -> Option<Exception> {
    let is_write = !matches!(method, "GET" | "HEAD" | "PROPFIND");
    Some(match (code, sent) {
        (303, _) if is_write => SeeOther,
        (303, Sent::Bytes | Sent::Stream) => RefusedRedirect("would lose its body"),
        (301 | 302, _) if is_write => RefusedRedirect("may have acted already"),
        _ if is_write && to == AWAY => RefusedRedirect("a write stays within its origin"),
        (_, Sent::Stream) if to == AWAY => RefusedRedirect("cannot be sent on to another origin"),
        (_, Sent::Stream) => FollowedWithStream,
        _ => return None,
    })
}

fn every_redirect(method: &'static str, bodies: &[Sent]) {
    let mut rows = Vec::new();
    for (code, to) in CODES.into_iter().flat_map(|code| [(code, "/new"), (code, AWAY)]) {
        for &sent in bodies {
            let name = format!("{code} to {to} with {sent:?}");
            let row = program(name, method, [redirect(code, to), ok()]).request(move |request| {
                let request = request.bearer_auth("t").header("cookie", "a=b").header("x-a", "b");
                match sent {
                    Sent::Nothing => request,
                    Sent::Bytes => request.json("pay"),
                    Sent::Stream => request.body(chunks(2, 5, NOW)),
                }
            });
            let row = row.except_on_ours(on_our_client(code, method, sent, to));
            rows.extend(row.over_each(&[Http1, Http2]));
        }
    }
    compare(rows);
}

#[test]
fn every_redirect_of_a_read() {
    every_redirect("GET", &[Sent::Nothing, Sent::Bytes]);
    every_redirect("HEAD", &[Sent::Nothing]);
    every_redirect("PROPFIND", &[Sent::Nothing, Sent::Bytes, Sent::Stream]);
}

#[test]
fn every_redirect_of_a_write() {
    every_redirect("POST", &[Sent::Nothing, Sent::Bytes, Sent::Stream]);
    every_redirect("PUT", &[Sent::Bytes, Sent::Stream]);
    every_redirect("PATCH", &[Sent::Bytes]);
    every_redirect("DELETE", &[Sent::Nothing]);
}

#[test]
fn odd_locations() {
    let followed = ["", "?page=2", "../a b", "/ü", "/new#part", "{home}/new"];
    // reqwest cannot make a request from these, so the redirect is the response.
    let returned = ["http://", "http://[", "com.example.app:/done?code=7", "file:///a"];
    compare(
        followed.iter().chain(&returned).flat_map(|to| {
            [get(to, [redirect(302, to), ok()]), post(to, [redirect(307, to), ok()])]
        }),
    );
    compare([
        get("another scheme", [redirect(302, "app://done/7")]).fails(),
        get("300", [redirect(300, "/new")]),
        post("201", [redirect(201, "/new")]),
        post("304", [redirect(304, "/new")]),
        get("a body", [redirect(302, "/new").body("Redirecting"), ok()]),
        get("a fragment", [redirect(302, "/new"), ok()]).url("{home}/a#part"),
        get("credentials", [redirect(302, "/b"), redirect(302, AWAY), ok()])
            .url("http://a:b@{address}"),
    ]);
}

#[test]
fn chains_and_loops() {
    let chain = |code, hops| vec![redirect(code, "/next"); hops].into_iter().chain([ok()]);
    let there_and_back = [AWAY, "/next", "{home}/back"].map(|to| redirect(302, to));
    let long = |row: Program| row.request(|request| request.body(chunks(2, 1 << 20, NOW)));
    compare([
        get("10 hops", chain(302, 10)),
        get("11 hops", chain(302, 11)).fails(),
        post("10 hops", chain(307, 10)),
        post("11 hops", chain(307, 11)).fails(),
        get("there and back", there_and_back.into_iter().chain([ok()]))
            .header("authorization", "t"),
        get("to a 404", [redirect(301, AWAY), status(404)]),
        get("to a 500", [redirect(301, AWAY), status(500), redirect(301, AWAY), ok()])
            .except(Attempts(2)),
        post("to a 503", [redirect(307, "/new"), status(503)]),
        long(post("a long stream", chain(307, 1)))
            .except_on_ours(RefusedRedirect("`replay_limit`")),
    ]);
}

#[test]
fn a_key_in_a_header_stays_within_its_origin() {
    let to = |target| get(target, [redirect(302, target), ok()]);
    compare([
        to("/new").header("x-api-key", "k"),
        to(AWAY).header("x-api-key", "k").except_on_ours(RefusedRedirect("a credential would go")),
        to(AWAY).header("x-page-token", "2").url("{home}/?api_key=k"),
    ]);
}

#[test]
fn the_users_own_policy_decides_on_either_client() {
    let policies: [(_, fn() -> Policy, _); 5] = [
        ("default", Policy::default, false),
        ("none", Policy::none, false),
        ("stop", || Policy::custom(|hop| hop.stop()), false),
        ("limited", || Policy::limited(0), true),
        ("error", || Policy::custom(|hop| hop.error("no")), true),
    ];
    for (name, policy, fails) in policies {
        compare(CODES.into_iter().flat_map(|code| {
            let (name, script) = (format!("{name} {code}"), [redirect(code, AWAY), ok()]);
            let rows = [get(&name, script.clone()).header("x-api-key", "k"), post(name, script)];
            rows.map(|row| Program { fails, ..row.client(move |it, _| it.redirect(policy())) })
        }));
    }
    let referring = get("referer", [redirect(302, AWAY), ok()]);
    compare([referring.client(|builder, _| builder.referer(true))]);
}
