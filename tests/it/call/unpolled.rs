//! A call that is kept but not polled, outside the queues of the limits.

use futures_util::FutureExt;
use reqwest_resilience::{Api as NamedApi, BoxError, RefreshTokenStorage};
use tokio::time::{sleep, timeout};

use crate::support::issuer::{Issuer, Storage};
use crate::support::regions::{A, B, URL, playing, route};
use crate::support::*;

#[tokio::test(start_paused = true)]
async fn the_refresh_that_it_began_goes_on() {
    let (issuer, storage) = (Issuer::default(), Storage::new());
    issuer.grant().delay = secs(1);
    let api = issuer.api();
    let client = api.client(quick().auth(issuer.auth().refresh_token_storage(storage.clone())));
    let mut kept = Box::pin(client.get(&api.url).send());
    assert!((&mut kept).now_or_never().is_none());
    assert_eq!(client.get(&api.url).send().await.unwrap().status(), 200);
    assert_eq!((api.elapsed(), &*storage.row().token), (secs(1), "r1"));
}

#[tokio::test(start_paused = true)]
async fn its_probe_of_an_endpoint_does_not_keep_the_next_from_going() {
    let api = playing(|endpoint, at| match endpoint {
        'a' if at < secs(60) => status(503),
        _ => ok().after(ms(10)),
    });
    let client = api.client(quick().api(NamedApi::new("shop", URL).endpoints([A, B])));
    offer(10, 50, |_| client.get(URL)).await;
    sleep(secs(20)).await;
    let mut kept = Box::pin(client.get(URL).send());
    assert!((&mut kept).now_or_never().is_none());
    assert!(route(&api).ends_with('a'));

    let before = api.count();
    offer(10, 12, |_| client.get(URL)).await;
    assert!(route(&api)[before..].matches('a').count() > 1);
}

/// Each write takes a second.
struct SlowStorage(Storage);

impl RefreshTokenStorage for SlowStorage {
    async fn load(&self, partition: Option<&str>) -> Result<String, BoxError> {
        self.0.load(partition).await
    }

    async fn store(&self, partition: Option<&str>, old: &str, new: &str) -> Result<(), BoxError> {
        sleep(secs(1)).await;
        self.0.store(partition, old, new).await
    }
}

#[tokio::test(start_paused = true)]
async fn its_wait_for_a_rotation_to_be_stored_holds_up_no_later_refresh() {
    let (issuer, storage) = (Issuer::default(), Storage::new());
    let api = Api::script([ok().after(secs(1)), status(401), ok()]);
    let auth = issuer.auth().refresh_token_storage(SlowStorage(storage.clone()));
    let client = api.client(quick().auth(auth));
    storage.row().fails_to_store = true;
    // Its answer comes while the second write is under way.
    let mut kept = Box::pin(client.get(&api.url).send());
    assert!(timeout(ms(2200), &mut kept).await.is_err());
    storage.row().fails_to_store = false;
    assert_eq!(client.get(&api.url).send().await.unwrap().status(), 200);
    assert_eq!(storage.row().token, "r2");
}
