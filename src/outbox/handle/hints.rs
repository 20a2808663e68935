//! Telling workers about new work before their next poll. A hint may get lost, so they still poll.
//!
//! | The worker is | It is told through |
//! | --- | --- |
//! | On a clone of this handle | A channel in memory |
//! | Elsewhere, on PostgreSQL | `NOTIFY`, after the commit, with many hints in one |
//! | Elsewhere, on SQLite | Its own query for new ids, many times a second |

use std::mem;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{broadcast, oneshot};
use tokio::time::{sleep, timeout};

use crate::outbox::error::Error;
use crate::outbox::model::{Accepted, Backlog, Destination};
use crate::outbox::store::db::{Pools, Statement};
use crate::outbox::store::scan;
use crate::outbox::store::schema::Identity;
use crate::util::sync::Lock;

const MAX_HINTS: usize = 64;
/// The least time between two `NOTIFY`s of one handle.
const NOTIFY_GAP: Duration = Duration::from_millis(10);
/// How long an enqueue waits for a `NOTIFY` that it has started, since its process may exit next.
const NOTIFY_WAIT: Duration = Duration::from_millis(20);
const WATCH_INTERVAL: Duration = Duration::from_millis(20);
const RECONNECT_PAUSE: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Hint {
    Due(Backlog),
    /// An ordered message may now be the first of its entity.
    WakeUp,
    /// Anything may be due.
    Poll,
}

impl Hint {
    pub(crate) fn of(message: &Accepted) -> Option<Self> {
        match message.options.ordered {
            true => Some(Self::WakeUp),
            false => message.options.delay.is_zero().then(|| Self::Due(message.backlog())),
        }
    }

    /// Only the partition can contain a line break, and it comes last.
    fn payload(&self, sender: u64) -> String {
        match self {
            Self::Due(Backlog { queue, destination: to }) => {
                format!("{sender}\ndue\n{queue}\n{}\n{}", to.origin(), to.partition)
            }
            Self::WakeUp => format!("{sender}\nwake"),
            Self::Poll => format!("{sender}\npoll"),
        }
    }

    fn from_payload(payload: &str) -> (Option<u64>, Self) {
        let parts = Vec::from_iter(payload.splitn(5, '\n'));
        let hint = match parts[1..] {
            ["due", queue, origin, partition] => {
                let destination = Destination::new(origin.as_bytes(), partition);
                Self::Due(Backlog { queue: queue.into(), destination })
            }
            ["wake"] => Self::WakeUp,
            _ => Self::Poll,
        };
        (parts[0].parse().ok(), hint)
    }
}

/// Removes repeated hints. Too many of them become one [`Hint::Poll`], which covers all others.
fn distinct(hints: impl IntoIterator<Item = Hint>) -> Vec<Hint> {
    let mut batch = Vec::new();
    for hint in hints {
        if batch.len() == MAX_HINTS || hint == Hint::Poll {
            return vec![Hint::Poll];
        } else if !batch.contains(&hint) {
            batch.push(hint);
        }
    }
    batch
}

/// Sends and receives the hints of one handle and its clones.
pub(crate) struct Hints {
    pools: Pools,
    /// The name of the outbox's `NOTIFY` channel.
    channel: String,
    pub(crate) local: broadcast::Sender<Hint>,
    /// Identifies this handle in its `NOTIFY`s, so that its own workers can ignore them.
    sender: u64,
    /// The hints for the next `NOTIFY`, while a task is sending them.
    unsent: Lock<Option<Vec<Hint>>>,
}

/// Clears [`Hints::unsent`] if the runtime drops the task that sends, so that another can start.
struct Sending<'a>(Option<&'a Hints>);

impl Drop for Sending<'_> {
    fn drop(&mut self) {
        if let Some(hints) = self.0 {
            *hints.unsent.lock() = None;
        }
    }
}

impl Hints {
    pub(crate) fn new(pools: Pools, identity: &Identity) -> Self {
        Self {
            pools,
            channel: format!("resilience_outbox_{:x}", identity.id),
            local: broadcast::Sender::new(4 * MAX_HINTS),
            sender: rand::random_range(1..u64::MAX),
            unsent: Lock::new(None),
        }
    }

    /// Tells every worker about work that has been committed. The call itself does that. The future
    /// only waits a short time for the `NOTIFY`, and may be dropped.
    pub(crate) fn notify_workers(
        self: &Arc<Self>,
        hints: impl IntoIterator<Item = Hint>,
    ) -> impl Future<Output = ()> {
        let hints = distinct(hints);
        // An error only means that no worker is listening.
        hints.iter().for_each(|hint| drop(self.local.send(hint.clone())));
        let (sent, is_sent) = oneshot::channel::<()>();
        if !hints.is_empty() && self.pools.writer.dialect().notify.is_some() {
            let mut unsent = self.unsent.lock();
            let is_sending = unsent.is_some();
            *unsent = Some(distinct(unsent.take().into_iter().flatten().chain(hints)));
            drop(unsent);
            if !is_sending {
                tokio::spawn(self.clone().send_notifications(sent));
            }
        }
        async {
            let _ = timeout(NOTIFY_WAIT, is_sent).await;
        }
    }

    async fn send_notifications(self: Arc<Self>, first_sent: oneshot::Sender<()>) {
        let mut sending = Sending(Some(&self));
        let mut first_sent = Some(first_sent);
        loop {
            let hints = {
                let mut unsent = self.unsent.lock();
                unsent.take_if(|batch| batch.is_empty());
                unsent.as_mut().map(mem::take)
            };
            let Some(notify) = hints.and_then(|hints| self.notification(hints, self.sender)) else {
                sending.0 = None;
                return;
            };
            if let Err(error) = self.pools.writer.run(notify).await {
                tracing::debug!(%error, "the outbox could not notify its workers");
            }
            drop(first_sent.take());
            sleep(NOTIFY_GAP).await;
        }
    }

    /// The `NOTIFY` for the user's transaction. It names no sender, since this handle's own workers
    /// must hear it too.
    pub(crate) fn notification_for(&self, messages: &[Accepted]) -> Option<Statement> {
        self.notification(distinct(messages.iter().filter_map(Hint::of)), 0)
    }

    fn notification(&self, hints: Vec<Hint>, sender: u64) -> Option<Statement> {
        let notify = Statement::new(self.pools.writer.dialect().notify?).bind(&*self.channel);
        Some(notify.values(hints.iter().map(|hint| [hint.payload(sender).into()])))
    }

    /// Passes on the hints about the work of other handles, for as long as it is polled.
    pub(crate) async fn listen(&self, tell: impl Fn(Hint) + Sync) {
        let pool = &*self.pools.reader;
        let on_notify = |payload: Option<&str>| match payload.map(Hint::from_payload) {
            Some((sender, _)) if sender == Some(self.sender) => {}
            Some((_, hint)) => tell(hint),
            None => tell(Hint::Poll),
        };
        while !pool.is_behind_pgbouncer() {
            let ended = match pool.dialect().notify {
                Some(_) => pool.listen(&self.channel, &on_notify).await,
                None => self.watch(&tell).await,
            };
            if let Err(error) = ended {
                tracing::debug!(%error, "the outbox worker only polls until it can listen again");
            }
            sleep(RECONNECT_PAUSE).await;
        }
    }

    /// Polls for the newest messages, on a database that has no `NOTIFY`.
    async fn watch(&self, tell: &(impl Fn(Hint) + Sync)) -> Result<(), Error> {
        let mut reader = &*self.pools.reader;
        let mut newest = scan::newest(&mut reader).await?;
        tell(Hint::Poll);
        loop {
            sleep(WATCH_INTERVAL).await;
            let arrivals = scan::arrivals(&mut reader, newest, MAX_HINTS).await?;
            newest = arrivals.first().map_or(newest, |arrival| arrival.id);
            let overflow = (arrivals.len() == MAX_HINTS).then_some(Hint::Poll);
            let hint = |arrival: scan::Arrival| {
                if arrival.is_ordered { Hint::WakeUp } else { Hint::Due(arrival.backlog) }
            };
            distinct(arrivals.into_iter().map(hint).chain(overflow)).into_iter().for_each(tell);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn due(partition: &str) -> Hint {
        let destination = Destination::new(b"https://example.com", partition);
        Hint::Due(Backlog { queue: "hooks".into(), destination })
    }

    #[test]
    fn a_hint_comes_back_from_its_payload_and_any_other_text_asks_for_a_poll() {
        for hint in [due(""), due("a\nb\n"), Hint::WakeUp, Hint::Poll] {
            assert_eq!(Hint::from_payload(&hint.payload(7)), (Some(7), hint));
        }
        assert_eq!(Hint::from_payload(""), (None, Hint::Poll));
    }

    #[test]
    fn too_many_hints_become_one_poll() {
        assert_eq!(distinct([due("a"), due("a")]), [due("a")]);
        assert_eq!(distinct((0..1000).map(|n| due(&n.to_string()))), [Hint::Poll]);
    }
}
