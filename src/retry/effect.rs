//! Whether an attempt may have taken effect on the server.
//!
//! A wrong "no" can apply a write twice, and a wrong "yes" leaves one undone. So "no" needs a
//! reason, and every other case is "yes".

use std::time::{Duration, SystemTime};

use http::{HeaderMap, StatusCode};

use super::{AssessOptions, Outcome, Verdict, proxy, retry_after};
use crate::report::{ErrorKind, History};
use crate::transport::{KnownError, Redirection};

/// A call's effect is the greatest of its attempts'.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Effect {
    /// The request was not sent, or the server refused it.
    #[default]
    None,
    /// A 503 or a 408 that looks like a refusal. It counts as one, except where assuming the worst
    /// costs almost nothing.
    Unlikely,
    Possible,
}

/// What was seen of a failed attempt on its way.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Observed<'a> {
    pub(crate) redirection: Redirection,
    /// There was a connection at some time, even if the error is that there is none.
    pub(crate) has_connected: bool,
    /// The request was still waiting for its first connection when the attempt ended.
    pub(crate) never_left: bool,
    /// The time from sending the request to getting the response's head, or the error.
    pub(crate) waited: Duration,
    /// The start of the response's body. `None` if reading it failed.
    pub(crate) body: Option<&'a [u8]>,
}

impl Effect {
    pub(super) fn of(
        outcome: &Outcome<'_>,
        options: &AssessOptions,
        observed: &Observed<'_>,
    ) -> Self {
        match outcome.head {
            // The outcome is that of a later request, and the first one may have been applied.
            _ if observed.redirection == Redirection::Followed => Self::Possible,
            _ if matches!(options.verdict, Some(Verdict::Rejected | Verdict::RefreshToken)) => {
                Self::None
            }
            Ok((status, headers)) => Self::of_response(status, headers, options, observed),
            Err(_) if was_not_processed(outcome, options, observed) => Self::None,
            Err(_) => Self::Possible,
        }
    }

    fn of_response(
        status: StatusCode,
        headers: &HeaderMap,
        &AssessOptions { is_throttled, strict_rejections, .. }: &AssessOptions,
        observed: &Observed<'_>,
    ) -> Self {
        if proxy::is_ambiguous(status) {
            let is_unknown =
                (strict_rejections && !is_throttled) || follows_handler(headers, observed);
            if is_unknown { Self::Possible } else { Self::Unlikely }
        } else if status.is_client_error() || is_throttled {
            Self::None
        } else {
            Self::Possible
        }
    }
}

/// Whether a 503 or a 408 shows that the handler may have run.
fn follows_handler(headers: &HeaderMap, observed: &Observed<'_>) -> bool {
    let is_deliberate = || {
        headers.contains_key("x-envoy-overloaded")
            || retry_after::of_failure(headers, false, SystemTime::now()).is_some()
    };
    observed.body.map_or(proxy::is_envoy(headers), proxy::reports_lost_request)
        || (observed.waited >= proxy::SLOW_ANSWER && !is_deliberate())
}

fn was_not_processed(
    outcome: &Outcome<'_>,
    options: &AssessOptions,
    observed: &Observed<'_>,
) -> bool {
    use ErrorKind::*;
    match outcome.known_error().filter(|_| observed.redirection == Redirection::RuledOut) {
        Some(
            KnownError::BeyondGoaway | KnownError::NeverWritten | KnownError::HandshakeRefused,
        ) => {
            return true;
        }
        Some(KnownError::StreamRefused) => {
            return !options.strict_rejections && observed.waited < proxy::SLOW_ANSWER;
        }
        _ => {}
    }
    // An error with a history is from another call, which a later middleware made for itself.
    if outcome.error().is_some_and(|error| History::of_error(error).is_some()) {
        return false;
    }
    match outcome.error_kind {
        Some(NotSent | ForbiddenAddress) => true,
        Some(Dns | Connect | ConnectTimeout | Tls | InvalidRequest) => !observed.has_connected,
        Some(CircuitOpen | RateLimited | NoToken) => !observed.has_connected,
        Some(Deadline | ReadTimeout) => observed.never_left,
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::retry::Class;
    use crate::util::testing::with_outcome;

    fn effect(result: Result<u16, ErrorKind>, observed: Observed<'_>) -> Effect {
        with_outcome(result, |it| Effect::of(it, &AssessOptions::default(), &observed))
    }

    #[test]
    fn a_status_is_a_rejection_only_if_the_server_should_not_have_acted() {
        let of = |status| effect(Ok(status), Observed::default());
        assert_eq!([400, 401, 429].map(of), [Effect::None; 3]);
        assert_eq!([408, 503, 529].map(of), [Effect::Unlikely; 3]);
        assert_eq!([200, 303, 500, 502, 504, 522, 599].map(of), [Effect::Possible; 7]);
    }

    #[test]
    fn an_error_is_a_rejection_only_if_it_comes_before_sending() {
        for (kind, transient, unsent) in [
            (ErrorKind::Dns, true, true),
            (ErrorKind::Connect, true, true),
            (ErrorKind::ConnectTimeout, true, true),
            (ErrorKind::Tls, false, true),
            (ErrorKind::ReadTimeout, true, false),
            (ErrorKind::Deadline, true, false),
            (ErrorKind::ConnectionLost, true, false),
            (ErrorKind::Redirect, false, false),
            (ErrorKind::Other, false, false),
        ] {
            assert_eq!(Class::of_error(kind).is_transient(), transient, "{kind}");
            assert_eq!(effect(Err(kind), Observed::default()) == Effect::None, unsent, "{kind}");
            let connected = Observed { has_connected: true, ..Observed::default() };
            assert_eq!(effect(Err(kind), connected), Effect::Possible, "{kind}");
        }
    }
}
