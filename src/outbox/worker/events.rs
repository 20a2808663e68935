//! What a worker logs and counts. The client logs each call itself.

use std::sync::atomic::Ordering::Relaxed;

use super::Worker;
use crate::outbox::model::destination::Destination;
use crate::outbox::model::record::{MessageId, Record};
use crate::outbox::model::status::Failure;
use crate::outbox::store::report::{NextStep, Report, Written};

/// Logs reports that have been committed.
pub(super) fn recorded(reports: &[Report], written: &Written) {
    for Report { claimed, next_step, tries, observation, .. } in reports {
        if !written.recorded.contains(&claimed.message_lease()) {
            if observation.is_some() {
                let id = i64::from(claimed.id);
                tracing::warn!(
                    outbox.id = id,
                    "an outbox result came after its message was sent again or settled"
                );
            }
        } else if let NextStep::Failed(failure) = *next_step {
            let labels = &claimed.labels;
            let labels = [&labels.service, &labels.operation, &labels.entity].map(Option::as_deref);
            failed(claimed.id, &claimed.backlog.queue, failure, *tries, labels);
        }
    }
    // A partition's name may be secret, so it is not logged.
    for destination in &written.paused {
        let origin = &*destination.origin();
        tracing::warn!(origin, "an outbox destination is paused, since a webhook got a 410");
    }
    for (destination, reason) in &written.changes {
        let origin = &*destination.origin();
        match reason {
            Some(it) => tracing::warn!(origin, reason = it.as_str(), "an outbox destination rests"),
            None => tracing::info!(origin, "an outbox destination is back"),
        }
    }
}

pub(super) fn spacing_begins(destination: &Destination) {
    tracing::warn!(
        origin = &*destination.origin(),
        "an outbox write is in doubt after a 503 that shows no refusal, so writes without a key now \
         go there one at a time; if this API throttles with 503, let a `classifier` give \
         `Verdict::Rejected` for it"
    );
}

pub(super) fn expired(record: &Record) {
    let labels = [record.service(), record.operation(), record.entity()];
    failed(record.id(), record.queue(), Failure::Expired, record.tries(), labels);
}

fn failed(id: MessageId, queue: &str, failure: Failure, tries: u32, labels: [Option<&str>; 3]) {
    let [service, operation, entity_id] = labels;
    tracing::warn!(
        outbox.id = i64::from(id),
        outbox.queue = queue,
        outbox.failure = failure.as_str(),
        outbox.tries = tries,
        service,
        operation,
        entity_id,
        "outbox message failed",
    );
    #[cfg(feature = "metrics")]
    crate::telemetry::outbox::failed(queue, failure);
}

impl Worker {
    pub(super) fn warn_of_upgrade(&self) {
        if !self.client_facts.has_asked_for_upgrade.swap(true, Relaxed) {
            tracing::error!(
                "outbox writes wait, since a worker of the first release could send them to a \
                 second endpoint; call `Outbox::upgrade`, or run `resilience-outbox migrate`"
            );
        }
    }

    pub(super) fn warn_of_unsigned_webhook(&self) {
        if !self.client_facts.has_asked_for_signer.swap(true, Relaxed) {
            tracing::error!(
                "outbox webhooks wait, since this worker's client does not sign them; build it with \
                 `ResilienceBuilder::webhook_client`, or give the webhooks a queue of their own"
            );
        }
    }

    pub(super) fn warn_of_webhook_client(&self) {
        if !self.client_facts.has_asked_for_queue.swap(true, Relaxed) {
            tracing::error!(
                "outbox messages wait, since this worker's client is for webhooks; give the \
                 webhooks and this worker a queue of their own (`Worker::queues`)"
            );
        }
    }
}
