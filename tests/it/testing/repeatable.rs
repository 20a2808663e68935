//! `Repeatable` fixes the jitter and the time of day, and only while it lives.

use reqwest_resilience::testing::Repeatable;
use reqwest_resilience::{Auth, Backoff, Resilience, Token};

use crate::support::*;

/// When each of five attempts came. The waits are long, so two random runs do not agree by chance.
async fn attempt_times() -> Vec<u128> {
    let api = Api::script([status(503)]);
    let builder = Resilience::builder().backoff(Backoff::exponential(secs(2), secs(4)));
    api.client(builder.max_attempts(5)).get(&api.url).send().await.unwrap();
    assert_eq!(api.count(), 5);
    api.times()
}

async fn attempt_times_with(seed: u64) -> Vec<u128> {
    let _repeatable = Repeatable::with_seed(seed);
    attempt_times().await
}

#[tokio::test(start_paused = true)]
async fn the_seed_decides_the_waits() {
    assert_eq!(attempt_times_with(1).await, attempt_times_with(1).await);
    assert_ne!(attempt_times_with(1).await, attempt_times_with(2).await);
}

#[tokio::test(start_paused = true)]
async fn waits_are_random_before_a_seed() {
    assert_ne!(attempt_times().await, attempt_times().await);
}

#[tokio::test(start_paused = true)]
async fn waits_are_random_again_after_a_seed() {
    drop(Repeatable::with_seed(1));
    let first = attempt_times().await;
    drop(Repeatable::with_seed(1));
    assert_ne!(first, attempt_times().await);
}

#[tokio::test(start_paused = true)]
async fn real_time_ages_a_token_only_once_it_is_dropped() {
    let repeatable = Repeatable::with_seed(1);
    let api = Api::script([ok()]);
    let auth = Auth::bearer(&api.url, |_| async { Ok(Token::new("second")) })
        .initial_token(Token::new("first").expires_in(ms(10)));
    let client = api.client(Resilience::builder().auth(auth));

    std::thread::sleep(ms(20));
    client.get(&api.url).send().await.unwrap();
    drop(repeatable);
    client.get(&api.url).send().await.unwrap();
    assert_eq!(api.headers("authorization"), ["Bearer first", "Bearer second"]);
}
