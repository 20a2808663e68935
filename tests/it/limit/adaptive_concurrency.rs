//! `Concurrency::adaptive()`, against servers that are overloaded and servers that only look so.

use std::sync::Mutex;
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use reqwest_middleware::ClientWithMiddleware;
use reqwest_resilience::{Api as NamedApi, Concurrency, Resilience};

use crate::support::*;

fn adaptive(api: &Api, limit: Concurrency) -> (Resilience, ClientWithMiddleware) {
    let named = NamedApi::new("api", &api.url).concurrency(limit);
    let resilience = Resilience::builder().api(named).build().unwrap();
    let client = api.client_with(&resilience);
    (resilience, client)
}

/// It works through its requests in order, even those that their clients have abandoned.
fn with_one_worker(time_each: fn(Duration) -> Duration) -> Api {
    let free_at = Mutex::new(Duration::ZERO);
    Api::from_fn(move |seen| {
        let free_at = &mut *free_at.lock().unwrap();
        *free_at = seen.at.max(*free_at) + time_each(seen.at);
        ok().after(*free_at - seen.at)
    })
}

#[tokio::test(start_paused = true)]
async fn it_keeps_an_overloaded_server_busy_while_its_capacity_changes() {
    let api = with_one_worker(|at| ms(if (60..120).contains(&at.as_secs()) { 40 } else { 20 }));
    let (_, client) = adaptive(&api, Concurrency::adaptive());
    let calls = offer(100, 180, |_| client.post(&api.url)).await;
    for (seconds, capacity) in [(10..60, 50.0), (75..120, 25.0), (135..180, 50.0)] {
        let goodput = calls.goodput(seconds.clone());
        assert!(goodput >= 0.95 * capacity, "{goodput} in {seconds:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn it_finds_a_cap_that_the_server_enforces_with_quick_refusals() {
    for refusal in [429, 503] {
        let ends = Mutex::new(Vec::new());
        let api = Api::from_fn(move |seen| {
            let ends = &mut *ends.lock().unwrap();
            ends.retain(|&end| end > seen.at);
            if ends.len() >= 10 {
                return status(refusal).after(ms(1));
            }
            ends.push(seen.at + ms(200));
            ok().after(ms(200))
        });
        let (_, client) = adaptive(&api, Concurrency::adaptive());
        let calls = offer(100, 90, |_| client.post(&api.url)).await;
        let sent = calls.during(30..90).filter(|it| !it.history.attempts().is_empty()).count();
        let goodput = calls.goodput(30..90);
        assert!(goodput >= 42.0, "{goodput}");
        assert!(sent as f64 / 60.0 <= 1.15 * goodput, "{sent} sent for {goodput} a second");
    }
}

#[tokio::test(start_paused = true)]
async fn it_does_not_throttle_an_api_that_is_only_slow_uneven_or_flaky() {
    type Behaviour = fn(&mut StdRng, Duration) -> Step;
    let behaviours: [Behaviour; 6] = [
        |rng, _| ok().after(ms(rng.random_range(5..=5000))),
        |rng, _| ok().after(ms(if rng.random_ratio(1, 10) { 5000 } else { 5 })),
        |_, _| ok().after(secs(5)),
        |_, at| ok().after(ms(if at < secs(20) { 20 } else { 3000 })),
        |rng, _| status(if rng.random_ratio(1, 5) { 503 } else { 200 }).after(ms(500)),
        |rng, _| if rng.random_ratio(1, 25) { silence() } else { ok().after(ms(300)) },
    ];
    for (index, behaviour) in behaviours.into_iter().enumerate() {
        let rng = Mutex::new(StdRng::seed_from_u64(1));
        let api = Api::from_fn(move |seen| behaviour(&mut rng.lock().unwrap(), seen.at));
        let (_, client) = adaptive(&api, Concurrency::adaptive());
        let calls = offer(50, 150, |_| client.post(&api.url)).await;
        let waits =
            calls.during(90..150).map(|it| it.history.attempts().first().map(|it| it.wait()));
        let held_up = waits.filter(|wait| wait.is_none_or(|wait| wait > secs(1))).count();
        assert_eq!(held_up, 0, "behaviour {index}");
    }
}

#[tokio::test(start_paused = true)]
async fn it_grows_only_while_its_slots_are_used_and_keeps_to_its_maximum() {
    for (limit, tasks, expected) in
        [(Concurrency::adaptive(), 2, 20), (Concurrency::adaptive_up_to(30), 100, 30)]
    {
        let api = Api::script([ok().after(ms(100))]);
        let (resilience, client) = adaptive(&api, limit);
        assert_eq!(successes(&client, &api.url, 1000, tasks).await, 1000);
        assert_eq!(resilience.status()[0].concurrency(), Some(expected));
    }
}

#[tokio::test(start_paused = true)]
async fn it_drops_during_an_outage_and_recovers_after_it() {
    let api = Api::from_fn(|seen| match seen.at.as_secs() {
        20..80 => status(503).after(ms(50)),
        _ => ok().after(ms(500)),
    });
    let (_, client) = adaptive(&api, Concurrency::adaptive());
    let calls = offer(100, 130, |_| client.post(&api.url)).await;
    let sent_late_in_it = api.times().iter().filter(|at| (70_000..80_000).contains(*at)).count();
    assert!(sent_late_in_it < 300, "{sent_late_in_it}");
    assert!(calls.goodput(110..130) >= 99.0, "{}", calls.goodput(110..130));
}

#[tokio::test(start_paused = true)]
async fn it_drops_while_the_server_is_silent() {
    let api = Api::from_fn(|seen| if seen.at < secs(20) { ok().after(ms(500)) } else { silence() });
    let (resilience, client) = adaptive(&api, Concurrency::adaptive());
    offer(50, 20, |_| client.post(&api.url)).await;
    let before = resilience.status()[0].concurrency().unwrap();
    offer(50, 90, |_| client.post(&api.url)).await;
    let after = resilience.status()[0].concurrency().unwrap();
    assert!(after < before / 4, "{before}, then {after}");
}

#[tokio::test(start_paused = true)]
async fn it_prevents_a_collapse_with_deadlines_under_a_second() {
    let api = with_one_worker(|at| ms(if at < secs(30) { 10 } else { 40 }));
    let (_, client) = adaptive(&api, Concurrency::adaptive());
    let options = reqwest_resilience::CallOptions::new().deadline(ms(900));
    let calls = offer(150, 90, |_| client.post(&api.url).with_extension(options.clone())).await;
    let goodputs = [10..30, 60..90].map(|seconds| calls.goodput(seconds));
    assert!(goodputs[0] >= 80.0, "{goodputs:?}");
    // At a quarter of the capacity, only a few calls at once fit in the deadline.
    assert!(goodputs[1] >= 12.5, "{goodputs:?}");
}
