//! The name, unit and description of each metric.

use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering};

use metrics::{Unit, describe_counter, describe_gauge, describe_histogram};

pub(crate) const ATTEMPTS: &str = "resilience.attempts";
pub(crate) const DURATION: &str = "http.client.request.duration";
pub(crate) const RETRIES: &str = "resilience.retries";
pub(crate) const HEDGES: &str = "resilience.hedges";
pub(crate) const GIVE_UPS: &str = "resilience.give_ups";
pub(crate) const BROKEN_BODIES: &str = "resilience.broken_bodies";
pub(crate) const CIRCUIT_STATE: &str = "resilience.circuit.state";
pub(crate) const CIRCUIT_CHANGES: &str = "resilience.circuit.changes";
pub(crate) const ENDPOINT_LEFT_OUT: &str = "resilience.endpoint.left_out";
pub(crate) const LIMITER_WAIT: &str = "resilience.limiter.wait";
pub(crate) const TOKEN_REFRESHES: &str = "resilience.token.refreshes";

/// Gives the descriptions to a recorder before it gets its first value.
///
/// A program may install its recorder after it has built the client, or after the first call, so
/// describing once is not enough. Describing with every value would take the exporter's lock on
/// every call. So this remembers the address of the recorder that was told last.
#[derive(Debug, Default)]
pub(crate) struct Descriptions {
    recorder: AtomicUsize,
}

impl Descriptions {
    pub(crate) fn ensure_given(&self) {
        let current = metrics::with_recorder(|recorder| ptr::from_ref(recorder).addr());
        if self.recorder.load(Ordering::Acquire) != current {
            describe();
            // Stored last: an exporter may fix a metric's unit at its first value, so no other
            // thread may skip ahead. Describing twice does no harm.
            self.recorder.store(current, Ordering::Release);
        }
    }
}

#[cold]
fn describe() {
    // The conventions fix this one's unit and text.
    describe_histogram!(DURATION, Unit::Seconds, "Duration of HTTP client requests.");
    describe_histogram!(
        LIMITER_WAIT,
        Unit::Seconds,
        "Time spent waiting for a limit on rate, concurrency or cost."
    );
    describe_counter!(ATTEMPTS, Unit::Count, "Attempts, including retries and hedges.");
    describe_counter!(RETRIES, Unit::Count, "Retries, including resends after a 401.");
    describe_counter!(HEDGES, Unit::Count, "Attempts that were sent to race a slow one.");
    describe_counter!(
        GIVE_UPS,
        Unit::Count,
        "Calls that stopped on a transient failure or a local refusal."
    );
    describe_counter!(BROKEN_BODIES, Unit::Count, "Bodies that broke after `send()` had returned.");
    describe_counter!(CIRCUIT_CHANGES, Unit::Count, "Changes of a circuit's state.");
    describe_counter!(TOKEN_REFRESHES, Unit::Count, "Token refreshes that have ended.");
    describe_gauge!(CIRCUIT_STATE, "State of a circuit: 0 closed, 1 half open, 2 open.");
    describe_gauge!(ENDPOINT_LEFT_OUT, "1 while an endpoint is left out, and otherwise 0.");
}
