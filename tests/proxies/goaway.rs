//! nginx ends an HTTP/2 connection after 1,000 requests, and drops those that are on their way.

use std::collections::HashSet;

use futures_util::{StreamExt, stream};
use http::Version;
use reqwest_resilience::Resilience;

use crate::backend::Backend;
use crate::caller::{Build, Call, Caller, Style, assert_truthful, never_resending};
use crate::proxy::{CONNECTION, Proxy, Setup};
use crate::support::secs;

const WRITES: usize = 3100;
const AT_ONCE: usize = 64;

async fn start() -> (Backend, Proxy) {
    let backend = Backend::start().await;
    let setup = Setup::nginx(Version::HTTP_2).with("proxy_read_timeout 30s;");
    let proxy = Proxy::start(setup, &backend).await;
    (backend, proxy)
}

async fn no_write_fails(build: Build) {
    for has_body in [false, true] {
        let (backend, proxy) = start().await;
        let settings = Resilience::builder().connect_timeout(secs(10));
        let caller = Caller::new(&proxy, Style { build, has_body }, settings);
        let calls = stream::iter(0..WRITES).map(|_| caller.post()).buffer_unordered(AT_ONCE);
        let calls: Vec<Call> = calls.collect().await;

        assert_truthful(&calls, &backend);
        let failed = Vec::from_iter(calls.iter().filter(|call| !call.succeeded()));
        assert!(failed.is_empty(), "{} failed, such as {:?}", failed.len(), failed[0]);
        let connections: HashSet<_> = calls.iter().map(|it| it.number_in(CONNECTION)).collect();
        assert!(connections.len() >= 4);
    }
}

#[tokio::test]
#[ignore = "needs nginx on the PATH"]
async fn no_write_of_a_plain_client_fails() {
    no_write_fails(Build::Plain).await;
}

#[tokio::test]
#[ignore = "needs nginx on the PATH"]
async fn no_write_of_a_client_from_client_builder_fails() {
    no_write_fails(Build::ClientBuilder).await;
}

/// Shows that the tests above meet the fault, and that a resend after it is safe.
#[tokio::test]
#[ignore = "needs nginx on the PATH"]
async fn a_client_that_never_resends_loses_writes_and_none_of_those_is_applied() {
    let (backend, proxy) = start().await;
    let http = never_resending(proxy.trusted_by(reqwest::Client::builder()));
    let (http, url) = (http.build().unwrap(), proxy.url());
    let post = async |id| (id, http.post(format!("{url}/writes/{id}")).send().await.is_ok());
    let results = stream::iter(0..WRITES as u64).map(post).buffer_unordered(AT_ONCE);
    let results: Vec<_> = results.collect().await;

    assert!(results.iter().any(|(_, is_answered)| !is_answered));
    let applied = backend.applied();
    for (id, is_answered) in results {
        assert_eq!(applied.contains_key(&id), is_answered, "write {id}");
    }
}
