//! A running worker's background tasks. They run beside its loop, since each may read many rows.
//! Most ignore an error of the database, which the loop logs.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};
use tracing::Instrument;

use super::{HOUR, Worker};
use crate::outbox::error::Error;
use crate::outbox::handle::hints::Hint;
use crate::outbox::model::Filter;
use crate::outbox::store::change::Change;
use crate::outbox::store::{clock, health};

/// A smaller step back of the clock is simply waited out. The clock is also read this often.
const MIN_STEP: Duration = Duration::from_secs(2);

impl Worker {
    /// Starts the tasks, which end when the set is dropped.
    pub(crate) fn start_maintenance(self: &Arc<Self>, hints: mpsc::Sender<Hint>) -> JoinSet<()> {
        let (mut tasks, worker) = (JoinSet::new(), self.clone());
        // If the channel is full, a poll finds the work.
        tasks.spawn(
            async move { worker.outbox.hints.listen(|hint| drop(hints.try_send(hint))).await },
        );
        tasks.spawn(self.clone().follow_clock().in_current_span());
        tasks.spawn(self.clone().forget_destinations());
        if let Some(age) = self.retention {
            tasks.spawn(self.clone().delete_finished(age).in_current_span());
        }
        #[cfg(feature = "metrics")]
        tasks.spawn(super::metrics::measure_backlog(self.clone()));
        tasks
    }

    /// Watches the database's clock, and moves the stored waits back if it steps back.
    async fn follow_clock(self: Arc<Self>) {
        let (pools, mut latest) = (&self.outbox.pools, None);
        loop {
            let check = async {
                let expected = match latest {
                    Some((time, read_at)) => time + Instant::elapsed(&read_at),
                    // The clock may have stepped while no worker was running.
                    None => clock::last_write(&*pools.reader).await?,
                };
                let now = clock::now(&*pools.reader).await?;
                let step = expected.duration_since(now).unwrap_or_default();
                if step > MIN_STEP {
                    clock::rewind(&*pools.writer, self.lease_length).await?;
                    tracing::warn!(?step, "the clock of the outbox's database has stepped back");
                    self.outbox.hints.notify_workers([Hint::Poll]).await;
                }
                Ok::<_, Error>((now, Instant::now()))
            };
            latest = check.await.ok().or(latest);
            sleep(MIN_STEP).await;
        }
    }

    async fn forget_destinations(self: Arc<Self>) {
        loop {
            let _ = health::forget_idle(&mut &*self.outbox.pools.writer).await;
            sleep(HOUR).await;
        }
    }

    async fn delete_finished(self: Arc<Self>, age: Duration) {
        loop {
            for queue in &*self.queues {
                let filter = Filter::new().queue(&**queue).unchanged_for(age);
                if let Err(error) = self.outbox.change_all(Change::Retention, &filter).await {
                    tracing::warn!(%error, "the outbox worker could not delete finished messages");
                }
            }
            sleep((age / 10).clamp(self.poll_interval, HOUR)).await;
        }
    }
}
