//! Databases, a scripted API, and workers that poll and retry fast.

mod api;
mod db;
pub(crate) mod ledger;
#[path = "../../it/support/logs.rs"]
#[allow(dead_code, unreachable_pub, reason = "shared with the other tests")]
pub(crate) mod logs;
pub(crate) mod outcomes;
pub(crate) mod process;
#[cfg(feature = "outbox-postgres")]
pub(crate) mod proxy;
pub(crate) mod server;
pub(crate) mod sql;
mod switch;

use std::time::Duration;

use reqwest_middleware::{ClientBuilder, ClientWithMiddleware};
use reqwest_resilience::outbox::{Error, MessageId, Outbox, Record, Status, Worker};
use reqwest_resilience::{Backoff, Resilience, ResilienceBuilder};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

pub(crate) use self::api::Api;
pub(crate) use self::db::Db;
pub(crate) use self::switch::Switch;

pub(crate) const HOUR: Duration = Duration::from_secs(3600);
/// Only a test that is about to fail waits this long.
pub(crate) const PATIENCE: Duration = Duration::from_secs(120);
const TICK: Duration = Duration::from_millis(10);

/// A builder that ignores the machine's proxies and certificates. Loading those is slow.
fn http() -> reqwest::ClientBuilder {
    /// Stands in for reqwest's own method when `tests/command.rs` is built without TLS.
    #[allow(dead_code, reason = "reqwest's method is chosen if it exists")]
    trait WithoutTls: Sized {
        fn tls_certs_only(self, _: [(); 0]) -> Self {
            self
        }
    }
    impl WithoutTls for reqwest::ClientBuilder {}

    reqwest::Client::builder().no_proxy().tls_certs_only([])
}

pub(crate) fn bare_client() -> ClientBuilder {
    ClientBuilder::new(http().redirect(reqwest::redirect::Policy::none()).build().unwrap())
}

pub(crate) fn client_with(resilience: ResilienceBuilder) -> ClientWithMiddleware {
    let resilience = resilience.read_timeout(PATIENCE).deadline(PATIENCE);
    bare_client().with(resilience.build().unwrap()).build()
}

pub(crate) fn worker_with(outbox: &Outbox, client: ClientWithMiddleware) -> Worker {
    outbox.worker(client).poll_interval(2 * TICK).backoff(Backoff::exponential(TICK, 2 * TICK))
}

pub(crate) fn worker(outbox: &Outbox) -> Worker {
    worker_with(outbox, client_with(Resilience::builder()))
}

/// A worker in a task of its own.
pub(crate) struct Running {
    shutdown: oneshot::Sender<()>,
    task: JoinHandle<Result<(), Error>>,
}

pub(crate) fn start(worker: Worker) -> Running {
    let (shutdown, signal) = oneshot::channel();
    Running { shutdown, task: tokio::spawn(worker.run(signal)) }
}

impl Running {
    /// Signals at once, and waits when awaited.
    pub(crate) fn stop(self) -> impl Future<Output = ()> {
        drop(self.shutdown);
        async { timeout(PATIENCE, self.task).await.unwrap().unwrap().unwrap() }
    }
}

pub(crate) async fn until(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let wait = async {
        while !holds().await {
            sleep(TICK).await;
        }
    };
    timeout(PATIENCE, wait).await.unwrap_or_else(|_| panic!("gave up waiting until {what}"));
}

pub(crate) async fn record(outbox: &Outbox, id: MessageId) -> Record {
    outbox.get(id).await.unwrap().unwrap()
}

pub(crate) async fn reaches(outbox: &Outbox, id: MessageId, status: Status) -> Record {
    let what = format!("message {id} is {status}");
    until(&what, async || record(outbox, id).await.status() == status).await;
    record(outbox, id).await
}

/// Waits for either final status, so that the wrong one fails an assertion and not by a timeout.
pub(crate) async fn finished(outbox: &Outbox, id: MessageId) -> Record {
    let is_final = |record: Record| matches!(record.status(), Status::Success | Status::Failed);
    until(&format!("message {id} is finished"), async || is_final(record(outbox, id).await)).await;
    record(outbox, id).await
}

pub(crate) async fn succeed(outbox: &Outbox, count: u64) {
    let what = format!("{count} messages have succeeded");
    until(&what, async || {
        outbox.counts().await.is_ok_and(|counts| counts.get(Status::Success) == count)
    })
    .await;
}

/// Passes a message through the running worker, which shows that it has had the chance to deliver
/// any other that was due.
pub(crate) async fn flush(outbox: &Outbox) {
    let api = Api::start().await;
    let id = outbox.enqueue(api.post("/200").delay(10 * TICK)).await.unwrap();
    reaches(outbox, id, Status::Success).await;
}
