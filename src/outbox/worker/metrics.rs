//! The outbox's metrics. Their only free-text label is a queue's name, which comes from code.

use std::time::Duration;

use metrics::{Unit, counter, describe_counter, describe_gauge, gauge};

use crate::outbox::Failure;

const BACKLOG: &str = "resilience.outbox.backlog";
const OLDEST_AGE: &str = "resilience.outbox.oldest_age";
const FAILURES: &str = "resilience.outbox.failures";

pub(crate) fn backlog(queue: &str, waiting: u64, oldest: Duration) {
    describe_gauge!(BACKLOG, Unit::Count, "Messages that are new or wait for another try.");
    describe_gauge!(OLDEST_AGE, Unit::Seconds, "Age of the oldest waiting message.");
    gauge!(BACKLOG, "queue" => queue.to_owned()).set(waiting as f64);
    gauge!(OLDEST_AGE, "queue" => queue.to_owned()).set(oldest);
}

pub(crate) fn failed(queue: &str, failure: Failure) {
    describe_counter!(FAILURES, Unit::Count, "Messages that are no longer tried.");
    counter!(FAILURES, "queue" => queue.to_owned(), "failure" => failure.as_str()).increment(1);
}
