//! Which credentials an endpoint gets.

use std::future::pending;

use reqwest_resilience::{
    Auth, CallOptions, Config, ErrorKind, RequestBuilderExt, ResilienceBuilder, Token,
};

use crate::support::regions::*;
use crate::support::*;

const ORIGIN_OF_A: &str = "http://127.0.0.1:2";
const ORIGIN_OF_B: &str = "http://127.0.0.1:3";

fn token(origin: &str, secret: &'static str) -> Auth {
    Auth::bearer(origin, move |_| async move { Ok(Token::new(secret)) })
}

fn from_file(endpoints: &[&str]) -> Config {
    Config::new().api(regions().endpoints(endpoints))
}

async fn tokens_sent(builder: ResilienceBuilder) -> Vec<String> {
    let api = playing(|_, _| status(502));
    api.client(builder).get(URL).send().await.unwrap();
    api.headers("authorization")
}

#[tokio::test(start_paused = true)]
async fn an_endpoint_gets_its_own_token_or_else_that_of_the_api() {
    let builder = quick().api(regions()).auth(token(ORIGIN, "api")).auth(token(ORIGIN_OF_B, "b"));
    assert_eq!(tokens_sent(builder).await, ["Bearer api", "Bearer b", "Bearer api"]);
}

#[tokio::test(start_paused = true)]
async fn a_file_cannot_send_a_token_or_a_signature_anywhere_new() {
    let signed = quick().signer(ORIGIN, |context| async { Ok(context.into_request()) });
    for builder in [quick().auth(token(ORIGIN, "api")), signed] {
        let error = builder.clone().config(from_file(&[A])).build().unwrap_err().to_string();
        assert!(
            error.contains("apis.shop.endpoints") && error.contains("allow_endpoint"),
            "{error}"
        );

        let resilience = builder.allow_endpoint(ORIGIN, ORIGIN_OF_A).build().unwrap();
        resilience.reload(from_file(&[A])).unwrap();
        resilience.reload(from_file(&[A, B])).unwrap_err();
    }
    let own = quick().auth(token(ORIGIN, "api")).auth(token(ORIGIN_OF_A, "a")).max_attempts(1);
    assert_eq!(tokens_sent(own.config(from_file(&[A]))).await, ["Bearer a"]);
}

#[tokio::test(start_paused = true)]
async fn a_request_with_its_own_credentials_goes_only_where_code_allows() {
    let api = playing(|_, _| ok());
    let client = api.client(quick().allow_endpoint(ORIGIN, ORIGIN_OF_B).config(from_file(&[A, B])));
    client.get(URL).send().await.unwrap();
    client.get(URL).bearer_auth("own").send().await.unwrap();
    client.get(URL).header("cookie", "session=1").send().await.unwrap();
    client.get(URL).header("x-api-key", "own").send().await.unwrap();
    assert_eq!(route(&api), "abbb");

    let client = api.client(quick().config(from_file(&[A, B])));
    let error = client.get(URL).bearer_auth("own").send().await.unwrap_err();
    assert_eq!((ErrorKind::of(&error), api.count()), (ErrorKind::InvalidRequest, 4));
    assert!(error.to_string().contains("allow_endpoint"), "{error}");
}

#[tokio::test(start_paused = true)]
async fn a_401_is_answered_at_the_same_endpoint() {
    let api = Api::script([status(502), status(401), ok()]);
    let client = api.client(quick().api(regions()).auth(token(ORIGIN, "api")));
    assert_eq!(client.get(URL).send().await.unwrap().status(), 200);
    assert_eq!(route(&api), "abb");
}

#[tokio::test(start_paused = true)]
async fn a_region_whose_issuer_is_down_is_passed_over() {
    let failing = Auth::bearer(ORIGIN_OF_A, |_| async { Err("down".into()) });
    for auth in [failing, Auth::bearer(ORIGIN_OF_A, |_| pending())] {
        let builder = quick().api(regions()).auth(auth).auth(token(ORIGIN_OF_B, "b"));
        assert_eq!(tokens_sent(builder.max_attempts(1)).await, ["Bearer b"]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_waits_for_its_token_sooner_than_go_where_it_has_none() {
    let slow = Auth::bearer(ORIGIN_OF_A, |_| async {
        tokio::time::sleep(secs(8)).await;
        Ok(Token::new("a"))
    });
    assert_eq!(tokens_sent(quick().api(regions()).auth(slow).max_attempts(1)).await, ["Bearer a"]);
}

#[tokio::test(start_paused = true)]
async fn the_signer_sees_the_url_that_is_sent() {
    let builder = quick().api(regions()).signer(ORIGIN, |context| async {
        let mut request = context.into_request();
        let url = request.url().as_str().parse()?;
        request.headers_mut().insert("authorization", url);
        Ok(request)
    });
    assert_eq!(tokens_sent(builder).await, [A, B, C]);
}

#[tokio::test(start_paused = true)]
async fn a_requests_own_credential_never_goes_to_an_endpoint_that_has_an_auth() {
    let api = playing(|_, _| status(502));
    let client = api.client(quick().api(regions()).auth(token(ORIGIN_OF_B, "b")));
    let request = client.get(format!("{URL}?pageToken=2")).header("x-api-key", "X");
    request.bearer_auth("own").send().await.unwrap();
    assert_eq!(api.headers("authorization"), ["Bearer own", "Bearer b", "Bearer own"]);
    assert_eq!(api.headers("x-api-key"), ["X", "-", "X"]);
}

#[tokio::test(start_paused = true)]
async fn a_query_with_a_credential_stays_away_from_such_an_endpoint_and_is_never_changed() {
    let api = playing(|_, _| status(502));
    let client = api.client(quick().api(regions()).auth(token(ORIGIN_OF_B, "b")).max_attempts(2));
    let request = || client.delete(format!("{URL}?token=invite&org=7"));
    request().send().await.unwrap();
    assert_eq!(route(&api), "ac");

    let error = request().options(CallOptions::new().endpoint(B)).send().await.unwrap_err();
    assert_eq!((ErrorKind::of(&error), api.count()), (ErrorKind::InvalidRequest, 2));
    assert!(error.to_string().contains("in the query"), "{error}");
}
