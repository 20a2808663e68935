//! Calls that wait together while their partition is down or throttles. The simulation plays whole
//! jobs, and these tests pin the single rules.

use std::collections::HashMap;
use std::io;
use std::pin::pin;
use std::sync::{Arc, Mutex};

use futures_util::future::join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use reqwest::dns::{Name, Resolve, Resolving};
use reqwest_resilience::testing::Repeatable;
use reqwest_resilience::{
    Backoff, CircuitBreaker, Concurrency, Config, Download, Resilience, RetryBudget, StopReason,
};
use tokio::time::{Instant, sleep, timeout};

use crate::support::*;

/// Answers `code` for the first so many milliseconds, and 200 after that.
fn failing_for(millis: u64, code: u16) -> Api {
    Api::from_fn(move |seen| status(if seen.at < ms(millis) { code } else { 200 }).after(ms(20)))
}

#[tokio::test(start_paused = true)]
async fn a_lone_call_spends_all_its_attempts_and_the_last_after_five_seconds() {
    for failure in [status(502), status(503), status(504), status(429), closed()] {
        let api = Api::script([failure]);
        let client = api.client(Resilience::builder());
        // The later calls meet what the first has taught the partition.
        for call in 0..3 {
            let history = history_of(client.get(&api.url)).await;
            assert_eq!(history.stop_reason(), StopReason::AttemptsExhausted);
            let [first, second, last] = api.times()[3 * call..] else { panic!("{history}") };
            assert!((200..=401).contains(&(second - first)), "{history}: {:?}", api.times());
            assert!((5000..=5401).contains(&(last - first)), "{history}: {:?}", api.times());
        }
    }
}

#[tokio::test(start_paused = true)]
async fn an_answer_to_another_call_frees_the_last_attempt() {
    let api = failing_for(1000, 503);
    let client = api.client(Resilience::builder());
    let lone = tokio::spawn(history_of(client.get(&api.url)));
    sleep(ms(1500)).await;
    client.get(&api.url).send().await.unwrap();
    assert_eq!(lone.await.unwrap().stop_reason(), StopReason::Success);
    assert!((ms(2000)..ms(2200)).contains(&api.elapsed()), "{:?}", api.elapsed());
}

#[tokio::test(start_paused = true)]
async fn the_users_backoff_and_deadline_shorten_the_wait() {
    for (settings, last_attempt) in [
        (Resilience::builder().backoff(Backoff::schedule([ms(100); 2])), 200..=252),
        (Resilience::builder().deadline(secs(4)), 2000..=2001),
        (Resilience::builder().max_attempts(2), 200..=401),
    ] {
        let api = Api::script([status(503)]);
        api.client(settings).get(&api.url).send().await.unwrap();
        assert!(last_attempt.contains(api.times().last().unwrap()), "{:?}", api.times());
    }
}

#[tokio::test(start_paused = true)]
async fn one_call_at_a_time_probes_at_growing_gaps() {
    let api = failing_for(4000, 503);
    assert_eq!(successes(&api.client(Resilience::builder()), &api.url, 100, 100).await, 100);
    let probes = Vec::from_iter(api.times()[100..].iter().copied().take_while(|&at| at < 4000));
    let gaps = Vec::from_iter(probes.windows(2).map(|pair| pair[1] - pair[0]));
    let expected = [200..=401, 400..=801, 750..=1001, 750..=1001];
    assert!(gaps.len() >= 4, "{gaps:?}");
    assert!(expected.iter().zip(&gaps).all(|(range, gap)| range.contains(gap)), "{gaps:?}");
    assert_eq!(api.count(), 200 + probes.len());
}

#[tokio::test(start_paused = true)]
async fn a_slow_probe_does_not_hold_up_the_next() {
    let api = Api::from_fn(|seen| match seen.index {
        ..20 => status(503),
        20 => ok().after(secs(9)),
        _ => ok(),
    });
    assert_eq!(successes(&api.client(Resilience::builder()), &api.url, 20, 20).await, 20);
    assert!(api.times()[39] < 1000, "{:?}", api.times());
}

#[tokio::test(start_paused = true)]
async fn no_call_gives_up_while_a_probe_is_in_flight() {
    // The server takes connections again, but is slow to start.
    let api = Api::from_fn(|seen| match seen.index {
        ..100 => status(503),
        _ => ok().after(secs(9).saturating_sub(seen.at)),
    });
    let client = api.client(Resilience::builder().retry_budget(RetryBudget::new(1, 0.1)));
    assert_eq!(successes(&client, &api.url, 100, 100).await, 100);
}

#[tokio::test(start_paused = true)]
async fn a_slow_api_clears_its_backlog_within_the_deadline() {
    let api =
        Api::from_fn(|seen| if seen.at < secs(2) { status(503) } else { ok().after(secs(8)) });
    assert_eq!(successes(&api.client(Resilience::builder()), &api.url, 1000, 1000).await, 1000);
}

#[tokio::test(start_paused = true)]
async fn a_waiting_call_holds_no_slot() {
    let api = Api::from_fn(|seen| status(if seen.path == "/up" { 200 } else { 503 }).body("text"));
    let client = api.client(Resilience::builder().concurrency(Concurrency::fixed(1)));
    let _waiting = [(); 5].map(|()| tokio::spawn(client.get(&api.url).send()));
    sleep(secs(2)).await;
    let other = history_of(client.get(api.at("/up"))).await;
    assert_eq!(other.attempts()[0].wait(), ms(0));
}

#[tokio::test(start_paused = true)]
async fn calls_with_many_attempts_go_again_soon_after_a_long_outage() {
    for calls in [20, 500] {
        let api = failing_for(10_000, 503);
        let client = api.client(Resilience::builder().deadline(secs(60)).max_attempts(100));
        assert_eq!(successes(&client, &api.url, calls, calls).await, calls);
        assert!(api.elapsed() < secs(12), "{:?}", api.elapsed());
    }
}

#[tokio::test(start_paused = true)]
async fn without_a_deadline_calls_wait_as_long_as_their_backoffs() {
    let api = failing_for(600_000, 503);
    let client = api.client(Resilience::builder().no_deadline().max_attempts(u32::MAX));
    assert_eq!(successes(&client, &api.url, 500, 500).await, 500);
}

#[tokio::test(start_paused = true)]
async fn a_call_waits_as_long_as_the_server_has_asked_for_all_its_retries() {
    let api = Api::from_fn(|seen| match seen.at < secs(15) {
        true => status(503).header("retry-after", "10"),
        false => ok(),
    });
    assert_eq!(successes(&api.client(Resilience::builder()), &api.url, 100, 100).await, 100);
}

#[tokio::test(start_paused = true)]
async fn a_call_that_starts_while_a_thousand_wait_has_only_its_own_backoffs() {
    let api = failing_for(3000, 503);
    let client = api.client(Resilience::builder());
    let later = async {
        sleep(ms(100)).await;
        successes(&client, &api.url, 200, 200).await
    };
    let (batch, later) = tokio::join!(successes(&client, &api.url, 3000, 3000), later);
    assert_eq!(batch, 3000);
    // Some stay for a probe that is in flight when their time is up.
    assert!(later < 100, "{later}");
}

#[tokio::test(start_paused = true)]
async fn a_name_that_does_not_exist_is_not_waited_for() {
    struct Fails(&'static str);
    impl Resolve for Fails {
        fn resolve(&self, _: Name) -> Resolving {
            let text = format!("failed to lookup address information: {}", self.0);
            Box::pin(async { Err(io::Error::other(text).into()) })
        }
    }
    for (text, time) in [
        ("Name or service not known", ms(600)..ms(1300)),
        ("Temporary failure in name resolution", secs(5)..secs(6)),
    ] {
        let resolver = Arc::new(Fails(text));
        let client = from_client_builder(Resilience::builder(), |http| http.dns_resolver(resolver));
        let start = Instant::now();
        assert_eq!(history_of(client.get("http://localhost")).await.attempts().len(), 3);
        assert!(time.contains(&start.elapsed()), "{text}: {:?}", start.elapsed());
    }
}

#[cfg(feature = "server")]
#[tokio::test(start_paused = true)]
async fn a_service_waits_only_for_its_own_backoffs() {
    use tower::{Layer, ServiceExt, service_fn};

    let api = Api::script([status(503)]);
    let (client, url) = (api.client(Resilience::builder()), api.url.clone());
    let service = reqwest_resilience::ScopeLayer::default().layer(service_fn(move |_| {
        let call = client.get(&url).send();
        async { call.await.map(http::Response::from) }
    }));
    join_all((0..100).map(|_| service.clone().oneshot(http::Request::new(())))).await;
    assert!(api.count() > 100);
    assert!((ms(1000)..ms(2100)).contains(&api.elapsed()), "{:?}", api.elapsed());
}

#[tokio::test(start_paused = true)]
async fn an_open_circuit_or_the_kill_switch_ends_the_wait() {
    let api = Api::script([status(503)]);
    let client = api.client(Resilience::builder().circuit_breaker(CircuitBreaker::default()));
    for history in join_all((0..100).map(|_| history_of(client.get(&api.url)))).await {
        assert_eq!(history.stop_reason(), StopReason::CircuitOpen);
    }
    assert!(api.elapsed() < secs(3), "{:?}", api.elapsed());

    let (api, resilience) = (Api::script([status(503)]), Resilience::default());
    let call = tokio::spawn(history_of(api.client_with(&resilience).get(&api.url)));
    sleep(secs(2)).await;
    resilience.reload(Config::new().kill_switch(true)).unwrap();
    assert_eq!(call.await.unwrap().stop_reason(), StopReason::CircuitOpen);
    assert!(api.elapsed() < ms(2200), "{:?}", api.elapsed());
}

#[tokio::test(start_paused = true)]
async fn a_move_to_an_untried_endpoint_waits_for_no_probe() {
    let api = regions::playing(|endpoint, _| {
        status(if endpoint == 'c' { 200 } else { 503 }).after(ms(20))
    });
    let client = api.client(Resilience::builder().api(regions::regions()));
    assert_eq!(successes(&client, regions::URL, 4, 4).await, 4);
    assert!(api.elapsed() <= ms(60), "{:?}", api.elapsed());
}

#[tokio::test(start_paused = true)]
async fn a_batch_of_downloads_outlasts_a_restart() {
    let api = failing_for(2000, 503);
    let client = api.client(Resilience::builder());
    let download = |_| Download::new(client.get(&api.url)).into_stream().try_collect::<Vec<_>>();
    let results = stream::iter(0..500).map(download).buffer_unordered(50);
    assert_eq!(results.try_collect::<Vec<_>>().await.unwrap().len(), 500);
}

#[tokio::test(start_paused = true)]
async fn throttled_calls_retry_in_turn() {
    let api = failing_for(100, 429);
    assert_eq!(successes(&api.client(Resilience::builder()), &api.url, 20, 20).await, 20);
    let retries = &api.times()[20..];
    assert_eq!(retries.len(), 20);
    let gaps = [retries[1] - retries[0], retries[19] - retries[18]];
    assert!((38..=39).contains(&gaps[0]), "{retries:?}");
    assert!((15..=17).contains(&gaps[1]), "the spacing shrinks as they work: {retries:?}");
}

#[tokio::test(start_paused = true)]
async fn calls_that_waited_out_a_restart_take_turns_if_the_server_then_throttles() {
    let _repeatable = Repeatable::with_seed(1);
    let served = Mutex::new(HashMap::new());
    let api = Api::from_fn(move |seen| {
        let mut served = served.lock().unwrap();
        let in_this_second = served.entry(seen.at.as_secs()).or_insert(0);
        *in_this_second += 1;
        let code = if *in_this_second > 50 { 429 } else { 200 };
        status(if seen.at < secs(4) { 503 } else { code }).after(ms(20))
    });
    let finished = successes(&api.client(Resilience::builder()), &api.url, 500, 200).await;
    assert!(finished >= 498, "{finished}");
}

#[tokio::test(start_paused = true)]
async fn under_a_quota_that_stays_full_most_calls_do_not_wait_for_their_deadline() {
    let _jitter = Repeatable::with_seed(1);
    // Each tenth of a second serves five requests, and ten calls come in it.
    let served = Mutex::new(HashMap::new());
    let api = Api::from_fn(move |seen| {
        let served = &mut *served.lock().unwrap();
        let count = served.entry(seen.at.as_millis() / 100).and_modify(|count| *count += 1);
        status(if *count.or_insert(1) <= 5 { 200 } else { 429 })
    });
    let client = api.client(Resilience::builder());
    let calls = offer(100, 60, |_| client.get(&api.url)).await;
    let slow = calls.0.iter().filter(|call| call.took > secs(8)).count();
    assert!(slow < 1500, "{slow} of 6,000 calls");
    assert!(api.count() < 8000, "{}", api.count());
}

#[tokio::test(start_paused = true)]
async fn throttled_calls_spend_their_last_attempts_once_the_429s_have_stopped() {
    let api = Api::from_fn(|seen| match &*seen.path {
        "/throttled" if seen.at < secs(1) => status(429),
        _ => ok(),
    });
    let client = api.client(Resilience::builder());
    let calls = [(); 2].map(|()| tokio::spawn(client.get(api.at("/throttled")).send()));
    offer(10, 6, |_| client.get(&api.url)).await;
    assert!(calls.iter().all(|call| call.is_finished()));
}

#[tokio::test(start_paused = true)]
async fn time_in_which_a_call_is_not_polled_is_no_part_of_its_wait() {
    let api = failing_for(1000, 503);
    let client = api.client(Resilience::builder());
    let calls = stream::iter(0..200).map(|_| client.get(&api.url).send());
    let mut calls = calls.buffer_unordered(200).map(|response| response.unwrap().status());
    assert_eq!(calls.next().await.unwrap(), 200);
    sleep(secs(29)).await;
    assert_eq!(calls.collect::<Vec<_>>().await, [200; 199]);
}

#[tokio::test(start_paused = true)]
async fn a_retry_that_is_not_polled_holds_up_no_other() {
    // The idle calls are first in the line, or in flight on the only credit.
    for (code, is_in_flight) in [(503, false), (429, false), (500, true)] {
        let api = Api::from_fn(move |seen| match seen.index {
            3 if is_in_flight => silence(),
            _ => status(code),
        });
        let client = api.client(Resilience::builder().retry_budget(RetryBudget::new(1, 0.0)));
        let mut idle = pin!(join_all((0..3).map(|_| client.get(&api.url).send())));
        timeout(ms(450), &mut idle).await.unwrap_err();

        let history = history_of(client.get(&api.url)).await;
        // The budget gains its next credit 2 s after the first was taken.
        let wait = history.attempts()[1].wait();
        assert!(wait < ms(2100), "{code}: {wait:?}");
    }
}
