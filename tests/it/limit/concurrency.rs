//! The limit on calls in flight: who needs a slot, and for how long.

use std::sync::{Arc, OnceLock};

use futures_util::future::join_all;
use reqwest_middleware::ClientWithMiddleware;
use reqwest_resilience::{
    Api as NamedApi, Auth, CallOptions, Concurrency, Config, ErrorKind, Hedge, RateLimit,
    RequestBuilderExt, ResilienceBuilder, Route, Token,
};
use tokio::time::sleep;

use crate::support::*;

fn one_slot() -> ResilienceBuilder {
    quick().concurrency(Concurrency::fixed(1))
}

/// A response that streams for three seconds.
fn streamed() -> Step {
    (0..3).fold(ok(), |step, _| step.chunk(secs(1), "data"))
}

#[tokio::test(start_paused = true)]
async fn a_slot_is_held_until_the_body_ends_is_dropped_or_lies_unread() {
    for (chunks_read, is_dropped, freed_at) in
        [(4, false, 3000), (1, true, 1000), (0, false, 2500), (2, false, 4500)]
    {
        let api = Api::script([streamed(), ok()]);
        let client = api.client(one_slot().read_timeout(ms(2500)));
        let mut response = client.get(&api.url).send().await.unwrap();
        let next = tokio::spawn(client.get(&api.url).send());
        for _ in 0..chunks_read {
            response.chunk().await.unwrap();
        }
        let _kept = (!is_dropped).then_some(response);
        next.await.unwrap().unwrap();
        assert_eq!(api.times(), [0, freed_at]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_slot_that_lapsed_is_not_given_back_again() {
    let api = Api::script([streamed(), ok().after(secs(1))]);
    let client = api.client(one_slot().read_timeout(secs(2)));
    let unread = client.get(&api.url).send().await.unwrap();
    client.get(&api.url).send().await.unwrap();
    unread.bytes().await.unwrap();
    at_once(&client, &api.url, 2).await;
    assert_eq!(api.times(), [0, 2000, 6000, 7000]);
}

#[tokio::test(start_paused = true)]
async fn a_body_that_was_read_ahead_or_broke_holds_no_slot() {
    let api = Api::script([ok().length(4).chunk(ms(10), "data"), ok().then_cut(), ok()]);
    let client = api.client(one_slot());
    let _whole = client.get(&api.url).send().await.unwrap();
    let mut broken = client.get(&api.url).send().await.unwrap();
    broken.chunk().await.unwrap_err();
    client.get(&api.url).send().await.unwrap();
    assert_eq!(api.times(), [0, 10, 15]);
}

#[tokio::test(start_paused = true)]
async fn a_retry_does_not_wait_for_the_slot_of_its_own_failure() {
    let api = Api::script([status(503).then_stall(), ok()]);
    assert_eq!(api.client(one_slot()).get(&api.url).send().await.unwrap().status(), 200);
    assert!(api.elapsed() < ms(50));
}

#[tokio::test(start_paused = true)]
async fn a_hedge_needs_a_free_slot() {
    for (slots, requests) in [(1, 1), (2, 2)] {
        let api = Api::script([ok().after(secs(1))]);
        let builder = quick().concurrency(Concurrency::fixed(slots)).hedge(Hedge::after(ms(10)));
        api.client(builder).get(&api.url).send().await.unwrap();
        assert_eq!(api.count(), requests);
    }
}

#[tokio::test(start_paused = true)]
async fn calls_of_a_body_factory_a_signer_or_a_refresher_need_no_slot() {
    let capped = || quick().concurrency(Concurrency::fixed(2));
    for builder in [capped(), capped().rate_limit(RateLimit::per_second(100))] {
        let api = Api::from_fn(|seen| ok().after(if seen.path == "/" { secs(2) } else { ms(10) }));
        let own = Arc::new(OnceLock::<ClientWithMiddleware>::new());
        let fetch = {
            let (own, api) = (Arc::clone(&own), api.clone());
            move |path| {
                own.get().unwrap().get(api.at(path)).options(CallOptions::new().skip_auth()).send()
            }
        };
        let (for_token, for_key) = (fetch.clone(), fetch.clone());
        let auth = Auth::bearer(&api.url, move |_| {
            let fetching = for_token("/token");
            async { Ok(fetching.await.map(|_| Token::new("t").expires_in(secs(1)))?) }
        });
        let client = api.client(builder.auth(auth).signer(&api.url, move |context| {
            let fetching = for_key("/key");
            async { Ok(fetching.await.map(|_| context.into_request())?) }
        }));
        own.set(client.clone()).unwrap();

        let uploads = (0..4).map(|_| {
            let fetch = fetch.clone();
            let factory = move || {
                let fetching = fetch("/source");
                async { Ok(reqwest::Body::from(fetching.await?.bytes().await?)) }
            };
            client.put(&api.url).body_factory(factory).send()
        });
        assert_eq!(join_all(uploads).await.iter().filter(|it| it.is_ok()).count(), 4);
        let count = |path| api.seen().iter().filter(|it| it.path == path).count();
        assert!(["/token", "/key", "/source"].iter().all(|path| count(*path) >= 2));
        assert!(api.elapsed() < secs(5), "{:?}", api.elapsed());
    }
}

#[tokio::test(start_paused = true)]
async fn a_routes_limit_applies_with_its_apis_and_holds_up_no_other_call() {
    let api = Api::script([ok().after(secs(1))]);
    let route = Route::new("/report").concurrency(Concurrency::fixed(1));
    let named = NamedApi::new("crm", &api.url).concurrency(Concurrency::fixed(3)).route(route);
    let (client, report) = (api.client(quick().api(named)), api.at("/report"));
    tokio::join!(biased; at_once(&client, &report, 3), at_once(&client, &api.url, 4));
    let times = |path| {
        Vec::from_iter(api.seen().iter().filter(|it| it.path == path).map(|it| it.at.as_secs()))
    };
    assert_eq!((times("/report"), times("/")), (vec![0, 1, 2], vec![0, 0, 1, 1]));
}

#[tokio::test(start_paused = true)]
async fn tenants_have_their_own_slots_unless_the_limit_spans_them() {
    for (across, times) in [(false, [0, 0]), (true, [0, 1000])] {
        let api = Api::script([ok().after(secs(1))]);
        let code = quick().concurrency(Concurrency::fixed(9).across_partitions(across));
        let client = api.client(code.config(Config::new().concurrency(Concurrency::fixed(1))));
        let call = |name| client.get(&api.url).options(CallOptions::new().partition(name)).send();
        join_all(["a", "b"].map(call)).await;
        assert_eq!(api.times(), times);
    }
}

#[tokio::test(start_paused = true)]
async fn a_reload_applies_to_queued_calls_and_counts_those_in_flight() {
    let api = Api::script([ok().after(secs(1))]);
    let config = |slots| {
        Config::new().api(NamedApi::new("crm", &api.url).concurrency(Concurrency::fixed(slots)))
    };
    let resilience = quick().config(config(1)).build().unwrap();
    let client = api.client_with(&resilience);
    tokio::join!(at_once(&client, &api.url, 4), async {
        sleep(ms(500)).await;
        let status = &resilience.status()[0];
        assert_eq!((status.concurrency(), status.queued()), (Some(1), 3));
        resilience.reload(config(3)).unwrap();
    });
    assert_eq!(api.times(), [0, 500, 500, 1000]);
}

#[tokio::test(start_paused = true)]
async fn a_refusal_names_the_limit() {
    let api = Api::script([ok().after(secs(5))]);
    let client = api.client(one_slot());
    let hurried = client.get(&api.url).options(CallOptions::new().deadline(secs(1)));
    let (_, refused) = tokio::join!(biased; client.get(&api.url).send(), hurried.send());
    let error = refused.unwrap_err();
    assert_eq!(ErrorKind::of(&error), ErrorKind::RateLimited);
    assert!(error.to_string().contains("(`concurrency`, `deadline`)"), "{error}");
}

#[tokio::test(start_paused = true)]
async fn the_same_client_twice_in_a_stack_takes_one_slot() {
    let (api, resilience) = (Api::script([ok()]), one_slot().build().unwrap());
    let stack = reqwest_middleware::ClientBuilder::new(http().build().unwrap());
    let client = stack.with(resilience.clone()).with(resilience).with(api.clone()).build();
    assert_eq!(successes(&client, &api.url, 3, 3).await, 3);
}

#[tokio::test(start_paused = true)]
async fn a_backlog_at_one_limit_does_not_refuse_the_calls_that_share_another() {
    let rate = || RateLimit::per_second(10).across_partitions(true);
    let slow = || Route::new("/slow");
    let api = |api: &Api| NamedApi::new("crm", &api.url).rate_limit(rate());
    for case in 0..3 {
        let server =
            Api::from_fn(|seen| ok().after(if seen.path == "/slow" { secs(2) } else { ms(10) }));
        let client = server.client(quick().api(match case {
            0 => api(&server).concurrency(Concurrency::fixed(2)),
            1 => api(&server).route(slow().concurrency(Concurrency::fixed(1))),
            _ => api(&server).route(slow().rate_limit(RateLimit::per_second(6))),
        }));
        for _ in 0..400 {
            tokio::spawn(client.get(server.at("/slow")).send());
        }
        let other = CallOptions::new().partition("other").deadline(secs(5));
        let others = offer(2, 20, |_| client.get(&server.url).options(other.clone())).await;
        assert_eq!(others.goodput(0..40), 1.0, "case {case}");
    }
}

#[tokio::test(start_paused = true)]
async fn slow_calls_before_do_not_get_a_burst_of_quick_ones_refused() {
    let api = Api::from_fn(|seen| ok().after(if seen.index < 20 { secs(3) } else { ms(20) }));
    let client = api.client(quick().concurrency(Concurrency::fixed(4)));
    for calls in [20, 3000] {
        assert_eq!(successes(&client, &api.url, calls, calls).await, calls);
    }
}
