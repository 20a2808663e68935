//! Sharing without a store is refused. `tests/replicas` has what happens with one.

use reqwest_resilience::{Api, Config, CostLimit, RateLimit, Resilience, Route};

const URL: &str = "https://crm.example.com";

#[test]
fn a_shared_limit_needs_a_store_at_every_level() {
    let (rate, cost) = (RateLimit::adaptive().shared(true), CostLimit::per_minute(9).shared(true));
    let route = Route::new("/a").cost_limit(cost.clone());
    for (config, setting) in [
        (Config::new().rate_limit(rate.clone()), "`rate_limit.shared`"),
        (Config::new().cost_limit(cost), "`cost_limit.shared`"),
        (Config::new().rate_limit_for(URL, rate.clone()), "`rate_limit_for`"),
        (Config::new().api(Api::new("crm", URL).rate_limit(rate)), "`apis.crm.rate_limit.shared`"),
        (
            Config::new().api(Api::new("crm", URL).route(route)),
            "`apis.crm.routes[0].cost_limit.shared`",
        ),
    ] {
        let at_build = Resilience::builder().config(config.clone()).build().unwrap_err();
        for error in [at_build, Resilience::default().reload(config).unwrap_err()] {
            let error = error.to_string();
            assert!(error.contains(setting) && error.contains("`shared_state`"), "{error}");
        }
    }
}

#[cfg(feature = "serde")]
#[test]
fn a_file_can_ask_for_it() {
    for limit in ["rate_limit = { requests = 5", "cost_limit = { units = 5"] {
        let config = |shared| toml::from_str(&format!("{limit}, per = '1s', shared = {shared} }}"));
        let resilience = Resilience::builder().config(config(false).unwrap()).build().unwrap();
        assert!(toml::to_string(&resilience.config()).unwrap().contains("shared = false"));
        assert!(resilience.reload(config(true).unwrap()).is_err());
    }
}

#[cfg(feature = "valkey")]
#[test]
fn a_shared_token_needs_a_store() {
    let auth = reqwest_resilience::Auth::bearer(URL, |_| std::future::pending()).shared([7; 32]);
    assert!(!format!("{auth:?}").contains("7, 7"));
    let error = Resilience::builder().auth(auth).build().unwrap_err().to_string();
    assert!(error.contains("`auth.shared`") && error.contains("`shared_state`"), "{error}");
}
