//! Telling the token, the budget, the circuit, the endpoint and the limits what came of an attempt.

use std::thread;
use std::time::Duration;

use http::HeaderMap;
use tokio::time::Instant;

use super::admission::Admission;
use super::queueing;
use crate::breaker::Report;
use crate::limit::{LimitFeedback, Reserved};
use crate::report::{Assessment, Class, ErrorKind, ServerState};
use crate::state::Sample;

/// Passes the `assessment` to every gate. Gives the cost that the attempt has reserved, if any.
///
/// If an answer's body is still open, its circuit and its endpoint count it only when the body ends.
#[inline]
pub(crate) fn settle(
    admission: &mut Admission<'_>,
    assessment: &Assessment,
    headers: Option<&HeaderMap>,
    has_open_body: bool,
    latency: Duration,
    now: Instant,
) -> Option<Reserved> {
    let plan = admission.gates.plan;
    admission.is_settled = true;
    if admission.credential.is_some() {
        settle_token(admission, assessment, headers, now);
    }
    let time = latency + admission.prepared_in;
    if assessment.error_kind == Some(ErrorKind::Deadline) && admission.has_queued {
        plan.record_deadline_miss(time, now);
    } else if assessment.status.is_some() {
        let is_success = assessment.class == Class::Success;
        let sample = if is_success { Sample::Success } else { Sample::Failure };
        plan.record_latency(time, sample, now);
    }
    plan.cells.own.budget.record(&plan.settings.retry_budget, assessment, now);
    if admission.circuit.is_some() {
        settle_circuit(admission, assessment.server(), has_open_body, now);
    }
    if admission.endpoint.is_some() {
        admission.record_at_endpoint(assessment.endpoint(), has_open_body, now);
    }
    let permits = admission.permits.as_mut()?;
    let (resource, time_allowed) = (queueing::resource(plan), plan.time_for_attempt());
    permits.record(&LimitFeedback { assessment, headers, resource, latency, time_allowed, now })
}

#[inline(never)]
fn settle_token(
    admission: &Admission<'_>,
    assessment: &Assessment,
    headers: Option<&HeaderMap>,
    now: Instant,
) {
    let (Some(tokens), Some(credential)) = (&admission.host.tokens, &admission.credential) else {
        return;
    };
    if assessment.refuses_token {
        tokens.refused(credential, headers, admission.is_after_refresh, now);
    } else if assessment.is_answer() {
        tokens.accepted(credential);
    }
}

#[inline(never)]
fn settle_circuit(
    admission: &mut Admission<'_>,
    server: ServerState,
    has_open_body: bool,
    now: Instant,
) {
    let breaker = &admission.gates.plan.settings.circuit_breaker;
    let (Some(mut permit), Some(breaker)) = (admission.circuit.take(), breaker) else { return };
    let report = match server {
        ServerState::Unknown => return,
        ServerState::Failed => Report::Failed,
        _ if has_open_body => Report::BodyOpened,
        _ => Report::Succeeded,
    };
    let change = permit.settle(breaker, report, now);
    admission.circuit = has_open_body.then_some(permit);
    admission.gates.report_circuit(change, admission.endpoint());
}

/// An attempt's admission while the attempt runs. If the caller drops the call meanwhile, this
/// settles the attempt.
pub(crate) struct RunningAttempt<'r, 'a> {
    pub(crate) admission: &'r mut Admission<'a>,
}

impl RunningAttempt<'_, '_> {
    /// Disarms the guard, once the attempt has been settled or has lost its race.
    pub(crate) fn end(self) {
        std::mem::forget(self);
    }
}

impl Drop for RunningAttempt<'_, '_> {
    #[cold]
    fn drop(&mut self) {
        // The attempt may have ended while the call waits for its hedge. A panic is not the server's
        // fault, and a hook must not run during one.
        if self.admission.is_settled || thread::panicking() {
            return;
        }
        let now = Instant::now();
        let latency = self.admission.server_time(now);
        // A drop counts as the caller's own timeout, so the attempt's duration decides the blame.
        let mut assessment = Assessment::new(Class::Transient);
        assessment.error_kind = Some(ErrorKind::Cancelled);
        self.admission.gates.plan.judge_failure(&mut assessment, latency);
        settle(self.admission, &assessment, None, false, latency, now);
    }
}
