//! The outbox's metrics. Their only free-text label is a queue's name, which comes from code.

use std::sync::Arc;
use std::time::Duration;

use metrics::{Unit, counter, describe_counter, describe_gauge, gauge};
use tokio::time::{Instant, sleep};

use crate::outbox::store::inspect;
use crate::outbox::{Failure, Worker};

const BACKLOG: &str = "resilience.outbox.backlog";
const OLDEST_AGE: &str = "resilience.outbox.oldest_age";
const FAILURES: &str = "resilience.outbox.failures";

/// Sets the gauges. Counting reads the whole backlog, so a large one is counted less often.
pub(crate) async fn measure_backlog(worker: Arc<Worker>) {
    let reader = &*worker.outbox.pools.reader;
    loop {
        let started = Instant::now();
        for queue in &*worker.queues {
            let Ok((waiting, oldest)) = inspect::backlog(reader, queue).await else { continue };
            describe_gauge!(BACKLOG, Unit::Count, "Messages that are new or wait for another try.");
            describe_gauge!(OLDEST_AGE, Unit::Seconds, "Age of the oldest waiting message.");
            gauge!(BACKLOG, "queue" => queue.clone()).set(waiting as f64);
            gauge!(OLDEST_AGE, "queue" => queue.clone()).set(oldest);
        }
        let interval = (10 * worker.poll_interval).min(Duration::from_secs(5));
        sleep(interval.max(50 * started.elapsed())).await;
    }
}

pub(crate) fn failed(queue: &str, failure: Failure) {
    describe_counter!(FAILURES, Unit::Count, "Messages that are no longer tried.");
    counter!(FAILURES, "queue" => queue.to_owned(), "failure" => failure.as_str()).increment(1);
}
