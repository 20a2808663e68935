//! One admitted attempt: send it under the timeouts, assess the result, and settle.

use std::sync::Arc;

use http::Extensions;
use tokio::time::Instant;

use super::admission::Admission;
use super::assess::{self, AttemptContext, RawResult};
use super::exchange::Exchange;
use super::open_body::OpenBody;
use super::peek;
use super::plan::Plan;
use super::result::AttemptResult;
use super::settle::settle;
use crate::auth::isolation;
use crate::limit::Reserved;
use crate::report::{Assessment, Class, ErrorKind};
use crate::retry::{Verdict, proxy};
use crate::transport::{AttemptProgress, Downstream, OuterAttempt, ReadAhead, Reply};

/// Starts to follow the progress of an admitted attempt.
#[inline]
pub(crate) fn track(admission: &Admission<'_>, extensions: &Extensions) -> Arc<AttemptProgress> {
    let plan = admission.gates.plan;
    let outer = OuterAttempt::new(plan.repeat, extensions, &plan.shared.clients);
    AttemptProgress::new(
        &plan.timeouts,
        plan.shared.clients.are_ours(),
        outer,
        admission.index,
        plan.may_write(),
        plan.is_nested,
        admission.at,
    )
}

/// Sends the request, reads as much of the response as is needed to assess it, and settles.
pub(crate) async fn run<'a>(
    admission: &mut Admission<'a>,
    progress: &Arc<AttemptProgress>,
    context: AttemptContext,
    next: &impl Downstream,
    extensions: &mut Extensions,
) -> AttemptResult<'a> {
    let gates = admission.gates;
    let plan @ Plan { timeouts, template, .. } = gates.plan;
    let endpoint = admission.endpoint();
    let changed_url = (endpoint.is_some() || admission.signed.is_some()).then(|| admission.url());
    let url = changed_url.as_deref().unwrap_or(template.request.url());
    admission.is_after_refresh = context.after_refresh;
    admission.mark_sent();
    let mut result = Exchange { admission, progress, url, next }.run(extensions).await;
    if gates.isolates_request() {
        result = result.and_then(isolation::refuse_stored);
    }

    let mut lacks_explanation = false;
    if let Ok(reply) = &mut result {
        if template.is_streamed() {
            reply.follow_upload(progress);
        }
        if proxy::is_ambiguous(reply.head.status)
            && let Some(extent) = proxy::to_explain(&reply.head.headers, reply.length)
        {
            reply.read_ahead(extent, timeouts).await;
            lacks_explanation = !reply.has_read(extent);
        }
    }
    let verdict = match (&mut result, plan.settings.classifier_peek) {
        (Ok(reply), 1..) => peek::classify(plan, reply).await,
        (result, _) => assess::classify(plan, || assess::outcome(plan, result, progress)),
    };
    let raw = RawResult { url, result: &result, progress, lacks_explanation };
    let wants_more = verdict == Some(Verdict::ReadMore);
    let mut assessment = raw.assess(admission, verdict.filter(|_| !wants_more), context);
    if let Ok(reply) = &mut result {
        let verifies = verifies_body(plan, &assessment);
        if verifies && let Some(extent) = extent_to_verify(plan, reply) {
            reply.read_ahead(extent, timeouts).await;
        }
        if let Some(kind) = reply.body_failure().filter(|_| verifies || wants_more) {
            assessment.body_broke(kind);
        }
    }

    let end = Instant::now();
    let latency = admission.server_time(end);
    if assessment.class != Class::Success || assessment.error_kind.is_some() {
        plan.judge_failure(&mut assessment, latency);
        if assessment.error_kind == Some(ErrorKind::Deadline) && progress.awaited_source() {
            blame_source(plan, &mut assessment);
        }
    }
    // If the body breaks later, or the assessment ignores its break, `OpenBody` reports that.
    let is_open =
        result.as_ref().is_ok_and(|reply| !reply.is_whole()) && assessment.error_kind.is_none();
    let is_open_answer = is_open && assessment.is_answer();
    let headers = result.as_ref().ok().map(|reply| &reply.head.headers);
    let reserved = settle(admission, &assessment, headers, is_open_answer, latency, end);
    if is_open && let Ok(reply) = &mut result {
        OpenBody::attach(admission, is_open_answer, reply);
    }
    if admission.permits.is_some() {
        hand_over(admission, reserved, result.as_deref_mut().ok());
    }
    let refused_token = admission.credential.as_ref().filter(|_| assessment.refuses_token).cloned();
    let (index, latency) = (admission.index, end - admission.at);
    AttemptResult { index, endpoint, end, latency, result, assessment, refused_token }
}

/// Spares the server the blame for a deadline that passed while it waited for the request's body.
#[cold]
fn blame_source(plan: &Plan<'_>, assessment: &mut Assessment) {
    (assessment.is_cut_short, assessment.is_overload) = (true, false);
    if plan.timeouts.deadline().is_none() {
        // Nothing else would stop a retry, which would wait for the same source.
        assessment.class = Class::Permanent;
    }
}

/// Gives a response the slots that its body holds, and the cost that its caller can settle.
#[inline(never)]
fn hand_over(admission: &mut Admission<'_>, reserved: Option<Reserved>, reply: Option<&mut Reply>) {
    let (Some(permits), Some(reply)) = (admission.permits.take(), reply) else { return };
    if reply.has_live_body() {
        reply.hold(permits.into_body_slots());
    }
    if let Some(reserved) = reserved {
        reply.head.extensions.insert(reserved);
    }
}

/// Whether a break in the body counts as a failure of this attempt. It does if the answer is final,
/// and a resend would get the same answer.
fn verifies_body(plan: &Plan<'_>, assessment: &Assessment) -> bool {
    matches!(assessment.class, Class::Success | Class::Permanent)
        && !assessment.is_vetoed
        && plan.idempotency.answer_repeats()
}

#[inline]
fn extent_to_verify(plan: &Plan<'_>, reply: &Reply) -> Option<ReadAhead> {
    let of_round = plan.round().and_then(|round| round.read_ahead);
    let limit = plan.settings.read_ahead_limit.min(of_round.map_or(usize::MAX, |cap| cap.bytes));
    let extent = ReadAhead::to_verify(&reply.head.headers, reply.length, limit)?;
    Some(extent.beside_upload(plan.template.is_streamed()).in_time_of(of_round))
}
