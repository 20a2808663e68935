//! What the caller gets: a response or an error, with its history and without secrets.

use std::sync::Arc;

use reqwest::Response;
use reqwest_middleware::Error;

use super::gates::Gates;
use super::recorder::Recorder;
use super::round;
use super::stop::Stop;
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
    let not_sent = NotSent::find(&error).filter(|_| error.is_middleware());
    let (error, hidden) = match not_sent.map(NotSent::wait) {
        // If the caller is a middleware that passes this error on, it must not say "not sent"
        // about the caller's own request.
        Some(retry_after) => {
            let cause = Cause(Arc::new(error));
            (
                refusal_error(Refusal::Postponed { cause: cause.clone(), retry_after }, url),
                Some(cause),
            )
        }
        // reqwest alone would have sent it again, so the error must say why we did not.
        None if matches!(stop, Stop::Decided(StopReason::UnsafeToResend))
            && KnownError::of(&error) == Some(KnownError::StreamRefused) =>
        {
            let ours = refused_stream_error(url);
            let ours = if plan.hides_urls() { hide_url(ours, url).0 } else { ours };
            (ours, Some(Cause(Arc::new(error))))
        }
        None if plan.hides_urls() => hide_url(error, url),
        None => (error, None),
    };
    let history = recorder.close(stop, hidden, None);
    if let Some(round) = plan.round() {
        round::leave(round, gates, &history, endpoint, None);
    }
    CallError::explain(&error, &history);
    error
}
