//! Tokens: where they go, and when they are refreshed.

use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use futures_util::future::join_all;
use reqwest::header::HeaderName;
use reqwest_middleware::ClientWithMiddleware;
use reqwest_resilience::{
    Auth, BoxError, CallOptions, Concurrency, ErrorKind, History, RateLimit, RefreshContext,
    RefreshReason, Repeat, RequestBuilderExt, ResilienceBuilder, StopReason, Token, TokenRefresher,
};
use tokio::time::sleep;

use crate::support::*;

const AUTHORIZATION: &str = "authorization";

/// Gives `t1`, `t2` and so on, each after `delay`.
#[derive(Default)]
struct Issuer {
    delay: Duration,
    life: Option<Duration>,
    /// The number of the first refresh that fails, as all after it do.
    fails_from: Option<usize>,
    asked: Mutex<Vec<RefreshContext>>,
}

impl TokenRefresher for Issuer {
    async fn refresh(&self, context: RefreshContext) -> Result<Token, BoxError> {
        self.asked.lock().unwrap().push(context);
        let number = self.count();
        sleep(self.delay).await;
        if self.fails_from.is_some_and(|first| number >= first) {
            return Err("the login is down".into());
        }
        Ok(self.life.into_iter().fold(Token::new(format!("t{number}")), Token::expires_in))
    }
}

impl Issuer {
    fn count(&self) -> usize {
        self.asked.lock().unwrap().len()
    }

    fn reasons(&self) -> Vec<RefreshReason> {
        self.asked.lock().unwrap().iter().map(RefreshContext::reason).collect()
    }

    /// A builder that fetches its first token.
    fn fetching(self, api: &Api) -> (Arc<Self>, ResilienceBuilder) {
        let issuer = Arc::new(self);
        (Arc::clone(&issuer), quick().auth(Auth::bearer(&api.url, issuer)))
    }

    /// A builder that starts from `t0`.
    fn holding(self, api: &Api) -> (Arc<Self>, ResilienceBuilder) {
        let issuer = Arc::new(self);
        (
            Arc::clone(&issuer),
            quick().auth(Auth::bearer(&api.url, issuer).initial_token(Token::new("t0"))),
        )
    }
}

/// Refuses `t0`, on `/slow` after a second.
fn rotated() -> Api {
    Api::from_fn(|seen| match seen.header(AUTHORIZATION) {
        Some("Bearer t0") => {
            status(401).body("expired").after(ms(if seen.path == "/slow" { 1000 } else { 1 }))
        }
        _ => ok(),
    })
}

#[tokio::test(start_paused = true)]
async fn a_401_causes_one_refresh_and_one_resend_outside_the_attempts() {
    let api = rotated();
    let (issuer, builder) = Issuer::default().holding(&api);
    let response =
        api.client(builder.max_attempts(1)).post(&api.url).body("pay").send().await.unwrap();
    assert_eq!(ending(&response), (200, StopReason::Success));
    assert_eq!(api.headers(AUTHORIZATION), ["Bearer t0", "Bearer t1"]);
    assert_eq!(issuer.reasons(), [RefreshReason::Refused]);
    assert_eq!(issuer.asked.lock().unwrap()[0].refused_token(), Some("t0"));
}

#[tokio::test(flavor = "multi_thread")]
async fn concurrent_401s_over_two_clients_share_one_refresh() {
    let api = rotated().listen().await;
    let (issuer, builder) = Issuer { delay: ms(50), ..Issuer::default() }.holding(&api);
    let resilience = builder.build().unwrap();
    let client = || {
        reqwest_middleware::ClientBuilder::new(http().build().unwrap())
            .with(resilience.clone())
            .build()
    };
    let clients = [client(), client()];
    for response in
        join_all((0..50).map(|n| tokio::spawn(clients[n % 2].get(&api.url).send()))).await
    {
        assert_eq!(response.unwrap().unwrap().status(), 200);
    }
    assert_eq!(
        (
            issuer.count(),
            api.headers(AUTHORIZATION).iter().filter(|value| *value == "Bearer t1").count()
        ),
        (1, 50)
    );
}

#[tokio::test(start_paused = true)]
async fn a_401_for_a_token_already_replaced_causes_no_refresh() {
    let api = rotated();
    let (issuer, builder) = Issuer::default().holding(&api);
    let client = api.client(builder);
    let (slow, _) = tokio::join!(client.get(api.at("/slow")).send(), client.get(&api.url).send());
    assert_eq!((slow.unwrap().status().as_u16(), issuer.count(), api.count()), (200, 1, 4));
}

#[tokio::test(start_paused = true)]
async fn a_second_401_is_returned_and_later_calls_do_not_flood_the_issuer() {
    let api = Api::script([status(401)]);
    let (issuer, builder) = Issuer::default().holding(&api);
    let client = api.client(builder);
    let response = client.get(&api.url).send().await.unwrap();
    assert_eq!(
        (ending(&response), issuer.count(), api.count()),
        ((401, StopReason::Unauthorized), 1, 2)
    );

    for _ in 0..1000 {
        assert_eq!(client.get(&api.url).send().await.unwrap().status(), 401);
        sleep(ms(10)).await;
    }
    assert_eq!(issuer.count(), 5, "after 0.5, 1, 2 and 4 s");
}

#[tokio::test(start_paused = true)]
async fn a_401_on_one_path_does_not_stop_calls_to_others() {
    let api = Api::from_fn(|seen| status(if seen.path == "/admin" { 401 } else { 200 }));
    let (issuer, builder) = Issuer::default().holding(&api);
    let client = api.client(builder);
    for _ in 0..100 {
        assert_eq!(client.get(api.at("/admin")).send().await.unwrap().status(), 401);
        assert_eq!(client.get(&api.url).send().await.unwrap().status(), 200);
    }
    assert_eq!(issuer.count(), 1);
}

#[tokio::test(start_paused = true)]
async fn each_rotation_is_followed_at_once() {
    let api = Api::from_fn(|seen| status(if seen.index % 2 == 0 { 401 } else { 200 }));
    let (issuer, builder) = Issuer::default().holding(&api);
    let client = api.client(builder);
    for _ in 0..5 {
        assert_eq!(client.get(&api.url).send().await.unwrap().status(), 200);
    }
    assert_eq!(issuer.count(), 5);
}

#[tokio::test(start_paused = true)]
async fn a_failed_refresh_returns_the_first_401_with_the_cause() {
    let api = rotated();
    let (issuer, builder) = Issuer { fails_from: Some(1), ..Issuer::default() }.holding(&api);
    let response = api.client(builder).get(&api.url).send().await.unwrap();
    assert_eq!(
        (ending(&response), issuer.count(), api.count()),
        ((401, StopReason::NoToken), 1, 1)
    );
    assert_eq!(history(&response).cause().unwrap().to_string(), "the login is down");
    assert_eq!(response.text().await.unwrap(), "expired");
}

#[tokio::test(start_paused = true)]
async fn without_a_token_nothing_is_sent_and_fetches_are_spaced_out() {
    let api = Api::script([ok()]);
    let (issuer, builder) = Issuer { fails_from: Some(1), ..Issuer::default() }.fetching(&api);
    let client = api.client(builder);
    for _ in 0..100 {
        let error = client.get(&api.url).send().await.unwrap_err();
        assert_eq!((error.is_middleware(), ErrorKind::of(&error)), (true, ErrorKind::NoToken));
        assert!(History::of_error(&error).unwrap().retry_after().is_some());
        sleep(ms(100)).await;
    }
    assert_eq!((issuer.reasons(), api.count()), (vec![RefreshReason::Missing; 5], 0));
}

#[tokio::test(start_paused = true)]
async fn a_refresher_that_panics_hangs_or_gives_rubbish_fails_the_call() {
    for (way, cause) in
        ["panicked", "took longer than 120s", "is not valid in a header"].into_iter().enumerate()
    {
        let api = Api::script([ok()]);
        let auth = Auth::bearer(&api.url, move |_| async move {
            assert_ne!(way, 0, "the refresher's own panic");
            sleep(secs(if way == 1 { 1000 } else { 0 })).await;
            Ok(Token::new("a\r\nx-injected: b"))
        });
        let error =
            api.client(quick().no_deadline().auth(auth)).get(&api.url).send().await.unwrap_err();
        assert!(History::of_error(&error).unwrap().cause().unwrap().to_string().contains(cause));
        assert_eq!(api.count(), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_refresh_outlives_its_callers() {
    let api = Api::script([ok()]);
    let (issuer, builder) = Issuer { delay: secs(40), ..Issuer::default() }.fetching(&api);
    let client = api.client(builder);
    tokio::time::timeout(secs(1), client.get(&api.url).send()).await.unwrap_err();
    assert!(client.get(&api.url).send().await.unwrap_err().is_timeout());
    client.get(&api.url).send().await.unwrap();
    assert_eq!((issuer.count(), api.times()), (1, vec![40_000]));
}

#[tokio::test(start_paused = true)]
async fn a_refresher_can_call_through_the_same_client() {
    let api = Api::from_fn(|seen| if seen.path == "/token" { ok().body("fresh") } else { ok() });
    let own = Arc::new(OnceLock::<ClientWithMiddleware>::new());
    let (client, url) = (Arc::clone(&own), api.at("/token"));
    let auth = Auth::bearer(&api.url, move |_| {
        let request = client.get().unwrap().post(&url);
        async { Ok(Token::new(request.send().await?.text().await?)) }
    });
    let builder =
        quick().auth(auth).rate_limit(RateLimit::per_second(10)).concurrency(Concurrency::fixed(1));
    own.get_or_init(|| api.client(builder)).get(&api.url).send().await.unwrap();
    assert_eq!(api.headers(AUTHORIZATION), ["-", "Bearer fresh"]);
}

#[tokio::test(start_paused = true)]
async fn the_token_is_stamped_after_all_waiting() {
    let api = Api::script([status(503).header("retry-after", "2"), ok()]);
    let (_, builder) = Issuer { life: Some(secs(1)), ..Issuer::default() }.fetching(&api);
    api.client(builder).get(&api.url).send().await.unwrap();
    assert_eq!(api.headers(AUTHORIZATION), ["Bearer t1", "Bearer t2"]);

    let api = Api::script([ok()]);
    let (_, builder) = Issuer { life: Some(secs(1)), ..Issuer::default() }.fetching(&api);
    let client = api.client(builder.rate_limit(RateLimit::per_minute(6)));
    join_all([(); 2].map(|()| client.get(&api.url).send())).await;
    assert_eq!(api.headers(AUTHORIZATION), ["Bearer t1", "Bearer t2"]);
    assert!(api.elapsed() < secs(11), "the turn is kept");
}

#[tokio::test(start_paused = true)]
async fn a_token_is_renewed_shortly_before_it_expires_without_holding_calls_up() {
    let api = Api::script([ok()]);
    let (issuer, builder) =
        Issuer { life: Some(secs(30)), delay: secs(1), ..Issuer::default() }.fetching(&api);
    let client = api.client(builder);
    for call in 0..125 {
        let response = client.get(&api.url).send().await.unwrap();
        assert_eq!(history(&response).attempts()[0].wait().is_zero(), call > 0);
        assert_eq!(issuer.count(), if call <= 108 { 1 } else { 2 }, "call {call}");
        sleep(ms(250)).await;
    }
    assert_eq!(issuer.reasons(), [RefreshReason::Missing, RefreshReason::Expiring]);
    assert_eq!(api.headers(AUTHORIZATION)[124], "Bearer t2");
}

#[tokio::test(start_paused = true)]
async fn a_token_whose_renewal_fails_is_used_while_it_is_valid() {
    let api = Api::script([ok()]);
    let (issuer, builder) =
        Issuer { life: Some(secs(100)), fails_from: Some(2), ..Issuer::default() }.fetching(&api);
    let client = api.client(builder);
    for wait in [0, 91, 8] {
        sleep(secs(wait)).await;
        client.get(&api.url).send().await.unwrap();
    }
    sleep(secs(2)).await;
    assert_eq!(ErrorKind::of(&client.get(&api.url).send().await.unwrap_err()), ErrorKind::NoToken);
    assert!(api.headers(AUTHORIZATION) == ["Bearer t1"; 3] && issuer.count() > 1);
}

#[tokio::test(start_paused = true)]
async fn tokens_that_arrive_expired_are_tried_and_not_fetched_in_a_loop() {
    let api = Api::script([ok()]);
    let (issuer, builder) = Issuer { life: Some(ms(0)), ..Issuer::default() }.fetching(&api);
    let client = api.client(builder);
    for _ in 0..100 {
        client.get(&api.url).send().await.unwrap();
    }
    assert_eq!((issuer.count(), api.count()), (1, 100));
}

#[tokio::test(start_paused = true)]
async fn a_token_goes_only_where_it_belongs() {
    let api = Api::script([ok()]);
    let other = Auth::bearer("http://127.0.0.1:2/", |_| async { Ok(Token::new("other")) });
    let (_, builder) = Issuer::default().holding(&api);
    let client = api.client(builder.auth(other));
    for url in [
        &*api.url,
        "http://127.0.0.1:2/x",
        "http://127.0.0.1:11",
        "https://127.0.0.1:1",
        "http://localhost:1",
    ] {
        client.get(url).send().await.unwrap();
    }
    client.get(&api.url).bearer_auth("mine").send().await.unwrap();
    client.get(&api.url).options(CallOptions::new().skip_auth()).send().await.unwrap();
    assert_eq!(
        api.headers(AUTHORIZATION),
        ["Bearer t0", "Bearer other", "-", "-", "-", "Bearer mine", "-"]
    );
}

#[tokio::test(start_paused = true)]
async fn the_header_and_the_scheme_are_settings() {
    let api = Api::script([ok()]);
    let auth = Auth::bearer(&api.url, |_| async { Ok(Token::new("t")) });
    for auth in [auth.clone().header(HeaderName::from_static("x-api-key")), auth.scheme("Token")] {
        api.client(quick().auth(auth)).get(&api.url).send().await.unwrap();
    }
    assert_eq!(
        [api.headers("x-api-key"), api.headers(AUTHORIZATION)],
        [["t", "-"], ["-", "Token t"]]
    );
}

#[tokio::test(start_paused = true)]
async fn each_partition_has_its_own_token() {
    let api = Api::script([ok()]);
    let (issuer, builder) = Issuer::default().holding(&api);
    let client = api.client(builder);
    for tenant in ["a", "b", "a"] {
        client.get(&api.url).options(CallOptions::new().partition(tenant)).send().await.unwrap();
    }
    assert_eq!(api.headers(AUTHORIZATION), ["Bearer t1", "Bearer t2", "Bearer t1"]);
    assert_eq!(issuer.asked.lock().unwrap()[1].partition(), Some("b"));
}

#[tokio::test(start_paused = true)]
async fn a_401_that_may_not_be_resent_still_gets_the_next_call_a_token() {
    let api = rotated();
    let (_, builder) = Issuer::default().holding(&api);
    let client = api.client(builder.repeat(Repeat::Never));
    assert_eq!(
        ending(&client.get(&api.url).send().await.unwrap()),
        (401, StopReason::UnsafeToResend)
    );
    client.get(&api.url).send().await.unwrap();
    assert_eq!(api.headers(AUTHORIZATION), ["Bearer t0", "Bearer t1"]);
}

#[tokio::test]
async fn a_post_is_not_resent_when_the_401_comes_after_a_redirect() {
    let api = Api::script([status(303).header("location", "/receipt"), status(401)]).listen().await;
    let (_, builder) = Issuer::default().holding(&api);
    let response = plain(builder).post(&api.url).body("pay").send().await.unwrap();
    assert_eq!((ending(&response), api.count()), ((401, StopReason::UnsafeToResend), 2));
}

#[tokio::test]
async fn a_401_from_another_origin_causes_no_refresh() {
    let other = Api::script([status(401)]).listen().await;
    let api = Api::script([status(302).header("location", &other.url)]).listen().await;
    let (issuer, builder) = Issuer::default().holding(&api);
    let response = ours(builder).get(&api.url).send().await.unwrap();
    assert_eq!((ending(&response), issuer.count()), ((401, StopReason::Unauthorized), 0));
    assert_eq!(other.headers(AUTHORIZATION), ["-"]);
}

#[tokio::test(start_paused = true)]
async fn a_refresher_retries_while_every_budget_token_is_lent_to_calls_that_wait_for_it() {
    let api = Api::script([status(503).header("retry-after", "2"), status(503), ok()]);
    let own = Arc::new(OnceLock::<ClientWithMiddleware>::new());
    let (client, url) = (Arc::clone(&own), api.at("/token"));
    let auth = Auth::bearer(&api.url, move |_| {
        let request = client.get().unwrap().get(&url);
        async { Ok(Token::new(request.send().await?.status().as_str())) }
    });
    let auth = auth.initial_token(Token::new("t0").expires_in(secs(1)));
    let builder = quick().auth(auth).retry_budget(reqwest_resilience::RetryBudget::new(1, 0.0));
    own.get_or_init(|| api.client(builder)).get(&api.url).send().await.unwrap();
    assert_eq!(api.headers(AUTHORIZATION), ["Bearer t0", "-", "-", "Bearer 200"]);
}
