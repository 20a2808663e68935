//! The `metrics` feature.

use std::collections::HashSet;

use metrics_util::debugging::{DebugValue, DebuggingRecorder, Snapshotter};
use reqwest_resilience::{Auth, CallOptions, CircuitBreaker, RateLimit, RequestBuilderExt, Token};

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
    assert_eq!(
        HashSet::from_iter(series(&recorder.snapshotter())),
        HashSet::from([
            format!("resilience.attempts{{{call},http.response.status_code=503}} 3.0"),
            format!("http.client.request.duration{{{call},http.response.status_code=503}} 0.6"),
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
