//! Writing events to `tracing`.

use std::time::Duration;

use tracing::Level;

use super::conventions::{KnownMethods, OTHER, Server, error_type};
use super::{CallLabels, Event};
use crate::report::{Attempt, CircuitState, StopReason};
use crate::util::origin::Origin;
use crate::util::text::excerpt;
use crate::util::time::millis;

const NOT_ALLOWED: &str =
    "requests with credentials of their own do not use this endpoint (`allow_endpoint`)";

/// `tracing` wants each event's level as a constant.
macro_rules! event_at {
    ($level:expr, $($fields:tt)*) => {
        match $level {
            Level::WARN => tracing::event!(target: "reqwest_resilience", Level::WARN, $($fields)*),
            Level::INFO => tracing::event!(target: "reqwest_resilience", Level::INFO, $($fields)*),
            _ => tracing::event!(target: "reqwest_resilience", Level::DEBUG, $($fields)*),
        }
    };
}

/// What an event says, besides the labels of its call.
struct Line<'a> {
    level: Level,
    message: &'static str,
    attempt: Option<(usize, &'a Attempt)>,
    wait: Option<Duration>,
    stop_reason: Option<StopReason>,
}

impl<'a> Line<'a> {
    fn of(event: Event<'a>) -> Self {
        let plain =
            |level, message| Self { level, message, attempt: None, wait: None, stop_reason: None };
        let about =
            |attempt, level, message| Self { attempt: Some(attempt), ..plain(level, message) };
        match event {
            Event::Retrying { attempt, wait } => {
                Self { wait: Some(wait), ..about(attempt, Level::WARN, "retrying") }
            }
            Event::LostRace { attempt } => about(attempt, Level::DEBUG, "attempt lost its race"),
            Event::Stopped { attempt, history, is_write, will_repeat } => {
                let status = attempt.and_then(|(_, attempt)| attempt.status);
                let is_4xx = status.is_some_and(|status| status.is_client_error());
                let (level, message) = match history.stop_reason {
                    _ if will_repeat => (Level::INFO, "the outbox will try again"),
                    StopReason::Success => (Level::DEBUG, "call finished"),
                    _ if is_write && history.may_have_acted() => {
                        (Level::WARN, "outcome of write unknown")
                    }
                    reason if reason.is_give_up() => (Level::WARN, "giving up"),
                    _ if is_4xx => (Level::INFO, "call finished"),
                    _ => (Level::DEBUG, "call finished"),
                };
                let (wait, stop_reason) = (history.retry_after, Some(history.stop_reason));
                Self { level, message, attempt, wait, stop_reason }
            }
            Event::BodyBroke { attempt } => Self {
                stop_reason: Some(StopReason::BodyBroke),
                ..about(attempt, Level::WARN, "response body broke")
            },
            Event::OperationFailed { attempt, next } => {
                let message = if next.is_ok() {
                    "retrying the operation"
                } else {
                    "giving up on the operation"
                };
                let (wait, stop_reason) = (next.ok(), next.err());
                Self { wait, stop_reason, ..about(attempt, Level::WARN, message) }
            }
            Event::Circuit { state, .. } => match state {
                CircuitState::Open => plain(Level::WARN, "circuit opened"),
                CircuitState::HalfOpen => plain(Level::INFO, "circuit half open"),
                CircuitState::Closed => plain(Level::INFO, "circuit closed"),
            },
            Event::Endpoint { is_left_out: true, .. } => plain(Level::WARN, "endpoint left out"),
            Event::Endpoint { .. } => plain(Level::INFO, "endpoint back in use"),
            Event::EndpointNotAllowed => plain(Level::WARN, NOT_ALLOWED),
        }
    }
}

pub(crate) fn event(call: &CallLabels<'_>, methods: &KnownMethods, event: Event<'_>) {
    let Line { level, message, attempt, wait, stop_reason } = Line::of(event);
    let remedy = || match event {
        Event::Stopped { history, .. } if history.stop_reason.is_give_up() => history.remedy(),
        _ => None,
    };
    let (earlier_attempts, attempt) = attempt.unzip();
    let call = call.at(attempt.and_then(|attempt| attempt.endpoint.as_deref()));
    let is_known = || methods.find(call.method()).is_some();
    // The fields are computed inside the macro, and so only if a subscriber wants the event.
    event_at!(
        level,
        service = call.service().map(excerpt).as_deref(),
        operation = call.operation().map(excerpt).as_deref(),
        entity_id = call.user.entity_id().map(|id| excerpt(id)).as_deref(),
        http.request.method = if is_known() { call.method().as_str() } else { OTHER },
        http.request.method_original =
            (!is_known()).then(|| call.method().as_str()).map(excerpt).as_deref(),
        server.address = call.server().address().map(excerpt).as_deref(),
        server.port = call.server().port(),
        endpoint = call.endpoint(),
        http.response.status_code =
            attempt.and_then(|attempt| attempt.status).map(|status| status.as_u16()),
        "error.type" = attempt.map_or_else(|| stop_reason.and_then(refusal_type), error_type),
        http.request.resend_count = earlier_attempts.filter(|&count| count > 0),
        duration_ms = attempt.map(|attempt| millis(attempt.duration)),
        wait_ms = wait.map(millis),
        stop_reason = stop_reason.map(StopReason::as_str),
        see = remedy(),
        "{message}"
    );
}

pub(crate) fn refreshed(
    server: Server<'_>,
    reason: &str,
    outcome: Result<(), Option<&str>>,
    duration: Duration,
) {
    let (level, message) = if outcome.is_ok() {
        (Level::DEBUG, "token refreshed")
    } else {
        (Level::WARN, "token refresh failed")
    };
    event_at!(
        level,
        server.address = server.address(),
        server.port = server.port(),
        duration_ms = millis(duration),
        error = outcome.err().flatten(),
        "{message} ({reason})"
    );
}

/// Warns if a reload removed APIs. An empty file is a valid `Config`, and an editor can leave one
/// for a moment.
pub(crate) fn reloaded(apis: usize, apis_before: usize) {
    let level = if apis < apis_before { Level::WARN } else { Level::INFO };
    event_at!(level, apis, apis_before, "settings reloaded");
}

pub(crate) fn partitions_full(max_partitions: usize) {
    tracing::warn!(
        target: "reqwest_resilience",
        max_partitions,
        "partition table full: partitions may lose their circuit, limit and token between calls (`max_partitions`)"
    );
}

pub(crate) fn refresh_token_not_stored(origin: &Origin) {
    let Origin::Valid(origin) = origin else { return };
    let server = Server::of(origin);
    tracing::warn!(
        target: "reqwest_resilience",
        { server.address = server.address(), server.port = server.port() },
        "new refresh token not stored: it is kept in memory, and storing is tried again"
    );
}

/// `error.type` of a call that ended before its first attempt.
fn refusal_type(reason: StopReason) -> Option<&'static str> {
    (reason != StopReason::Cancelled).then(|| reason.as_str())
}
