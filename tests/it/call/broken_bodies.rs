//! Bodies that break after `send()` has returned.

use futures_util::future::join_all;
use reqwest_middleware::ClientWithMiddleware;
use reqwest_resilience::{
    Balance, CallOptions, CircuitBreaker, CircuitState, ErrorKind, History, HistoryHandle,
    RequestBuilderExt, Resilience, StopReason,
};

use crate::support::regions::*;
use crate::support::*;

fn events() -> Step {
    ok().header("content-type", "text/event-stream").chunk(ms(10), "data: a\n\n")
}

fn endless() -> Step {
    events().chunk(secs(100_000), "data: b\n\n")
}

async fn is_read_whole(client: &ClientWithMiddleware, url: &str) -> bool {
    let Ok(response) = client.get(url).send().await else { return false };
    response.status() == 200 && response.bytes().await.is_ok()
}

fn with_breaker() -> Resilience {
    let builder = Resilience::builder().circuit_breaker(CircuitBreaker::default());
    builder.max_attempts(1).build().unwrap()
}

fn state(resilience: &Resilience, api: &Api) -> CircuitState {
    resilience.circuit_state(&api.url.parse().unwrap())
}

fn with_regions(balance: Balance) -> Resilience {
    Resilience::builder().api(regions().endpoints([A, B]).balance(balance)).build().unwrap()
}

fn is_first_left_out(resilience: &Resilience) -> bool {
    resilience.status()[0].endpoints()[0].is_left_out()
}

#[tokio::test(start_paused = true)]
async fn a_break_is_in_the_log_and_in_every_copy_of_the_history() {
    logs::capture();
    for (answer, kind) in [
        (events().then_cut(), ErrorKind::ConnectionLost),
        (events().then_stall(), ErrorKind::ReadTimeout),
    ] {
        let (api, handle) = (Api::script([status(503), answer]), HistoryHandle::new());
        let request = api.client(Resilience::builder()).get(api.at("/feed?key=secret"));
        let request = request.options(CallOptions::new().operation("watch"));
        let mut response = request.with_extension(handle.clone()).send().await.unwrap();
        assert_eq!(response.chunk().await.unwrap().unwrap(), "data: a\n\n");
        assert_eq!(history(&response).stop_reason(), StopReason::Success);
        let early = history(&response).clone();
        logs::take();

        let error = response.chunk().await.unwrap_err();
        assert_eq!(ErrorKind::of(&error), kind);
        let expected = format!("2 attempts (503, 200 then {kind}); stopped: body_broke");
        let (of_handle, of_error) = (handle.get().unwrap(), History::of_error(&error).unwrap());
        for copy in [history(&response), &early, &of_handle, of_error] {
            assert_eq!(copy.stop_reason(), StopReason::BodyBroke);
            assert_eq!(copy.attempts()[1].error_kind(), Some(kind));
            assert!(copy.to_string().starts_with(&expected), "{copy}");
        }
        let [line] = &logs::take()[..] else { panic!("one line is logged") };
        assert!(line.starts_with("WARN response body broke"), "{line}");
        assert!(line.contains(&format!("error.type=\"{kind}\"")), "{line}");
        assert!(line.contains("operation=\"watch\""), "{line}");
        assert!(!line.contains("secret"), "{line}");
        assert_eq!(api.count(), 2);
    }
}

#[tokio::test]
async fn the_error_of_a_real_cut_says_how_far_the_body_got() {
    let api = Api::script([events().then_cut()]).listen().await;
    for client in both(quick()) {
        let error = client.get(&api.url).send().await.unwrap().text().await.unwrap_err();
        assert!(full_text(&error).contains("the response body broke after 9 bytes"), "{error:?}");
        assert_eq!(ErrorKind::of(&error), ErrorKind::ConnectionLost);
    }
}

#[tokio::test(start_paused = true)]
async fn a_write_whose_answer_breaks_may_have_acted() {
    let api = Api::script([status(201).length(9).body("half").then_cut()]);
    for peek in [0, 100] {
        let response = api.client(quick().classifier_peek(peek)).post(&api.url).send().await;
        let error = response.unwrap().text().await.unwrap_err();
        assert_eq!(
            History::of_error(&error).unwrap().to_string(),
            "1 attempt (201 then connection_lost); stopped: body_broke; the server may have acted"
        );
    }
    assert_eq!(api.count(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_break_does_not_change_a_handle_that_a_later_call_has_used() {
    let (api, handle) = (Api::script([events().then_cut(), status(204)]), HistoryHandle::new());
    let client = api.client(quick());
    let first = client.get(&api.url).with_extension(handle.clone()).send().await.unwrap();
    client.get(&api.url).with_extension(handle.clone()).send().await.unwrap();
    first.bytes().await.unwrap_err();
    assert_eq!(handle.get().unwrap().to_string(), "1 attempt (204); stopped: success");
}

#[tokio::test(start_paused = true)]
async fn calls_leave_an_endpoint_that_breaks_every_stream() {
    let large = || ok().length(1 << 20).body("start");
    for fault in [events().then_cut(), events().then_stall(), large().then_cut()] {
        for balance in [Balance::Ordered, Balance::Latency] {
            let fault = fault.clone();
            let api = playing(move |at, _| if at == 'a' { fault.clone() } else { events() });
            let (client, mut whole) = (api.client_with(&with_regions(balance)), 0);
            for _ in 0..40 {
                whole += usize::from(is_read_whole(&client, URL).await);
            }
            assert!((33..40).contains(&whole), "{balance:?}: {}", route(&api));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_head_does_not_clear_the_failures_before_it() {
    let api = Api::script([status(503), events().then_cut()].into_iter().cycle().take(5));
    let resilience = with_regions(Balance::Ordered);
    let client = api.client_with(&resilience);
    for _ in 0..5 {
        assert!(!is_first_left_out(&resilience));
        let once = client.get(URL).options(CallOptions::new().max_attempts(1));
        let _ = once.send().await.unwrap().bytes().await;
    }
    assert!(is_first_left_out(&resilience));
}

#[tokio::test(start_paused = true)]
async fn a_probe_restores_its_endpoint_only_when_its_body_has_ended() {
    let api = playing(|at, time| match at {
        'a' if time < secs(25) => events().then_cut(),
        _ => events(),
    });
    let resilience = with_regions(Balance::Ordered);
    let client = api.client_with(&resilience);
    while !is_read_whole(&client, URL).await {}
    for is_well in [false, false, true] {
        tokio::time::sleep(secs(10)).await;
        let probe = client.get(URL).send().await.unwrap();
        assert!(route(&api).ends_with('a'));
        assert!(is_first_left_out(&resilience));
        assert_eq!(probe.bytes().await.is_ok(), is_well);
        assert_eq!(is_first_left_out(&resilience), !is_well);
    }
}

#[tokio::test(start_paused = true)]
async fn streams_that_never_end_restore_their_endpoint_too() {
    let api = playing(|at, time| if at == 'a' && time < secs(1) { status(503) } else { endless() });
    let resilience = with_regions(Balance::Ordered);
    let (client, mut open) = (api.client_with(&resilience), Vec::new());
    while !is_first_left_out(&resilience) {
        open.push(client.get(URL).send().await.unwrap());
    }
    for _ in 0..2 {
        tokio::time::sleep(secs(10)).await;
        open.push(client.get(URL).send().await.unwrap());
    }
    assert!(!is_first_left_out(&resilience));
}

#[tokio::test(start_paused = true)]
async fn broken_bodies_open_the_circuit_and_a_probes_head_closes_it() {
    for at_once in [1, 50] {
        let (api, resilience) = (Api::script([events().after(ms(100)).then_cut()]), with_breaker());
        let client = api.client_with(&resilience);
        while state(&resilience, &api) == CircuitState::Closed {
            assert!(api.elapsed() < secs(5), "{at_once} at once");
            join_all((0..at_once).map(|_| is_read_whole(&client, &api.url))).await;
        }
        tokio::time::sleep(secs(5)).await;
        let _probe = client.get(&api.url).send().await.unwrap();
        assert_eq!(state(&resilience, &api), CircuitState::Closed);
    }
}

#[tokio::test(start_paused = true)]
async fn a_few_failures_among_many_open_streams_count_for_little() {
    for fault in [status(503), events().then_cut()] {
        let api = Api::from_fn(move |seen| match seen.path.ends_with("/bad") {
            true => fault.clone(),
            false => endless(),
        });
        let builder = Resilience::builder().circuit_breaker(CircuitBreaker::default());
        let resilience = builder.max_attempts(1).api(regions()).build().unwrap();
        let (client, mut open) = (api.client_with(&resilience), Vec::new());
        for _ in 0..30 {
            for _ in 0..9 {
                open.push(client.get(URL).send().await.unwrap());
            }
            assert!(!is_read_whole(&client, &format!("{URL}/bad")).await);
            assert_eq!(resilience.status()[0].endpoints()[0].circuit_state(), CircuitState::Closed);
            tokio::time::sleep(secs(1)).await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_caller_who_stops_reading_or_is_impatient_blames_no_server() {
    logs::capture();
    let none = CallOptions::new;
    for (options, reads_on, warnings) in [
        (none(), false, 0),
        (none().idle_timeout(ms(100)), true, 40),
        (none().total_timeout(ms(100)), true, 40),
    ] {
        let api = Api::script([events().after(ms(50)).then_stall()]);
        let builder = Resilience::builder().circuit_breaker(CircuitBreaker::default());
        let client = api.client(builder.api(regions()));
        for _ in 0..40 {
            let mut response = client.get(URL).options(options.clone()).send().await.unwrap();
            response.chunk().await.unwrap();
            if reads_on {
                assert!(response.chunk().await.unwrap_err().is_timeout());
            }
        }
        assert_eq!(route(&api), "a".repeat(40));
        assert_eq!(logs::take().iter().filter(|line| line.starts_with("WARN")).count(), warnings);
    }
}

#[tokio::test(start_paused = true)]
async fn the_head_of_an_endless_stream_ends_an_outage() {
    let api = Api::from_fn(|seen| if seen.at < secs(2) { status(503) } else { endless() });
    let responses = at_once(&api.client(Resilience::builder()), &api.url, 100).await;
    assert!(responses.iter().all(|response| response.as_ref().unwrap().status() == 200));
    assert!(api.elapsed() < secs(6), "{:?}", api.elapsed());
}

#[tokio::test]
async fn a_timeout_of_reqwests_own_blames_no_server() {
    let (first, second) = (Api::script([endless()]).listen().await, Api::script([ok()]));
    let api = regions().endpoints([&first.url, &second.listen().await.url]);
    let resilience = Resilience::builder().api(api).build().unwrap();
    let inner = reqwest::Client::builder().timeout(secs(2)).build().unwrap();
    let client = reqwest_middleware::ClientBuilder::new(inner).with(resilience.clone()).build();
    assert!(!join_all([(); 10].map(|()| is_read_whole(&client, URL))).await.contains(&true));
    assert!(!is_first_left_out(&resilience));
}
