//! Settings files as people write them.

use figment::Figment;
use figment::providers::{Format, Serialized, Toml};
use reqwest_resilience::{Api as NamedApi, Config, RateLimit, Resilience, Route};
use serde_json::{Value, json};

use crate::support::*;

const TOML: &str = r#"
read_timeout = "10s"

[apis.crm]
url = "https://crm.example.com/v2"
max_attempts = 4
rate_limit = { requests = 20, per = "1s" }
circuit_breaker = {}

[[apis.crm.routes]]
name = "lead_report"
path = "/leads/{id}/report"
methods = ["POST"]
read_only = true
read_timeout = "1m 30s"
"#;

const YAML: &str = "
read_timeout: 10 sec
apis:
  crm:
    url: https://CRM.example.com:443/v2/
    max_attempts: '4'
    rate_limit: { requests: 20, per: 1000ms }
    circuit_breaker: on
    routes:
      - name: lead_report
        path: /leads/{id}/report
        methods: post
        read_only: yes
        read_timeout: 1.5 min
";

const JSON: &str = r#"{ "read_timeout": "10S", "apis": { "crm": {
    "url": " https://crm.example.com/v2 ", "max_attempts": 4.0, "circuit_breaker": true,
    "rate_limit": { "requests": "20", "per": "1s" },
    "routes": [{ "name": "lead_report", "path": "/leads/{id}/report", "methods": ["Post"],
                 "read_only": "TRUE", "read_timeout": "90s" }] } } }"#;

/// The settings in force, in the one form in which they are written out.
fn in_force(config: Config) -> Value {
    serde_json::to_value(Resilience::builder().config(config).build().unwrap().config()).unwrap()
}

fn from_toml(text: &str) -> Value {
    in_force(toml::from_str(text).unwrap())
}

fn through_config_crate(
    text: &str,
    format: config::FileFormat,
    environment: &[(&str, &str)],
) -> Result<Config, config::ConfigError> {
    let variables = environment.iter().map(|&(name, value)| (name.into(), value.into()));
    let environment = config::Environment::with_prefix("APP").separator("__");
    config::Config::builder()
        .add_source(config::File::from_str(text, format))
        .add_source(environment.source(Some(variables.collect())))
        .build()?
        .try_deserialize()
}

#[test]
fn every_format_and_spelling_gives_the_same_settings() {
    let expected = json!({
        "read_timeout": "10s",
        "apis": { "crm": {
            "url": "https://crm.example.com/v2",
            "max_attempts": 4,
            "rate_limit": { "requests": 20, "per": "1s", "burst": 1 },
            "circuit_breaker": {
                "failure_rate": 0.5, "min_attempts": 20, "min_duration": "1s", "open_for": "5s",
            },
            "routes": [{
                "name": "lead_report", "path": "/leads/{id}/report", "methods": ["POST"],
                "read_only": true, "read_timeout": "1m 30s",
            }],
        } },
    });
    let from_notepad = format!("\u{feff}{}", TOML.replace('\n', "\r\n"));
    let configs: [Config; 8] = [
        toml::from_str(TOML).unwrap(),
        toml::from_str(&from_notepad).unwrap(),
        serde_norway::from_str(YAML).unwrap(),
        serde_json::from_str(JSON).unwrap(),
        Figment::from(Toml::string(TOML)).extract().unwrap(),
        through_config_crate(TOML, config::FileFormat::Toml, &[]).unwrap(),
        through_config_crate(YAML, config::FileFormat::Yaml, &[]).unwrap(),
        through_config_crate(JSON, config::FileFormat::Json, &[]).unwrap(),
    ];
    for (index, config) in configs.into_iter().enumerate() {
        assert_eq!(in_force(config), expected, "{index}");
    }
}

#[test]
fn the_environment_overrides_single_keys_with_text() {
    let variables = [
        ("APP__DEADLINE", "off"),
        ("APP__APIS__CRM__KILL_SWITCH", "true"),
        ("APP__APIS__CRM__RATE_LIMIT__REQUESTS", "5"),
        ("APP__APIS__CRM__CIRCUIT_BREAKER__FAILURE_RATE", "0.25"),
        ("APP__PROPAGATE_TO", "https://a.example.com, https://b.example.com/"),
    ];
    let by_figment =
        variables.iter().fold(Figment::from(Toml::string(TOML)), |figment, (name, value)| {
            let key = name["APP__".len()..].replace("__", ".").to_lowercase();
            figment.merge(Serialized::default(&key, value))
        });
    let by_config = through_config_crate(TOML, config::FileFormat::Toml, &variables);
    for settings in [by_figment.extract().unwrap(), by_config.unwrap()].map(in_force) {
        let crm = &settings["apis"]["crm"];
        assert_eq!(settings["deadline"], "off");
        assert_eq!(
            settings["propagate_to"],
            json!(["https://a.example.com", "https://b.example.com"])
        );
        assert_eq!(crm["kill_switch"], true);
        assert_eq!(
            (&crm["rate_limit"]["requests"], &crm["rate_limit"]["per"]),
            (&json!(5), &json!("1s"))
        );
        assert_eq!(crm["circuit_breaker"]["failure_rate"], 0.25);
    }
}

#[test]
fn short_forms_mean_what_long_forms_do() {
    for (short, long) in [
        (r#"rate_limit = "adaptive""#, "rate_limit = { adaptive = true }"),
        ("rate_limit = false", r#"rate_limit = "off""#),
        ("concurrency = 8", "concurrency = { max = '8' }"),
        ("concurrency = ' Adaptive'", "concurrency = { adaptive = true, max = 10000 }"),
        ("cost_limit = { units = 9, per = '1 min' }", "cost_limit = { units = '9', per = '60s' }"),
        ("no_deadline = true", r#"deadline = "none""#),
        (r#"deadline = "2 min""#, r#"deadline = "120s""#),
        (r#"deadline = "2M""#, r#"deadline = "120s""#),
        (r#"deadline = "1.5s""#, r#"deadline = "1500ms""#),
        (r#"repeat = "IfRejected""#, r#"repeat = "if_rejected""#),
        (r#"backoff = { base = "1s" }"#, r#"backoff = { base = "1s", cap = "10s" }"#),
    ] {
        assert_eq!(from_toml(short), from_toml(long), "{short}");
        assert_ne!(from_toml(short), json!({}), "{short}");
    }
}

#[test]
fn every_key_is_written_out_as_it_was_read() {
    let limit = json!({ "adaptive": true, "burst": 2, "across_partitions": true });
    let route = json!({
        "path": "/{*all}",
        "concurrency": { "max": 9, "adaptive": true, "across_partitions": true },
        "cost_limit": { "units": 5_000_000_000_u64, "per": "1m", "burst": 7, "across_partitions": false },
        "cost": 3, "background": true, "max_queue_wait": "1s",
    });
    let api = json!({
        "url": "https://d.example.com/", "read_only": true, "retry_budget": "unlimited",
        "hedge": "off", "rate_limit": "off", "total_timeout": "off",
        "concurrency": "off", "cost_limit": "off", "max_queue_wait": "off",
        "backoff": { "base": "1ms", "cap": "2ms" }, "routes": [route],
    });
    let everything = json!({
        "connect_timeout": "1s", "read_timeout": "2s", "deadline": "off", "total_timeout": "1h",
        "max_attempts": 4, "max_retries_on_500": 0, "backoff": ["100ms", "1s"], "max_retry_after": "5m",
        "repeat": "never", "idempotency_keys": true, "idempotency_header": "request-id",
        "classifier_peek": 10, "rate_limit": limit, "hedge": { "after": "50ms", "budget": 0.2 },
        "kill_switch": false, "replay_limit": 1, "read_ahead_limit": 2, "full_urls_in_errors": true,
        "strict_rejections": true, "cache_isolation": false,
        "retry_budget": { "capacity": 5, "earned_per_answer": 0.5 }, "circuit_breaker": "off",
        "service": "all", "max_partitions": 7, "propagate_to": ["https://a.example.com"],
        "idempotency_keys_for": { "https://b.example.com": "b-key" },
        "rate_limit_for": { "https://c.example.com": limit },
        "apis": { "d": api },
    });
    let config: Config = serde_json::from_value(everything.clone()).unwrap();
    assert_eq!(from_toml(&toml::to_string(&config).unwrap()), everything);
    let yaml = serde_norway::to_string(&config).unwrap();
    assert_eq!(in_force(serde_norway::from_str(&yaml).unwrap()), everything);
}

#[test]
fn a_file_can_name_what_the_code_has_defined() {
    let report = Route::new("/report").name("report").read_only(true);
    let crm = NamedApi::new("crm", "https://crm.example.com/v2").rate_limit(RateLimit::adaptive());
    let resilience = Resilience::builder().api(crm.route(report)).build().unwrap();
    let text =
        "[apis.crm]\nrate_limit = 'off'\n[[apis.crm.routes]]\nname = 'report'\ndeadline = '1m'";
    resilience.reload(toml::from_str(text).unwrap()).unwrap();
    assert_eq!(
        serde_json::to_value(resilience.config()).unwrap()["apis"]["crm"],
        json!({
            "url": "https://crm.example.com/v2",
            "rate_limit": "off",
            "routes": [{ "name": "report", "path": "/report", "read_only": true, "deadline": "1m" }],
        })
    );
}

#[test]
fn a_mistake_is_refused_with_its_place_in_every_format() {
    fn refusal<E: ToString>(read: Result<Config, E>) -> String {
        match read {
            Ok(config) => Resilience::default().reload(config).unwrap_err().to_string(),
            Err(error) => error.to_string(),
        }
    }
    let other_api = "[apis.sales]\nurl = 'https://crm.example.com/v2/'\n[apis.crm]";
    for (good, bad, place, cause) in [
        ("read_timeout = \"10s\"", "read_timout = '10s'", "read_timout", "unknown field"),
        ("max_attempts", "max_atempts", "apis.crm.max_atempts", "unknown field"),
        (
            "circuit_breaker = {}",
            "circuit_breaker = { open = '1s' }",
            "apis.crm.circuit_breaker.open",
            "unknown field",
        ),
        ("read_only = true", "circuit_breaker = {}", "routes[0].circuit_breaker", "unknown field"),
        ("\"10s\"", "10", "read_timeout", "with a unit"),
        ("\"1m 30s\"", "'90'", "apis.crm.routes[0].read_timeout", "with a unit"),
        ("\"1s\"", "1.5", "apis.crm.rate_limit.per", "with a unit"),
        ("\"1s\"", "'-1s'", "apis.crm.rate_limit.per", "with a unit"),
        ("\"1s\"", "'18446744073709551615s1000ms'", "apis.crm.rate_limit.per", "with a unit"),
        ("max_attempts = 4", "deadline = 0", "apis.crm.deadline", "above zero"),
        ("requests = 20", "requests = 0", "apis.crm.rate_limit.requests", "at least 1"),
        ("requests = 20", "requests = 0.5", "apis.crm.rate_limit.requests", "whole number"),
        (
            "requests = 20",
            "requests = 20, max_in_flight = 3",
            "apis.crm.rate_limit",
            "`concurrency`",
        ),
        ("requests = 20,", "", "apis.crm.rate_limit", "`requests` and `per`"),
        ("requests = 20", "adaptive = true, requests = 20", "apis.crm.rate_limit", "either"),
        ("{ requests = 20, per = \"1s\" }", "0", "apis.crm.rate_limit", "expected"),
        ("max_attempts = 4", "concurrency = 0", "apis.crm.concurrency", "at least 1"),
        ("max_attempts = 4", "concurrency = 'auto'", "apis.crm.concurrency", "adaptive"),
        ("max_attempts = 4", "concurrency = {}", "apis.crm.concurrency", "`max`"),
        ("max_attempts = 4", "cost_limit = { units = 9 }", "apis.crm.cost_limit", "missing"),
        (
            "read_only = true",
            "cost_limit = { units = 0, per = '1s' }",
            "routes[0].cost_limit.units",
            "at least 1",
        ),
        ("max_attempts = 4", "max_queue_wait = 5", "apis.crm.max_queue_wait", "with a unit"),
        ("= 4", "= -1", "apis.crm.max_attempts", "whole number"),
        ("max_attempts = 4", "repeat = 'twice'", "apis.crm.repeat", "if_rejected"),
        ("max_attempts = 4", "deadline = '1s'\nno_deadline = true", "apis.crm", "either"),
        ("[apis.crm]", other_api, ".url", "the same as"),
        ("url = \"https://crm.example.com/v2\"", "", "apis.crm.url", "missing"),
        ("path = \"/leads/{id}/report\"", "", "apis.crm.routes[0].path", "missing"),
        ("max_attempts = 4", "no_deadline = false", "apis.crm", "either"),
        ("\"POST\"", "'PSOT'", "apis.crm.routes[0].methods", "a method"),
        ("\"POST\"", "'*'", "apis.crm.routes[0].methods", "match all"),
        ("{id}", ":id", "apis.crm.routes[0].path", "`{name}`"),
        ("\"POST\"", "'GET POST'", "apis.crm.routes[0].methods", "a method"),
    ] {
        let text = TOML.replace(good, bad);
        let value: Value = toml::from_str(&text).unwrap();
        for message in [
            refusal(toml::from_str(&text)),
            refusal(serde_json::from_str(&value.to_string())),
            refusal(serde_norway::from_str(&serde_norway::to_string(&value).unwrap())),
            refusal(Figment::from(Toml::string(&text)).extract()),
            refusal(through_config_crate(&text, config::FileFormat::Toml, &[])),
        ] {
            assert!(message.contains(place), "{bad}: {message}");
            assert!(message.contains(cause), "{bad}: {message}");
        }
    }
}

#[test]
fn an_error_keeps_the_formats_line_number() {
    let error = toml::from_str::<Config>(&TOML.replace("= 4", "= 'four'")).unwrap_err();
    assert!(error.to_string().contains("line 6"), "{error}");
    let error = serde_json::from_str::<Config>(r#"{ "max_attempts": 2, }"#).unwrap_err();
    assert!(error.to_string().starts_with("trailing comma at line 1"), "{error}");
}

#[test]
fn an_empty_section_is_fine_but_an_empty_or_repeated_setting_is_not() {
    for text in ["", "# nothing yet", "apis:"] {
        assert_eq!(in_force(serde_norway::from_str(text).unwrap()), json!({}), "{text}");
    }
    let error = serde_norway::from_str::<Config>("circuit_breaker:").unwrap_err();
    assert!(error.to_string().contains("no value"), "{error}");

    let twice =
        r#"{ "apis": { "a": { "url": "http://a.example" }, "a": { "url": "http://b.example" } } }"#;
    let error = Resilience::default().reload(serde_json::from_str(twice).unwrap()).unwrap_err();
    assert!(error.to_string().contains("is given twice"), "{error}");
}

#[tokio::test(start_paused = true)]
async fn a_files_settings_reach_the_call_and_the_status_serializes() {
    let server =
        Api::script([status(502).after(secs(12)), status(429).header("retry-after", "60")]);
    let config = toml::from_str(&TOML.replace("https://crm.example.com", &server.url)).unwrap();
    let resilience = quick().deadline(secs(30)).config(config).build().unwrap();
    let response =
        server.client_with(&resilience).post(server.at("/v2/leads/7/report")).send().await;
    assert_eq!(
        history(&response.unwrap()).to_string(),
        "2 attempts (502, 429); stopped: deadline (see `deadline`)"
    );
    assert_eq!(
        serde_json::to_value(resilience.status()).unwrap(),
        json!([{
            "name": "crm", "kill_switch": false, "circuit_state": "closed", "open_circuits": 0,
            "spent_budgets": 0, "requests_per_second": 20.0, "concurrency": null, "queued": 0,
            "paused_for_ms": 60_000,
        }])
    );
}

#[test]
fn the_longest_duration_can_be_written_out_and_read_back() {
    let config = Config::new().read_timeout(std::time::Duration::MAX);
    let text = toml::to_string(&config).unwrap();
    assert_eq!(toml::to_string(&toml::from_str::<Config>(&text).unwrap()).unwrap(), text);
    assert!(text.contains("29years"), "{text}");
}
