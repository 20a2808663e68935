//! Tokens against issuers that cache, refreshers that fail or hang, and several runtimes.

use std::future::pending;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use futures_util::FutureExt;
use reqwest_middleware::ClientWithMiddleware;
use reqwest_resilience::{
    Auth, BoxError, CallOptions, ErrorKind, History, NotSent, RefreshContext, RefreshError,
    RequestBuilderExt, Resilience, StopReason, Token, Verdict,
};
use tokio::runtime::{Builder, Runtime};
use tokio::time::{Instant, sleep};

use crate::support::*;

const AUTHORIZATION: &str = "authorization";

/// An `Auth` whose refresher is given the number of each fetch, from 0, and a count of the fetches.
fn counted<F>(
    api: &Api,
    fetch: impl Fn(usize) -> F + Send + Sync + 'static,
) -> (Auth, Arc<AtomicUsize>)
where
    F: Future<Output = Result<Token, BoxError>> + Send + 'static,
{
    let fetches = Arc::new(AtomicUsize::new(0));
    let counter = Arc::clone(&fetches);
    (Auth::bearer(&api.url, move |_| fetch(counter.fetch_add(1, SeqCst))).scheme(""), fetches)
}

async fn numbered(number: usize) -> Result<Token, BoxError> {
    Ok(Token::new(format!("t{number}")))
}

async fn hangs_once(number: usize) -> Result<Token, BoxError> {
    if number == 0 { pending().await } else { numbered(number).await }
}

#[tokio::test(start_paused = true)]
async fn an_issuer_that_repeats_its_token_until_it_ends_fails_no_call() {
    const LIFE: u128 = 10_300;
    for (round, delay) in [f64::floor, f64::ceil]
        .into_iter()
        .flat_map(|round| [0, 40, 300].map(|delay| (round, ms(delay))))
    {
        let start = Instant::now();
        let current = move || (start.elapsed().as_millis() / LIFE).to_string();
        let api = Api::from_fn(move |seen| {
            status(if seen.header(AUTHORIZATION) == Some(&current()) { 200 } else { 401 })
                .after(ms(70))
        });
        let (auth, fetches) = counted(&api, move |_| async move {
            sleep(delay).await;
            let left = (LIFE - start.elapsed().as_millis() % LIFE) as f64 / 1000.0;
            Ok(Token::new(current()).expires_in(Duration::from_secs_f64(round(left))))
        });
        let (client, mut calls) = (api.client(quick().auth(auth)), Vec::new());
        for _ in 0..2060 {
            calls.push(tokio::spawn(client.post(&api.url).send()));
            sleep(ms(50)).await;
        }
        for call in calls {
            assert_eq!(call.await.unwrap().unwrap().status(), 200, "{delay:?}");
        }
        assert!((10..=45).contains(&fetches.load(SeqCst)), "{fetches:?} fetches for 10 tokens");
    }
}

#[tokio::test(start_paused = true)]
async fn calls_wait_out_a_hung_refresher_under_a_limit_of_the_users() {
    let api = Api::script([ok()]);
    let (auth, _) = counted(&api, hangs_once);
    let client = api.client(quick().auth(auth.refresh_timeout(secs(5))));
    assert!(at_once(&client, &api.url, 3).await.iter().all(Result::is_ok));
    assert_eq!(api.times(), [5500; 3]);
}

#[test]
fn a_limit_of_zero_is_refused() {
    let (auth, _) = counted(&Api::script([ok()]), numbered);
    assert!(
        quick()
            .auth(auth.refresh_timeout(ms(0)))
            .build()
            .unwrap_err()
            .to_string()
            .contains("`auth.refresh_timeout`")
    );
}

#[tokio::test(start_paused = true)]
async fn calls_wait_out_a_failure_that_will_pass() {
    let errors: [(fn() -> BoxError, u128); 2] = [
        (|| RefreshError::transient("busy").into(), 1500),
        (|| NotSent::retry_after(secs(3)).into(), 6000),
    ];
    for (error, recovery) in errors {
        let api = Api::script([ok()]);
        let (auth, fetches) =
            counted(
                &api,
                move |n| async move { if n < 2 { Err(error()) } else { numbered(n).await } },
            );
        at_once(&api.client(quick().auth(auth)), &api.url, 3).await;
        assert_eq!((api.times(), fetches.load(SeqCst)), (vec![recovery; 3], 3));
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_fails_with_the_cause_once_the_next_refresh_would_be_too_late() {
    let api = Api::script([ok()]);
    let (auth, fetches) = counted(&api, |_| async { Err(RefreshError::transient("busy").into()) });
    let history = history_of(api.client(quick().deadline(secs(3)).auth(auth)).get(&api.url)).await;
    assert_eq!(
        (history.stop_reason(), history.retry_after()),
        (StopReason::NoToken, Some(secs(2)))
    );
    assert_eq!((api.elapsed(), fetches.load(SeqCst)), (ms(1500), 3));
    assert!(full_text(history.cause().unwrap()).contains("busy"));
}

#[tokio::test(start_paused = true)]
async fn after_a_permanent_error_the_refresher_is_left_alone_until_the_token_is_forgotten() {
    let api = Api::script([ok()]);
    let (auth, fetches) = counted(&api, |n| async move {
        if n == 0 { Err(RefreshError::permanent("revoked").into()) } else { numbered(n).await }
    });
    let resilience = quick().auth(auth).build().unwrap();
    let client = api.client_with(&resilience);
    for _ in 0..4 {
        let error = client.get(&api.url).send().await.unwrap_err();
        let cause = History::of_error(&error).unwrap().cause().unwrap();
        assert!(cause.downcast_ref().is_some_and(RefreshError::is_permanent));
        sleep(secs(60)).await;
    }
    assert_eq!(fetches.load(SeqCst), 1);
    resilience.forget_token(&api.url.parse().unwrap());
    assert_eq!(client.get(&api.url).send().await.unwrap().status(), 200);
}

#[tokio::test(start_paused = true)]
async fn forgetting_drops_one_partitions_token_and_the_initial_one() {
    let api = Api::script([ok()]);
    let (auth, _) = counted(&api, numbered);
    let resilience = quick().auth(auth.initial_token(Token::new("initial"))).build().unwrap();
    let client = api.client_with(&resilience);
    resilience.forget_token(&api.at("/any/path").parse().unwrap());
    for _ in 0..2 {
        client.get(&api.url).send().await.unwrap();
        for tenant in ["a", "b"] {
            client
                .get(&api.url)
                .options(CallOptions::new().partition(tenant))
                .send()
                .await
                .unwrap();
        }
        resilience.forget_partition_tokens("a");
    }
    assert_eq!(api.headers(AUTHORIZATION), ["t0", "t1", "t2", "t0", "t3", "t2"]);
}

#[tokio::test(start_paused = true)]
async fn a_refresh_that_began_before_the_token_was_forgotten_ends_but_is_not_used() {
    let api = Api::script([ok()]);
    let (auth, _) = counted(&api, |n| sleep(secs(2)).then(move |()| numbered(n)));
    let resilience = quick().auth(auth).build().unwrap();
    let call = tokio::spawn(api.client_with(&resilience).get(&api.url).send());
    sleep(secs(1)).await;
    resilience.forget_token(&api.url.parse().unwrap());
    call.await.unwrap().unwrap();
    assert_eq!((api.headers(AUTHORIZATION), api.times()), (vec!["t1".into()], vec![4000]));
}

#[tokio::test(start_paused = true)]
async fn forgetting_wakes_a_call_that_sits_out_a_pause() {
    let api = Api::script([ok()]);
    let (auth, _) = counted(&api, |n| async move {
        if n == 0 { Err(NotSent::retry_after(secs(9)).into()) } else { numbered(n).await }
    });
    let resilience = quick().auth(auth).build().unwrap();
    let call = tokio::spawn(api.client_with(&resilience).get(&api.url).send());
    sleep(secs(1)).await;
    resilience.forget_token(&api.url.parse().unwrap());
    call.await.unwrap().unwrap();
    assert_eq!(api.times(), [1000]);
}

#[tokio::test(start_paused = true)]
async fn a_refresher_can_sign_the_user_out() {
    let (api, own) = (Api::script([ok()]), Arc::new(OnceLock::<Resilience>::new()));
    let (resilience, url) = (Arc::clone(&own), api.url.parse().unwrap());
    let (auth, fetches) = counted(&api, move |_| {
        resilience.get().unwrap().forget_token(&url);
        sleep(ms(10)).map(|()| Err(RefreshError::permanent("revoked").into()))
    });
    let client = api.client_with(own.get_or_init(|| quick().auth(auth).build().unwrap()));
    let history = history_of(client.get(&api.url)).await;
    assert_eq!((history.stop_reason(), fetches.load(SeqCst)), (StopReason::NoToken, 1));
}

#[tokio::test(start_paused = true)]
async fn a_classifier_can_ask_for_a_refresh_and_the_refresher_sees_the_challenge() {
    let lapsed = status(403)
        .header("www-authenticate", "Bearer scope=\"pay\"")
        .header("www-authenticate", "Basic");
    let (api, challenges) =
        (Api::script([lapsed.clone(), lapsed]), Arc::new(Mutex::new(Vec::new())));
    let seen = Arc::clone(&challenges);
    let auth = Auth::bearer(&api.url, move |context: RefreshContext| {
        seen.lock().unwrap().push(context.challenge().map(str::to_owned));
        numbered(seen.lock().unwrap().len())
    });
    let builder = quick()
        .auth(auth)
        .classifier(|outcome| (outcome.status()? == 403).then_some(Verdict::RefreshToken));
    let history = history_of(api.client(builder).post(&api.url)).await;
    assert_eq!(history.to_string(), "2 attempts (403, 403); stopped: unauthorized");
    assert_eq!(api.headers(AUTHORIZATION), ["Bearer t1", "Bearer t2"]);
    assert_eq!(*challenges.lock().unwrap(), [None, Some("Bearer scope=\"pay\", Basic".into())]);
}

#[tokio::test(start_paused = true)]
async fn a_refreshers_post_gets_no_generated_key_and_so_is_sent_once() {
    let (api, own) = (Api::script([closed()]), Arc::new(OnceLock::<ClientWithMiddleware>::new()));
    let (client, url) = (Arc::clone(&own), api.at("/token"));
    let (auth, _) = counted(&api, move |_| {
        client.get().unwrap().post(&url).send().map(|result| Err(result.unwrap_err().into()))
    });
    let client = own.get_or_init(|| api.client(quick().idempotency_keys(true).auth(auth)));
    assert_eq!(ErrorKind::of(&client.post(&api.url).send().await.unwrap_err()), ErrorKind::NoToken);
    assert_eq!(api.headers("idempotency-key"), ["-"]);
}

fn runtime() -> Runtime {
    Builder::new_current_thread().enable_all().start_paused(true).build().unwrap()
}

/// How long calls on one runtime fail, after another has started a refresh and gone idle.
fn outage(change: fn(Auth) -> Auth, has_begun: bool) -> Duration {
    let (idle, busy, api) = (runtime(), runtime(), Api::script([ok()]));
    let (auth, fetches) = counted(&api, move |n| hangs_once(n + usize::from(!has_begun)));
    let client = api.client(quick().auth(change(auth)));
    idle.block_on(async {
        assert!(client.get(&api.url).send().now_or_never().is_none());
        if has_begun {
            sleep(ms(1)).await;
        }
    });
    assert_eq!(fetches.load(SeqCst), usize::from(has_begun));
    let outage = busy.block_on(async {
        let start = Instant::now();
        while client.get(&api.url).send().await.is_err() {
            assert!(start.elapsed() < secs(600), "the calls never recover");
            sleep(ms(100)).await;
        }
        start.elapsed()
    });
    idle.block_on(async { sleep(secs(600)).await });
    assert_eq!(
        fetches.load(SeqCst),
        usize::from(has_begun) + 1,
        "the idle runtime's refresh is gone"
    );
    outage
}

#[test]
fn calls_recover_from_a_refresh_on_a_runtime_that_has_gone_idle() {
    // The two runtimes' clocks differ by the real time between their starts.
    assert!(outage(|auth| auth, false) < secs(4));
    assert!((secs(117)..secs(124)).contains(&outage(|auth| auth, true)));
    assert!(outage(|auth| auth.refresh_timeout(secs(5)), true) < secs(9));
}
