//! What a worker logs and counts. The client logs each call itself.

use crate::outbox::model::{Destination, Failure, MessageId, Record};
use crate::outbox::store::report::{Disposition, Report, Written};

/// Logs reports that have been committed.
pub(crate) fn recorded(reports: &[Report], written: &Written) {
    for Report { claimed, disposition, tries, observation, .. } in reports {
        if !written.recorded.contains(&claimed.message_lease()) {
            if observation.is_some() {
                tracing::warn!(
                    outbox.id = i64::from(claimed.id),
                    "an outbox result came after its message was sent again or settled"
                );
            }
        } else if let Disposition::Failed(failure) = *disposition {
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
    for (destination, reason) in &written.rest_changes {
        let origin = &*destination.origin();
        match reason {
            Some(reason) => {
                tracing::warn!(origin, reason = reason.as_str(), "an outbox destination rests")
            }
            None => tracing::info!(origin, "an outbox destination is back"),
        }
    }
}

pub(crate) fn spacing_begins(destination: &Destination) {
    tracing::warn!(
        origin = &*destination.origin(),
        "an outbox write is in doubt after a 503 that shows no refusal, so writes without a key now \
         go there one at a time; if this API throttles with 503, let a `classifier` give \
         `Verdict::Rejected` for it"
    );
}

pub(crate) fn expired(record: &Record) {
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
    super::metrics::failed(queue, failure);
}

pub(crate) fn no_signer() {
    tracing::error!(
        "outbox webhooks wait, since this worker's client does not sign them; build it with \
         `ResilienceBuilder::webhook_client`, or give the webhooks a queue of their own"
    );
}

pub(crate) fn webhook_client() {
    tracing::error!(
        "outbox messages wait, since this worker's client is for webhooks; give the \
         webhooks and this worker a queue of their own (`Worker::queues`)"
    );
}
