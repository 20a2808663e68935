//! The breaker judges the server, and not the patience of its callers.

use std::time::Duration;

use reqwest_middleware::RequestBuilder;
use reqwest_resilience::CircuitState::{self, Closed, Open};
use reqwest_resilience::{
    CallOptions, CircuitBreaker, Hedge, RequestBuilderExt, ResilienceBuilder, Scope,
};
use tokio::time::{sleep, timeout};

use crate::support::*;

/// The ways in which a caller gives an attempt up.
#[derive(Clone, Copy, Debug)]
enum Way {
    Timeout,
    Deadline,
    ReadTimeout,
    Scope,
    Drop,
}

impl Way {
    const ALL: [Self; 5] =
        [Self::Timeout, Self::Deadline, Self::ReadTimeout, Self::Scope, Self::Drop];

    async fn give_up(self, request: RequestBuilder, time: Duration) {
        let options = CallOptions::new();
        let has_failed = match self {
            Self::Timeout => request.timeout(time).send().await.is_err(),
            Self::Deadline => request.options(options.deadline(time)).send().await.is_err(),
            Self::ReadTimeout => request.options(options.read_timeout(time)).send().await.is_err(),
            Self::Scope => Scope::new().deadline(time).run(request.send()).await.is_err(),
            Self::Drop => !matches!(timeout(time, request.send()).await, Ok(Ok(_))),
        };
        assert!(has_failed);
    }
}

/// The circuit's state after a success that `took` so long, and then 20 calls that get no answer.
async fn state_after(
    builder: ResilienceBuilder,
    took: Option<u64>,
    way: Way,
    time: Duration,
) -> CircuitState {
    let api = Api::script(took.map(|took| ok().after(ms(took))).into_iter().chain([silence()]));
    let resilience = builder.circuit_breaker(CircuitBreaker::default()).build().unwrap();
    let client = api.client_with(&resilience);
    if took.is_some() {
        client.post(&api.url).send().await.unwrap();
    }
    for _ in 0..20 {
        way.give_up(client.post(&api.url), time).await;
    }
    resilience.circuit_state(&api.url.parse().unwrap())
}

#[tokio::test(start_paused = true)]
async fn giving_up_counts_only_after_a_second_and_well_beyond_what_successes_take() {
    for way in Way::ALL {
        for (success, given_up_after, expected) in [
            (Some(200), 100, Closed),
            (Some(200), 900, Closed),
            (Some(200), 1500, Open),
            (Some(3000), 4000, Closed),
            (Some(3000), 7000, Open),
            (None, 1000, Closed),
            (None, 1100, Open),
        ] {
            let state = state_after(quick(), success, way, ms(given_up_after)).await;
            assert_eq!(state, expected, "{way:?} after {given_up_after}, success in {success:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_timeout_of_the_clients_own_settings_always_counts() {
    for builder in
        [quick().read_timeout(ms(300)), quick().deadline(ms(300)), quick().total_timeout(ms(300))]
    {
        assert_eq!(state_after(builder, Some(200), Way::Scope, secs(60)).await, Open);
    }
}

#[tokio::test(start_paused = true)]
async fn an_attempt_that_loses_to_its_hedge_is_no_failure() {
    let api = Api::from_fn(|seen| if seen.index % 2 == 0 { silence() } else { ok() });
    let breaker = CircuitBreaker::default().min_attempts(1).min_duration(ms(0)).failure_rate(0.1);
    let client =
        api.client(quick().circuit_breaker(breaker).hedge(Hedge::after(secs(2)).budget(1.0)));
    assert_eq!((successes(&client, &api.url, 5, 1).await, api.count()), (5, 10));
}

#[tokio::test(start_paused = true)]
async fn a_slow_probe_holds_others_back_for_one_period() {
    let api = Api::script([status(502), silence(), ok()]);
    let breaker = CircuitBreaker::default().min_attempts(1).min_duration(ms(0)).open_for(secs(2));
    let client = api.client(quick().circuit_breaker(breaker).max_attempts(1));
    client.get(&api.url).send().await.unwrap();
    sleep(secs(2)).await;
    let _probe = tokio::spawn(client.get(&api.url).send());
    sleep(ms(1999)).await;
    assert_eq!(successes(&client, &api.url, 1, 1).await, 0);
    sleep(ms(1)).await;
    assert_eq!(successes(&client, &api.url, 3, 1).await, 3);
}

#[tokio::test(start_paused = true)]
async fn a_short_deadline_of_the_client_counts_for_calls_that_queued_too() {
    let api = Api::from_fn(|seen| if seen.at < secs(10) { ok().after(ms(100)) } else { silence() });
    let builder =
        quick().deadline(ms(800)).rate_limit(reqwest_resilience::RateLimit::per_second(50));
    let resilience = builder.circuit_breaker(CircuitBreaker::default()).build().unwrap();
    let client = api.client_with(&resilience);
    for (seconds, expected) in [(9, Closed), (5, Open)] {
        offer(60, seconds, |_| client.post(&api.url)).await;
        assert_eq!(resilience.circuit_state(&api.url.parse().unwrap()), expected);
    }
}
