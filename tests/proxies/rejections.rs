//! Where the promise of `Repeat::IfRejected` ends: a quick 503 or 408 for a write that was applied.

use http::Version;
use reqwest_resilience::{Backoff, Repeat, Resilience, ResilienceBuilder, StopReason};

use crate::backend::{Backend, Mode};
use crate::caller::{Build, Call, Caller, Style};
use crate::proxy::{Proxy, Setup};
use crate::support::{ms, secs};
use crate::until;

const STYLE: Style = Style { build: Build::ClientBuilder, has_body: true };

fn if_rejected() -> ResilienceBuilder {
    Resilience::builder().repeat(Repeat::IfRejected).max_attempts(2)
}

/// Gives the call, and how often it was applied.
///
/// HAProxy is told to resend a request that got no response. The backend dies after applying the
/// write, so HAProxy's resend finds nobody, and it answers 503 as if it had never got through.
/// Each of `retries` after the first delays that answer by 1 s.
async fn haproxy_retries_a_crash(retries: &'static str, with: ResilienceBuilder) -> (Call, usize) {
    let mut backend = Backend::start().await;
    let proxy = Proxy::start(Setup::haproxy(Version::HTTP_11).with(retries), &backend).await;
    let (answered, mut answers) = tokio::sync::mpsc::unbounded_channel();
    // The wait leaves time to start the backend again.
    let with = with.backoff(Backoff::schedule([secs(2)])).classifier(move |_| {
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
async fn haproxys_late_503_is_no_rejection() {
    let late = "retry-on all-retryable-errors\n retries 4";
    assert_unknown_and_applied_once(haproxy_retries_a_crash(late, if_rejected()).await);
}

#[tokio::test]
#[ignore = "needs haproxy on the PATH"]
async fn haproxys_quick_503_doubles_a_write_unless_rejections_are_strict() {
    let quick = "retry-on all-retryable-errors\n retries 1";
    let (call, times) = haproxy_retries_a_crash(quick, if_rejected()).await;
    assert_eq!(times, 2, "{call:?}");

    let strict = if_rejected().strict_rejections(true);
    assert_unknown_and_applied_once(haproxy_retries_a_crash(quick, strict).await);
}

#[tokio::test]
#[ignore = "needs nginx on the PATH"]
async fn a_backends_quick_503_or_408_doubles_a_write_unless_rejections_are_strict() {
    let backend = Backend::start().await;
    let proxy = Proxy::start(Setup::nginx(), &backend).await;
    let post = async |settings| {
        let call = Caller::new(&proxy, STYLE, settings).post().await;
        let times = backend.applied()[&call.id];
        (call, times)
    };
    for status in [503, 408] {
        backend.set(Mode::FailAfterApplying { status, delay: ms(0) }).await;
        let (call, times) = post(if_rejected()).await;
        assert_eq!((times, call.history.may_have_acted()), (2, false));
        assert_unknown_and_applied_once(post(if_rejected().strict_rejections(true)).await);

        // The default `Repeat` does not resend it, but its report is wrong in the same way.
        let (call, times) = post(Resilience::builder()).await;
        assert_eq!((times, call.history.may_have_acted()), (1, false));
        assert_unknown_and_applied_once(post(Resilience::builder().strict_rejections(true)).await);
    }
}
