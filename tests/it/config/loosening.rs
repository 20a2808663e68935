//! No setting that guards against a doubled write is dropped in silence.

use reqwest::StatusCode;
use reqwest_resilience::{Outcome, RateLimit, Repeat, Route};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn throttled_when_is_kept_beside_any_other_limit() {
    let limit = || RateLimit::per_second(100);
    let is = |code: StatusCode| move |outcome: &Outcome<'_>| outcome.status() == Some(code);
    let origin = "http://127.0.0.1:1";
    let base = || {
        quick()
            .repeat(Repeat::IfRejected)
            .rate_limit(limit().throttled_when(is(StatusCode::FORBIDDEN)))
    };
    let named = || reqwest_resilience::Api::new("crm", origin);
    let route = Route::new("/{*rest}").rate_limit(limit().throttled_when(is(StatusCode::GONE)));
    for (builder, code) in [
        (base().rate_limit_for(origin, limit()), 403),
        (base().rate_limit(limit()), 403),
        (base().api(named().rate_limit(limit())), 403),
        (base().api(named().route(route.clone())), 403),
        (base().api(named().route(route)), 410),
    ] {
        let api = Api::script([status(code), ok()]);
        assert_eq!(api.client(builder).post(api.at("/leads")).send().await.unwrap().status(), 200);
    }
}

#[cfg(feature = "serde")]
mod files {
    use reqwest_resilience::{Config, Resilience};

    use super::*;

    const CRM: &str = "[apis.crm]\nurl = 'http://127.0.0.1:1/v1'\n";
    const ROUTE: &str = "[[apis.crm.routes]]\npath = '/pay/{id}'\n";

    fn reload(old: &str, new: &str) -> Result<(), String> {
        let resilience = quick().config(toml::from_str(old).unwrap()).build().unwrap();
        resilience.reload(toml::from_str(new).unwrap()).map_err(|error| error.to_string())
    }

    #[test]
    fn a_file_that_is_cut_before_a_protection_is_refused() {
        for (start, rest, key) in [
            (String::new(), "repeat = 'never'", "`repeat`"),
            (String::new(), "strict_rejections = true", "`strict_rejections`"),
            (String::new(), &format!("{CRM}repeat = 'never'"), "`apis.crm.repeat`"),
            (format!("repeat = 'always'\n{CRM}"), "repeat = 'if_rejected'", "`apis.crm.repeat`"),
            (format!("idempotency_keys = true\n{CRM}"), "idempotency_keys = false", "_keys`"),
            (format!("{CRM}idempotency_keys = true\n"), "idempotency_header = 'x-id'", "_header`"),
            (CRM.into(), &format!("{ROUTE}repeat = 'never'"), "`apis.crm.routes[0].repeat`"),
            (format!("{CRM}{ROUTE}"), "repeat = 'never'", "`apis.crm.routes[0].repeat`"),
            (
                format!("{CRM}[[apis.crm.routes]]\npath = '/{{*all}}'\nread_only = true\n"),
                &format!("{ROUTE}read_only = false"),
                "`apis.crm.routes[1].read_only`",
            ),
        ] {
            let error = reload(&format!("{start}{rest}"), &start).unwrap_err();
            assert!(error.contains(key), "{start}{rest}: {error}");
        }
    }

    #[test]
    fn a_header_stays_while_any_level_below_it_sends_keys() {
        let api = || reqwest_resilience::Api::new("crm", "http://127.0.0.1:1/v1");
        let route = Route::new("/pay").idempotency_keys(true);
        let of_origin = "idempotency_keys_for = { 'http://127.0.0.1:1' = 'x-id' }";
        let of_client = "idempotency_header = 'x-id'";
        let of_api = "apis.crm.idempotency_header = 'x-id'";
        let elsewhere = reqwest_resilience::Api::new("other", "http://127.0.0.1:2");
        for (code, file, is_refused) in [
            (quick().idempotency_keys(true), of_origin, true),
            (quick().api(api().idempotency_keys(true)), of_origin, true),
            (quick().api(api().idempotency_keys(true)), of_client, true),
            (quick().api(api().route(route)), of_api, true),
            (quick().api(api()), of_origin, false),
            (quick().api(api()), of_client, false),
            (quick().api(elsewhere.idempotency_keys(true)), of_origin, false),
        ] {
            let resilience = code.config(toml::from_str(file).unwrap()).build().unwrap();
            let error = resilience.reload(Config::new()).err().map(|error| error.to_string());
            let names_header = error.map(|error| error.contains("idempotency_header`"));
            assert_eq!(names_header, is_refused.then_some(true), "{file}");
            let standard = file.replace("x-id", "idempotency-key");
            resilience.reload(toml::from_str(&standard).unwrap()).unwrap();
            resilience.reload(Config::new()).unwrap();
        }
    }

    #[test]
    fn a_file_may_loosen_by_giving_the_new_value_and_may_drop_all_else() {
        for (old, new) in [
            ("repeat = 'never'".into(), "repeat = 'if_idempotent'".into()),
            (format!("{CRM}{ROUTE}repeat = 'never'"), format!("{CRM}{ROUTE}repeat = 'always'")),
            (format!("{CRM}repeat = 'never'"), format!("repeat = 'never'\n{CRM}")),
            (
                format!("{CRM}repeat = 'never'"),
                format!("{}repeat = 'always'", CRM.replace("crm", "new")),
            ),
            (format!("repeat = 'always'\n{CRM}idempotency_keys = true"), String::new()),
            ("idempotency_keys = false\nread_timeout = '1s'".into(), String::new()),
        ] {
            assert_eq!(reload(&old, &new), Ok(()), "{old}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn after_a_refused_reload_a_write_over_get_is_still_sent_once() {
        let never = toml::from_str("repeat = 'never'").unwrap();
        let resilience = Resilience::builder().config(never).build().unwrap();
        resilience.reload(Config::new()).unwrap_err();
        let api = Api::script([closed(), ok()]);
        api.client_with(&resilience).get(&api.url).send().await.unwrap_err();
        assert_eq!(api.count(), 1);
    }

    #[test]
    fn a_list_from_a_variable_that_was_never_set_is_refused() {
        for text in [format!("{CRM}endpoints = ''"), "propagate_to = ' '".into()] {
            let error = toml::from_str::<Config>(&text).unwrap_err().to_string();
            assert!(error.contains("the text is empty"), "{error}");
        }
        for none in ["[]", "'none'"] {
            let _: Config = toml::from_str(&format!("{CRM}endpoints = {none}")).unwrap();
        }
    }
}
