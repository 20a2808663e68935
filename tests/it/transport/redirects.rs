//! Redirects hide no write and leak no credential, on either kind of client.

use std::sync::Arc;

use futures_util::future::join_all;
use http::Extensions;
use reqwest::header::HeaderName;
use reqwest::multipart::Form;
use reqwest::redirect::Policy;
use reqwest::{Request, Response};
use reqwest_middleware::{ClientWithMiddleware, Middleware, Next, RequestBuilder};
use reqwest_resilience::{
    Auth, CallOptions, ErrorKind, History, Repeat, RequestBuilderExt, ResilienceBuilder, Token,
};

use crate::support::*;

fn redirect(code: u16, to: &str) -> Step {
    status(code).header("location", to)
}

/// Redirects its root to `to`, and answers 200 elsewhere.
async fn redirecting(code: u16, to: &str) -> Api {
    let answer = redirect(code, to).body("Redirecting");
    Api::from_fn(move |seen| if seen.path == "/" { answer.clone() } else { ok() }).listen().await
}

fn bearer(api: &Api) -> Auth {
    Auth::bearer(&api.url, |_| async { Ok(Token::new("t")) })
}

fn with_token_header(api: &Api) -> ResilienceBuilder {
    quick().auth(bearer(api).header(HeaderName::from_static("x-pass")))
}

fn signing(api: &Api, sign: fn(&mut Request)) -> ResilienceBuilder {
    quick().signer(&api.url, move |context| async move {
        let mut request = context.into_request();
        sign(&mut request);
        Ok(request)
    })
}

fn in_header(request: &mut Request) {
    request.headers_mut().insert("x-proof", 1.into());
}

/// The text of the error with which a redirect was refused.
async fn refusal(request: RequestBuilder) -> String {
    let error = request.send().await.unwrap_err();
    assert_eq!(ErrorKind::of(&error), ErrorKind::Redirect, "{error}");
    assert!(History::of_error(&error).unwrap().may_have_acted(), "{error}");
    error.to_string()
}

async fn status_of(request: RequestBuilder) -> u16 {
    request.send().await.unwrap().status().as_u16()
}

#[tokio::test]
async fn a_write_follows_a_307_or_308_within_its_origin_and_keeps_a_303() {
    for method in ["POST", "PUT", "DELETE"] {
        for (code, expected, requests) in [(307, 200, 2), (308, 200, 2), (303, 303, 1)] {
            let api = redirecting(code, "/new").await;
            let request = ours(quick()).request(method.parse().unwrap(), &api.url).body("pay");
            assert_eq!(status_of(request).await, expected, "{method} {code}");
            assert_eq!(Vec::from_iter(api.seen().iter().map(|it| &it.body)), vec!["pay"; requests]);
        }
    }
}

#[tokio::test]
async fn any_other_redirect_of_a_write_is_an_error_that_names_its_status_and_origin() {
    let other = Api::script([ok()]).listen().await;
    let target = other.at("/login?session=SECRET");
    for method in ["POST", "PUT", "DELETE"] {
        for (code, to) in [(301, "/new"), (302, "/new"), (302, &target), (308, &target)] {
            for body in ["pay".into(), stream([pattern(9)])] {
                let api = redirecting(code, to).await;
                let request = ours(quick()).request(method.parse().unwrap(), &api.url).body(body);
                let origin = if to == target { &other.url } else { &api.url };
                let text = refusal(request).await;
                assert!(text.contains(&format!("{code} redirect to {origin} was not")), "{text}");
                assert_eq!(api.count(), 1);
            }
        }
    }
    assert_eq!(other.count(), 0);
}

#[tokio::test]
async fn a_body_that_can_be_replayed_follows_a_308_within_its_origin() {
    let with_bodies: [fn(RequestBuilder) -> RequestBuilder; 3] = [
        |request| request.multipart(Form::new().text("name", "Ada")),
        |request| request.body(stream([pattern(9), pattern(9)])),
        |request| request.body_factory(|| async { Ok(stream([pattern(9)])) }),
    ];
    for with_body in with_bodies {
        let api = redirecting(308, "/new").await;
        let response = with_body(ours(quick()).post(&api.url)).send().await.unwrap();
        assert_eq!((response.status().as_u16(), response.url().path()), (200, "/new"));
        let [first, second] = &api.seen()[..] else { panic!("{} requests", api.count()) };
        assert!(!first.body.is_empty());
        assert_eq!(first.body, second.body);
        assert_eq!(first.headers.get("content-type"), second.headers.get("content-type"));
    }
}

#[tokio::test]
async fn a_body_that_cannot_be_replayed_or_that_loops_is_an_error() {
    let api = redirecting(308, "/new").await;
    let long = ours(quick().replay_limit(4)).post(&api.url).body(stream([pattern(9)]));
    assert!(refusal(long).await.contains("`replay_limit`"));

    for body in ["pay".into(), stream([pattern(9)])] {
        let api = Api::script([redirect(307, "/again")]).listen().await;
        let error = ours(quick()).post(&api.url).body(body).send().await.unwrap_err();
        assert_eq!((ErrorKind::of(&error), api.count()), (ErrorKind::Redirect, 11));
    }
}

#[tokio::test]
async fn no_proof_counts_after_a_hop() {
    for body in ["pay".into(), stream([pattern(9)])] {
        let api = Api::script([redirect(307, "/"), status(429), ok()]).listen().await;
        let request = ours(quick().repeat(Repeat::IfRejected)).post(&api.url).body(body);
        assert!(history_of(request).await.may_have_acted());
        assert_eq!(api.count(), 2);
    }
}

#[tokio::test]
async fn the_method_and_the_body_decide_what_may_become_a_get() {
    let search = |api: &Api| {
        ours(quick()).post(&api.url).body("query").options(CallOptions::new().read_only())
    };
    assert!(refusal(search(&redirecting(302, "/new").await)).await.contains("become a GET"));
    assert_eq!(status_of(search(&redirecting(303, "/new").await)).await, 303);
    let other = Api::script([ok()]).listen().await;
    assert_eq!(status_of(search(&redirecting(307, &other.url).await)).await, 200);
    assert_eq!(other.seen()[0].body, "query");

    let get = |api: &Api| ours(quick()).get(&api.url).body("query");
    assert!(refusal(get(&redirecting(303, "/new").await)).await.contains("lose its body"));
    assert_eq!(status_of(get(&redirecting(302, "/new").await)).await, 200);
}

#[tokio::test]
async fn a_query_or_a_suspected_name_stops_no_redirect_and_no_referer_is_sent() {
    let other = redirecting(302, "/next").await;
    let api = redirecting(301, &other.url).await;
    let request = ours(quick()).get(api.at("/?api_key=X")).header("x-page-token", "2");
    let request = request.options(CallOptions::new().idempotency_key("order-7"));
    assert_eq!(status_of(request).await, 200);
    assert_eq!(other.headers("referer"), ["-", "-"]);
}

#[tokio::test]
async fn a_well_known_header_keeps_a_read_within_its_origin() {
    let other = Api::script([ok()]).listen().await;
    for (to, is_followed) in [("/here", true), (&other.url, false)] {
        let api = redirecting(302, to).await;
        let result = ours(quick()).get(&api.url).header("x-api-key", "mine").send().await;
        assert_eq!(result.is_ok(), is_followed);
    }
    assert_eq!(other.count(), 0);
}

#[tokio::test]
async fn no_token_or_signature_of_ours_reaches_another_origin() {
    let other = Api::script([ok()]).listen().await;
    let in_body = |request: &mut Request| *request.body_mut() = Some("signed".into());
    for code in [301, 302, 303, 307, 308] {
        let api = redirecting(code, &other.url).await;
        for builder in [with_token_header(&api), signing(&api, in_header), signing(&api, in_body)] {
            let [own, ours] = both(builder);
            for request in [own.get(&api.url), own.post(&api.url).body("pay")] {
                let text = refusal(request).await;
                assert!(text.contains("`Resilience::client_builder`"), "{code}: {text}");
            }
            refusal(ours.get(&api.url)).await;
        }
    }
    assert_eq!(other.connections(), 0);
}

#[tokio::test]
async fn a_signed_url_does_not_leave_as_the_referer() {
    let other = Api::script([ok()]).listen().await;
    let api = redirecting(302, &other.url).await;
    let [own, ours] = both(signing(&api, |request| request.url_mut().set_query(Some("proof=1"))));
    refusal(own.get(&api.url)).await;
    assert_eq!(status_of(ours.get(&api.url)).await, 200);
    assert_eq!(other.headers("referer"), ["-"]);
}

#[tokio::test]
async fn a_credential_that_reqwest_strips_stops_no_redirect() {
    let other = Api::script([ok()]).listen().await;
    let api = redirecting(302, &other.url).await;
    let signed =
        signing(&api, |request| drop(request.headers_mut().insert("authorization", 1.into())));
    for client in both(quick().auth(bearer(&api))).into_iter().chain(both(signed)) {
        assert_eq!(status_of(client.get(&api.url)).await, 200);
    }
    assert_eq!(other.headers("authorization"), ["-"; 4]);
}

#[tokio::test]
async fn a_read_with_our_credential_still_follows_a_redirect_within_its_origin() {
    let api = redirecting(301, "/new").await;
    for client in both(with_token_header(&api)) {
        assert_eq!(status_of(client.get(&api.url)).await, 200);
        assert_eq!(api.seen().last().unwrap().header("x-pass"), Some("t"));
    }
}

#[tokio::test]
async fn a_policy_of_the_user_decides_but_cannot_leak_our_credential() {
    let other = Api::script([ok()]).listen().await;
    let api = redirecting(302, &other.url).await;
    let with = |policy| from_client_builder(with_token_header(&api), |http| http.redirect(policy));
    assert_eq!(status_of(with(Policy::none()).get(&api.url)).await, 302);
    refusal(with(Policy::limited(3)).get(&api.url)).await;
    assert_eq!(other.count(), 0);
}

#[tokio::test]
async fn each_client_of_one_middleware_is_treated_as_what_it_is() {
    let other = Api::script([ok()]).listen().await;
    let api = redirecting(307, &other.url).await;
    let resilience = with_token_header(&api).build().unwrap();
    let [ours, own] =
        [true, false].map(|it| stack(it, &resilience).with(resilience.clone()).build());
    for _fresh_then_pooled in 0..2 {
        assert!(refusal(own.get(&api.url)).await.contains("client_builder"));
        assert!(refusal(ours.get(&api.url)).await.contains("policy of your own"));
    }
    assert_eq!(other.count(), 0);
}

/// tokio wakes a task by reference when its budget is used up, as reqwest does at a redirect.
#[tokio::test(flavor = "multi_thread")]
async fn a_busy_task_is_not_taken_for_a_redirect() {
    let api = Api::script([ok()]).listen().await;
    let client = plain(with_token_header(&api));
    for _ in 0..3 {
        let calls = (0..25).map(|_| async {
            for _ in 0..20 {
                tokio::task::consume_budget().await;
            }
            status_of(client.post(&api.url).body("pay")).await
        });
        assert_eq!(join_all(calls).await, [200; 25]);
    }
}

/// Sends each request from a task of its own, which hides its redirects.
struct Spawning(reqwest::Client);

#[async_trait::async_trait]
impl Middleware for Spawning {
    async fn handle(
        &self,
        request: Request,
        _: &mut Extensions,
        _: Next<'_>,
    ) -> reqwest_middleware::Result<Response> {
        Ok(tokio::spawn(self.0.execute(request)).await.unwrap()?)
    }
}

fn spawning(is_ours: bool, builder: ResilienceBuilder) -> ClientWithMiddleware {
    let resilience = builder.build().unwrap();
    let http = stack(is_ours, &resilience).build().as_ref().clone();
    stack(is_ours, &resilience).with(resilience).with_arc(Arc::new(Spawning(http))).build()
}

#[tokio::test]
async fn a_hidden_redirect_to_a_dead_host_does_not_resend_the_write() {
    let (nowhere, _port) = net::refusing();
    for is_ours in [false, true] {
        for body in ["".into(), "pay".into(), stream([pattern(9)])] {
            let api = redirecting(303, &nowhere).await;
            let client = spawning(is_ours, quick().repeat(Repeat::IfRejected));
            let history = history_of(client.post(&api.url).body(body)).await;
            assert!(history.may_have_acted(), "ours: {is_ours}, {history:?}");
            assert_eq!(api.count(), 1);
        }
    }
}

#[tokio::test]
async fn our_policy_guards_a_token_behind_a_middleware_that_spawns() {
    let other = Api::script([ok()]).listen().await;
    let api = redirecting(302, &other.url).await;
    refusal(spawning(true, with_token_header(&api)).get(&api.url)).await;
    assert_eq!(other.count(), 0);
}
