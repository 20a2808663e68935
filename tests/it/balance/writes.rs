//! A write that may have acted at one endpoint goes to no other.

use reqwest::Method;
use reqwest_middleware::ClientBuilder;
use reqwest_resilience::{
    CallOptions, Config, Hedge, Repeat, RequestBuilderExt, ResilienceBuilder,
};

use crate::support::regions::*;
use crate::support::*;

/// The endpoints that a request meets, if `a` always answers with `fault`.
async fn route_of(builder: ResilienceBuilder, method: Method, fault: Step) -> String {
    let api = playing(move |at, _| if at == 'a' { fault.clone() } else { ok() });
    history_of(api.client(builder).request(method, URL).body("order")).await;
    route(&api)
}

fn keyed() -> ResilienceBuilder {
    quick().idempotency_keys(true).api(regions())
}

#[tokio::test(start_paused = true)]
async fn a_write_moves_on_only_if_it_did_not_act() {
    for (fault, if_rejected, with_key) in [
        (closed(), "a", "aaa"),
        (silence(), "a", "aaa"),
        (status(502), "a", "aaa"),
        (status(429), "ab", "ab"),
        (status(503).header("retry-after", "1"), "ab", "ab"),
        // A proxy may have lost the reply. With a key, asking the same endpoint again is safe.
        (status(503), "a", "aaa"),
    ] {
        let keyless = quick().api(regions());
        assert_eq!(route_of(keyless.clone(), Method::POST, fault.clone()).await, "a");
        let keyless = keyless.repeat(Repeat::IfRejected);
        assert_eq!(route_of(keyless, Method::POST, fault.clone()).await, if_rejected);
        assert_eq!(route_of(keyed().deadline(secs(60)), Method::POST, fault).await, with_key);
    }
}

#[tokio::test(start_paused = true)]
async fn an_idempotent_method_or_shared_keys_let_it_move() {
    assert_eq!(route_of(quick().api(regions()), Method::PUT, closed()).await, "ab");
    assert_eq!(route_of(keyed(), Method::PUT, closed()).await, "ab");
    let shared = quick().api(regions().endpoints_share_keys(true));
    assert_eq!(route_of(shared.clone().idempotency_keys(true), Method::POST, closed()).await, "ab");
    assert_eq!(route_of(shared, Method::POST, closed()).await, "a");
}

#[tokio::test(start_paused = true)]
async fn repeat_decides_whether_it_is_sent_again_at_all() {
    let with = |repeat| quick().repeat(repeat).api(regions());
    assert_eq!(route_of(with(Repeat::Never), Method::POST, status(429)).await, "a");
    assert_eq!(route_of(with(Repeat::Always), Method::POST, closed()).await, "aaa");
}

#[tokio::test(start_paused = true)]
async fn a_later_rejection_does_not_free_a_write_that_may_have_acted() {
    let api = Api::script([closed(), status(429), ok()]);
    api.client(keyed()).post(URL).body("order").send().await.unwrap();
    assert_eq!(route(&api), "aaa");
}

#[tokio::test(start_paused = true)]
async fn a_write_is_not_hedged_at_another_endpoint() {
    let hedged = keyed().hedge(Hedge::after(ms(10)));
    assert_eq!(route_of(hedged, Method::POST, ok().after(secs(1))).await, "a");
}

#[tokio::test(start_paused = true)]
async fn a_file_cannot_extend_the_promise_of_shared_keys_to_a_new_endpoint() {
    let code = regions().endpoints([A, B]).endpoints_share_keys(true);
    let with = |endpoints| {
        let file =
            Config::new().api(reqwest_resilience::Api::new("shop", URL).endpoints(endpoints));
        quick().idempotency_keys(true).api(code.clone()).config(file)
    };
    assert_eq!(route_of(with([A, B]), Method::POST, closed()).await, "ab");
    assert_eq!(route_of(with([A, C]), Method::POST, closed()).await, "aaa");

    let without_list = reqwest_resilience::Api::new("shop", URL).endpoints_share_keys(true);
    let builder = quick().idempotency_keys(true).api(without_list);
    let builder = builder.config(Config::new().api(regions()));
    assert_eq!(route_of(builder, Method::POST, closed()).await, "aaa");
}

#[tokio::test(start_paused = true)]
async fn a_call_that_repeats_an_unknown_write_must_say_where_that_went() {
    let api = playing(|_, _| ok());
    let client = api.client(keyed());
    let again = CallOptions::new().idempotency_key("order-1").after_unknown_outcome();
    let error = client.post(URL).options(again.clone()).send().await.unwrap_err();
    assert!(error.to_string().contains("`endpoint`"), "{error}");
    client.post(URL).options(again.endpoint(C)).send().await.unwrap();
    assert_eq!(route(&api), "c");
}

#[tokio::test(start_paused = true)]
async fn an_outer_resilience_cannot_move_it_either() {
    let api = playing(|at, _| if at == 'a' { closed() } else { ok() });
    let client = ClientBuilder::new(http().build().unwrap())
        .with(quick().idempotency_keys(true).build().unwrap())
        .with(quick().api(regions()).build().unwrap())
        .with(api.clone())
        .build();
    for _ in 0..4 {
        history_of(client.post(URL).body("order")).await;
    }
    assert!(api.count() > 5 && route(&api).chars().all(|at| at == 'a'), "{}", route(&api));
}

#[tokio::test]
async fn a_write_that_never_left_moves_to_another_endpoint_by_default() {
    let ((down, _port), up) = (net::refusing(), Api::script([ok()]).listen().await);
    let named = reqwest_resilience::Api::new("shop", &down).endpoints([&down, &up.url]);
    let response = ours(quick().api(named)).post(&down).body("pay").send().await.unwrap();
    assert_eq!((response.status().as_u16(), up.count()), (200, 1));
}

#[tokio::test]
async fn so_does_one_that_probes_an_endpoint_that_is_left_out() {
    let ((down, _port), up) = (net::refusing(), Api::script([ok()]).listen().await);
    let named = reqwest_resilience::Api::new("shop", &down).endpoints([&down, &up.url]);
    let client = ours(quick().api(named));
    let pay = async || history_of(client.post(&down).body("pay")).await.attempts().len();
    for attempts in [2, 2, 2, 2, 2, 1] {
        assert_eq!(pay().await, attempts);
    }
    tokio::time::pause();
    tokio::time::advance(secs(31)).await;
    tokio::time::resume();
    assert_eq!((pay().await, up.count()), (2, 7));
}

#[tokio::test]
async fn without_another_endpoint_it_is_sent_when_the_port_opens() {
    let ((url, port), api) = (net::refusing(), Api::script([ok()]));
    let (server, port) = (api.clone(), std::sync::Mutex::new(Some(port)));
    let opens_on_failure = quick().classifier(move |_| {
        let (listener, server) = (port.lock().unwrap().take()?.listen(1).unwrap(), server.clone());
        tokio::spawn(async move { server.serve(listener.accept().await.unwrap().0).await });
        None
    });
    let history = history_of(ours(opens_on_failure).post(url).body("pay")).await;
    assert_eq!(history.to_string(), "2 attempts (connect, 200); stopped: success");
    assert_eq!(Vec::from_iter(api.seen().into_iter().map(|seen| seen.body)), ["pay"]);
}
