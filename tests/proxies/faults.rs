//! The backend is killed, hung and restarted, and the proxy is reloaded, all under load.
//!
//! Each step waits until callers of every style have met its fault, so no result depends on the
//! machine's speed, and a fault that does not happen fails the test.

use http::Version;
use reqwest_resilience::{Backoff, ErrorKind, Repeat, Resilience, RetryBudget};

use crate::backend::{Backend, Mode};
use crate::caller::{Call, Style, assert_truthful};
use crate::load::Load;
use crate::proxy::{Program, Proxy, RELOADS, Setup};
use crate::support::ms;
use crate::until;

#[tokio::test]
#[ignore = "needs haproxy on the PATH"]
async fn haproxy_over_http1_with_no_setting() {
    survive(Setup::haproxy(Version::HTTP_11), None).await;
}

#[tokio::test]
#[ignore = "needs haproxy on the PATH"]
async fn haproxy_over_http2_with_no_setting() {
    survive(Setup::haproxy(Version::HTTP_2), None).await;
}

#[tokio::test]
#[ignore = "needs nginx on the PATH"]
async fn nginx_over_http1_with_no_setting() {
    survive(Setup::nginx(Version::HTTP_11), None).await;
}

#[tokio::test]
#[ignore = "needs nginx on the PATH"]
async fn nginx_over_http2_with_no_setting() {
    survive(Setup::nginx(Version::HTTP_2), None).await;
}

#[tokio::test]
#[ignore = "needs haproxy on the PATH"]
async fn haproxy_if_rejected() {
    survive(Setup::haproxy(Version::HTTP_2).with("retries 0"), Some(Repeat::IfRejected)).await;
}

#[tokio::test]
#[ignore = "needs nginx on the PATH"]
async fn nginx_if_rejected() {
    survive(Setup::nginx(Version::HTTP_2), Some(Repeat::IfRejected)).await;
}

async fn survive(setup: Setup, repeat: Option<Repeat>) {
    let backend = Backend::start().await;
    let proxy = Proxy::start(setup, &backend).await;
    // With no budget to spend, only `Repeat` stands between a failure and a resend.
    let settings = repeat.into_iter().fold(Resilience::builder(), |settings, repeat| {
        let settings = settings.repeat(repeat).retry_budget(RetryBudget::unlimited());
        settings.max_attempts(6).backoff(Backoff::exponential(ms(50), ms(200)))
    });
    let repeat = repeat.unwrap_or_default();
    let mut run = Run { load: Load::start(&proxy, &settings), proxy, backend };

    run.recover().await;
    run.go_down(repeat).await;
    run.crash(Mode::HangAfterApplying).await;
    run.crash(Mode::HangBeforeApplying).await;
    run.crash_at_any_point().await;
    run.hang(Mode::HangAfterApplying).await;
    run.hang(Mode::HangBeforeApplying).await;
    for status in [503, 408] {
        run.fail_after_applying(status).await;
    }
    for _ in 0..3 {
        run.reload().await;
    }

    let calls = run.load.stop().await;
    assert_truthful(&calls, &run.backend);
    let count = |wanted: &dyn Fn(&Call) -> bool| calls.iter().filter(|it| wanted(it)).count();
    let applied = run.backend.applied();
    let successes = count(&Call::succeeded);
    let lost = count(&|call| !call.succeeded() && applied.contains_key(&call.id));
    let resent = count(&|call| call.began_with(503) && call.succeeded());
    println!("{} calls, {successes} successes, {lost} replies lost, {resent} resent", calls.len());
    assert!(successes * 2 > calls.len());
    assert!(lost > 0);
    assert_eq!(resent > 0, repeat == Repeat::IfRejected);
}

struct Run {
    load: Load,
    proxy: Proxy,
    backend: Backend,
}

impl Run {
    async fn each_style(&mut self, what: &str, wanted: impl Fn(&Call) -> bool) {
        self.load.each_style(what, 1, &self.backend, wanted).await;
    }

    async fn recover(&mut self) {
        self.backend.set(Mode::Serve).await;
        self.load.begin_phase();
        self.load.each_style("succeeds again", 25, &self.backend, Call::succeeded).await;
        self.load.begin_phase();
    }

    /// Makes the backend hang until it holds a write of each style, and gives the ids of all.
    async fn hold(&mut self, mode: Mode) -> Vec<u64> {
        let (earlier, mut held) = (self.backend.hung().len(), Vec::new());
        self.backend.set(mode).await;
        until("each style of write hangs", || {
            held = self.backend.hung().split_off(earlier);
            Style::ALL.into_iter().all(|style| held.iter().any(|&id| Style::of(id) == style))
        })
        .await;
        held
    }

    /// The backend stays away for a while, and then rejects writes while it starts.
    async fn go_down(&mut self, repeat: Repeat) {
        let resends = repeat == Repeat::IfRejected;
        self.backend.kill();
        let program = self.proxy.setup.program;
        // Each proxy can give the same answer when the backend dies after applying a write.
        let status = Some(if program == Program::Haproxy { 503 } else { 502 });
        self.each_style("finds no backend", |it| it.status() == status && it.attempts() == 1).await;

        self.backend.restart(Mode::RejectOnce).await;
        self.load.begin_phase();
        let is_as_allowed = |call: &Call| call.began_with(503) && call.succeeded() == resends;
        self.each_style("is rejected, and resent if that is allowed", is_as_allowed).await;
        self.recover().await;
    }

    /// The backend is killed with writes in hand. It is back at once, so a resend would be applied.
    async fn crash(&mut self, mode: Mode) {
        let held = self.hold(mode).await;
        self.backend.kill();
        self.backend.restart(Mode::Serve).await;
        self.each_style("loses its reply", |it| held.contains(&it.id) && !it.succeeded()).await;
        let applied = self.backend.applied();
        for id in held {
            assert_eq!(applied.contains_key(&id), mode == Mode::HangAfterApplying);
        }
        self.recover().await;
    }

    async fn crash_at_any_point(&mut self) {
        for _ in 0..3 {
            self.backend.kill();
            self.backend.restart(Mode::Serve).await;
            self.recover().await;
        }
    }

    /// The backend hangs until callers and the proxy have given up, and then finishes its work.
    async fn hang(&mut self, mode: Mode) {
        let held = self.hold(mode).await;
        self.each_style("times out", |it| it.error_kind() == Some(ErrorKind::ReadTimeout)).await;
        self.each_style("gets a 504", |it| it.status() == Some(504)).await;
        self.recover().await;
        let applied = self.backend.applied();
        assert!(held.iter().all(|id| applied.contains_key(id)));
    }

    async fn fail_after_applying(&mut self, status: u16) {
        self.backend.set(Mode::FailAfterApplying(status)).await;
        self.each_style("is applied and fails", |it| it.status() == Some(status)).await;
        self.recover().await;
    }

    async fn reload(&mut self) {
        self.proxy.reload();
        let reloads = Some(self.proxy.reloads);
        self.each_style("reaches a new worker", |it| it.number_in(RELOADS) == reloads).await;
        self.recover().await;
    }
}
