//! The outbox and its peer behind one interface, so that the same code times both.

use std::ops::Range;

use reqwest_resilience::outbox::{Message, Outbox, Status, Worker};
use tokio::sync::oneshot;

use crate::peer::{Peer, Pool};
use crate::{Result, api};

/// For both sides. The outbox gives one origin only three quarters of it.
pub(crate) const CONCURRENCY: usize = 32;
pub(crate) const PAYLOAD: &str = match str::from_utf8(&[b'x'; 256]) {
    Ok(text) => text,
    Err(_) => unreachable!(),
};

#[derive(Clone, Copy)]
pub(crate) enum Side {
    Ours,
    Peer,
}

impl Side {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Ours => "ours",
            Self::Peer => "peer",
        }
    }

    pub(crate) fn named(name: &str) -> Option<Self> {
        [Self::Ours, Self::Peer].into_iter().find(|side| side.name() == name)
    }

    pub(crate) async fn connect(self, url: &str) -> Result<Queue> {
        Ok(match self {
            Self::Ours => {
                let outbox = Outbox::connect(url).await?;
                let worker = outbox.worker(api::client()?).concurrency(CONCURRENCY);
                Queue::Ours(outbox, Box::new(worker))
            }
            Self::Peer => Queue::Peer(Box::new(Peer::connect(url, Pool::Tuned).await?)),
        })
    }
}

pub(crate) enum Queue {
    Ours(Outbox, Box<Worker>),
    Peer(Box<Peer>),
}

impl Queue {
    pub(crate) async fn enqueue(&self, url: &str, n: usize) -> Result<()> {
        match self {
            Self::Ours(outbox, _) => Ok(outbox.enqueue(message(url, n)?).await.map(drop)?),
            Self::Peer(peer) => peer.enqueue(url, n).await,
        }
    }

    pub(crate) async fn enqueue_all(&self, url: &str, numbers: Range<usize>) -> Result<()> {
        match self {
            Self::Ours(outbox, _) => {
                Ok(outbox.enqueue_all(messages(url, numbers)?).await.map(drop)?)
            }
            Self::Peer(peer) => peer.enqueue_all(url, numbers).await,
        }
    }

    /// Runs a worker until `done`, and returns once its last result is committed.
    pub(crate) async fn work_until(&self, done: impl Future<Output = Result<()>>) -> Result<()> {
        match self {
            Self::Ours(_, worker) => {
                // In a task, as in a service, and as the peer's workers are.
                let (stop, stopped) = oneshot::channel::<()>();
                let running = tokio::spawn(Worker::clone(worker).run(stopped));
                let outcome = done.await;
                drop(stop);
                running.await??;
                outcome
            }
            Self::Peer(peer) => peer.work_until(done).await,
        }
    }

    /// Whether the database shows that all `count` messages were delivered.
    pub(crate) async fn has_delivered(&self, count: usize) -> Result<bool> {
        match self {
            Self::Ours(outbox, _) => {
                Ok(outbox.counts().await?.get(Status::Success) == count as u64)
            }
            Self::Peer(peer) => peer.is_drained().await,
        }
    }
}

pub(crate) fn messages(url: &str, numbers: Range<usize>) -> Result<Vec<Message>> {
    numbers.map(|n| message(url, n)).collect()
}

fn message(url: &str, n: usize) -> Result<Message> {
    let mut request = reqwest::Request::new(http::Method::POST, url.parse()?);
    *request.body_mut() = Some(PAYLOAD.into());
    Ok(Message::new(request).entity(format!("lead-{n}")).keyed())
}
