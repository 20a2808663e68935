//! The address guard from end to end. Every URL here leads to a server that the test has started.

use std::future::ready;
use std::net::SocketAddr;

use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest_middleware::ClientWithMiddleware;
use reqwest_resilience::webhooks::{AddressGuard, Secret, WebhookClientBuilder};
use reqwest_resilience::{ErrorKind, HistoryHandle};

use super::signing::{post, signing_with};
use crate::support::*;

fn builder() -> WebhookClientBuilder {
    signing_with(&[Secret::generate()], quick()).configure(|http| http.tls_certs_only([]))
}

fn loopback() -> AddressGuard {
    AddressGuard::new().allow("127.0.0.1").unwrap()
}

fn address(api: &Api) -> SocketAddr {
    api.url.trim_start_matches("http://").parse().unwrap()
}

/// The URL of `api`, with each spelling of its host.
fn spellings(api: &Api) -> [String; 7] {
    ["127.0.0.1", "localhost", "LOCALHOST", "127.1", "0x7f.0.0.1", "0177.0.0.1", "2130706433"]
        .map(|host| format!("http://{host}:{}/hooks?key=hunter2", address(api).port()))
}

async fn assert_forbidden(client: &ClientWithMiddleware, url: &str) {
    let handle = HistoryHandle::new();
    let error = post(client, url).with_extension(handle.clone()).send().await.unwrap_err();
    assert_eq!(ErrorKind::of(&error), ErrorKind::ForbiddenAddress, "{url}");
    assert!(full_text(&error).contains("`AddressGuard::allow`"), "{error}");
    assert!(!full_text(&error).contains("hunter2"), "{error}");
    let history = handle.get().unwrap();
    assert_eq!((history.attempts().len(), history.may_have_acted()), (1, false));
}

#[tokio::test]
async fn no_spelling_of_an_internal_address_is_dialled() {
    let (api, client) = (Api::script([ok()]).listen().await, builder().build().unwrap());
    for url in spellings(&api) {
        assert_forbidden(&client, &url).await;
    }
    assert_forbidden(&client, &format!("http://[::ffff:127.0.0.1]:{}", address(&api).port())).await;

    // The server takes its connections in order, so an earlier one would have been counted.
    post(&builder().guard(loopback()).build().unwrap(), &api.url).send().await.unwrap();
    assert_eq!(api.connections(), 1);
}

#[tokio::test]
async fn an_allowed_address_is_reached_by_each_spelling() {
    let api = Api::script([ok()]).listen().await;
    let client = builder().guard(loopback()).build().unwrap();
    for url in spellings(&api) {
        assert_eq!(post(&client, &url).send().await.unwrap().status(), 200);
    }
}

#[tokio::test]
async fn no_redirect_is_followed() {
    let follow_all = |http: reqwest::ClientBuilder| http.redirect(Default::default());
    let client = builder().guard(loopback()).configure(follow_all).build().unwrap();
    let inner = Api::script([ok()]).listen().await;
    for code in [301, 302, 303, 307, 308] {
        for location in [&inner.url, "/other"] {
            let outer = Api::script([status(code).header("location", location)]).listen().await;
            assert_eq!(post(&client, &outer.url).send().await.unwrap().status(), code);
            assert_eq!((outer.count(), inner.connections()), (1, 0));
        }
    }
}

struct Fixed(SocketAddr);

impl Resolve for Fixed {
    fn resolve(&self, _: Name) -> Resolving {
        Box::pin(ready(Ok(Box::new([self.0].into_iter()) as Addrs)))
    }
}

#[tokio::test]
async fn no_setting_of_reqwest_gets_around_the_guard() {
    let api = Api::script([ok()]).listen().await;
    let url = &spellings(&api)[1];
    let proxy = reqwest::Proxy::all(&api.url).unwrap();
    for builder in [
        builder().configure(|http| http.proxy(proxy)),
        builder().configure(|http| http.dns_resolver(Fixed(address(&api)))),
        builder().configure(|http| http.resolve("localhost", address(&api))),
    ] {
        assert_forbidden(&builder.build().unwrap(), url).await;
    }
    assert_eq!(api.count(), 0);
}

#[tokio::test]
async fn an_endpoint_from_the_settings_is_guarded_too() {
    let inner = Api::script([ok()]).listen().await;
    let api = reqwest_resilience::Api::new("a", "https://a.invalid").endpoints([&inner.url]);
    let client = signing_with(&[Secret::generate()], quick().api(api));
    assert_forbidden(&client.build().unwrap(), "https://a.invalid/hooks").await;
    assert_eq!(inner.connections(), 0);
}

#[tokio::test]
async fn a_filtering_proxy_gets_the_names_but_no_internal_literal() {
    let (proxy, inner) = (Api::script([ok()]).listen().await, Api::script([ok()]).listen().await);
    let client = builder().filtering_proxy(&proxy.url).unwrap().build().unwrap();
    let [literal, name, ..] = spellings(&inner);
    post(&client, &name).send().await.unwrap();
    assert_forbidden(&client, &literal).await;
    assert_eq!((proxy.count(), inner.connections()), (1, 0));

    for url in ["proxy:4750", "ftp://a:hunter2@proxy", ""] {
        let error = builder().filtering_proxy(url).unwrap_err().to_string();
        assert!(error.contains("`filtering_proxy`"), "{error}");
        assert!(!error.contains("hunter2"), "{error}");
    }
}
