//! Callers of every style that write without end, and keep what they were told.

use std::sync::mpsc;

use reqwest_resilience::ResilienceBuilder;
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::backend::Backend;
use crate::caller::{Call, Caller, Style, assert_truthful, never_resending};
use crate::proxy::Proxy;
use crate::support::{ms, secs};
use crate::until;

pub struct Load {
    calls: Vec<Call>,
    ended: mpsc::Receiver<Call>,
    /// Where the calls that ended after [`Self::begin_phase`] start.
    phase: usize,
    is_running: watch::Sender<bool>,
    tasks: JoinSet<()>,
}

impl Load {
    /// Each style has two tasks that share a client and wait longer than the proxy does, and one
    /// that gives up sooner.
    pub fn start(proxy: &Proxy, settings: &ResilienceBuilder) -> Self {
        let (report, ended) = mpsc::channel();
        let (is_running, mut tasks) = (watch::Sender::new(true), JoinSet::new());
        for style in Style::ALL {
            let needs_help = style == Style::UNWRAPPED && proxy.setup.refuses_streams();
            let adjust = |http| if needs_help { never_resending(http) } else { http };
            let patient = Caller::with_http(proxy, style, settings.clone(), adjust);
            let hasty = settings.clone().connect_timeout(secs(1)).read_timeout(secs(1));
            for caller in [patient.clone(), patient, Caller::with_http(proxy, style, hasty, adjust)]
            {
                let (report, is_running) = (report.clone(), is_running.subscribe());
                tasks.spawn(async move {
                    while *is_running.borrow() {
                        let call = caller.post().await;
                        let pause = if call.succeeded() { ms(5) } else { ms(200) };
                        report.send(call).unwrap();
                        tokio::time::sleep(pause).await;
                    }
                });
            }
        }
        Self { calls: Vec::new(), ended, phase: 0, is_running, tasks }
    }

    pub fn begin_phase(&mut self) {
        self.calls.extend(self.ended.try_iter());
        self.phase = self.calls.len();
    }

    /// Waits until, in this phase, `count` calls of each style have ended that match `wanted`.
    pub async fn each_style(
        &mut self,
        what: &str,
        count: usize,
        backend: &Backend,
        wanted: impl Fn(&Call) -> bool,
    ) {
        until(&format!("each style of call {what}"), || {
            self.calls.extend(self.ended.try_iter());
            let calls = &self.calls[self.phase..];
            // A wrong outcome may keep the wanted one from coming, and says more than a timeout.
            assert_truthful(calls, backend);
            let seen = |style| calls.iter().filter(|it| it.style == style && wanted(it)).count();
            Style::ALL.into_iter().all(|style| seen(style) >= count)
        })
        .await;
    }

    /// Lets the calls under way end, and gives all that were made.
    pub async fn stop(mut self) -> Vec<Call> {
        self.is_running.send_replace(false);
        self.tasks.join_all().await;
        self.calls.extend(self.ended.try_iter());
        self.calls
    }
}
