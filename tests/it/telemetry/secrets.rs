//! No secret in a log line, in `Debug` output or in an error from `send()`.

use reqwest::{Method, Request};
use reqwest_resilience::{
    Auth, CallOptions, CircuitBreaker, HistoryHandle, RateLimit, RequestBuilderExt, Scope, Token,
};

use crate::support::*;

fn secret_url(origin: &str) -> reqwest::Url {
    format!("{}/SECRET?SECRET#SECRET", origin.replace("://", "://SECRET:SECRET@")).parse().unwrap()
}

#[tokio::test]
async fn no_failure_shows_a_secret() {
    let (refusing, _port) = net::refusing();
    let mut origins = vec![refusing, net::never_handshakes().await.https()];
    for step in [
        silence(),
        closed(),
        status(401),
        status(503).body("SECRET"),
        status(302).header("location", "/SECRET"),
    ] {
        origins.push(Api::script([step]).listen().await.url);
    }
    logs::capture();
    let (mut text, mut errors) = (String::new(), 0);
    for (origin, has_token) in origins.iter().flat_map(|origin| [(origin, true), (origin, false)]) {
        let auth = Auth::bearer(origin, |_| async { Err("SECRET".into()) });
        let auth = if has_token { auth.initial_token(Token::new("SECRET")) } else { auth };
        let builder =
            quick().auth(auth).connect_timeout(ms(100)).read_timeout(ms(100)).max_attempts(2);
        let client = ours(
            builder
                .circuit_breaker(CircuitBreaker::default())
                .rate_limit(RateLimit::per_second(1000)),
        );

        // Unlike the builder, this leaves the credentials in the URL.
        let mut request = Request::new(Method::PUT, secret_url(origin));
        request.headers_mut().insert("x-api-key", "SECRET".parse().unwrap());
        request.headers_mut().insert("idempotency-key", "SECRET".parse().unwrap());
        let (handle, mut extensions) = (HistoryHandle::new(), http::Extensions::new());
        extensions.insert(handle.clone());
        if let Err(error) = client.execute_with_extensions(request, &mut extensions).await {
            assert!(error.url().is_none_or(|url| url.as_str() == format!("{origin}/")));
            text += &full_text(&error);
            errors += 1;
        }
        text += &format!("{handle:?} {}", handle.get().unwrap());
    }
    let lines = logs::take();
    assert!(errors == 12 && lines.len() > 14, "{errors} {lines:#?}");
    assert!(!(text.clone() + &lines.concat()).contains("SECRET"), "{text} {lines:#?}");
}

#[tokio::test]
async fn a_url_deep_in_an_error_is_withheld() {
    let ((acceptor, root), api) = (
        net::tls("http/1.1"),
        Api::script([status(302).header("location", "http://127.0.0.1:1/SECRET")]),
    );
    let server = net::serve(move |_, socket| {
        let (handshake, api) = (acceptor.accept(socket), api.clone());
        async { api.serve(handshake.await.unwrap()).await }
    });
    let error = from_client_builder(quick(), |http| http.tls_certs_only([root]).https_only(true))
        .get(server.await.https())
        .send()
        .await
        .unwrap_err();
    assert_eq!(reqwest_resilience::ErrorKind::of(&error), reqwest_resilience::ErrorKind::Redirect);
    assert!(!full_text(&error).contains("SECRET"));
}

#[tokio::test]
async fn the_whole_url_can_be_asked_for() {
    let (origin, _port) = net::refusing();
    let url = format!("{origin}/path?query");
    let error = plain(quick().full_urls_in_errors(true)).get(&url).send().await.unwrap_err();
    assert_eq!(error.url().unwrap().as_str(), url);
}

#[tokio::test(start_paused = true)]
async fn no_debug_output_shows_a_secret() {
    let api = Api::script([status(401)]);
    let auth = Auth::bearer(&api.url, |context| async move {
        assert!(!format!("{context:?}").contains("SECRET"));
        Ok(Token::new("SECRET"))
    });
    let builder = quick().auth(auth.initial_token(Token::new("SECRET"))).classifier(|outcome| {
        assert!(!format!("{outcome:?}").contains("SECRET"));
        None
    });
    let options = CallOptions::new().partition("SECRET").idempotency_key("SECRET");
    let resilience = builder.clone().build().unwrap();
    api.client_with(&resilience)
        .get(api.at("/SECRET"))
        .options(options.clone())
        .send()
        .await
        .unwrap();
    assert_eq!(api.count(), 2);

    let misplaced = quick().propagate_to(secret_url(&api.url)).propagate_to(api.at("/?a@b&SECRET"));
    let text =
        format!("{builder:?} {resilience:?} {:?} {misplaced:?}", Scope::new().options(options));
    assert!(!(text + &full_text(&misplaced.build().unwrap_err())).contains("SECRET"));
}

#[tokio::test(start_paused = true)]
async fn the_errors_of_a_response_quote_no_credential_from_the_query() {
    let url = "http://127.0.0.1:1/leads?q=Ada&api_key=SECRET&session_token=SECRET";
    for answer in [status(404), status(502), ok().length(9).chunk(ms(0), "half").then_cut()] {
        let response = Api::script([answer]).client(quick()).get(url).send().await.unwrap();
        assert_eq!(response.url().query(), Some("q=Ada&api_key=REDACTED&session_token=REDACTED"));
        let error = async { response.error_for_status()?.bytes().await }.await.unwrap_err();
        assert!(!full_text(&error).contains("SECRET"), "{error}");
    }
    for (answer, builder) in [(ok(), quick()), (status(404), quick().full_urls_in_errors(true))] {
        let response = Api::script([answer]).client(builder).get(url).send().await.unwrap();
        assert_eq!(response.url().as_str(), url);
    }
}

#[tokio::test(start_paused = true)]
async fn whatever_a_signer_adds_to_the_query_is_blanked_too() {
    let api = Api::script([status(403)]);
    let signed = quick().signer(&api.url, |context| async {
        let mut request = context.into_request();
        request.url_mut().query_pairs_mut().append_pair("hmac", "SECRET");
        Ok(request)
    });
    let response = api.client(signed).get(api.at("/?q=Ada")).send().await.unwrap();
    assert_eq!(response.url().query(), Some("q=Ada&hmac=REDACTED"));
}

#[tokio::test]
async fn the_password_of_a_proxy_is_in_no_error() {
    let (url, _port) = net::refusing();
    let proxy = reqwest::Proxy::all(url.replace("//", "//user:SECRET@")).unwrap();
    let client = from_client_builder(quick(), |http| http.proxy(proxy));
    let error = client.get("http://127.0.0.1:1").send().await.unwrap_err();
    assert!(full_text(&error).contains("proxy"), "{error:?}");
    assert!(!full_text(&error).contains("SECRET"), "{error:?}");
}
