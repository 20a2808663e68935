//! What a builder was given stays with its request through `build()`.

use reqwest_middleware::RequestBuilder;
use reqwest_resilience::{Auth, CallOptions, RefreshContext, RequestBuilderExt, Token};

use crate::support::*;

fn acme() -> CallOptions {
    CallOptions::new().partition("acme")
}

fn token_of_partition(api: &Api) -> Auth {
    Auth::bearer(&api.url, |context: RefreshContext| async move {
        Ok(Token::new(context.partition().unwrap_or("own")))
    })
}

#[tokio::test(start_paused = true)]
async fn a_built_request_is_sent_with_its_own_tenants_token() {
    let api = Api::script([ok()]);
    let client = api.client(quick().auth(token_of_partition(&api)));
    for request in [
        client.get(&api.url).options(acme()),
        client.post(&api.url).options(acme()).body("pay"),
        client.post(&api.url).body("pay").options(acme()).options(CallOptions::new()),
        client.post(&api.url).body(stream([pattern(9)])).options(acme()),
        client.post(&api.url).body("pay"),
    ] {
        client.execute(request.build().unwrap()).await.unwrap();
    }
    assert_eq!(api.headers("authorization")[..4], ["Bearer acme"; 4]);
    assert_eq!(api.headers("authorization")[4], "Bearer own");
}

#[tokio::test(start_paused = true)]
async fn options_that_come_after_build_add_to_those_before_it() {
    let api = Api::script([status(502)]);
    let client = api.client(quick().auth(token_of_partition(&api)));
    let built = || client.get(&api.url).options(acme()).build().unwrap();
    let once = || CallOptions::new().max_attempts(1);

    RequestBuilder::from_parts(client.clone(), built()).options(once()).send().await.unwrap();
    let mut defaults = http::Extensions::new();
    defaults.insert(once().partition("default"));
    client.execute_with_extensions(built(), &mut defaults).await.unwrap();
    assert_eq!(api.headers("authorization"), ["Bearer acme"; 2]);
}

#[tokio::test(start_paused = true)]
async fn a_built_request_keeps_its_body_factory() {
    let api = Api::script([status(502), ok()]);
    let client = api.client(quick());
    let request = client.put(&api.url).body_factory(|| async { Ok(reqwest::Body::from("file")) });
    client.execute(request.build().unwrap()).await.unwrap();
    assert_eq!(Vec::from_iter(api.seen().into_iter().map(|seen| seen.body)), ["file"; 2]);
}

#[test]
fn options_change_nothing_else_in_a_builder() {
    let client = plain(quick());
    let request = client.put("http://127.0.0.1:1/a b?c=d#e").header("x", "y").timeout(secs(7));
    let request = request.body("pay").options(acme()).build().unwrap();
    assert_eq!(request.url().as_str(), "http://127.0.0.1:1/a%20b?c=d#e");
    assert_eq!((request.timeout(), request.headers().len()), (Some(&secs(7)), 1));
    assert_eq!(request.body().unwrap().as_bytes().unwrap(), b"pay");

    let error =
        |request: reqwest_middleware::RequestBuilder| full_text(&request.build().unwrap_err());
    assert_eq!(error(client.get("no URL").options(acme())), error(client.get("no URL")));
}
