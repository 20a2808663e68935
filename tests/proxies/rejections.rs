//! A bare 503 or 408 is no rejection, however quickly it comes. The page of nginx's own limits is.

use http::Version;
use reqwest_resilience::{Backoff, Repeat, Resilience, ResilienceBuilder, StopReason};

use crate::backend::{Backend, Mode};
use crate::caller::{Build, Call, Caller, Style};
use crate::proxy::{Proxy, Setup};
use crate::support::secs;
use crate::until;

const STYLE: Style = Style { build: Build::ClientBuilder, has_body: true };

fn if_rejected() -> ResilienceBuilder {
    Resilience::builder().repeat(Repeat::IfRejected).max_attempts(2)
}

/// Gives the call, and how often it was applied.
///
/// HAProxy is told to resend a request that got no response. The backend dies after applying the
/// write, so HAProxy's resend finds nobody, and it answers 503 as if it had never got through.
async fn haproxy_retries_a_crash() -> (Call, usize) {
    let mut backend = Backend::start().await;
    let setup = Setup::haproxy(Version::HTTP_11).with("retry-on all-retryable-errors\n retries 1");
    let proxy = Proxy::start(setup, &backend).await;
    let (answered, mut answers) = tokio::sync::mpsc::unbounded_channel();
    // The wait leaves time to start the backend again.
    let with = if_rejected().backoff(Backoff::schedule([secs(2)])).classifier(move |_| {
        let _ = answered.send(());
        None
    });
    let caller = Caller::new(&proxy, STYLE, with);
    backend.set(Mode::HangAfterApplying).await;
    let (call, ()) = tokio::join!(caller.post(), async {
        until("the write is applied", || !backend.hung().is_empty()).await;
        // Otherwise the resend can reach the dying process's port, and the answer is then a 502.
        backend.stop_listening().await;
        backend.kill();
        answers.recv().await;
        backend.restart(Mode::Serve).await;
    });
    assert!(call.began_with(503), "{call:?}");
    let times = backend.applied()[&call.id];
    (call, times)
}

fn assert_unknown_and_applied_once((call, times): (Call, usize)) {
    assert_eq!(times, 1, "{call:?}");
    assert!(call.history.may_have_acted());
    assert_eq!(call.history.stop_reason(), StopReason::UnsafeToResend);
}

#[tokio::test]
#[ignore = "needs haproxy on the PATH"]
async fn haproxys_own_503_may_follow_an_applied_write() {
    assert_unknown_and_applied_once(haproxy_retries_a_crash().await);
}

#[tokio::test]
#[ignore = "needs nginx on the PATH"]
async fn so_may_a_backends_503_or_408_through_nginx() {
    let backend = Backend::start().await;
    let proxy = Proxy::start(Setup::nginx(Version::HTTP_2), &backend).await;
    for status in [503, 408] {
        backend.set(Mode::FailAfterApplying(status)).await;
        for settings in [Resilience::builder(), if_rejected()] {
            let call = Caller::new(&proxy, STYLE, settings).post().await;
            let times = backend.applied()[&call.id];
            assert_unknown_and_applied_once((call, times));
        }
    }
}

#[tokio::test]
#[ignore = "needs nginx on the PATH"]
async fn a_write_over_nginxs_limit_is_known_not_to_have_acted() {
    let backend = Backend::start().await;
    let setup = Setup::nginx(Version::HTTP_2).with("limit_req zone=one_a_minute;");
    let proxy = Proxy::start(setup, &backend).await;
    let caller = Caller::new(&proxy, STYLE, Resilience::builder());
    let (first, second) = (caller.post().await, caller.post().await);
    assert_eq!((second.status(), second.history.may_have_acted()), (Some(503), false));
    assert_eq!(backend.applied(), [(first.id, 1)].into());
}
