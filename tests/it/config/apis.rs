//! Named APIs and routes: which settings a request gets, and whose state it uses.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use reqwest::Method;
use reqwest::header::HeaderName;
use reqwest_middleware::{ClientWithMiddleware, RequestBuilder};
use reqwest_resilience::{
    Api as NamedApi, Auth, CallOptions, CircuitBreaker, CircuitState, Config, ErrorKind, RateLimit,
    Repeat, RequestBuilderExt, Resilience, RetryBudget, Route, Scope, StopReason, Token, Verdict,
};

use crate::support::*;

async fn attempts(request: RequestBuilder) -> usize {
    history(&request.send().await.unwrap()).attempts().len()
}

fn as_tenant(client: &ClientWithMiddleware, url: String, tenant: &str) -> RequestBuilder {
    client.get(url).options(CallOptions::new().partition(tenant))
}

fn opens_at_once() -> CircuitBreaker {
    CircuitBreaker::default().min_attempts(1).min_duration(ms(0))
}

#[tokio::test(start_paused = true)]
async fn the_longest_url_of_whole_segments_wins() {
    let server = Api::script([status(503)]);
    let builder = quick()
        .retry_budget(RetryBudget::unlimited())
        .max_attempts(1)
        .api(NamedApi::new("v2", server.at("/v2/")).max_attempts(2))
        .api(NamedApi::new("admin", server.at("/v2/admin")).max_attempts(3));
    let client = server.client(builder);
    for (url, expected) in [
        (server.at("/v2"), 2),
        (server.at("/v2/?page=/admin"), 2),
        (server.at("/v2/administrators"), 2),
        (server.at("/v2/admin/users"), 3),
        (server.at("/v2//admin"), 3),
        (server.at("/v22"), 1),
        (server.at("/"), 1),
        ("http://127.0.0.1:2/v2".into(), 1),
        ("https://127.0.0.1:1/v2".into(), 1),
    ] {
        assert_eq!(attempts(client.get(&url)).await, expected, "{url}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_setting_comes_from_the_call_the_scope_the_route_the_api_or_the_client() {
    let server = Api::script([status(503)]);
    let crm = NamedApi::new("crm", server.at("/crm"))
        .max_attempts(2)
        .route(Route::new("/leads/{id}").max_attempts(3))
        .route(Route::new("/leads/{id}").methods([Method::PUT]).max_attempts(4))
        .route(Route::new("/notes").read_timeout(secs(1)));
    let client =
        server.client(quick().retry_budget(RetryBudget::unlimited()).max_attempts(1).api(crm));
    let (lead, times) = (server.at("/crm/leads/7"), |n| CallOptions::new().max_attempts(n));

    assert_eq!(attempts(client.get(&server.url)).await, 1);
    assert_eq!(attempts(client.get(server.at("/crm/notes"))).await, 2);
    assert_eq!(attempts(client.get(&lead)).await, 3);
    assert_eq!(attempts(client.put(&lead)).await, 4);
    let scope = Scope::new().options(times(5));
    assert_eq!(scope.clone().run(attempts(client.put(&lead))).await, 5);
    assert_eq!(scope.run(attempts(client.put(&lead).options(times(6)))).await, 6);
}

#[tokio::test(start_paused = true)]
async fn a_route_can_allow_a_resend_but_not_above_the_scopes_ceiling() {
    let server = Api::script([status(502)]);
    let crm = NamedApi::new("crm", &server.url)
        .route(Route::new("/ping").repeat(Repeat::Always))
        .route(Route::new("/search").methods([Method::POST]).read_only(true));
    let client = server.client(quick().api(crm));
    let ceiling = |repeat| Scope::new().options(CallOptions::new().repeat(repeat));

    assert_eq!(attempts(client.post(server.at("/leads"))).await, 1);
    assert_eq!(attempts(client.post(server.at("/ping"))).await, 3);
    assert_eq!(attempts(client.post(server.at("/search"))).await, 3);
    assert_eq!(attempts(client.patch(server.at("/search"))).await, 1);
    assert_eq!(
        ceiling(Repeat::IfIdempotent).run(attempts(client.post(server.at("/ping")))).await,
        1
    );
    assert_eq!(ceiling(Repeat::Never).run(attempts(client.post(server.at("/search")))).await, 1);
}

#[tokio::test(start_paused = true)]
async fn each_level_has_its_own_classifier_and_key_rules() {
    let server = Api::script([status(404)]);
    let eventually = NamedApi::new("eventually", server.at("/a"))
        .idempotency_keys(true)
        .idempotency_header(HeaderName::from_static("request-id"))
        .classifier(|_| Some(Verdict::Transient))
        .route(Route::new("/strict").idempotency_keys(false).classifier(|_| None));
    let client = server.client(quick().api(eventually));
    for (path, expected) in [("/a/x", 3), ("/a/strict", 1), ("/b", 1)] {
        assert_eq!(attempts(client.post(server.at(path))).await, expected, "{path}");
    }
    let is_keyed = server.headers("request-id").into_iter().map(|key| key != "-");
    assert_eq!(Vec::from_iter(is_keyed), [true, true, true, false, false]);
}

#[tokio::test(start_paused = true)]
async fn an_api_inherits_what_is_set_for_its_origin() {
    let server = Api::script([ok()]);
    let builder = quick()
        .rate_limit_for(&server.url, RateLimit::per_second(2))
        .idempotency_keys_for(&server.url, HeaderName::from_static("request-id"))
        .propagate_to(&server.url)
        .api(NamedApi::new("crm", server.at("/crm")).route(Route::new("/leads")));
    let client = server.client(builder);
    for _ in 0..2 {
        client.post(server.at("/crm/leads")).send().await.unwrap();
    }
    assert_eq!(server.times(), [0, 500]);
    assert_eq!(server.headers("x-request-attempt"), ["1", "1"]);
    assert_ne!(server.headers("request-id")[0], "-");
}

#[tokio::test(start_paused = true)]
async fn names_become_labels_and_paths_stay_out() {
    logs::capture();
    let server = Api::script([ok()]);
    let crm =
        NamedApi::new("crm", server.at("/SECRET")).route(Route::new("/SECRET/{id}").name("lead"));
    let resilience = quick().service("client").api(crm).build().unwrap();
    let (client, lead) = (server.client_with(&resilience), server.at("/SECRET/SECRET/7"));
    client.get(&lead).send().await.unwrap();
    client
        .get(&lead)
        .options(CallOptions::new().service("mine").operation("own"))
        .send()
        .await
        .unwrap();
    client.get(&server.url).send().await.unwrap();

    let lines = logs::take();
    assert!(lines[0].contains(r#"service="crm" operation="lead""#), "{lines:#?}");
    assert!(lines[1].contains(r#"service="mine" operation="own""#), "{lines:#?}");
    assert!(lines[2].contains(r#"service="client" http"#), "{lines:#?}");
    assert!(!format!("{lines:?} {resilience:?} {:?}", resilience.status()).contains("SECRET"));
}

#[tokio::test(start_paused = true)]
async fn apis_at_one_origin_have_their_own_circuits_and_budgets() {
    let server = Api::script([status(503)]);
    let builder = quick()
        .retry_budget(RetryBudget::new(1, 0.0))
        .api(NamedApi::new("a", server.at("/a")).circuit_breaker(opens_at_once()))
        .api(NamedApi::new("b", server.at("/b")).circuit_breaker(opens_at_once()))
        .api(NamedApi::new("c", server.at("/c")));
    let resilience = builder.build().unwrap();
    let client = server.client_with(&resilience);
    let state = |path| resilience.circuit_state(&server.at(path).parse().unwrap());

    client.get(server.at("/a")).send().await.unwrap();
    assert_eq!(
        ["/a/x", "/b", "/"].map(state),
        [CircuitState::Open, CircuitState::Closed, CircuitState::Closed]
    );
    assert_eq!(attempts(client.get(server.at("/c"))).await, 2);
    assert_eq!(attempts(client.get(server.at("/c"))).await, 1);
    assert_eq!(attempts(client.get(&server.url)).await, 2);

    let status = resilience.status().into_iter().map(|it| (it.open_circuits(), it.spent_budgets()));
    assert_eq!(Vec::from_iter(status), [(1, 0), (0, 0), (0, 1)]);
}

#[tokio::test(start_paused = true)]
async fn tenants_have_their_own_tokens_under_one_quota() {
    for (limit, times) in [
        (RateLimit::per_second(10), [0, 0, 100]),
        (RateLimit::per_second(10).across_partitions(true), [0, 100, 200]),
    ] {
        let server = Api::script([ok()]);
        let auth =
            Auth::bearer(&server.url, |context: reqwest_resilience::RefreshContext| async move {
                Ok(Token::new(context.partition().unwrap()))
            });
        let client = server
            .client(quick().auth(auth).api(NamedApi::new("crm", &server.url).rate_limit(limit)));
        for tenant in ["a", "b", "a"] {
            as_tenant(&client, server.at("/"), tenant).send().await.unwrap();
        }
        assert_eq!(server.times(), times);
        assert_eq!(server.headers("authorization"), ["Bearer a", "Bearer b", "Bearer a"]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_breaker_can_span_all_tenants() {
    for (breaker, partition, other) in [
        (opens_at_once(), Some("a"), CircuitState::Closed),
        (opens_at_once().across_partitions(true), None, CircuitState::Open),
    ] {
        let (server, changes) = (Api::script([status(502)]), Arc::new(Mutex::new(Vec::new())));
        let seen = Arc::clone(&changes);
        // The hook is on the client's breaker, and the API's breaker has none.
        let with_hook = CircuitBreaker::default().on_change(move |change| {
            let names = [change.api(), change.partition()];
            seen.lock().unwrap().push(names.map(|name| name.map(str::to_owned)));
        });
        let crm = NamedApi::new("crm", &server.url).circuit_breaker(breaker);
        let resilience = quick().circuit_breaker(with_hook).api(crm).build().unwrap();
        let client = server.client_with(&resilience);

        as_tenant(&client, server.at("/"), "a").send().await.unwrap();
        assert_eq!(*changes.lock().unwrap(), [[Some("crm".into()), partition.map(str::to_owned)]]);
        assert!(as_tenant(&client, server.at("/"), "a").send().await.is_err());
        let is_refused = as_tenant(&client, server.at("/"), "b").send().await.is_err();
        assert_eq!(is_refused, other == CircuitState::Open);
    }
}

#[tokio::test(start_paused = true)]
async fn the_kill_switch_sends_nothing_and_names_itself() {
    let (server, refreshes) = (Api::script([ok()]), Arc::new(AtomicUsize::new(0)));
    let counter = Arc::clone(&refreshes);
    let auth = Auth::bearer(&server.url, move |_| {
        counter.fetch_add(1, SeqCst);
        async { Ok(Token::new("t")) }
    });
    let crm = NamedApi::new("crm", &server.url)
        .kill_switch(true)
        .route(Route::new("/health").kill_switch(false));
    let resilience = quick().auth(auth).api(crm).build().unwrap();
    let client = server.client_with(&resilience);

    let error = client.post(server.at("/leads")).send().await.unwrap_err();
    assert_eq!(ErrorKind::of(&error), ErrorKind::CircuitOpen);
    assert!(error.to_string().contains("`kill_switch`"), "{error}");
    assert_eq!((server.count(), refreshes.load(SeqCst)), (0, 0));
    assert!(resilience.status()[0].kill_switch());
    let health = client.get(server.at("/health")).send().await.unwrap();
    assert_eq!(ending(&health), (200, StopReason::Success));
}

#[tokio::test(start_paused = true)]
async fn a_config_replaces_the_same_key_at_the_same_level() {
    let server = Api::script([status(503)]);
    let code = NamedApi::new("crm", server.at("/crm"))
        .max_attempts(2)
        .route(
            Route::new("/search")
                .name("search")
                .methods([Method::POST])
                .read_only(true)
                .max_attempts(3),
        )
        .route(Route::new("/leads/{id}").max_attempts(3));
    let file = NamedApi::new("crm", server.at("/crm"))
        .route(Route::new("/search").name("search").max_attempts(4))
        .route(Route::new("/leads/{other}/").max_attempts(5));
    let builder = quick().config(Config::new().max_attempts(6).api(file)).max_attempts(1).api(code);
    let client = server.client(builder.retry_budget(RetryBudget::unlimited()));

    assert_eq!(attempts(client.get(&server.url)).await, 6);
    assert_eq!(attempts(client.get(server.at("/crm"))).await, 2);
    assert_eq!(attempts(client.post(server.at("/crm/search"))).await, 4);
    assert_eq!(attempts(client.patch(server.at("/crm/search"))).await, 1);
    assert_eq!(attempts(client.get(server.at("/crm/leads/7"))).await, 5);
}

#[test]
fn a_configs_route_cannot_hide_the_codes_by_accident() {
    let (all, post) = (|| Route::new("/charge"), || Route::new("/charge").methods([Method::POST]));
    let api = |routes: Vec<Route>| {
        routes.into_iter().fold(NamedApi::new("a", "https://a.example.com"), NamedApi::route)
    };
    for (code, config) in [(all(), post()), (post(), all())] {
        let resilience = Resilience::builder().api(api(vec![code.clone()])).build().unwrap();
        let error = resilience.reload(Config::new().api(api(vec![config.clone()]))).unwrap_err();
        assert!(error.to_string().contains("is also a route in the code"), "{error}");
        resilience.reload(Config::new().api(api(vec![config, code]))).unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn a_breaker_can_span_the_tenants_of_an_origin() {
    let server = Api::script([status(502)]);
    let resilience =
        quick().circuit_breaker(opens_at_once().across_partitions(true)).build().unwrap();
    let client = server.client_with(&resilience);
    as_tenant(&client, server.at("/"), "a").send().await.unwrap();
    as_tenant(&client, server.at("/"), "b").send().await.unwrap_err();
    assert_eq!(resilience.circuit_state(&server.url.parse().unwrap()), CircuitState::Open);
    as_tenant(&client, "http://127.0.0.1:2".into(), "b").send().await.unwrap();
}

#[test]
fn a_bad_api_or_route_is_named_with_its_place() {
    let api = |name: &str| NamedApi::new(name, format!("https://{}.example.com/v2", name.trim()));
    let post = || Route::new("/a/{id}").methods([Method::POST]);
    for (apis, expected) in [
        (vec![api("a").max_attempts(0)], "`apis.a.max_attempts`: 0"),
        (vec![api("a").rate_limit(RateLimit::per_second(0))], "`apis.a.rate_limit.requests`: 0"),
        (vec![api("a"), api("a")], r#"`apis`: "a" is given twice"#),
        (vec![api("a\n")], r#"`apis`: "a\n" must have"#),
        (
            vec![api("a"), NamedApi::new("b", "HTTPS://A.example.com:443/v2/")],
            "`apis.b.url`: the URL is the same as `apis.a.url`",
        ),
        (
            vec![NamedApi::new("a", "a.example.com")],
            r#"`apis.a.url`: "a.example.com" must be a URL"#,
        ),
        (vec![NamedApi::new("a", "https://a.example.com/{tenant}")], "`apis.a.url`"),
        (vec![NamedApi::new("a", "https://me:SECRET@a.example.com")], "`apis.a.url`"),
        (vec![NamedApi::new("a", "https://a.example.com?key=SECRET")], "`apis.a.url`"),
        (
            vec![api("a").route(post()).route(Route::new("/{id"))],
            r#"`apis.a.routes[1].path`: "/{id" has a `{`"#,
        ),
        (vec![api("a").route(Route::new("https://a.example.com/SECRET"))], "routes[0].path`"),
        (vec![api("a").route(Route::new("/a?key=SECRET"))], "routes[0].path`"),
        (vec![api("a").route(post().methods([]))], "`apis.a.routes[0].methods`: []"),
        (vec![api("a").route(post().deadline(ms(0)))], "`apis.a.routes[0].deadline`: 0ns"),
        (
            vec![api("a").route(post().name("x")).route(Route::new("/b").name("x"))],
            r#"`apis.a.routes[1].name`: "x" is given twice"#,
        ),
        (
            vec![api("a").route(post()).route(post().methods([Method::GET, Method::POST]))],
            "has the same pattern and method as `routes[0]`",
        ),
        ((0..1001).map(|n| api(&format!("a{n}"))).collect(), "`apis`: 1001"),
    ] {
        let builder = apis.into_iter().fold(Resilience::builder(), |builder, api| builder.api(api));
        let message = builder.build().unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
        assert!(!message.contains("SECRET"), "{message}");
    }
}
