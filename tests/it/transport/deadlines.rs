//! The default deadline, and the other defaults, yield to what the user has set.

use futures_util::FutureExt;
use reqwest_resilience::{
    Api as NamedApi, Auth, Backoff, CallOptions, Concurrency, Config, ErrorKind, RateLimit,
    RequestBuilderExt, Resilience, Route, Scope, Token,
};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn a_long_read_timeout_at_any_level_is_not_cut_by_the_default_deadline() {
    let api = Api::script([ok().after(secs(45))]);
    let (long, named) = (secs(120), || NamedApi::new("reports", &api.url));
    let file: Config = toml::from_str("read_timeout = '2 min'").unwrap();
    for builder in [
        quick().read_timeout(long),
        quick().config(file),
        quick().api(named().read_timeout(long)),
        quick().api(named().route(Route::new("/report").read_timeout(long))),
    ] {
        api.client(builder).get(api.at("/report")).send().await.unwrap();
    }
    let (client, options) = (api.client(quick()), CallOptions::new().read_timeout(long));
    client.get(&api.url).options(options.clone()).send().await.unwrap();
    Scope::new().options(options).run(client.get(&api.url).send()).await.unwrap();
    assert_eq!(api.count(), 6);
}

#[tokio::test(start_paused = true)]
async fn a_deadline_that_is_set_at_an_outer_level_still_holds() {
    let api = Api::script([ok().after(secs(45))]);
    let request = api.client(quick().deadline(secs(30))).get(&api.url);
    let error = request.options(CallOptions::new().read_timeout(secs(120))).send().await;
    assert_eq!(
        (ErrorKind::of(&error.unwrap_err()), api.elapsed()),
        (ErrorKind::Deadline, secs(30))
    );
}

#[tokio::test(start_paused = true)]
async fn without_a_read_timeout_the_deadline_stays_at_30_s() {
    let file = toml::from_str("read_timeout = 'off'\nidle_timeout = 'off'").unwrap();
    for builder in [quick().no_read_timeout(), quick().config(file)] {
        let api = Api::script([silence()]);
        let error = api.client(builder).get(&api.url).send().await.unwrap_err();
        let end = (ErrorKind::of(&error), api.elapsed(), api.count());
        assert_eq!(end, (ErrorKind::Deadline, secs(30), 1));
    }
}

#[tokio::test(start_paused = true)]
async fn attempts_and_waits_that_the_user_set_all_happen() {
    let later = status(503).header("retry-after", "100");
    for (builder, answer, attempts) in [
        (Resilience::builder().max_attempts(10), silence(), 10),
        (Resilience::builder().backoff(Backoff::schedule([secs(60); 3])), status(503), 4),
        (Resilience::builder().max_retry_after(secs(100)), later, 3),
    ] {
        let api = Api::script([answer]);
        let history = history_of(api.client(builder).get(&api.url)).await;
        assert_eq!(history.attempts().len(), attempts, "{history}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_total_timeout_is_not_cut_by_the_default_deadline() {
    let api = Api::script([ok().after(secs(45))]);
    let client = api.client(quick().no_read_timeout().total_timeout(secs(60)));
    client.get(&api.url).send().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_refresh_timeout_is_not_cut_by_the_default_deadline() {
    let api = Api::script([ok()]);
    let slow = |_| tokio::time::sleep(secs(45)).map(|()| Ok(Token::new("t")));
    let auth = Auth::bearer(&api.url, slow);
    api.client(quick().auth(auth.clone())).get(&api.url).send().await.unwrap_err();
    api.client(quick().auth(auth.refresh_timeout(secs(60)))).get(&api.url).send().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_queue_lasts_for_as_long_as_the_user_allows() {
    for builder in [quick(), quick().no_deadline()] {
        let api = Api::script([ok().after(secs(8))]);
        let builder = builder.max_queue_wait(secs(3600)).concurrency(Concurrency::fixed(1));
        assert_eq!(successes(&api.client(builder), &api.url, 60, 60).await, 60);
        assert_eq!(api.elapsed(), secs(8 * 60));
    }
}

#[tokio::test(start_paused = true)]
async fn a_pause_lasts_for_as_long_as_the_user_allows() {
    let api = Api::script([status(429).header("retry-after", "480"), ok()]);
    let builder = quick().no_deadline().max_attempts(1).max_retry_after(secs(600));
    let client = api.client(builder.rate_limit(RateLimit::per_second(10)));
    client.get(&api.url).send().await.unwrap();
    assert_eq!(client.get(&api.url).send().await.unwrap().status(), 200);
}

#[tokio::test(start_paused = true)]
async fn a_peer_is_not_told_a_default_deadline_that_an_upload_may_outlast() {
    let api = Api::script([ok()]);
    for builder in [quick(), quick().deadline(secs(20)), quick().no_read_timeout().no_deadline()] {
        let client = api.client(builder.propagate_to(&api.url));
        for body in [stream([pattern(9)]), vec![0; 8 << 20].into()] {
            client.put(&api.url).body(body).send().await.unwrap();
        }
    }
    assert_eq!(api.headers("x-request-timeout-ms"), ["-", "170000", "20000", "20000", "-", "-"]);
}

#[tokio::test(start_paused = true)]
async fn a_timeout_on_the_users_client_is_not_seen_and_the_error_names_ours() {
    let api = Api::script([ok().after(secs(12))]);
    let client = reqwest_middleware::ClientBuilder::new(http().timeout(secs(600)).build().unwrap());
    let client = client.with(Resilience::default()).with(api.clone()).build();
    for body in ["", "pay"] {
        let error = client.post(&api.url).body(body).send().await.unwrap_err();
        assert!(
            full_text(&error).contains("response within 10s (the middleware's `read_timeout`)"),
            "{error:?}"
        );
    }
}
