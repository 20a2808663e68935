//! A request is sent again only when that is safe.

use reqwest::Method;
use reqwest::header::HeaderName;
use reqwest_resilience::{
    Auth, CallOptions, CircuitBreaker, HistoryHandle, Repeat, RequestBuilderExt, StopReason, Token,
};
use uuid::Uuid;

use crate::support::*;

const KEY: &str = "idempotency-key";

#[tokio::test]
async fn a_post_without_a_key_is_sent_once_and_may_have_been_applied() {
    for step in [status(502), silence(), closed()] {
        for client in both(quick().read_timeout(ms(300))) {
            let (api, handle) = (Api::script([step.clone()]).listen().await, HistoryHandle::new());
            let _ = client.post(&api.url).body("pay").with_extension(handle.clone()).send().await;
            let history = handle.get().unwrap();
            assert_eq!((api.count(), history.stop_reason()), (1, StopReason::UnsafeToResend));
            assert!(history.may_have_acted());
        }
    }
}

#[tokio::test(start_paused = true)]
async fn repeat_decides_by_method_and_by_what_is_known() {
    let idempotent = ["GET", "HEAD", "OPTIONS", "TRACE", "PUT", "DELETE", "QUERY"];
    // The attempts after a rejection, and after an unknown outcome.
    for (repeat, of_idempotent, of_others) in [
        (Repeat::Never, [1, 1], [1, 1]),
        (Repeat::IfIdempotent, [3, 3], [1, 1]),
        (Repeat::IfRejected, [3, 3], [3, 1]),
        (Repeat::Always, [3, 3], [3, 3]),
    ] {
        for method in idempotent.into_iter().chain(["POST", "PATCH", "PURGE"]) {
            let expected = if idempotent.contains(&method) { of_idempotent } else { of_others };
            for (code, attempts) in [429, 503].into_iter().zip(expected) {
                let api = Api::script([status(code)]);
                let client = api.client(quick().repeat(repeat));
                client.request(method.parse().unwrap(), &api.url).send().await.unwrap();
                assert_eq!(api.count(), attempts, "{repeat:?} {method} {code}");
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_can_start_from_an_unknown_outcome() {
    let options = CallOptions::new().repeat(Repeat::IfRejected).after_unknown_outcome();
    let api = Api::script([status(503), status(409), ok()]);
    let client = api.client(quick());
    let unkeyed = client.post(&api.url).options(options.clone()).send().await.unwrap();
    assert_eq!(ending(&unkeyed), (503, StopReason::UnsafeToResend));
    let keyed = client.post(&api.url).options(options.idempotency_key("k")).send().await.unwrap();
    assert_eq!((ending(&keyed), api.count()), ((200, StopReason::Success), 3));
}

#[tokio::test]
async fn a_failure_after_a_redirect_does_not_resend_the_post() {
    let (nowhere, _port) = net::refusing();
    for target in [nowhere, "/busy".into()] {
        for repeat in [Repeat::IfIdempotent, Repeat::IfRejected] {
            let api =
                Api::script([status(303).header("location", &target), status(503)]).listen().await;
            let handle = HistoryHandle::new();
            let request = ours(quick().repeat(repeat)).post(&api.url).body("pay");
            let _ = request.with_extension(handle.clone()).send().await;
            assert_eq!(api.seen().iter().filter(|seen| seen.method == Method::POST).count(), 1);
            assert!(handle.get().unwrap().may_have_acted());
        }
    }
}

#[tokio::test]
async fn a_write_that_never_left_is_sent_again() {
    let (url, _port) = net::refusing();
    for (repeat, attempts) in
        [(Repeat::Never, 1), (Repeat::IfIdempotent, 3), (Repeat::IfRejected, 3)]
    {
        for client in both(quick().repeat(repeat)) {
            let handle = HistoryHandle::new();
            client.post(&url).with_extension(handle.clone()).send().await.unwrap_err();
            let history = handle.get().unwrap();
            assert_eq!((history.attempts().len(), history.may_have_acted()), (attempts, false));
        }
    }
}

#[tokio::test]
async fn one_key_goes_on_every_attempt() {
    let api = Api::script([closed(), status(503), status(401), ok()]).listen().await;
    let auth = Auth::bearer(&api.url, |_| async { Ok(Token::new("t")) });
    let client = ours(quick().idempotency_keys(true).auth(auth));
    let response = client.post(&api.url).body("pay").send().await.unwrap();

    let key = history(&response).idempotency_key().unwrap();
    assert_eq!(api.headers(KEY), [key; 4]);
    assert_eq!((key.len(), Uuid::parse_str(key).unwrap().get_version_num()), (36, 4));
    assert!(api.seen().iter().all(|seen| seen.body == "pay"));
    client.post(&api.url).send().await.unwrap();
    assert_ne!(api.headers(KEY)[4], key);
}

#[tokio::test(start_paused = true)]
async fn only_post_and_patch_get_a_key() {
    let api = Api::script([ok()]);
    let client = api.client(quick().idempotency_keys(true));
    for method in [Method::POST, Method::PATCH, Method::GET, Method::PUT, Method::DELETE] {
        client.request(method, &api.url).send().await.unwrap();
    }
    client.post(&api.url).options(CallOptions::new().idempotency_keys(false)).send().await.unwrap();
    client.post(&api.url).options(CallOptions::new().read_only()).send().await.unwrap();
    assert_eq!(
        api.headers(KEY).iter().map(String::len).collect::<Vec<_>>(),
        [36, 36, 1, 1, 1, 1, 1]
    );
}

#[tokio::test(start_paused = true)]
async fn the_callers_key_counts_and_is_never_replaced() {
    for keys in [false, true] {
        let api = Api::script([status(502)]);
        let client = api.client(quick().max_attempts(2).idempotency_keys(keys));
        let given = CallOptions::new().idempotency_key("заказ 7");
        client.post(&api.url).header(KEY, "mine").options(given.clone()).send().await.unwrap();
        client.post(&api.url).options(given).send().await.unwrap();
        assert_eq!(api.headers(KEY), ["mine", "mine", "заказ 7", "заказ 7"]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_blank_key_is_no_key() {
    let api = Api::script([status(502)]);
    let client = api.client(quick());
    client.post(&api.url).header(KEY, " ").send().await.unwrap();
    client.post(&api.url).options(CallOptions::new().idempotency_key("")).send().await.unwrap();
    assert_eq!(api.count(), 2);
    client
        .post(&api.url)
        .header(KEY, "")
        .options(CallOptions::new().idempotency_keys(true))
        .send()
        .await
        .unwrap();
    assert_eq!((api.count(), api.headers(KEY)[4].len()), (5, 36));
}

#[tokio::test(start_paused = true)]
async fn an_origin_can_honour_keys_in_a_header_of_its_own() {
    let api = Api::script([status(502)]);
    let header = HeaderName::from_static("paypal-request-id");
    let client = api.client(quick().max_attempts(2).idempotency_keys_for(&api.url, header));
    client.post(&api.url).send().await.unwrap();
    client.post(&api.url).header(KEY, "mine").send().await.unwrap();
    client.post("http://127.0.0.1:2").send().await.unwrap();

    let keys = api.headers("paypal-request-id");
    assert_eq!(keys, [&keys[0], &keys[0], "mine", "mine", "-"]);
    assert_eq!((keys[0].len(), &*api.headers(KEY)[0]), (36, "-"));
}

#[tokio::test(start_paused = true)]
async fn a_409_is_retried_only_while_the_original_may_be_running() {
    for (script, expected, attempts) in [
        (vec![silence(), status(409), ok()], (200, StopReason::Success), 3),
        (vec![status(409), ok()], (409, StopReason::Permanent), 1),
        (vec![status(503), status(409), ok()], (200, StopReason::Success), 3),
        (vec![status(429), status(409), ok()], (409, StopReason::Permanent), 2),
    ] {
        let api = Api::script(script);
        let response =
            api.client(quick().idempotency_keys(true)).post(&api.url).send().await.unwrap();
        assert_eq!((ending(&response), api.count()), (expected, attempts));
    }
}

#[tokio::test(start_paused = true)]
async fn a_412_says_whether_it_may_be_our_own_doing() {
    for (script, may_have_acted) in
        [(vec![closed(), status(412)], true), (vec![status(412)], false)]
    {
        let api = Api::script(script.clone());
        let response =
            api.client(quick()).put(&api.url).header("if-none-match", "*").send().await.unwrap();
        assert_eq!((ending(&response), api.count()), ((412, StopReason::Permanent), script.len()));
        assert_eq!(history(&response).may_have_acted(), may_have_acted);
    }
}

#[tokio::test(start_paused = true)]
async fn an_unknown_outcome_outlasts_later_rejections() {
    let api = Api::script([silence(), status(429)]);
    let response = api.client(quick().idempotency_keys(true)).post(&api.url).send().await.unwrap();
    assert_eq!(
        (response.status().as_u16(), api.count(), history(&response).may_have_acted()),
        (429, 3, true)
    );

    let api = Api::script([silence()]);
    let breaker = CircuitBreaker::default().min_attempts(1).min_duration(ms(0));
    let client = api.client(quick().idempotency_keys(true).circuit_breaker(breaker));
    let error = client.post(&api.url).send().await.unwrap_err();
    let history = reqwest_resilience::History::of_error(&error).unwrap();
    assert!(error.is_timeout() && history.may_have_acted());
    assert_eq!((history.stop_reason(), api.count()), (StopReason::CircuitOpen, 1));
}

#[tokio::test]
async fn a_failed_redirect_after_a_pooled_connection_is_no_rejection() {
    let (nowhere, _port) = net::refusing();
    let api = Api::script([ok(), status(303).header("location", nowhere)]).listen().await;
    let follows = |http: reqwest::ClientBuilder| http.redirect(Default::default());
    let client = from_client_builder(quick().repeat(Repeat::IfRejected), follows);
    let handle = HistoryHandle::new();
    client.get(&api.url).send().await.unwrap();
    client.post(&api.url).body("pay").with_extension(handle.clone()).send().await.unwrap_err();
    assert_eq!(
        (api.count(), api.connections(), handle.get().unwrap().may_have_acted()),
        (2, 1, true)
    );
}
