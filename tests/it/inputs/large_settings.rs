//! Settings at their limits and at ten times those, or very large where there is no limit.

use std::{iter, thread};

use reqwest::Method;
use reqwest::header::HeaderName;
use reqwest_resilience::{Api as NamedApi, Backoff, Config, RateLimit, Resilience, Route};

use super::{MB, assert_short};
use crate::support::*;

const URL: &str = "https://api.example.com";

/// Runs `work` with a quarter of the stack that a test or a tokio worker has.
fn on_a_small_stack(work: impl FnOnce() + Send + 'static) {
    thread::Builder::new().stack_size(512 * 1024).spawn(work).unwrap().join().unwrap();
}

fn with_url(url: String) -> Config {
    Config::new().api(NamedApi::new("a", url))
}

fn with_routes(routes: impl IntoIterator<Item = Route>) -> Config {
    Config::new().api(routes.into_iter().fold(NamedApi::new("a", URL), NamedApi::route))
}

#[test]
fn a_setting_works_at_its_limit_and_is_refused_past_it() {
    type WithSize = fn(usize) -> Config;
    let limits: [(usize, &str, WithSize); 11] = [
        (1000, "1000 APIs", |size| {
            let apis = (0..size).map(|n| NamedApi::new(n.to_string(), format!("{URL}/{n}")));
            apis.fold(Config::new(), Config::api)
        }),
        (1000, "1000 routes", |size| with_routes((0..size).map(|n| Route::new(format!("/{n}"))))),
        (64, "64 endpoints", |size| {
            let endpoints = (0..size).map(|n| format!("{URL}/{n}"));
            Config::new().api(NamedApi::new("a", URL).endpoints(endpoints))
        }),
        (64, "64 methods", |size| {
            let methods = (0..size).map(|n| format!("M{n}").parse::<Method>().unwrap());
            with_routes([Route::new("/").methods(methods)])
        }),
        (64, "64 segments", |size| with_routes([Route::new("/{a}".repeat(size))])),
        (64, "64 segments", |size| with_url(format!("{URL}{}", "/a".repeat(size)))),
        (8192, "8192 bytes", |size| with_routes([Route::new(format!("{:a<size$}", "/"))])),
        (8192, "8192 bytes", |size| with_url(format!("{URL}{:a<size$}", "/"))),
        (128, "128 bytes", |size| Config::new().api(NamedApi::new("a".repeat(size), URL))),
        (128, "128 bytes", |size| with_routes([Route::new("/").name("a".repeat(size))])),
        (10_000, "10000 waits", |size| Config::new().backoff(Backoff::schedule(vec![ms(1); size]))),
    ];
    on_a_small_stack(move || {
        for (limit, rule, with_size) in limits {
            let resilience = Resilience::builder().config(with_size(limit)).build().unwrap();
            resilience.reload(with_size(limit)).unwrap();
            for size in [limit + 1, (limit * 10).min(65_000)] {
                let error = resilience.reload(with_size(size)).expect_err(rule);
                assert_short(&full_text(&error), rule);
            }
        }
    });
}

#[test]
fn a_url_of_very_many_segments_does_not_overflow_the_stack() {
    on_a_small_stack(|| {
        let config = with_url(format!("{URL}{}", "/a".repeat(100_000)));
        assert_short(&Resilience::default().reload(config).unwrap_err().to_string(), "apis.a.url");
    });
}

#[test]
fn a_schedule_without_an_end_is_refused() {
    let builder = Resilience::builder().backoff(Backoff::schedule(iter::repeat(secs(1))));
    assert_short(&builder.build().unwrap_err().to_string(), "10000 waits");
}

#[tokio::test(start_paused = true)]
async fn each_of_many_origins_has_its_own_settings() {
    let origin = |n: usize| format!("https://{n}.example.com");
    let header = |name: String| HeaderName::try_from(name).unwrap();
    let (mut code, mut file) = (quick(), Config::new());
    for n in 0..20_000 {
        code = code.idempotency_keys_for(origin(n), header(format!("code-{n}")));
        code = code.rate_limit_for(origin(n), RateLimit::per_second(1));
        let n = 29_999 - n;
        file = file.idempotency_keys_for(origin(n), header(format!("file-{n}")));
        file = file.rate_limit_for(origin(n), RateLimit::per_second(2)).propagate_to(origin(n));
    }
    let resilience = code.config(file).build().unwrap();
    for (n, from, gap) in [(0, "code", 1000), (9999, "code", 1000), (10_000, "file", 500)] {
        let api = Api::script([ok()]);
        for _ in 0..2 {
            api.client_with(&resilience).post(origin(n)).send().await.unwrap();
        }
        assert_ne!(api.headers(&format!("{from}-{n}"))[0], "-");
        assert_eq!(api.headers("x-request-attempt")[0] == "1", from == "file");
        assert_eq!(api.times(), [0, gap]);
    }
}

#[test]
fn an_error_quotes_little_of_a_long_value() {
    let long = "é".repeat(MB);
    let origin = format!("https://{}", "h".repeat(MB));
    let method = "M".repeat(MB).parse::<Method>().unwrap();
    let code = NamedApi::new("a", URL).route(Route::new("/").methods([method]));
    let resilience = Resilience::builder().api(code).build().unwrap();
    for (config, cause) in [
        (Config::new().api(NamedApi::new(&long, URL)), "128 bytes"),
        (with_url(long.clone()), "must be a URL"),
        (with_routes([Route::new(format!("/{long}"))]), "8192 bytes"),
        (with_routes([Route::new("/")]), "list both routes"),
        (Config::new().propagate_to(&long), "must be an origin"),
        (Config::new().propagate_to(&origin).propagate_to(&origin), "is given twice"),
        (Config::new().rate_limit_for(&origin, RateLimit::per_second(0)), "at least 1"),
    ] {
        assert_short(&full_text(&resilience.reload(config).unwrap_err()), cause);
    }
}

#[cfg(feature = "serde")]
mod files {
    use figment::Figment;
    use figment::providers::Serialized;
    use serde_json::json;

    use super::*;

    fn refusal(read: Result<Config, impl ToString>) -> String {
        match read {
            Ok(config) => Resilience::default().reload(config).unwrap_err().to_string(),
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn an_error_quotes_little_of_a_long_key_or_value_in_every_format() {
        let long = "k".repeat(100_000);
        for (file, cause) in [
            (json!({ &long: 1 }), "one of"),
            (json!({ "k\n".repeat(50_000): 1 }), "unknown field"),
            (json!({ "apis": { "a": { "hedge": { &long: 1 } } } }), "one of"),
            (json!({ "apis": { &long: { "deadline": 5 } } }), "a duration with a unit"),
            (json!({ "deadline": long }), "a duration with a unit"),
            (json!({ "apis": long }), "expected a"),
            (json!({ "rate_limit_for": { &long: "adaptive" } }), "must be an origin"),
        ] {
            for message in [
                refusal(toml::from_str(&toml::to_string(&file).unwrap())),
                refusal(serde_json::from_str(&file.to_string())),
                refusal(serde_norway::from_str(&serde_norway::to_string(&file).unwrap())),
                refusal(Figment::from(Serialized::defaults(&file)).extract()),
            ] {
                assert_short(&message, cause);
            }
        }
        let text = format!("{} = 1", "k".repeat(10 * MB));
        assert_short(&full_text(&toml::from_str::<Config>(&text).unwrap_err()), "line 1");
    }

    #[test]
    fn a_long_list_of_methods_is_refused() {
        let route = |method| json!({ "path": "/", "methods": vec![method; 100_000] });
        let file =
            json!({ "apis": { "a": { "url": URL, "routes": [route("GET"), route("PUT")] } } });
        assert_short(&refusal(serde_json::from_value(file)), "64 methods");
    }

    #[test]
    fn deep_nesting_is_refused() {
        on_a_small_stack(|| {
            for (open, close) in [("[", "]"), (r#"{"a":"#, "}")] {
                let value = format!("{}1{}", open.repeat(100_000), close.repeat(100_000));
                let text = format!(r#"{{ "deadline": {value} }}"#);
                assert_short(&refusal(serde_json::from_str(&text)), "`deadline");
            }
        });
    }
}
