//! What a call tells the operation or the download that has made it.

use std::sync::Arc;
use std::time::SystemTime;

use http::HeaderMap;

use super::gates::Gates;
use super::plan::Plan;
use crate::balance::Endpoint;
use crate::idempotency::{Idempotency, Repeat};
use crate::report::History;
use crate::retry::retry_after;
use crate::scope::{LastCall, Round};

/// A write is noted when it starts, since it may be dropped, or still be running when the round ends.
#[inline(never)]
pub(crate) fn enter(round: &Round, plan: &Plan<'_>) {
    let allowed = round.max_attempts.unwrap_or(plan.settings.attempts());
    let is_single = plan.is_single_attempt() || plan.repeat == Repeat::Never;
    round.note_call(if is_single { 1 } else { allowed }, must_not_repeat(plan));
}

/// `headers` are those of the response, if one came.
#[inline(never)]
pub(crate) fn leave(
    round: &Round,
    gates: &Gates<'_>,
    history: &History,
    endpoint: Option<&Endpoint>,
    headers: Option<&HeaderMap>,
) {
    let plan = gates.plan;
    let asked = |headers| retry_after::of_failure(headers, false, SystemTime::now());
    let call = LastCall {
        history: history.clone(),
        url: gates.url_at(endpoint).into_owned(),
        endpoint: endpoint.map(|endpoint| Arc::clone(&endpoint.name)),
        endpoints: gates.failover.as_ref().map(|failover| failover.choices()).unwrap_or_default(),
        poll_after: headers.and_then(asked),
        settings: plan.settings.clone(),
        cell: Arc::clone(&plan.cells.own),
        reporter: plan.reporter(),
    };
    round.note_end(call, must_not_repeat(plan) && !history.may_have_acted());
}

/// Even a PUT or a keyed write counts, since another run would make a new request with a new key.
fn must_not_repeat(plan: &Plan<'_>) -> bool {
    plan.idempotency != Idempotency::Read && plan.repeat != Repeat::Always
}
