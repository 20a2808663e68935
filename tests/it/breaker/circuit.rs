//! The circuit breaker.

use std::sync::{Arc, Mutex};

use reqwest_middleware::ClientWithMiddleware;
use reqwest_resilience::CircuitState::{self, Closed, HalfOpen, Open};
use reqwest_resilience::{
    CallOptions, CircuitBreaker, ErrorKind, History, RequestBuilderExt, Resilience,
    ResilienceBuilder,
};
use tokio::time::{sleep, timeout};

use crate::support::*;

/// An API that does what the path says, and a client with a default breaker and no retries.
struct Rig {
    api: Api,
    resilience: Resilience,
    client: ClientWithMiddleware,
    changes: Arc<Mutex<Vec<CircuitState>>>,
}

impl Rig {
    fn new(builder: ResilienceBuilder) -> Self {
        let api = Api::from_fn(|seen| match &*seen.path {
            "/slow" => ok().after(secs(8)),
            "/panic" => ok().header("x-panic", "1"),
            path => status(path[1..].parse().unwrap()).after(ms(1)),
        });
        let changes = Arc::<Mutex<Vec<_>>>::default();
        let log = Arc::clone(&changes);
        let breaker = CircuitBreaker::default()
            .on_change(move |change| log.lock().unwrap().push(change.state()));
        let resilience = builder.max_attempts(1).circuit_breaker(breaker).build().unwrap();
        Self { client: api.client_with(&resilience), api, resilience, changes }
    }

    /// Makes 20 calls over 2 s.
    async fn drum(&self, path: &str) {
        for _ in 0..20 {
            sleep(ms(100)).await;
            self.client.get(self.api.at(path)).send().await.unwrap();
        }
    }

    fn state(&self) -> CircuitState {
        self.resilience.circuit_state(&self.api.url.parse().unwrap())
    }

    fn changes(&self) -> Vec<CircuitState> {
        self.changes.lock().unwrap().clone()
    }
}

#[tokio::test(start_paused = true)]
async fn an_open_circuit_refuses_and_says_when_to_come_back() {
    let rig = Rig::new(quick());
    logs::capture();
    rig.drum("/503").await;
    assert_eq!(
        logs::take().iter().filter(|line| line.starts_with("WARN circuit opened")).count(),
        1
    );
    sleep(secs(1)).await;

    let error = rig.client.get(rig.api.at("/200")).send().await.unwrap_err();
    assert_eq!(
        (error.is_middleware(), ErrorKind::of(&error), rig.state()),
        (true, ErrorKind::CircuitOpen, Open)
    );
    let history = History::of_error(&error).unwrap();
    assert_eq!(
        (history.retry_after(), history.may_have_acted(), rig.api.count()),
        (Some(secs(4)), false, 20)
    );
    assert_eq!(
        error.to_string(),
        "the circuit is open (`circuit_breaker`), try again in 4.0s; nothing was sent; stopped: circuit_open"
    );
}

#[tokio::test(start_paused = true)]
async fn a_4xx_is_no_failure() {
    let rig = Rig::new(quick());
    for path in ["/404", "/408", "/429"] {
        rig.drum(path).await;
    }
    assert_eq!((rig.state(), rig.changes()), (Closed, vec![]));
}

#[tokio::test(start_paused = true)]
async fn an_outage_is_spared_and_recovery_is_noticed() {
    let api = Api::from_fn(|seen| {
        status(if (10..14).contains(&seen.at.as_secs()) { 503 } else { 200 }).after(ms(1))
    });
    let client = api.client(Resilience::builder().circuit_breaker(CircuitBreaker::default()));
    for _ in 0..2000 {
        tokio::spawn(client.get(&api.url).send());
        sleep(ms(10)).await;
    }
    let during =
        |millis: std::ops::Range<u128>| api.times().iter().filter(|at| millis.contains(at)).count();
    assert_eq!((during(12_000..14_000), during(18_000..19_000)), (0, 100));
}

#[tokio::test(start_paused = true)]
async fn slow_calls_from_before_the_trip_do_not_stand_in_for_the_one_probe() {
    let rig = Rig::new(quick());
    let slow = rig.api.at("/slow");
    let _early = [(); 10].map(|()| tokio::spawn(rig.client.get(&slow).send()));
    rig.drum("/503").await;
    sleep(secs(5)).await;
    assert_eq!(rig.state(), HalfOpen);

    let probe = tokio::spawn(rig.client.get(&slow).send());
    sleep(secs(2)).await;
    assert!(at_once(&rig.client, &slow, 100).await.iter().all(Result::is_err));
    assert_eq!((rig.api.count(), rig.changes()), (31, vec![Open, HalfOpen]));
    probe.await.unwrap().unwrap();
    assert_eq!(rig.changes(), [Open, HalfOpen, Closed]);
}

#[tokio::test(start_paused = true)]
async fn a_probe_that_is_dropped_or_panics_frees_its_slot() {
    let rig = Rig::new(quick().classifier(|outcome| {
        assert!(!outcome.headers()?.contains_key("x-panic"), "the classifier's own panic");
        None
    }));
    rig.drum("/503").await;
    sleep(secs(5)).await;
    timeout(secs(1), rig.client.get(rig.api.at("/slow")).send()).await.unwrap_err();
    assert!(
        tokio::spawn(rig.client.get(rig.api.at("/panic")).send()).await.unwrap_err().is_panic()
    );
    rig.client.get(rig.api.at("/200")).send().await.unwrap();
    assert_eq!((rig.api.count(), rig.changes()), (23, vec![Open, HalfOpen, Closed]));
}

#[tokio::test(start_paused = true)]
async fn other_ports_and_partitions_are_unaffected_and_do_not_evict_it() {
    let rig = Rig::new(quick().max_partitions(10));
    rig.drum("/503").await;
    rig.client.get("http://127.0.0.1:2/200").send().await.unwrap();
    for tenant in 0..200 {
        let options = CallOptions::new().partition(tenant.to_string());
        rig.client.get(rig.api.at("/200")).options(options).send().await.unwrap();
    }
    assert_eq!(rig.state(), Open);
}

#[tokio::test(start_paused = true)]
async fn tenants_with_open_circuits_do_not_push_out_the_pause_of_an_origin() {
    let throttled = || status(429).header("retry-after", "50");
    let api = Api::from_fn(move |seen| if seen.index == 20 { throttled() } else { status(502) });
    let breaker = CircuitBreaker::default().min_attempts(1).min_duration(ms(0));
    let limit = reqwest_resilience::RateLimit::per_second(1000).across_partitions(true);
    let builder = quick().max_attempts(1).max_partitions(4);
    let client = api.client(builder.circuit_breaker(breaker).rate_limit(limit));
    let call = |url: &str, tenant: u32| {
        client.get(url).options(CallOptions::new().partition(tenant.to_string())).send()
    };
    for tenant in 0..60 {
        let (url, status) =
            if tenant == 20 { ("http://127.0.0.1:2", 429) } else { (&*api.url, 502) };
        assert_eq!(call(url, tenant).await.unwrap().status(), status);
        tokio::time::sleep(ms(10)).await;
    }
    let refused = call("http://127.0.0.1:2", 60).await.unwrap_err();
    assert_eq!(ErrorKind::of(&refused), ErrorKind::RateLimited);
}

#[tokio::test(start_paused = true)]
async fn a_named_partition_has_a_circuit_of_its_own() {
    let api = Api::script([status(503)]);
    let breaker = CircuitBreaker::default().min_attempts(1).min_duration(ms(0));
    let breaker = breaker.on_change(|change| {
        assert_eq!((change.origin(), change.partition()), ("http://127.0.0.1:1", Some("a")))
    });
    let resilience = quick().circuit_breaker(breaker).build().unwrap();
    let client = api.client_with(&resilience);
    let call = || client.get(&api.url).options(CallOptions::new().partition("a")).send();
    call().await.unwrap();
    assert_eq!(ErrorKind::of(&call().await.unwrap_err()), ErrorKind::CircuitOpen);
    assert_eq!(resilience.circuit_state(&api.url.parse().unwrap()), Closed);
}

#[tokio::test(start_paused = true)]
async fn a_scope_with_little_time_left_does_not_open_the_circuit() {
    for (time_left, expected) in [(ms(100), Closed), (secs(2), Open)] {
        let rig = Rig::new(quick());
        for _ in 0..30 {
            let scope = reqwest_resilience::Scope::new().deadline(time_left);
            scope.run(rig.client.get(rig.api.at("/slow")).send()).await.unwrap_err();
        }
        assert_eq!(rig.state(), expected);
    }
}
