//! A call that is kept but not polled holds up no other call.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use futures_util::future::{join_all, poll_fn};
use futures_util::{FutureExt, StreamExt, stream};
use reqwest_middleware::{ClientWithMiddleware, RequestBuilder};
use reqwest_resilience::{
    Api as NamedApi, CallOptions, ClientService, Concurrency, CostLimit, ErrorKind, Hedge,
    RateLimit, RequestBuilderExt, ResilienceBuilder, Route,
};
use tokio::runtime::Builder;
use tokio::time::{sleep, timeout};
use tower::ServiceExt;

use crate::support::*;

const ITEMS: usize = 200;

fn per_second(requests: u32) -> ResilienceBuilder {
    quick().rate_limit(RateLimit::per_second(requests))
}

/// Fetches the items ten at a time, and runs the `body` of the loop for each.
async fn each_item(item: impl Fn() -> RequestBuilder, body: impl AsyncFn()) {
    let mut items = stream::iter(0..ITEMS).map(|_| item().send()).buffer_unordered(10);
    while let Some(item) = items.next().await {
        assert_eq!(item.unwrap().status(), 200);
        body().await;
    }
}

/// The loop whose body makes a call. Gives the time that it took.
async fn nested(api: &Api, builder: ResilienceBuilder) -> Duration {
    let client = api.client(builder);
    let body = async || assert_eq!(client.get(api.at("/body")).send().await.unwrap().status(), 200);
    each_item(|| client.get(api.at("/item")), body).await;
    assert_eq!(api.count(), 2 * ITEMS);
    api.elapsed()
}

/// Starts a call, and gives it without polling it again.
fn started(request: RequestBuilder) -> Pin<Box<impl Future<Output = u16>>> {
    let mut call = Box::pin(request.send().map(|result| result.unwrap().status().as_u16()));
    assert_eq!((&mut call).now_or_never(), None);
    call
}

fn named(client: &ClientWithMiddleware, api: &Api, name: &str) -> RequestBuilder {
    client.get(&api.url).header("name", name)
}

#[tokio::test(start_paused = true)]
async fn a_loop_that_calls_in_its_body_runs_at_the_rate_of_its_limit() {
    let rate = || RateLimit::per_second(50);
    let item = || Route::new("/item");
    let api = || NamedApi::new("crm", "http://127.0.0.1:1");
    let any = || Route::new("/{any}");
    for (case, builder) in [
        ("rate", per_second(50)),
        ("cost", quick().cost_limit(CostLimit::per_period(500, secs(1)).burst(10)).cost(10)),
        ("rate and slots", per_second(50).concurrency(Concurrency::fixed(3))),
        ("background items", quick().api(api().rate_limit(rate()).route(item().background(true)))),
        (
            "background body",
            quick().api(api().rate_limit(rate()).route(Route::new("/body").background(true))),
        ),
        (
            "a route of the items",
            quick().api(api().rate_limit(rate()).route(item().rate_limit(rate()))),
        ),
        (
            "a tight route",
            quick().api(api().concurrency(Concurrency::fixed(5)).route(any().rate_limit(rate()))),
        ),
        (
            "a tight API",
            quick().api(api().rate_limit(rate()).route(any().concurrency(Concurrency::fixed(5)))),
        ),
    ] {
        let api = Api::script([ok().after(ms(3))]);
        let took = nested(&api, builder).await;
        assert!(took <= ms(8100), "{case}: {took:?}");
        let times = api.times();
        assert!(times.windows(51).all(|window| window[50] - window[0] >= 995), "{case}");
    }
}

#[tokio::test(start_paused = true)]
async fn such_a_loop_lets_an_adaptive_rate_grow() {
    let api = Api::script([ok().after(ms(3))]);
    let took = nested(&api, quick().rate_limit(RateLimit::adaptive())).await;
    // At the rate at which it starts, it would take 20 s.
    assert!(took <= secs(6), "{took:?}");
}

#[tokio::test(start_paused = true)]
async fn such_a_loop_uses_up_each_window_of_a_bucket() {
    let counts = Arc::new([(); 60].map(|()| AtomicUsize::new(0)));
    let api = Api::from_fn(move |seen| {
        let used = counts[seen.at.as_secs() as usize / 5].fetch_add(1, SeqCst) + 1;
        let left = 100_usize.checked_sub(used).expect("the quota is exceeded");
        let reset = 5.0 - seen.at.as_secs_f64() % 5.0;
        ok().header("x-ratelimit-resource", "core")
            .header("x-ratelimit-remaining", left.to_string())
            .header("x-ratelimit-reset-after", format!("{reset:.3}"))
    });
    let took = nested(&api, quick().rate_limit(RateLimit::adaptive())).await;
    assert!((secs(15)..secs(20)).contains(&took), "{took:?}");
}

#[tokio::test(start_paused = true)]
async fn such_a_loop_gets_the_slot_that_its_item_has_freed() {
    for (concurrency, calls_in_a_row) in [
        (Concurrency::fixed(1), 400),
        (Concurrency::fixed(4), 250),
        (Concurrency::adaptive_up_to(4), 250),
        (Concurrency::adaptive(), 220),
    ] {
        let api = Api::script([ok().after(ms(100))]);
        let took = nested(&api, quick().concurrency(concurrency.clone())).await;
        assert!(took <= ms(105) * calls_in_a_row, "{concurrency:?}: {took:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn such_a_loop_works_over_the_tower_service() {
    let api = Api::script([ok()]);
    let service = ClientService::new(api.client(per_second(50)));
    let call =
        || service.clone().oneshot(http::Request::get(&api.url).body(String::new()).unwrap());
    let mut items = stream::iter(0..ITEMS).map(|_| call()).buffer_unordered(10);
    while let Some(item) = items.next().await {
        item.unwrap();
        call().await.unwrap();
    }
    assert!(api.elapsed() <= ms(8100), "{:?}", api.elapsed());
}

#[tokio::test(start_paused = true)]
async fn a_loop_with_a_slow_body_leaves_the_limit_to_other_tasks_and_its_own_calls_still_go() {
    let api = Api::script([ok().after(ms(3))]);
    let client = api.client(per_second(50).max_queue_wait(secs(1)));
    let (other, url) = (client.clone(), api.url.clone());
    let others = tokio::spawn(async move { offer(40, 20, |_| other.get(&url)).await });
    each_item(|| client.get(&api.url), async || sleep(secs(2)).await).await;
    let others = others.await.unwrap();
    assert_eq!(others.goodput(0..40), 20.0);
    assert!(others.0.iter().all(|call| call.took <= ms(100)));
}

#[tokio::test(start_paused = true)]
async fn a_call_that_select_has_left_passes_its_turn_on_and_gets_its_place_back() {
    let api = Api::script([ok()]);
    let client = api.client(per_second(1));
    let send = |name| named(&client, &api, name).send();
    send("a").await.unwrap();
    let mut kept = pin!(send("K"));
    tokio::select! {
        _ = &mut kept => unreachable!(),
        () = sleep(ms(10)) => {}
    }
    let others = ["b", "c", "d", "e"].map(|name| tokio::spawn(send(name)));
    sleep(ms(2500)).await;
    kept.await.unwrap();
    join_all(others).await;
    assert_eq!(api.headers("name").concat(), "abcKde");
    assert_eq!(api.times(), [0, 1002, 2000, 3000, 4000, 5000]);
}

#[tokio::test(start_paused = true)]
async fn a_call_that_is_absent_at_one_limit_leaves_its_others() {
    // The kept call is first at the rate of all tenants, and waits for its own tenant's slot.
    let api = Api::script([ok().after(secs(1)), ok()]);
    let rate = RateLimit::per_second(100).across_partitions(true);
    let route = Route::new("/{any}").rate_limit(rate);
    let crm = NamedApi::new("crm", &api.url).concurrency(Concurrency::fixed(1)).route(route);
    let client = api.client(quick().api(crm));
    let of = |tenant| client.get(api.at("/x")).options(CallOptions::new().partition(tenant));
    let slow = tokio::spawn(of("a").send());
    sleep(ms(100)).await;
    let kept = started(of("a"));
    slow.await.unwrap().unwrap();
    of("a").send().await.unwrap();
    assert_eq!(api.times(), [0, 1002]);
    assert_eq!(kept.await, 200);
}

#[tokio::test(start_paused = true)]
async fn they_do_not_get_a_call_refused() {
    // One polled call may be in front of them, and one behind.
    for (in_front, behind) in [(0, 0), (1, 0), (0, 1), (1, 1)] {
        let api = Api::script([ok()]);
        let client = api.client(per_second(1));
        let polled = async |count| {
            (0..count).for_each(|_| drop(tokio::spawn(client.get(&api.url).send())));
            sleep(ms(1)).await;
        };
        polled(1 + in_front).await;
        let _kept = [(); 20].map(|()| started(client.get(&api.url)));
        polled(behind).await;
        client.get(&api.url).options(CallOptions::new().deadline(secs(5))).send().await.unwrap();
        assert_eq!(api.elapsed().as_secs(), 1 + in_front + behind);
    }
}

#[tokio::test(start_paused = true)]
async fn they_do_not_get_a_call_dismissed_when_a_pause_begins() {
    let api = Api::script([status(429).header("retry-after", "10").after(ms(500)), ok()]);
    let client = api.client(per_second(1).max_attempts(1));
    let _polled = [(); 2].map(|()| tokio::spawn(client.get(&api.url).send()));
    sleep(ms(1)).await;
    let _kept = [(); 10].map(|()| started(client.get(&api.url)));
    client.get(&api.url).options(CallOptions::new().deadline(secs(15))).send().await.unwrap();
    assert_eq!(api.times(), [0, 10_500, 11_500]);
}

#[tokio::test(start_paused = true)]
async fn calls_that_are_polled_still_get_a_call_refused_at_once() {
    let api = Api::script([ok()]);
    let client = api.client(per_second(1));
    let _polled = [(); 20].map(|()| tokio::spawn(client.get(&api.url).send()));
    sleep(ms(1)).await;
    let refused = client.get(&api.url).options(CallOptions::new().deadline(secs(5))).send().await;
    assert_eq!(ErrorKind::of(&refused.unwrap_err()), ErrorKind::RateLimited);
    assert_eq!(api.elapsed(), ms(1));
}

#[tokio::test(start_paused = true)]
async fn they_keep_neither_a_hedge_nor_a_call_that_may_not_wait_from_an_idle_limit() {
    let api = Api::script([ok().after(secs(5)), ok()]);
    let client = api.client(per_second(10).hedge(Hedge::after(secs(1))));
    let hedged = tokio::spawn(client.get(&api.url).send());
    sleep(ms(1)).await;
    let _kept = started(client.get(&api.url));
    hedged.await.unwrap().unwrap();
    sleep(secs(1)).await;
    let at_once = CallOptions::new().max_queue_wait(Duration::ZERO);
    client.get(&api.url).options(at_once).send().await.unwrap();
    assert_eq!(api.times(), [0, 1000, 2000]);
}

#[tokio::test(start_paused = true)]
async fn a_short_absence_from_a_long_queue_wakes_few_of_its_calls() {
    let api = Api::script([ok()]);
    let client = api.client(per_second(100).deadline(secs(3600)));
    let polls = AtomicUsize::new(0);
    let counted = |_| {
        let (mut call, polls) = (Box::pin(client.get(&api.url).send()), &polls);
        poll_fn(move |cx| {
            polls.fetch_add(1, SeqCst);
            call.as_mut().poll(cx)
        })
    };
    let mut calls = stream::iter(0..5000).map(counted).buffer_unordered(5000);
    let mut polls_for = async |items, body| {
        for _ in 0..items {
            calls.next().await.unwrap().unwrap();
            sleep(body).await;
        }
        let _ = timeout(ms(1), calls.next()).await;
        polls.swap(0, SeqCst)
    };
    polls_for(2, ms(0)).await;
    let without_absence = polls_for(100, ms(0)).await;
    assert!(without_absence <= 400, "{without_absence}");
    let with_absence = polls_for(1, ms(20)).await;
    assert!(with_absence <= 11 * 64, "{with_absence}");
}

#[tokio::test(start_paused = true)]
async fn a_task_runs_only_while_a_call_waits() {
    let tasks = || tokio::runtime::Handle::current().metrics().num_alive_tasks();
    let api = Api::script([ok().after(secs(1))]);
    let client = api.client(quick().concurrency(Concurrency::fixed(1)));
    let _in_flight = started(client.get(&api.url));
    assert_eq!(tasks(), 0);
    let queued = [(); 3].map(|()| started(client.get(&api.url)));
    sleep(ms(10)).await;
    assert_eq!(tasks(), 1);
    drop(queued);
    sleep(ms(1)).await;
    assert_eq!(tasks(), 0);
}

#[test]
fn a_call_on_a_runtime_that_is_idle_or_gone_holds_up_no_other() {
    for is_gone in [false, true] {
        let runtime = || Builder::new_current_thread().enable_all().build().unwrap();
        let (first, second, api) = (runtime(), runtime(), Api::script([ok()]));
        let client = api.client(per_second(2));
        let _kept = first.block_on(async {
            client.get(&api.url).send().await.unwrap();
            [started(client.get(&api.url))]
        });
        let _idle = (!is_gone).then_some(first);
        second.block_on(client.get(&api.url).send()).unwrap();
        assert!(api.elapsed() < secs(20), "{:?}", api.elapsed());
    }
}

fn signing_for(time: Duration, builder: ResilienceBuilder) -> ResilienceBuilder {
    builder.signer("http://127.0.0.1:1", move |context| async move {
        sleep(time).await;
        Ok(context.into_request())
    })
}

#[tokio::test(start_paused = true)]
async fn a_call_that_is_left_in_its_signer_or_its_body_factory_passes_its_slot_on() {
    for has_signer in [true, false] {
        let api = Api::script([ok().after(secs(1))]);
        let builder = quick().concurrency(Concurrency::fixed(1));
        let client = api.client(if has_signer { signing_for(ms(10), builder) } else { builder });
        let factory = || sleep(ms(10)).map(|()| Ok(reqwest::Body::from("data")));
        let request = || match has_signer {
            true => client.put(&api.url),
            false => client.put(&api.url).body_factory(factory),
        };
        let kept = started(request());
        let other = tokio::spawn(request().send());
        sleep(ms(500)).await;
        assert_eq!(kept.await, 200);
        other.await.unwrap().unwrap();
        // It waits for the slot again, and a signature is made anew.
        assert_eq!(api.times(), [110, if has_signer { 1120 } else { 1110 }]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_that_is_polled_keeps_its_slot_through_a_slow_signer() {
    let api = Api::script([ok()]);
    let client = api.client(signing_for(secs(1), quick().concurrency(Concurrency::fixed(1))));
    at_once(&client, &api.url, 2).await;
    assert_eq!(api.times(), [1000, 2000]);
}

#[tokio::test(start_paused = true)]
async fn calls_that_come_back_from_their_signer_together_keep_to_the_rate() {
    let api = Api::script([ok()]);
    let client = api.client(signing_for(ms(10), per_second(1)));
    let mut kept = Vec::new();
    for _ in 0..3 {
        kept.push(started(client.get(&api.url)));
        sleep(secs(1)).await;
    }
    join_all(kept).await;
    assert_eq!(api.times(), [3000, 4010, 5010]);
}

#[tokio::test(start_paused = true)]
async fn calls_that_are_always_polled_late_still_get_past_their_signer() {
    let api = Api::script([ok()]);
    let client = api.client(signing_for(ms(10), per_second(2)));
    let mut calls = pin!(join_all([(); 3].map(|()| client.get(&api.url).send())));
    while (&mut calls).now_or_never().is_none() {
        sleep(ms(300)).await;
    }
    assert_eq!(api.count(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_loop_finishes_although_its_calls_lie_unpolled_for_about_the_default_deadline() {
    // Each call is left for nine runs of the body.
    for work in [3000, 3329, 5000, 40_000] {
        let api = Api::script([ok().after(ms(3))]);
        let client = api.client(per_second(50));
        let body = async || {
            client.get(&api.url).send().await.unwrap();
            sleep(ms(work)).await;
        };
        each_item(|| client.get(&api.url), body).await;
        assert!(api.elapsed() <= ms(work + 50) * ITEMS as u32, "{work}: {:?}", api.elapsed());
    }
}

#[tokio::test(start_paused = true)]
async fn an_absence_moves_the_default_deadline_but_not_one_that_the_user_set() {
    for (deadline, is_sent) in [(None, true), (Some(secs(30)), false)] {
        let api = Api::script([ok().after(secs(2))]);
        let client =
            api.client(deadline.into_iter().fold(per_second(1), |b, time| b.deadline(time)));
        let _first = tokio::spawn(client.get(&api.url).send());
        sleep(ms(1)).await;
        let mut kept = pin!(client.get(&api.url).send());
        assert!((&mut kept).now_or_never().is_none());
        sleep(secs(29)).await;
        assert_eq!(kept.await.is_ok(), is_sent);
    }
}
