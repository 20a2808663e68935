//! A call that has had to wait is sent only with time to finish.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use futures_util::future::{join_all, poll_fn};
use reqwest_resilience::{
    Api as NamedApi, Auth, Backoff, CallOptions, CircuitBreaker, Concurrency, Config, RateLimit,
    RequestBuilderExt, Resilience, RetryBudget, Route, StopReason, Token,
};
use tokio::time::sleep;

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn twice_the_limit_keeps_the_limit_busy_and_refuses_the_rest_unsent() {
    let base = || Resilience::builder().circuit_breaker(CircuitBreaker::default());
    for builder in [
        base().rate_limit(RateLimit::per_second(50)),
        base().rate_limit(RateLimit::per_second(1000)).concurrency(Concurrency::fixed(10)),
        base().concurrency(Concurrency::fixed(10)),
    ] {
        let api = Api::script([ok().after(ms(200))]);
        let client = api.client(builder);
        let calls = offer(100, 80, |_| client.post(&api.url)).await;
        assert_eq!((calls.goodput(50..80), calls.in_doubt(0..200)), (50.0, 0));
        let refused = calls.during(50..80).filter(|it| it.history.attempts().is_empty());
        assert!(refused.clone().all(|it| it.history.stop_reason() == StopReason::RateLimited));
        assert!(refused.filter(|it| it.took.is_zero()).count() >= 1450);
    }
}

#[tokio::test(start_paused = true)]
async fn a_server_that_slows_down_during_overload_is_given_more_time() {
    let api = Api::from_fn(|seen| ok().after(if seen.at < secs(30) { ms(50) } else { secs(2) }));
    let client = api.client(quick().rate_limit(RateLimit::per_second(20)).deadline(secs(10)));
    let calls = offer(40, 60, |_| client.post(&api.url)).await;
    assert!(calls.in_doubt(30..40) > 0);
    assert_eq!((calls.goodput(45..60), calls.in_doubt(40..99)), (20.0, 0));
}

#[tokio::test(start_paused = true)]
async fn the_time_that_a_signer_takes_is_left_too() {
    let api = Api::script([ok().after(ms(10))]);
    let builder = quick().rate_limit(RateLimit::per_second(20)).deadline(secs(5));
    let client = api.client(builder.signer(&api.url, |context| async {
        sleep(secs(1)).await;
        Ok(context.into_request())
    }));
    assert_eq!(offer(40, 30, |_| client.post(&api.url)).await.goodput(20..30), 20.0);
}

#[tokio::test(start_paused = true)]
async fn a_burst_that_fits_is_not_refused_cold_or_warm() {
    for builder in
        [quick().rate_limit(RateLimit::per_second(50)), quick().concurrency(Concurrency::fixed(10))]
    {
        let api = Api::script([ok().after(ms(200))]);
        let client = api.client(builder);
        for _ in 0..2 {
            assert_eq!(successes(&client, &api.url, 1480, 1480).await, 1480);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn the_end_of_a_burst_that_cannot_fit_is_refused_as_soon_as_that_shows() {
    let api = Api::script([ok().after(ms(200))]);
    let client = api.client(quick().concurrency(Concurrency::fixed(10)));
    let calls = Vec::from_iter((0..5000).map(|_| tokio::spawn(client.post(&api.url).send())));
    sleep(secs(5)).await;
    assert!(calls[2500..].iter().all(|call| call.is_finished()));
    let results = join_all(calls).await.into_iter().map(Result::unwrap);
    assert_eq!((results.filter(Result::is_ok).count(), api.count()), (1490, 1490));
}

#[tokio::test(start_paused = true)]
async fn a_reload_to_a_slower_rate_refuses_at_once_those_that_no_longer_fit() {
    let api = Api::script([ok()]);
    let resilience = quick().rate_limit(RateLimit::per_second(10)).build().unwrap();
    let client = api.client_with(&resilience);
    let calls = Vec::from_iter((0..100).map(|_| tokio::spawn(client.get(&api.url).send())));
    sleep(ms(1)).await;
    resilience.reload(Config::new().rate_limit(RateLimit::per_second(1))).unwrap();
    sleep(ms(1)).await;
    assert_eq!(calls.iter().filter(|call| !call.is_finished()).count(), 29);
}

#[tokio::test(start_paused = true)]
async fn the_time_is_that_of_the_route_at_most_half_the_deadline_and_ages_out() {
    let api = Api::from_fn(|seen| ok().after(if seen.path == "/slow" { secs(9) } else { ms(10) }));
    let named = NamedApi::new("crm", &api.url).rate_limit(RateLimit::per_second(1));
    let named = ["/slow", "/quick"].map(Route::new).into_iter().fold(named, NamedApi::route);
    let client = api.client(quick().deadline(ms(10_500)).api(named));
    let queued = async |path| {
        sleep(secs(1)).await;
        successes(&client, &api.at(path), 20, 20).await
    };
    for path in ["/quick", "/slow"] {
        client.get(api.at(path)).send().await.unwrap();
    }
    assert_eq!(queued("/quick").await, 11);
    // It has no route, and so goes by the whole API.
    assert_eq!(queued("/other").await, 6);
    sleep(secs(180)).await;
    assert_eq!(queued("/other").await, 11);
}

#[tokio::test(start_paused = true)]
async fn a_call_that_need_not_wait_is_sent_with_any_time_left() {
    let api = Api::script([ok().after(secs(5)), ok().after(ms(1))]);
    let client = api.client(quick().concurrency(Concurrency::fixed(1)));
    client.get(&api.url).send().await.unwrap();
    let hurried = client.get(&api.url).options(CallOptions::new().deadline(ms(5)));
    assert_eq!(hurried.send().await.unwrap().status(), 200);
}

#[tokio::test(start_paused = true)]
async fn a_limit_on_the_wait_keeps_the_goodput_and_is_named_in_the_refusal() {
    let api = Api::script([ok().after(ms(200))]);
    let client = api.client(quick().rate_limit(RateLimit::per_second(50)).max_queue_wait(secs(1)));
    let calls = offer(100, 20, |_| client.post(&api.url)).await;
    assert_eq!(calls.goodput(5..20), 50.0);
    assert!(calls.0.iter().all(|call| call.took <= ms(1200)));

    let hurried = || client.get(&api.url).options(CallOptions::new().max_queue_wait(ms(0))).send();
    let (sent, refused) = tokio::join!(biased; hurried(), hurried());
    assert_eq!(sent.unwrap().status(), 200);
    assert_eq!(
        refused.unwrap_err().to_string(),
        "the rate limit allows no request within the longest wait (`rate_limit`, `max_queue_wait`), \
         try again in 20.0ms; nothing was sent; stopped: rate_limited"
    );
}

#[tokio::test(start_paused = true)]
async fn a_backoff_that_leaves_too_little_time_returns_the_answer_in_hand() {
    let api = Api::script([status(503).after(ms(800))]);
    let builder = quick().deadline(secs(2)).backoff(Backoff::schedule([ms(500)]));
    let response = api.client(builder).get(&api.url).send().await.unwrap();
    assert_eq!((ending(&response), api.elapsed()), ((503, StopReason::Deadline), ms(800)));
}

#[tokio::test(start_paused = true)]
async fn a_credit_that_comes_too_late_returns_the_answer_in_hand() {
    let api = Api::from_fn(|seen| match seen.index {
        1 => ok().after(ms(1900)),
        _ => status(503).after(ms(200)),
    });
    let client = api.client(quick().retry_budget(RetryBudget::new(1, 0.0)));
    let holder = tokio::spawn(client.get(&api.url).send());
    sleep(ms(210)).await;
    let response = client.get(&api.url).options(CallOptions::new().deadline(secs(2))).send().await;
    assert_eq!(ending(&response.unwrap()), (503, StopReason::BudgetSpent));
    assert_eq!((holder.await.unwrap().unwrap().status().as_u16(), api.count()), (200, 3));
}

#[tokio::test(start_paused = true)]
async fn a_token_that_comes_too_late_is_not_used() {
    let api = Api::script([status(401).after(ms(200))]);
    let auth = Auth::bearer(&api.url, |_| async {
        sleep(ms(1700)).await;
        Ok(Token::new("new"))
    });
    let client = api.client(quick().deadline(secs(2)).auth(auth.initial_token(Token::new("old"))));
    let response = client.post(&api.url).send().await.unwrap();
    assert_eq!((ending(&response), api.count()), ((401, StopReason::Deadline), 1));
}

#[tokio::test(start_paused = true)]
async fn a_call_is_polled_as_often_in_a_long_queue_as_in_a_short_one() {
    let mut polls_a_call = Vec::new();
    for length in [1000, 10_000] {
        let api = Api::from_fn(|seen| status(if seen.index % 50 == 0 { 429 } else { 200 }));
        let client = api.client(quick().rate_limit(RateLimit::per_second(1000)).no_deadline());
        let polls = Arc::new(AtomicUsize::new(0));
        let calls = (0..length).map(|_| {
            let (polls, mut call) = (Arc::clone(&polls), Box::pin(client.post(&api.url).send()));
            tokio::spawn(poll_fn(move |cx| {
                polls.fetch_add(1, SeqCst);
                call.as_mut().poll(cx)
            }))
        });
        join_all(calls).await;
        assert_eq!(api.count(), length);
        polls_a_call.push(polls.load(SeqCst) / length);
    }
    assert!(polls_a_call.iter().all(|&polls| polls <= 4), "{polls_a_call:?}");
}

#[tokio::test(start_paused = true)]
async fn a_table_full_of_open_circuits_warns_once_a_minute() {
    let api = Api::script([status(502)]);
    let breaker = CircuitBreaker::default().min_attempts(1).min_duration(ms(0));
    let client = api.client(quick().circuit_breaker(breaker).max_partitions(4));
    logs::capture();
    for tenant in 0..100 {
        let call =
            client.post(&api.url).options(CallOptions::new().partition(format!("t{tenant}")));
        call.send().await.unwrap();
        sleep(secs(1)).await;
    }
    let warnings =
        logs::take().into_iter().filter(|it| it.starts_with("WARN partition table full"));
    assert_eq!(warnings.filter(|line| line.ends_with("max_partitions=4")).count(), 2);
}

#[tokio::test(start_paused = true)]
async fn an_api_that_needs_over_half_the_deadline_gets_it_once_calls_have_run_out() {
    let api = Api::script([ok().after(ms(700))]);
    let client = api.client(quick().rate_limit(RateLimit::per_second(50)).deadline(secs(1)));
    let calls = offer(100, 20, |_| client.post(&api.url)).await;
    assert_eq!((calls.goodput(5..20), calls.in_doubt(5..99)), (50.0, 0));
}

#[tokio::test(start_paused = true)]
async fn tenants_that_overload_a_shared_limit_learn_of_it_at_once() {
    let api = Api::script([ok().after(ms(100))]);
    let shared = RateLimit::per_second(20).across_partitions(true);
    let client =
        api.client(quick().rate_limit(shared).concurrency(Concurrency::fixed(5)).deadline(secs(5)));
    let tenant = |number: u32| CallOptions::new().partition((number % 7).to_string());
    let calls = offer(60, 40, |number| client.post(&api.url).options(tenant(number))).await;
    assert_eq!((calls.goodput(20..40), calls.in_doubt(0..99)), (20.0, 0));
    assert!(calls.during(20..40).filter(|call| call.took.is_zero()).count() >= 760);
}
