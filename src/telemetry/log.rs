use std::time::Duration;

use tracing::Level;

use super::{CallLabels, Event};
use crate::breaker::CircuitState;
use crate::report::{History, StopReason};
use crate::util::time::millis;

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

pub(super) fn event(call: &CallLabels<'_>, event: Event<'_>) {
    let ((level, message), attempt, wait, stop_reason) = match event {
        Event::Retrying { attempt, wait } => {
            ((Level::WARN, "retrying"), Some(attempt), Some(wait), None)
        }
        Event::LostRace { attempt } => {
            ((Level::DEBUG, "attempt lost its race"), Some(attempt), None, None)
        }
        Event::Stopped { attempt, history, is_write } => {
            let is_4xx =
                attempt.and_then(|(_, it)| it.status).is_some_and(|it| it.is_client_error());
            (
                ending(history, is_write, is_4xx),
                attempt,
                history.retry_after,
                Some(history.stop_reason),
            )
        }
        Event::Circuit { state, .. } => (circuit_change(state), None, None, None),
    };
    let (resend_count, attempt) = attempt.unzip();
    event_at!(
        level,
        service = call.service(),
        operation = call.operation(),
        entity_id = call.entity_id(),
        http.request.method = call.method().as_str(),
        server.address = call.host(),
        server.port = call.port(),
        http.response.status_code = attempt.and_then(|it| it.status).map(|it| it.as_u16()),
        "error.type" = attempt.and_then(|it| it.error_kind).map(|it| it.as_str()),
        http.request.resend_count = resend_count,
        duration_ms = attempt.map(|it| millis(it.duration)),
        wait_ms = wait.map(millis),
        stop_reason = stop_reason.map(StopReason::as_str),
        "{message}"
    );
}

pub(super) fn refreshed(
    host: &str,
    port: Option<u16>,
    reason: &str,
    succeeded: bool,
    duration: Duration,
) {
    let (level, message) = if succeeded {
        (Level::DEBUG, "token refreshed")
    } else {
        (Level::WARN, "token refresh failed")
    };
    event_at!(
        level,
        server.address = host,
        server.port = port,
        duration_ms = millis(duration),
        "{message} ({reason})"
    );
}

pub(super) fn reloaded(apis: usize) {
    tracing::info!(target: "reqwest_resilience", apis, "settings reloaded");
}

fn ending(history: &History, is_write: bool, is_4xx: bool) -> (Level, &'static str) {
    match history.stop_reason {
        StopReason::Success => (Level::DEBUG, "call finished"),
        _ if is_write && history.may_have_acted() => (Level::WARN, "outcome of write unknown"),
        reason if reason.is_give_up() => (Level::WARN, "giving up"),
        _ if is_4xx => (Level::INFO, "call finished"),
        _ => (Level::DEBUG, "call finished"),
    }
}

fn circuit_change(state: CircuitState) -> (Level, &'static str) {
    match state {
        CircuitState::Open => (Level::WARN, "circuit opened"),
        CircuitState::HalfOpen => (Level::INFO, "circuit half open"),
        CircuitState::Closed => (Level::INFO, "circuit closed"),
    }
}
