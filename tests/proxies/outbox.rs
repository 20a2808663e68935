//! The outbox with no setting, on both kinds of client, while the backend crashes and fails.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use http::Version;
use reqwest_middleware::ClientWithMiddleware;
use reqwest_resilience::Resilience;
use reqwest_resilience::outbox::{Failure, Message, MessageId, Outbox, Record, Status};
use tempfile::TempDir;
use tokio::task::JoinSet;

use crate::backend::{Backend, Mode};
use crate::caller::Build;
use crate::proxy::{Proxy, Setup};
use crate::support::{ms, secs};
use crate::until;

/// A worker, with an outbox of its own, so that no earlier failure makes it rest.
struct Sender {
    outbox: Outbox,
    client: ClientWithMiddleware,
    /// The id of each write, and that of its message.
    writes: Vec<(u64, MessageId)>,
    worker: JoinSet<()>,
    _directory: TempDir,
}

impl Sender {
    /// Stores `count` writes, of which every second has a body, and then starts the worker.
    async fn start(proxy: &Proxy, build: Build, count: usize) -> Self {
        let directory = TempDir::new().unwrap();
        let url = format!("sqlite://{}/outbox.db", directory.path().display());
        let outbox = Outbox::connect(&url).await.unwrap();
        let client = build.client(proxy, Resilience::builder(), |http| http);
        let (writes, worker) = (Vec::new(), JoinSet::new());
        let mut sender = Self { outbox, client, writes, worker, _directory: directory };
        for body in ["", r#"{"amount": 100}"#].into_iter().cycle().take(count) {
            let id = proxy.writes.fetch_add(1, Relaxed);
            let request = sender.client.post(format!("{}/writes/{id}", proxy.url())).body(body);
            let stored = sender.outbox.enqueue(Message::new(request.build().unwrap())).await;
            sender.writes.push((id, stored.unwrap()));
        }
        let run = sender.outbox.worker(sender.client.clone()).run(std::future::pending::<()>());
        sender.worker.spawn(async { run.await.unwrap() });
        sender
    }

    /// Waits until every message is finished, and compares each with the backend's journal.
    async fn finish(self, backend: &Backend) -> Vec<Record> {
        let (start, mut records) = (Instant::now(), Vec::new());
        for &(id, message) in &self.writes {
            let record = loop {
                let record = self.outbox.get(message).await.unwrap().unwrap();
                if matches!(record.status(), Status::Success | Status::Failed) {
                    break record;
                }
                assert!(start.elapsed() < secs(300), "not finished: {record:?}");
                tokio::time::sleep(ms(25)).await;
            };
            records.push((id, record));
        }
        let applied = backend.applied();
        for (id, record) in &records {
            match applied.get(id) {
                None => assert_ne!(record.status(), Status::Success, "not applied: {record:?}"),
                Some(1) => assert!(record.may_have_acted(), "applied, but not marked: {record:?}"),
                Some(times) => panic!("applied {times} times: {record:?}"),
            }
        }
        Vec::from_iter(records.into_iter().map(|(_, record)| record))
    }

    async fn ends_as(self, failure: Option<Failure>, backend: &Backend) {
        for record in self.finish(backend).await {
            assert_eq!(record.failure(), failure, "{record:?}");
        }
    }
}

async fn survive(setup: Setup) {
    let mut backend = Backend::start().await;
    let mut proxy = Proxy::start(setup, &backend).await;
    let unknown = Some(Failure::OutcomeUnknown);
    for build in [Build::Plain, Build::ClientBuilder] {
        // The backend is back at once, so a resend would be applied.
        for mode in [Mode::HangAfterApplying, Mode::HangBeforeApplying] {
            let earlier = backend.hung().len();
            backend.set(mode).await;
            let sender = Sender::start(&proxy, build, 2).await;
            until("both writes hang", || backend.hung().len() == earlier + 2).await;
            backend.kill();
            backend.restart(Mode::Serve).await;
            sender.ends_as(unknown, &backend).await;
        }
        for status in [503, 408, 502] {
            backend.set(Mode::FailAfterApplying(status)).await;
            Sender::start(&proxy, build, 2).await.ends_as(unknown, &backend).await;
        }
        backend.set(Mode::RejectOnce).await;
        Sender::start(&proxy, build, 2).await.ends_as(None, &backend).await;

        backend.set(Mode::Serve).await;
        let (earlier, sender) = (backend.applied().len(), Sender::start(&proxy, build, 200).await);
        until("a write is applied", || backend.applied().len() > earlier).await;
        proxy.reload();
        backend.kill();
        backend.restart(Mode::Serve).await;
        assert!(sender.finish(&backend).await.iter().any(|it| it.status() == Status::Success));
    }
}

#[tokio::test]
#[ignore = "needs haproxy on the PATH"]
async fn haproxy_over_http1() {
    survive(Setup::haproxy(Version::HTTP_11)).await;
}

#[tokio::test]
#[ignore = "needs haproxy on the PATH"]
async fn haproxy_over_http2() {
    survive(Setup::haproxy(Version::HTTP_2)).await;
}

#[tokio::test]
#[ignore = "needs nginx on the PATH"]
async fn nginx_over_http1() {
    survive(Setup::nginx(Version::HTTP_11)).await;
}

#[tokio::test]
#[ignore = "needs nginx on the PATH"]
async fn nginx_over_http2() {
    survive(Setup::nginx(Version::HTTP_2)).await;
}

#[tokio::test]
#[ignore = "needs nginx on the PATH"]
async fn nginxs_limit_puts_none_of_500_in_doubt() {
    let backend = Backend::start().await;
    let limit = "limit_req zone=fifty_a_second burst=20 nodelay;";
    let proxy = Proxy::start(Setup::nginx(Version::HTTP_11).with(limit), &backend).await;
    let records = Sender::start(&proxy, Build::ClientBuilder, 500).await.finish(&backend).await;
    assert!(records.iter().all(|it| it.status() == Status::Success));
    assert!(records.iter().any(|it| it.tries() > 1));
}
