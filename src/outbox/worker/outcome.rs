//! What the history of one call means for its message and its destination.

use std::time::Duration;

use http::StatusCode;

use super::departures::Departures;
use crate::outbox::model::HealthSignal;
use crate::report::{Attempt, Class, Effect, ErrorKind, History};
use crate::retry::Ending;

/// A longer `Retry-After` fails the message, so that a person decides.
pub(crate) const RETRY_AFTER_LIMIT: Duration = Duration::from_secs(7 * 24 * 60 * 60);

/// The result of one try.
#[derive(Clone, Copy)]
pub(crate) struct TryOutcome {
    pub(crate) ending: Ending,
    /// The server refused the token.
    pub(crate) is_unauthorized: bool,
    pub(crate) never_left: bool,
    /// It got a 303, or a redirect made it a GET. Only a person can tell what the server did.
    pub(crate) is_redirected_to_get: bool,
    pub(crate) is_throttled: bool,
    /// The effect of this try alone.
    pub(crate) effect: Effect,
    pub(crate) retry_after: Option<Duration>,
    /// It failed at one endpoint, while another could take the messages.
    pub(crate) has_other_endpoint: bool,
    /// The message is tried again, but its failure shows nothing wrong with the destination.
    pub(crate) is_own_failure: bool,
}

impl TryOutcome {
    pub(crate) const NOT_SENT: Self = Self {
        ending: Ending::NotSent,
        is_unauthorized: false,
        never_left: false,
        is_redirected_to_get: false,
        is_throttled: false,
        effect: Effect::None,
        retry_after: None,
        has_other_endpoint: false,
        is_own_failure: false,
    };

    pub(crate) const UNKNOWN: Self =
        Self { ending: Ending::Transient, effect: Effect::Possible, ..Self::NOT_SENT };

    /// Returns what the try shows about the health of its destination, if anything.
    pub(crate) fn signal(&self, max_retry_after: Duration) -> Option<HealthSignal> {
        Some(match (self.ending, self.retry_after) {
            (Ending::NotSent, _) => return None,
            (Ending::Success | Ending::Permanent, _) => HealthSignal::Answered,
            _ if self.is_own_failure => HealthSignal::Answered,
            _ if self.has_other_endpoint => return None,
            (_, Some(wait)) => {
                HealthSignal::RetryAfter(wait.min(max_retry_after).min(RETRY_AFTER_LIMIT))
            }
            _ if self.is_throttled => HealthSignal::Throttled,
            _ => HealthSignal::Failed,
        })
    }

    pub(crate) fn of(history: &History, departures: &Departures) -> Self {
        let last = history.last;
        let status = history.attempts().last().and_then(Attempt::status);
        // A call counts any status below 400 as a success, but only a 2xx delivers a message.
        let is_undelivered = history.ending() == Ending::Success
            && !status.is_some_and(|status| status.is_success())
            && !last.is_some_and(|last| last.is_approved);
        let is_redirected_to_get = departures.has_become_get()
            || (is_undelivered && status == Some(StatusCode::SEE_OTHER));
        let ending = match history.ending() {
            _ if is_undelivered || is_redirected_to_get => Ending::Permanent,
            #[cfg(feature = "webhooks")]
            Ending::NotSent if has_no_secret(history) => Ending::Permanent,
            _ if last.is_some_and(|last| last.is_local_fault && last.never_left) => Ending::NotSent,
            // The client's settings refused the call. Someone can change them, so the message
            // waits.
            Ending::Permanent if history.attempts().is_empty() => Ending::NotSent,
            Ending::Permanent if !is_fault_of_message(history) => Ending::NotRetried,
            ending => ending,
        };
        Self {
            ending,
            is_unauthorized: status == Some(StatusCode::UNAUTHORIZED)
                || last.is_some_and(|last| last.class == Class::Unauthorized),
            is_throttled: status == Some(StatusCode::TOO_MANY_REQUESTS)
                || last.is_some_and(|last| last.is_throttled),
            never_left: last.is_some_and(|last| last.never_left),
            is_redirected_to_get,
            effect: match is_redirected_to_get {
                true => Effect::Possible,
                false => history.effect.max(departures.earlier),
            },
            retry_after: history.retry_after(),
            has_other_endpoint: last.is_some_and(|last| match last.asks_to_slow_down() {
                true => last.limits_only_its_endpoint(),
                false => last.has_other_endpoint,
            }),
            is_own_failure: false,
        }
    }
}

/// A call counts a failure as permanent if it cannot pass within seconds. The outbox waits for
/// hours, in which someone may repair a middleware, a proxy or a server. So it gives up only if the
/// message itself is at fault.
fn is_fault_of_message(history: &History) -> bool {
    let Some(attempt) = history.attempts().last() else { return false };
    history.last.is_some_and(|last| last.is_vetoed)
        || match attempt.status() {
            // A proxy or a network wants a login, the connection was the wrong one or too new, or
            // the server's disk is full.
            Some(status) => !matches!(status.as_u16(), 407 | 511 | 421 | 425 | 507),
            None => matches!(
                attempt.error_kind(),
                Some(ErrorKind::InvalidRequest | ErrorKind::Redirect | ErrorKind::ForbiddenAddress)
            ),
        }
}

#[cfg(feature = "webhooks")]
fn has_no_secret(history: &History) -> bool {
    use crate::report::find;
    use crate::webhooks::NoSecret;

    history.cause().is_some_and(|cause| find::<NoSecret>(cause).is_some())
}
