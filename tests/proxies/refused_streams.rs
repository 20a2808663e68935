//! Over HTTP/2, HAProxy answers `REFUSED_STREAM` when the backend dies with a request in hand.
//!
//! RFC 9113 reserves that code for a request that was not processed, so reqwest resends it.

use std::error::Error;
use std::time::Duration;

use http::Version;
use reqwest::ClientBuilder;
use reqwest_resilience::{ErrorKind, Repeat, ResilienceBuilder};

use crate::backend::{Backend, Mode};
use crate::caller::{Build, Caller, Style, assert_truthful, never_resending};
use crate::proxy::{Proxy, Setup};
use crate::support::{ms, quick};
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

/// Kills the backend `delay` after it has applied `write`, and starts it again.
async fn crash_during<T>(
    backend: &mut Backend,
    delay: Duration,
    write: impl Future<Output = T>,
) -> T {
    let earlier = backend.hung().len();
    backend.set(Mode::HangAfterApplying).await;
    let (result, ()) = tokio::join!(write, async {
        until("the write is applied", || backend.hung().len() > earlier).await;
        tokio::time::sleep(delay).await;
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
    let error = crash_during(&mut backend, Duration::ZERO, write).await.unwrap_err();
    let mut chain = std::iter::successors(error.source(), |&link| link.source());
    let reason = chain.find_map(|link| link.downcast_ref::<h2::Error>()?.reason());
    assert_eq!(reason, Some(h2::Reason::REFUSED_STREAM));

    crash_during(&mut backend, Duration::ZERO, post(ClientBuilder::new(), 2)).await.unwrap();
    assert_eq!(backend.applied(), [(1, 1), (2, 2)].into());
}

async fn stays_truthful(settings: ResilienceBuilder, crash_after: Duration) {
    let (mut backend, proxy) = start().await;
    for has_body in [false, true] {
        for repeat in [Repeat::default(), Repeat::IfRejected] {
            let style = Style { build: Build::ClientBuilder, has_body };
            let caller = Caller::new(&proxy, style, settings.clone().repeat(repeat));
            let call = crash_during(&mut backend, crash_after, caller.post()).await;
            assert_eq!((call.attempts(), call.error_kind()), (1, Some(ErrorKind::ConnectionLost)));
            assert_truthful(&[call], &backend);
        }
    }
}

#[tokio::test]
#[ignore = "needs haproxy on the PATH"]
async fn a_late_refusal_does_not_double_it() {
    stays_truthful(quick(), ms(2100)).await;
}

#[tokio::test]
#[ignore = "needs haproxy on the PATH"]
async fn nor_does_a_quick_one_with_strict_rejections() {
    stays_truthful(quick().strict_rejections(true), Duration::ZERO).await;
}
