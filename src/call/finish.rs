//! What the caller gets: a response or an error, with its history and without secrets.

use std::sync::Arc;

use reqwest::{Response, Url};
use reqwest_middleware::Error;

use super::gates::Gates;
use super::plan::Plan;
use super::recorder::Recorder;
use super::result::Stop;
use super::round;
use crate::auth::isolation;
use crate::balance::Endpoint;
use crate::report::{CallError, Cause, NotSent, Refusal, StopReason};
use crate::transport::{KnownError, Reply, hide_url, refusal_error, refused_stream_error};
use crate::util::secrets;

#[inline(always)]
pub(crate) fn respond(
    gates: &Gates<'_>,
    recorder: &mut Recorder<'_>,
    mut reply: Box<Reply>,
    endpoint: Option<&Endpoint>,
    stop: &Stop,
) -> Response {
    if gates.isolates_response() {
        isolation::mark_response(&mut reply.head.headers);
    }
    if reply.will_fail() && gates.plan.hides_urls() {
        blank_query(gates, &mut reply);
    }
    let history = recorder.close(stop, None, reply.body_end().cloned());
    if let Some(round) = gates.plan.round() {
        round::leave(round, gates, &history, endpoint, Some(&reply.head.headers));
    }
    reply.into_response(history)
}

#[cold]
fn blank_query(gates: &Gates<'_>, reply: &mut Reply) {
    let is_signed = gates.any_host(|host| host.signer.is_some());
    secrets::blank_in_query(&mut reply.url, is_signed.then(|| gates.plan.request().url()));
}

/// The error to return: the last attempt's, or the refusal if no attempt was made.
#[cold]
pub(crate) fn fail(
    gates: &Gates<'_>,
    recorder: &mut Recorder<'_>,
    error: Option<Error>,
    endpoint: Option<&Endpoint>,
    stop: &Stop,
) -> Error {
    let plan = gates.plan;
    let url = &*gates.url_at(endpoint);
    let error = match (error, stop) {
        (Some(error), _) => error,
        (None, Stop::Refused(refusal)) => refusal_error(refusal.clone(), url),
        (None, Stop::Decided(_)) => unreachable!("a decision follows an attempt"),
    };
    if plan.is_nested {
        recorder.close(stop, None, None);
        return error;
    }
    let (error, hidden) = for_caller(error, stop, url, plan);
    let history = recorder.close(stop, hidden, None);
    if let Some(round) = plan.round() {
        round::leave(round, gates, &history, endpoint, None);
    }
    CallError::explain(&error, &history);
    error
}

/// The error that the caller may see, and the original if this replaces it.
fn for_caller(error: Error, stop: &Stop, url: &Url, plan: &Plan<'_>) -> (Error, Option<Cause>) {
    // If the caller is a middleware that passes this error on, it must not say "not sent" about
    // the caller's own request.
    if let Some(not_sent) = NotSent::find(&error).filter(|_| error.is_middleware()) {
        let retry_after = not_sent.wait();
        let cause = Cause(Arc::new(error));
        let refusal = Refusal::Postponed { cause: cause.clone(), retry_after };
        return (refusal_error(refusal, url), Some(cause));
    }
    let hide = |error| if plan.hides_urls() { hide_url(error, url) } else { (error, None) };
    // reqwest alone would have sent the request again, so the error must say why we did not.
    if matches!(stop, Stop::Decided(StopReason::UnsafeToResend))
        && KnownError::of(&error) == Some(KnownError::StreamRefused)
    {
        return (hide(refused_stream_error(url)).0, Some(Cause(Arc::new(error))));
    }
    hide(error)
}
