//! The `metrics` feature.

use std::collections::HashSet;

use metrics::Unit;
use metrics_exporter_prometheus::PrometheusBuilder;
use metrics_util::debugging::{DebugValue, DebuggingRecorder, Snapshotter};
use reqwest_resilience::{
    Auth, CallOptions, CircuitBreaker, Hedge, Operation, RateLimit, RequestBuilderExt, Token,
};

use crate::support::*;

/// Each series as `name{label=value,...} value`, where a histogram's value is its sum.
fn series(snapshotter: &Snapshotter) -> Vec<String> {
    let all = snapshotter.snapshot().into_vec().into_iter().map(|(key, _, _, value)| {
        let labels: Vec<_> =
            key.key().labels().map(|label| format!("{}={}", label.key(), label.value())).collect();
        let value = match value {
            DebugValue::Counter(count) => count as f64,
            DebugValue::Gauge(level) => level.0,
            DebugValue::Histogram(samples) => samples.iter().map(|sample| sample.0).sum(),
        };
        format!("{}{{{}}} {value:.1}", key.key().name(), labels.join(","))
    });
    all.collect()
}

#[tokio::test(start_paused = true)]
async fn a_call_is_counted() {
    let recorder = DebuggingRecorder::new();
    let _local = metrics::set_default_local_recorder(&recorder);
    let api = Api::script([status(503).after(ms(200))]);
    let builder = quick()
        .service("crm")
        .auth(Auth::bearer(&api.url, |_| async { Ok(Token::new("t")) }))
        .rate_limit(RateLimit::per_second(1))
        .circuit_breaker(CircuitBreaker::default().min_attempts(3).min_duration(ms(0)));
    let options = CallOptions::new().operation("find").entity_id("7");
    api.client(builder).get(&api.url).options(options).send().await.unwrap();

    let server = "server.address=127.0.0.1,server.port=1";
    let call = format!("{server},http.request.method=GET,service=crm,operation=find");
    let outcome = "http.response.status_code=503,error.type=503";
    assert_eq!(
        HashSet::from_iter(series(&recorder.snapshotter())),
        HashSet::from([
            format!("resilience.attempts{{{call},{outcome}}} 3.0"),
            format!("http.client.request.duration{{{call},{outcome}}} 0.6"),
            format!("resilience.retries{{{call}}} 2.0"),
            format!("resilience.give_ups{{{call},stop_reason=attempts_exhausted}} 1.0"),
            format!("resilience.circuit.state{{{server}}} 2.0"),
            format!("resilience.circuit.changes{{{server},state=open}} 1.0"),
            format!("resilience.limiter.wait{{{server}}} 1.6"),
            format!("resilience.token.refreshes{{{server},reason=missing,result=success}} 1.0"),
        ])
    );
}

#[tokio::test(start_paused = true)]
async fn labels_have_a_bounded_number_of_values() {
    let recorder = DebuggingRecorder::new();
    let _local = metrics::set_default_local_recorder(&recorder);
    let api = Api::script([ok()]);
    let client = api.client(quick());
    for n in 1..1000 {
        let name = format!("N{n}");
        let options =
            CallOptions::new().service(&name).operation(&name).entity_id(&name).partition(&name);
        let url = format!("http://127.0.{}.{}:{n}", n / 256, n % 256);
        client.request(name.parse().unwrap(), url).options(options).send().await.unwrap();
    }
    assert_eq!(series(&recorder.snapshotter()).len(), 2 * 101);
}

#[tokio::test(start_paused = true)]
async fn two_apis_at_one_origin_have_two_circuit_gauges() {
    let recorder = DebuggingRecorder::new();
    let _local = metrics::set_default_local_recorder(&recorder);
    let api = Api::script([status(502)]);
    let named = |name| reqwest_resilience::Api::new(name, api.at(&format!("/{name}")));
    let breaker = CircuitBreaker::default().min_attempts(1).min_duration(ms(0));
    let client = api.client(quick().circuit_breaker(breaker).api(named("a")).api(named("b")));
    for path in ["/a", "/b"] {
        client.get(api.at(path)).send().await.unwrap();
    }
    let series = series(&recorder.snapshotter());
    for name in ["a", "b"] {
        let labels = format!("server.address=127.0.0.1,server.port=1,api={name}");
        assert!(
            series.contains(&format!("resilience.circuit.state{{{labels}}} 2.0")),
            "{series:#?}"
        );
    }
}

/// The labels after `operation` of each series of one metric, sorted.
fn outcomes(series: &[String], name: &str) -> Vec<String> {
    let labels = series.iter().filter_map(|it| it.strip_prefix(name)?.split_once("operation="));
    let mut outcomes: Vec<_> = labels
        .map(|(_, rest)| rest.split_once('}').unwrap().0.trim_start_matches(',').to_owned())
        .collect();
    outcomes.sort();
    outcomes
}

#[tokio::test(start_paused = true)]
async fn a_failed_attempt_has_an_error_type() {
    for (step, expected) in [
        (ok(), "http.response.status_code=200"),
        (status(399), "http.response.status_code=399"),
        (status(400), "http.response.status_code=400,error.type=400"),
        (status(503), "http.response.status_code=503,error.type=503"),
        (status(999), "http.response.status_code=999,error.type=999"),
        (silence(), "error.type=read_timeout"),
    ] {
        let recorder = DebuggingRecorder::new();
        let _local = metrics::set_default_local_recorder(&recorder);
        let api = Api::script([step]);
        let _ = api.client(quick().max_attempts(1)).get(&api.url).send().await;
        let series = series(&recorder.snapshotter());
        assert_eq!(outcomes(&series, "http.client.request.duration"), [expected]);
        assert_eq!(outcomes(&series, "resilience.attempts"), [expected]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_attempt_does_not_look_like_a_success() {
    let recorder = DebuggingRecorder::new();
    let _local = metrics::set_default_local_recorder(&recorder);
    let api = Api::script([silence(), ok()]);
    api.client(quick().hedge(Hedge::after(ms(50)))).get(&api.url).send().await.unwrap();

    let (series, winner) = (series(&recorder.snapshotter()), "http.response.status_code=200");
    assert_eq!(outcomes(&series, "http.client.request.duration"), ["error.type=cancelled", winner]);
    assert_eq!(outcomes(&series, "resilience.attempts"), ["error.type=cancelled", winner]);
}

#[tokio::test(start_paused = true)]
async fn the_server_and_the_method_follow_the_conventions() {
    for (method, url, expected) in [
        ("GET", "https://[::1]", "server.address=::1,server.port=443,http.request.method=GET"),
        ("GET", "other://localhost", "server.address=localhost,http.request.method=GET"),
        ("get", "http://[::1]:1", "server.address=::1,server.port=1,http.request.method=_OTHER"),
    ] {
        let recorder = DebuggingRecorder::new();
        let _local = metrics::set_default_local_recorder(&recorder);
        let client = Api::script([ok()]).client(quick());
        client.request(method.parse().unwrap(), url).send().await.unwrap();
        let series = series(&recorder.snapshotter());
        let start = format!("http.client.request.duration{{{expected},service=");
        assert!(series.iter().any(|it| it.starts_with(&start)), "{series:#?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_recorder_that_is_installed_late_gets_every_unit_and_description() {
    let api = Api::script([ok(), silence(), ok(), status(503)]);
    let client = api.client(
        quick()
            .auth(Auth::bearer(&api.url, |_| async { Ok(Token::new("t")) }))
            .rate_limit(RateLimit::per_second(1))
            .hedge(Hedge::after(secs(2)))
            .circuit_breaker(CircuitBreaker::default().min_attempts(3).min_duration(ms(0))),
    );
    client.get(&api.url).send().await.unwrap();

    let recorder = DebuggingRecorder::new();
    let _local = metrics::set_default_local_recorder(&recorder);
    for _ in 0..2 {
        // A new partition needs a new token.
        client.get(&api.url).options(CallOptions::new().partition("p")).send().await.unwrap();
    }
    client.get(&api.url).send().await.unwrap();

    let mut units = HashSet::new();
    for (key, unit, description, _) in recorder.snapshotter().snapshot().into_vec() {
        assert!(description.is_some(), "{key:?}");
        units.insert((key.key().name().to_owned(), unit));
    }
    let expected = [
        ("http.client.request.duration", Some(Unit::Seconds)),
        ("resilience.limiter.wait", Some(Unit::Seconds)),
        ("resilience.attempts", Some(Unit::Count)),
        ("resilience.retries", Some(Unit::Count)),
        ("resilience.hedges", Some(Unit::Count)),
        ("resilience.give_ups", Some(Unit::Count)),
        ("resilience.circuit.changes", Some(Unit::Count)),
        ("resilience.token.refreshes", Some(Unit::Count)),
        ("resilience.circuit.state", None),
    ];
    assert_eq!(units, HashSet::from(expected.map(|(name, unit)| (name.to_owned(), unit))));
}

#[tokio::test(start_paused = true)]
async fn prometheus_adds_the_unit_to_a_name_only_on_request() {
    for (builder, name) in [
        (PrometheusBuilder::new(), "http_client_request_duration"),
        (
            PrometheusBuilder::new().with_recommended_naming(true),
            "http_client_request_duration_seconds",
        ),
    ] {
        let recorder = builder.build_recorder();
        let _local = metrics::set_default_local_recorder(&recorder);
        let api = Api::script([ok()]);
        api.client(quick()).get(&api.url).send().await.unwrap();
        let text = recorder.handle().render();
        let help = format!("# HELP {name} Duration of HTTP client requests.");
        assert!(text.lines().any(|line| line == help), "{text}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_endpoint_that_is_left_out_shows_in_a_gauge() {
    let recorder = DebuggingRecorder::new();
    let _local = metrics::set_default_local_recorder(&recorder);
    let api = regions::playing(|at, _| if at == 'a' { closed() } else { ok() });
    let client = api.client(quick().api(regions::regions()));
    assert_eq!(successes(&client, regions::URL, 5, 1).await, 5);
    let mut gauges = series(&recorder.snapshotter());
    gauges.retain(|it| it.starts_with("resilience.endpoint.left_out"));
    let labels = "server.address=127.0.0.1,server.port=2,api=shop,endpoint=0";
    assert_eq!(gauges, [format!("resilience.endpoint.left_out{{{labels}}} 1.0")]);
}

#[tokio::test(start_paused = true)]
async fn broken_bodies_and_the_runs_of_an_operation_are_counted() {
    let recorder = DebuggingRecorder::new();
    let _local = metrics::set_default_local_recorder(&recorder);
    let api = Api::script([ok().body("start").then_cut()]);
    let client = api.client(quick());
    let step = || async { client.get(&api.url).send().await.unwrap().text().await };
    Operation::new().run(step).await.unwrap_err();

    let call = "server.address=127.0.0.1,server.port=1,http.request.method=GET,service=,operation=";
    let series = series(&recorder.snapshotter());
    for expected in [
        format!("resilience.broken_bodies{{{call},error.type=connection_lost}} 3.0"),
        format!("resilience.retries{{{call}}} 2.0"),
        format!("resilience.give_ups{{{call},stop_reason=attempts_exhausted}} 1.0"),
    ] {
        assert!(series.contains(&expected), "{series:#?}");
    }
}
