//! Which endpoint a read goes to.

use futures_util::FutureExt;
use reqwest_resilience::{
    Balance, CallOptions, CircuitBreaker, CircuitState, Config, ErrorKind, Hedge,
    RequestBuilderExt, Resilience, StopReason,
};
use tokio::io::AsyncWriteExt;

use crate::support::regions::*;
use crate::support::*;

fn a_is(fault: Step) -> Api {
    playing(move |at, _| if at == 'a' { fault.clone() } else { ok().after(ms(20)) })
}

#[tokio::test(start_paused = true)]
async fn a_call_keeps_its_path_and_query_below_the_endpoint() {
    let api = playing(|_, _| ok());
    let client = api.client(quick().api(regions()));
    for (path, reached) in [("", ""), ("/", "/"), ("/leads/a%2Fb?q=1", "/leads/a%2Fb?q=1")] {
        let response = client.get(format!("{URL}{path}")).send().await.unwrap();
        assert_eq!(response.url().as_str(), format!("{A}{reached}"));
    }
    let outside = client.get(format!("{ORIGIN}/v10")).send().await.unwrap();
    assert_eq!(history(&outside).attempts()[0].endpoint(), None);
}

#[tokio::test(start_paused = true)]
async fn a_retry_goes_at_once_to_an_endpoint_that_was_not_tried() {
    let api = playing(|at, _| match at {
        'a' => closed(),
        'b' => status(503).header("retry-after", "60"),
        _ => ok(),
    });
    let response = api.client(Resilience::builder().api(regions())).get(URL).send().await.unwrap();
    let used = history(&response).attempts().iter().map(|it| it.endpoint().unwrap().as_str());
    assert_eq!(Vec::from_iter(used), [A, B, C]);
    assert_eq!((response.status().as_u16(), api.elapsed()), (200, ms(0)));
    assert!(history(&response).to_string().contains("503 at http://127.0.0.1:3"));
}

#[tokio::test(start_paused = true)]
async fn a_final_answer_is_not_asked_for_again_elsewhere() {
    let api = a_is(status(404));
    let client = api.client(quick().api(regions()));
    for _ in 0..8 {
        assert_eq!(client.get(URL).send().await.unwrap().status(), 404);
    }
    assert_eq!(route(&api), "aaaaaaaa");
}

#[tokio::test]
async fn a_refused_connection_fails_over_on_real_sockets() {
    let ((down, _port), up) = (net::refusing(), Api::script([ok()]).listen().await);
    let named = reqwest_resilience::Api::new("shop", &down).endpoints([&down, &up.url]);
    let response = ours(quick().idempotency_keys(true).api(named))
        .post(&down)
        .body("order")
        .send()
        .await
        .unwrap();
    assert_eq!((response.status().as_u16(), &up.seen()[0].body[..]), (200, &b"order"[..]));
    assert_eq!(up.headers("host"), [up.url.trim_start_matches("http://")]);
}

#[tokio::test]
async fn an_endpoint_that_is_broken_for_good_is_passed_over() {
    let not_http = net::serve(|_, mut socket| async move {
        net::read_head(&mut socket).await;
        socket.write_all(b"SSH-2.0-OpenSSH\r\n").await.unwrap();
    });
    let acceptor = net::tls("http/1.1").0;
    let untrusted = net::serve(move |_, socket| acceptor.accept(socket).map(drop));
    let up = Api::script([ok()]).listen().await;
    let endpoints = [not_http.await.http(), untrusted.await.https(), up.url.clone()];
    let client = ours(quick().api(regions().endpoints(endpoints)));
    let history = history_of(client.get(URL)).await;
    let kinds = Vec::from_iter(history.attempts().iter().map(|it| it.error_kind()));
    assert_eq!(kinds, [Some(ErrorKind::InvalidResponse), Some(ErrorKind::Tls), None]);
}

#[tokio::test(start_paused = true)]
async fn no_call_fails_while_one_endpoint_does_and_it_gets_its_share_back() {
    for (balance, usual) in [(Balance::Ordered, 0.99), (Balance::Latency, 0.25)] {
        for fault in [closed(), silence(), status(503)] {
            let api = playing(move |at, time| match (at, time.as_secs()) {
                ('a', 5..45) => fault.clone(),
                _ => ok().after(ms(20)),
            });
            let client = api.client(quick().read_timeout(secs(2)).api(regions().balance(balance)));
            let offered = offer(50, 70, |_| client.get(URL)).await;
            assert!(offered.0.iter().all(|it| it.history.stop_reason() == StopReason::Success));
            let shares = [15..45, 60..70].map(|seconds| share(&api, 'a', seconds));
            assert!(shares[0] < 0.02 && shares[1] > usual, "{balance:?}: {shares:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_slow_endpoint_gets_few_calls_and_a_quick_failure_attracts_none() {
    for fault in [ok().after(secs(1)), status(429), status(500)] {
        let api = a_is(fault);
        let client = api.client(quick().max_attempts(1).api(regions().balance(Balance::Latency)));
        offer(200, 20, |_| client.get(URL)).await;
        assert!(share(&api, 'a', 5..20) < 0.02 && share(&api, 'b', 5..20) > 0.4);
    }
}

#[tokio::test(start_paused = true)]
async fn calls_still_go_when_every_endpoint_is_left_out_unless_there_is_a_breaker() {
    let api = playing(|_, _| status(502));
    let resilience = quick().api(regions()).build().unwrap();
    let client = api.client_with(&resilience);
    let offered = offer(10, 10, |_| client.get(URL)).await;
    assert!(resilience.status()[0].endpoints().iter().all(|it| it.is_left_out()));
    assert!(offered.0.iter().all(|call| !call.history.attempts().is_empty()));

    let guarded = regions().circuit_breaker(CircuitBreaker::default());
    let resilience = quick().api(guarded).build().unwrap();
    let client = api.client_with(&resilience);
    offer(50, 3, |_| client.get(URL)).await;
    assert_eq!(ErrorKind::of(&client.get(URL).send().await.unwrap_err()), ErrorKind::CircuitOpen);
    assert_eq!(resilience.status()[0].circuit_state(), CircuitState::Open);
}

#[tokio::test(start_paused = true)]
async fn one_endpoint_cannot_open_the_circuit_of_the_others() {
    let api = a_is(status(502));
    let guarded = regions().circuit_breaker(CircuitBreaker::default());
    let resilience = quick().api(guarded).build().unwrap();
    let client = api.client_with(&resilience);
    assert_eq!(offer(100, 20, |_| client.get(URL)).await.goodput(0..25), 80.0);
    assert_eq!(resilience.status()[0].circuit_state(), CircuitState::Closed);
}

#[tokio::test(start_paused = true)]
async fn a_hedge_goes_to_another_endpoint() {
    let api = a_is(silence());
    let client = api.client(quick().hedge(Hedge::after(ms(50))).api(regions()));
    let response = client.get(URL).send().await.unwrap();
    assert_eq!((response.url().as_str(), api.elapsed()), (B, ms(70)));
}

#[tokio::test(start_paused = true)]
async fn an_attempt_counts_once_if_its_call_is_dropped_while_the_hedge_runs() {
    let api = playing(|at, _| if at == 'a' { status(502).after(ms(100)) } else { silence() });
    let resilience = quick().hedge(Hedge::after(ms(50))).api(regions()).build().unwrap();
    let call = api.client_with(&resilience).get(URL).send();
    assert!(tokio::time::timeout(secs(3), call).await.is_err());
    let status = resilience.status();
    let attempts = status[0].endpoints().iter().map(|endpoint| endpoint.attempts());
    assert_eq!(Vec::from_iter(attempts), [1, 1, 0]);
}

#[tokio::test(start_paused = true)]
async fn a_hedge_can_wait_for_a_percentile_of_the_latency() {
    // One answer in 50 hangs, and the others take 20 ms.
    let api = Api::from_fn(|seen| ok().after(if seen.index % 50 == 49 { secs(5) } else { ms(20) }));
    let client = api.client(quick().hedge(Hedge::percentile(90.0)));
    let offered = offer(20, 30, |_| client.get(&api.url)).await;
    let slowest = offered.0.iter().map(|call| call.took).max().unwrap();
    assert!(slowest < ms(60) && api.count() < 620, "{slowest:?}, {} requests", api.count());

    let error = quick().hedge(Hedge::percentile(0.95)).build().unwrap_err();
    assert!(error.to_string().contains("percentile"), "{error}");
}

#[tokio::test(start_paused = true)]
async fn the_log_and_the_status_name_the_endpoint() {
    logs::capture();
    let api = playing(|at, time| if at == 'a' && time < secs(5) { status(502) } else { ok() });
    let resilience = quick().api(regions()).build().unwrap();
    let client = api.client_with(&resilience);
    offer(10, 1, |_| client.get(URL)).await;
    let status = resilience.status();
    let rows =
        status[0].endpoints().iter().map(|it| (it.origin(), it.is_left_out(), it.attempts()));
    assert_eq!(
        Vec::from_iter(rows)[..2],
        [("http://127.0.0.1:2", true, 5), ("http://127.0.0.1:3", false, 10)]
    );

    offer(10, 15, |_| client.get(URL)).await;
    let lines = logs::take();
    for start in ["WARN retrying", "WARN endpoint left out", "INFO endpoint back in use"] {
        let line = lines.iter().find(|line| line.starts_with(start)).expect(start);
        assert!(line.contains("server.port=2 endpoint=0"), "{line}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_reload_keeps_what_is_known_of_an_endpoint() {
    let api = a_is(status(502));
    let resilience = quick().api(regions()).build().unwrap();
    let client = api.client_with(&resilience);
    offer(10, 1, |_| client.get(URL)).await;
    resilience.reload(Config::new().api(regions().endpoints([A, C]))).unwrap();
    let response = client.get(URL).send().await.unwrap();
    assert_eq!((response.url().as_str(), history(&response).attempts().len()), (C, 1));
}

#[tokio::test(start_paused = true)]
async fn a_call_can_name_its_endpoint() {
    let api = playing(|_, _| status(502));
    let client = api.client(quick().api(regions()));
    client.get(URL).options(CallOptions::new().endpoint(B)).send().await.unwrap();
    assert_eq!(route(&api), "bbb");
    let stranger = CallOptions::new().endpoint("http://127.0.0.1:9");
    let error = client.get(URL).options(stranger).send().await.unwrap_err();
    assert!(error.to_string().contains("is not one of the API's endpoints"), "{error}");
}

#[test]
fn a_bad_list_is_refused_by_name() {
    let many = Vec::from_iter((1..=65).map(|port| format!("http://127.0.0.1:{port}")));
    for (api, text) in [
        (regions().endpoints([A, A]), "is given twice"),
        (regions().endpoints(["eu.example.com"]), "apis.shop.endpoints"),
        (regions().endpoints(["https://user:s3cret@eu.example.com"]), "apis.shop.endpoints"),
        (regions().endpoints(many), "the limit of 64"),
    ] {
        let error = quick().api(api).build().unwrap_err().to_string();
        assert!(error.contains(text) && !error.contains("s3cret"), "{error}");
    }
}

#[cfg(feature = "serde")]
#[tokio::test(start_paused = true)]
async fn a_file_sets_them_and_can_be_written_back() {
    let text = format!(
        "[apis.shop]\nurl = '{URL}'\nendpoints = ['{B}', '{C}']\nbalance = 'latency'\n\
         endpoints_share_keys = true\nhedge = {{ percentile = 95 }}"
    );
    let resilience = quick().config(toml::from_str(&text).unwrap()).build().unwrap();
    let written = toml::to_string(&resilience.config()).unwrap();
    let api = playing(|_, _| ok().after(ms(20)));
    let client = api.client(quick().config(toml::from_str(&written).unwrap()));
    offer(100, 5, |_| client.get(URL)).await;
    assert!(share(&api, 'b', 0..5) > 0.3 && share(&api, 'c', 0..5) > 0.3, "{written}");
    assert!(written.contains("endpoints_share_keys = true") && written.contains("percentile = 95"));

    let error = toml::from_str::<Config>("[apis.shop]\nbalance = 'random'").unwrap_err();
    assert!(error.to_string().contains("latency"), "{error}");
}

#[tokio::test(start_paused = true)]
async fn a_call_with_no_time_to_fail_over_is_no_early_probe() {
    let api = a_is(closed());
    let client = api.client(quick().api(regions()));
    for _ in 0..5 {
        client.get(URL).send().await.unwrap();
    }
    tokio::time::sleep(secs(15)).await;
    client.get(URL).options(CallOptions::new().deadline(secs(1))).send().await.unwrap();
    client.get(URL).send().await.unwrap();
    assert_eq!(route(&api), "ab".repeat(5) + "b" + "ab");
}
