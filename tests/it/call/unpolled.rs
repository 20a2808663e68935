//! A call that is kept but not polled, outside the queues of the limits.

use futures_util::FutureExt;
use reqwest_resilience::Api as NamedApi;
use tokio::time::sleep;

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
