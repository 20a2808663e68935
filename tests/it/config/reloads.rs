//! What a reload changes, and what it keeps.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use reqwest_middleware::ClientWithMiddleware;
use reqwest_resilience::{
    Api as NamedApi, Auth, Backoff, CallOptions, CircuitBreaker, CircuitState, Concurrency, Config,
    ErrorKind, RateLimit, RequestBuilderExt, Resilience, RetryBudget, Route, StopReason, Token,
};
use tokio::time::sleep;

use crate::support::*;

/// A server, and a client whose one API is all in its `Config`.
struct Rig {
    server: Api,
    resilience: Resilience,
    client: ClientWithMiddleware,
}

impl Rig {
    fn new(server: Api, settings: impl FnOnce(NamedApi) -> NamedApi) -> Self {
        let config = Config::new().api(settings(NamedApi::new("crm", &server.url)));
        let resilience = quick().config(config).build().unwrap();
        Self { client: server.client_with(&resilience), server, resilience }
    }

    fn reload(&self, settings: impl FnOnce(NamedApi) -> NamedApi) {
        let crm = settings(NamedApi::new("crm", &self.server.url));
        self.resilience.reload(Config::new().api(crm)).unwrap();
    }

    async fn get(&self) -> reqwest_middleware::Result<reqwest::Response> {
        self.client.get(&self.server.url).send().await
    }

    /// Starts `count` calls in order, reloads after `wait`, and gives each call's error.
    async fn reload_during(
        &self,
        count: usize,
        wait: Duration,
        settings: impl FnOnce(NamedApi) -> NamedApi,
    ) -> Vec<Option<ErrorKind>> {
        let calls = (0..count)
            .map(|n| tokio::spawn(self.client.get(self.server.at(&format!("/{n}"))).send()));
        let calls = futures_util::future::try_join_all(Vec::from_iter(calls));
        sleep(wait).await;
        self.reload(settings);
        calls.await.unwrap().into_iter().map(|it| it.err().map(|it| ErrorKind::of(&it))).collect()
    }
}

fn per_second(requests: u32) -> impl Fn(NamedApi) -> NamedApi {
    move |api| api.rate_limit(RateLimit::per_second(requests))
}

#[tokio::test(start_paused = true)]
async fn a_reload_replaces_the_whole_config_and_a_failed_one_changes_nothing() {
    let server = Api::script([status(503)]);
    let resilience = quick().max_attempts(2).config(Config::new().max_attempts(4)).build().unwrap();
    let client = server.client_with(&resilience.clone());
    let attempts =
        async || history(&client.get(&server.url).send().await.unwrap()).attempts().len();

    let half_good = Config::new().max_attempts(1).api(NamedApi::new("crm", "no URL"));
    assert!(resilience.reload(half_good).unwrap_err().to_string().contains("`apis.crm.url`"));
    assert_eq!(attempts().await, 4);
    resilience.reload(Config::new()).unwrap();
    assert_eq!(attempts().await, 2);
}

#[tokio::test(start_paused = true)]
async fn a_call_under_way_keeps_its_settings() {
    let rig = Rig::new(Api::script([status(503).after(secs(1))]), |api| api.max_attempts(3));
    let errors =
        rig.reload_during(1, ms(100), |api| api.max_attempts(1).read_timeout(ms(200))).await;
    assert_eq!((errors, rig.server.count()), (vec![None], 3));
    assert_eq!(ErrorKind::of(&rig.get().await.unwrap_err()), ErrorKind::ReadTimeout);
}

#[tokio::test(start_paused = true)]
async fn a_new_limit_applies_to_queued_calls_and_they_keep_their_places() {
    type Change = fn(NamedApi) -> NamedApi;
    let changes: [(Change, _); 5] = [
        (|api| per_second(10)(api), [0, 1000, 1100, 1200, 1300]),
        (|api| api.rate_limit(RateLimit::per_minute(30)), [0, 1000, 3000, 5000, 7000]),
        (|api| api, [0, 1000, 1050, 1050, 1050]),
        (|api| per_second(1)(api), [0, 1000, 2000, 3000, 4000]),
        (
            |api| api.route(Route::new("/{n}").rate_limit(RateLimit::per_second(2))),
            [0, 1000, 1050, 1545, 2045],
        ),
    ];
    for (change, times) in changes {
        let rig = Rig::new(Api::script([ok()]), per_second(1));
        assert_eq!(rig.reload_during(5, ms(1050), change).await, [None; 5]);
        assert_eq!(rig.server.times(), times);
        let paths = Vec::from_iter(rig.server.seen().into_iter().map(|it| it.path));
        assert_eq!(paths, ["/0", "/1", "/2", "/3", "/4"]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_new_cap_counts_the_attempts_already_in_flight() {
    let cap = |max| move |api: NamedApi| api.concurrency(Concurrency::fixed(max));
    for (before, after, times) in [(1, 3, [0, 500, 500, 1000]), (3, 1, [0, 0, 0, 1000])] {
        let rig = Rig::new(Api::script([ok().after(secs(1))]), cap(before));
        assert_eq!(rig.reload_during(4, ms(500), cap(after)).await, [None; 4]);
        assert_eq!(rig.server.times(), times);
    }
}

#[tokio::test(start_paused = true)]
async fn an_old_burst_does_not_stall_a_limit_without_one() {
    let rig =
        Rig::new(Api::script([ok()]), |api| api.rate_limit(RateLimit::per_second(1).burst(100)));
    at_once(&rig.client, &rig.server.url, 100).await;
    rig.reload(per_second(1));
    rig.get().await.unwrap();
    assert_eq!(rig.server.elapsed(), secs(1));
}

#[tokio::test(start_paused = true)]
async fn a_retry_obeys_a_limit_that_came_after_its_call() {
    let slow_retry = |api: NamedApi| api.backoff(Backoff::schedule([ms(100)]));
    let rig = Rig::new(Api::script([status(503), status(503), ok()]), slow_retry);
    rig.reload_during(2, ms(50), per_second(1)).await;
    let times = rig.server.times();
    assert_eq!(times[3] - times[2], 1000);
}

#[tokio::test(start_paused = true)]
async fn the_kill_switch_empties_the_queue_and_stops_retries() {
    let rig = Rig::new(Api::script([ok()]), per_second(1));
    let errors = rig.reload_during(3, ms(500), |api| per_second(1)(api).kill_switch(true)).await;
    assert_eq!(errors, [None, Some(ErrorKind::CircuitOpen), Some(ErrorKind::CircuitOpen)]);
    assert_eq!((rig.server.elapsed(), rig.server.count()), (ms(500), 1));
    rig.reload(per_second(1));
    assert_eq!(rig.get().await.unwrap().status(), 200);

    let rig = Rig::new(Api::script([status(503).after(secs(1))]), |api| api);
    let (response, ()) = tokio::join!(rig.get(), async { rig.reload(|api| api.kill_switch(true)) });
    assert_eq!(ending(&response.unwrap()), (503, StopReason::CircuitOpen));
    assert_eq!(rig.server.count(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_pause_and_a_learned_rate_survive() {
    let adaptive = |api: NamedApi| api.rate_limit(RateLimit::adaptive()).max_attempts(1);
    let rig = Rig::new(Api::script([status(429).header("retry-after", "7"), ok()]), adaptive);
    assert_eq!(rig.resilience.status()[0].requests_per_second(), Some(20.0));
    rig.get().await.unwrap();
    rig.reload(|api| adaptive(api).read_timeout(secs(1)));

    let status = &rig.resilience.status()[0];
    assert_eq!((status.requests_per_second(), status.paused_for()), (Some(5.0), Some(secs(7))));
    rig.get().await.unwrap();
    assert_eq!(rig.server.times(), [0, 7000]);
}

#[tokio::test(start_paused = true)]
async fn a_routes_pause_survives_a_new_name_or_a_new_pattern() {
    let route = |path, name| {
        move |api: NamedApi| {
            api.route(Route::new(path).name(name).rate_limit(RateLimit::per_second(9)))
        }
    };
    let rig = Rig::new(Api::script([status(429).header("retry-after", "7")]), route("/", "a"));
    rig.client.post(&rig.server.url).send().await.unwrap();
    for (path, name, is_paused) in [("/", "b", true), ("/{*all}", "b", true), ("/x", "c", false)] {
        rig.reload(route(path, name));
        assert_eq!(rig.resilience.status()[0].paused_for().is_some(), is_paused, "{path}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_spent_budget_stays_spent_until_its_capacity_grows() {
    let budget = |capacity| move |api: NamedApi| api.retry_budget(RetryBudget::new(capacity, 0.0));
    let rig = Rig::new(Api::script([status(503)]), budget(2));
    let attempts = async || history(&rig.get().await.unwrap()).attempts().len();
    assert_eq!(attempts().await, 3);
    rig.reload(budget(2));
    assert_eq!(attempts().await, 1);
    rig.reload(budget(3));
    assert_eq!(attempts().await, 2);
}

#[tokio::test(start_paused = true)]
async fn a_circuit_stays_with_its_url_or_its_name_but_not_with_another_server() {
    let breaker = || CircuitBreaker::default().min_attempts(1).min_duration(ms(0));
    let rig = Rig::new(Api::script([status(502)]), |api| api.circuit_breaker(breaker()));
    rig.get().await.unwrap();
    for (name, url, expected) in [
        ("renamed", rig.server.at("/"), CircuitState::Open),
        ("renamed", rig.server.at("/v2"), CircuitState::Open),
        ("renamed", "http://127.0.0.1:2/v2".into(), CircuitState::Closed),
    ] {
        let api = NamedApi::new(name, &url).circuit_breaker(breaker());
        rig.resilience.reload(Config::new().api(api)).unwrap();
        assert_eq!(rig.resilience.status()[0].circuit_state(), expected, "{url}");
    }
}

#[tokio::test(start_paused = true)]
async fn new_numbers_keep_the_codes_predicate_and_its_span() {
    let (url, faster) = (Api::script([ok()]).url, || RateLimit::per_second(100));
    for config in [Config::new().rate_limit(faster()), Config::new().rate_limit_for(&url, faster())]
    {
        let server = Api::script([status(403), ok()]);
        let code =
            RateLimit::per_second(1).throttled_when(|it| it.status().is_some_and(|it| it == 403));
        let resilience = quick().rate_limit(code.across_partitions(true)).build().unwrap();
        resilience.reload(config).unwrap();
        let client = server.client_with(&resilience);
        for tenant in ["a", "b"] {
            client.get(&url).options(CallOptions::new().partition(tenant)).send().await.unwrap();
        }
        assert_eq!(server.times(), [0, 250, 260]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_level_that_a_reload_adds_takes_over_a_pause() {
    let (url, slower) = (Api::script([ok()]).url, || RateLimit::per_second(1));
    let configs = [
        Config::new().api(NamedApi::new("crm", &url).rate_limit(slower())),
        Config::new().rate_limit_for(&url, slower()),
    ];
    for config in configs {
        for options in [CallOptions::new(), CallOptions::new().partition("tenant")] {
            let server = Api::script([status(429).header("retry-after", "7"), ok()]);
            let resilience = quick().rate_limit(RateLimit::per_second(10)).build().unwrap();
            let client = server.client_with(&resilience);
            let post = || client.post(&url).options(options.clone()).send();
            post().await.unwrap();
            let _ =
                tokio::join!(post(), post(), async { resilience.reload(config.clone()).unwrap() });
            assert_eq!(server.times(), [0, 7000, 8000]);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn an_api_that_a_reload_adds_takes_over_a_circuit_and_a_budget() {
    let server = Api::script([status(502)]);
    let breaker = CircuitBreaker::default().min_attempts(2).min_duration(ms(0));
    let resilience =
        quick().circuit_breaker(breaker).retry_budget(RetryBudget::new(1, 0.0)).build().unwrap();
    server.client_with(&resilience).get(&server.url).send().await.unwrap();

    let elsewhere = NamedApi::new("b", "http://127.0.0.1:2");
    resilience.reload(Config::new().api(NamedApi::new("a", &server.url)).api(elsewhere)).unwrap();
    let states = resilience.status().into_iter().map(|it| (it.circuit_state(), it.spent_budgets()));
    assert_eq!(Vec::from_iter(states), [(CircuitState::Open, 1), (CircuitState::Closed, 0)]);
}

/// A client that may send 10 requests a second, and is told to pause for 7 s at each `/429`.
struct Tenants {
    server: Api,
    resilience: Resilience,
    client: ClientWithMiddleware,
}

const ELSEWHERE: &str = "http://127.0.0.1:2";

impl Tenants {
    fn new() -> Self {
        let server = Api::from_fn(|seen| match seen.path.ends_with("/429") {
            true => status(429).header("retry-after", "7"),
            false => ok(),
        });
        let resilience = quick().rate_limit(RateLimit::per_second(10)).build().unwrap();
        Self { client: server.client_with(&resilience), server, resilience }
    }

    /// Makes a call, and gives the seconds that it waited.
    async fn wait(&self, tenant: &str, url: &str) -> u64 {
        let (start, options) = (self.server.elapsed(), CallOptions::new().partition(tenant));
        self.client.post(url).options(options).send().await.unwrap();
        (self.server.elapsed() - start).as_secs()
    }
}

#[tokio::test(start_paused = true)]
async fn a_new_level_takes_a_tenants_state_as_it_was_at_the_reload() {
    let url = Api::script([ok()]).url;
    let configs = [
        Config::new().api(NamedApi::new("crm", &url)),
        Config::new().rate_limit_for(&url, RateLimit::per_second(5)),
    ];
    for config in configs {
        let rig = Tenants::new();
        rig.wait("known", &url).await;
        rig.wait("paused", &rig.server.at("/429")).await;
        rig.resilience.reload(config).unwrap();
        for tenant in ["known", "new"] {
            rig.wait(tenant, &format!("{ELSEWHERE}/429")).await;
            assert_eq!(rig.wait(tenant, &url).await, 0, "{tenant}");
        }
        let hasty = CallOptions::new().partition("paused").deadline(secs(1));
        rig.client.post(ELSEWHERE).options(hasty).send().await.unwrap_err();
        assert_eq!(rig.wait("paused", &url).await, 6);
    }
}

#[tokio::test(start_paused = true)]
async fn a_tenants_pause_passes_through_levels_that_it_has_never_called() {
    let rig = Tenants::new();
    rig.wait("acme", &rig.server.at("/429")).await;
    let limited = Config::new().rate_limit_for(&rig.server.url, RateLimit::per_second(5));
    rig.resilience.reload(limited).unwrap();
    for path in ["/a", "/a/b", "/a/b/c"] {
        rig.resilience
            .reload(Config::new().api(NamedApi::new(path.replace('/', "_"), rig.server.at(path))))
            .unwrap();
    }
    assert_eq!(rig.wait("acme", &rig.server.at("/a/b/c")).await, 7);
}

#[tokio::test(start_paused = true)]
async fn a_new_api_has_nothing_for_a_tenant_until_it_calls() {
    let rig = Tenants::new();
    rig.wait("acme", &rig.server.at("/429")).await;
    let apis = ["a", "b"].map(|name| NamedApi::new(name, rig.server.at(&format!("/{name}"))));
    rig.resilience.reload(apis.into_iter().fold(Config::new(), Config::api)).unwrap();
    let hasty = CallOptions::new().partition("acme").deadline(secs(1));
    rig.client.post(rig.server.at("/a")).options(hasty).send().await.unwrap_err();
    let pauses = rig.resilience.status().into_iter().map(|api| api.paused_for());
    assert_eq!(Vec::from_iter(pauses), [Some(secs(7)), None]);
}

/// Queues 100 calls below `/crm` for each of two tenants. Gives how many a reload wakes.
async fn woken_by_reload(before: Config, after: Config) -> usize {
    let server = Api::script([ok()]);
    let limit = RateLimit::per_second(1);
    let resilience = quick().no_deadline().rate_limit(limit).config(before).build().unwrap();
    let client = server.client_with(&resilience);
    let polls = Arc::new(Vec::from_iter((0..202).map(|_| AtomicUsize::new(0))));
    for number in 0..202 {
        let options = CallOptions::new().partition(["a", "b"][number % 2]);
        let request = client.get(server.at(&format!("/crm/{}", number / 2))).options(options);
        let (polls, mut call) = (Arc::clone(&polls), Box::pin(request.send()));
        tokio::spawn(poll_fn(move |cx| {
            polls[number].fetch_add(1, SeqCst);
            call.as_mut().poll(cx)
        }));
    }
    sleep(ms(100)).await;
    assert_eq!(server.count(), 2);
    polls.iter().for_each(|polls| polls.store(0, SeqCst));
    resilience.reload(after).unwrap();
    sleep(ms(100)).await;
    polls.iter().filter(|polls| polls.load(SeqCst) > 0).count()
}

#[tokio::test(start_paused = true)]
async fn a_reload_wakes_only_the_queued_calls_that_it_concerns() {
    let url = Api::script([ok()]).url;
    let api = |name: &str, path: &str| NamedApi::new(name, format!("{url}{path}"));
    let (crm, none, slower) = (|| api("crm", "/crm"), Config::new, RateLimit::per_minute(59));
    let with = |api| Config::new().api(api);
    let route = |path| Route::new(path).kill_switch(true);
    let (nobody, heads, all) = (0, 2, 200);
    for (case, before, after, expected) in [
        ("no change", none(), none(), nobody),
        ("a timeout", with(crm()), with(crm().read_timeout(secs(1))), nobody),
        ("a plain route", with(crm()), with(crm().route(Route::new("/7"))), nobody),
        (
            "an API beside it",
            with(crm()),
            with(crm()).api(api("b", "/b").kill_switch(true)),
            nobody,
        ),
        ("an API elsewhere", none(), with(NamedApi::new("b", ELSEWHERE)), nobody),
        ("the client's rate", none(), none().rate_limit(slower.clone()), heads),
        ("the API's rate", with(crm()), with(crm().rate_limit(slower.clone())), heads),
        ("the kill switch", none(), none().kill_switch(true), all),
        ("a route's kill switch", with(crm()), with(crm().route(route("/7"))), all),
        (
            "a route's path",
            with(crm().route(route("/x").name("r"))),
            with(crm().route(route("/7").name("r"))),
            all,
        ),
        ("another limit", with(crm()), with(crm().concurrency(Concurrency::fixed(9))), all),
        ("the origin's rate", none(), none().rate_limit_for(&url, slower.clone()), all),
        ("a first API", none(), with(crm()), all),
        ("an API below it", with(crm()), with(crm()).api(api("b", "/crm/7")), all),
        ("no API", with(crm()), none(), all),
    ] {
        assert_eq!(woken_by_reload(before, after).await, expected, "{case}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_queued_call_that_one_reload_has_moved_hears_of_the_next() {
    let rig = Tenants::new();
    let crm = NamedApi::new("crm", &rig.server.url);
    let reloads = async {
        for api in [crm.clone(), crm.clone().read_timeout(secs(1)), crm.clone().no_rate_limit()] {
            sleep(ms(10)).await;
            rig.resilience.reload(Config::new().api(api)).unwrap();
        }
    };
    tokio::join!(at_once(&rig.client, &rig.server.url, 4), reloads);
    assert_eq!(rig.server.times(), [0, 30, 30, 30]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn a_thousand_reloads_under_load_lose_nothing_and_keep_no_old_settings() {
    let server =
        Api::from_fn(|seen| if seen.path == "/dead" { status(502) } else { ok().after(ms(1)) });
    let refreshes = Arc::new(AtomicUsize::new(0));
    let counter = Arc::clone(&refreshes);
    let auth = Auth::bearer(&server.url, move |_| {
        counter.fetch_add(1, SeqCst);
        async { Ok(Token::new("t")) }
    });
    // Each config's classifier holds this, so its count shows how many configs are still in memory.
    let witness = Arc::new(());
    let config = |n: u32| {
        let witness = Arc::clone(&witness);
        let limit = RateLimit::per_second(5000 + n).across_partitions(true);
        let cap = Concurrency::fixed(2 + n % 5).across_partitions(true);
        let route = Route::new("/{n}").rate_limit(RateLimit::per_second(9000 - n));
        let live = NamedApi::new("live", server.at("/live"))
            .rate_limit(limit)
            .concurrency(cap)
            .classifier(move |_| {
                let _held = &witness;
                None
            });
        let breaker = CircuitBreaker::default().min_attempts(1).min_duration(ms(0));
        let dead =
            NamedApi::new("dead", server.at("/dead")).circuit_breaker(breaker.open_for(secs(3600)));
        Config::new().api(if n.is_multiple_of(3) { live } else { live.route(route) }).api(dead)
    };
    let resilience = quick().auth(auth).no_deadline().config(config(0)).build().unwrap();
    let client = server.client_with(&resilience);
    client.get(server.at("/dead")).send().await.unwrap();

    let reloads = Arc::new(AtomicUsize::new(0));
    let callers = Vec::from_iter((0..16).map(|task| {
        let (client, url, reloads) = (client.clone(), server.at("/live/7"), Arc::clone(&reloads));
        tokio::spawn(async move {
            let (tenant, mut calls) = (CallOptions::new().partition(format!("{}", task % 4)), 0);
            while calls == 0 || reloads.load(SeqCst) < 1000 {
                assert_eq!(
                    client.get(&url).options(tenant.clone()).send().await.unwrap().status(),
                    200
                );
                calls += 1;
            }
            calls
        })
    }));
    for n in 1..=1000 {
        resilience.reload(config(n)).unwrap();
        reloads.fetch_add(1, SeqCst);
        sleep(ms(1)).await;
    }
    let calls: usize = futures_util::future::try_join_all(callers).await.unwrap().into_iter().sum();

    assert_eq!(server.count(), 1 + calls);
    assert_eq!(refreshes.load(SeqCst), 1 + 4);
    let status = resilience.status();
    assert_eq!((status[0].circuit_state(), status[1].queued()), (CircuitState::Open, 0));
    assert_eq!(Arc::strong_count(&witness), 2);
}

#[test]
fn a_reload_that_removes_an_api_is_a_warning() {
    let with_api = || Config::new().api(reqwest_resilience::Api::new("crm", "http://127.0.0.1:1"));
    let resilience = Resilience::builder().config(with_api()).build().unwrap();
    for (config, level) in [(with_api(), "INFO"), (Config::new(), "WARN")] {
        logs::capture();
        resilience.reload(config).unwrap();
        let line = logs::take().concat();
        assert!(line.contains(level), "{line}");
    }
}
