//! Over HTTP/2, HAProxy answers `REFUSED_STREAM` when the backend dies with a request in hand.
//!
//! RFC 9113 reserves that code for a request that was not processed, so reqwest resends it.

use std::error::Error;

use http::Version;
use reqwest::ClientBuilder;
use reqwest_resilience::{ErrorKind, Repeat, Resilience, ResilienceBuilder};

use crate::backend::{Backend, Mode};
use crate::caller::{Caller, Style, assert_truthful, never_resending};
use crate::proxy::{Proxy, Setup};
use crate::until;

async fn start() -> (Backend, Proxy) {
    let backend = Backend::start().await;
    // HAProxy keeps a resend waiting until the backend is back.
    let proxy = Proxy::start(
        Setup::haproxy(Version::HTTP_2).with("retries 20\ntimeout server 30s"),
        &backend,
    )
    .await;
    (backend, proxy)
}

/// Kills the backend once it has applied `write`, and starts it again.
async fn crash_during<T>(backend: &mut Backend, write: impl Future<Output = T>) -> T {
    let earlier = backend.hung().len();
    backend.set(Mode::HangAfterApplying).await;
    let (result, ()) = tokio::join!(write, async {
        until("the write is applied", || backend.hung().len() > earlier).await;
        backend.kill();
        backend.restart(Mode::Serve).await;
    });
    result
}

#[tokio::test]
#[ignore = "needs haproxy on the PATH"]
async fn haproxy_refuses_the_stream_of_an_applied_write_and_reqwest_alone_doubles_it() {
    let (mut backend, proxy) = start().await;
    let post = |http: ClientBuilder, id: u64| {
        proxy.trusted_by(http).build().unwrap().post(format!("{}/writes/{id}", proxy.url())).send()
    };

    let write = post(never_resending(ClientBuilder::new()), 1);
    let error = crash_during(&mut backend, write).await.unwrap_err();
    let mut chain = std::iter::successors(error.source(), |&link| link.source());
    let reason = chain.find_map(|link| link.downcast_ref::<h2::Error>()?.reason());
    assert_eq!(reason, Some(h2::Reason::REFUSED_STREAM));

    crash_during(&mut backend, post(ClientBuilder::new(), 2)).await.unwrap();
    assert_eq!(backend.applied(), [(1, 1), (2, 2)].into());
}

async fn is_applied_once(styles: impl IntoIterator<Item = Style>, settings: ResilienceBuilder) {
    let (mut backend, proxy) = start().await;
    for style in styles {
        let caller = Caller::new(&proxy, style, settings.clone());
        let call = crash_during(&mut backend, caller.post()).await;
        assert_eq!((call.attempts(), call.error_kind()), (1, Some(ErrorKind::ConnectionLost)));
        assert_truthful(&[call], &backend);
    }
}

#[tokio::test]
#[ignore = "needs haproxy on the PATH"]
async fn the_middleware_does_not_double_it() {
    for settings in [Resilience::builder(), Resilience::builder().repeat(Repeat::IfRejected)] {
        let styles = Style::ALL.into_iter().filter(|&it| it != Style::UNWRAPPED);
        is_applied_once(styles, settings).await;
    }
}

#[tokio::test]
#[ignore = "needs haproxy on the PATH"]
async fn nor_does_the_users_client_under_never_or_strict_rejections() {
    is_applied_once(Style::ALL, Resilience::builder().repeat(Repeat::Never)).await;
    is_applied_once(Style::ALL, Resilience::builder().strict_rejections(true)).await;
}
