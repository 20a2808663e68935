//! The one list of proofs that a request did not act. Calls, failover, downloads and the outbox all
//! use it.
//!
//! If we wrongly conclude that a write did not act, it can be applied twice. So that conclusion
//! needs one of these proofs, and every other failure has an unknown outcome:
//!
//! 1. The request never left.
//! 2. The answer is a 4xx, except 408 and 499.
//! 3. The answer is a 503 or a 408 that [shows a refusal](proxy::shows_refusal).
//! 4. The user's classifier or `throttled_when` says so.
//!
//! No proof counts after a sign of a redirect, since the result may then be that of a later
//! request.

use http::StatusCode;

use super::{AssessOptions, Outcome, Verdict, proxy};
use crate::report::{Effect, ErrorKind, History};
use crate::transport::{KnownError, Observed};

impl Effect {
    pub(crate) fn of(
        outcome: &Outcome<'_>,
        options: &AssessOptions,
        observed: &Observed<'_>,
    ) -> Self {
        let &AssessOptions { verdict, is_throttled, strict_rejections, .. } = options;
        let is_rejected = matches!(verdict, Some(Verdict::Rejected | Verdict::RefreshToken));
        match outcome.head {
            _ if observed.is_redirected => Self::Possible,
            _ if is_rejected || never_left(outcome, observed) => Self::None,
            Ok((status, headers)) if proxy::is_ambiguous(status) => {
                let is_refusal = is_throttled
                    || (!strict_rejections && proxy::shows_refusal(headers, observed.body));
                let is_proof = is_refusal && !proxy::may_be_lost_by_envoy(headers, observed.body);
                if is_proof { Self::Unlikely } else { Self::Possible }
            }
            Ok((status, _)) if is_throttled || proves_rejection(status) => Self::None,
            _ => Self::Possible,
        }
    }
}

/// Whether `status` alone proves that the server did not act. A timeout layer can send a 408 while
/// the handler runs, and a 499 says only that a client closed its connection.
pub(crate) fn proves_rejection(status: StatusCode) -> bool {
    status.is_client_error() && !matches!(status.as_u16(), 408 | 499)
}

/// Whether an error proves that no server got the request.
///
/// reqwest gives the same error for the first request as for one that a redirect led to. So the
/// lack of a sign of a redirect is not enough. Either the client must be able to see redirects, or
/// the request must be known not to have left.
pub(crate) fn never_left(outcome: &Outcome<'_>, observed: &Observed<'_>) -> bool {
    use ErrorKind::*;
    use KnownError::{BeyondGoaway, HandshakeRefused, NeverWritten};
    let Some(error) = outcome.error().filter(|_| !observed.is_redirected) else { return false };
    let is_first_request = observed.sees_redirects || observed.never_left;
    if matches!(outcome.known_error(), Some(BeyondGoaway | NeverWritten | HandshakeRefused)) {
        return is_first_request;
    }
    // An error with a history is from another call, which a later middleware made for itself.
    History::of_error(error).is_none()
        && match outcome.error_kind {
            Some(NotSent | ForbiddenAddress) => true,
            Some(Dns | Connect | ConnectTimeout | Tls | InvalidRequest) => {
                is_first_request && !observed.has_connected
            }
            Some(CircuitOpen | RateLimited | NoToken) => !observed.has_connected,
            Some(Deadline | ReadTimeout) => observed.never_left,
            _ => false,
        }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::Class;
    use crate::retry::with_outcome;

    const IN_SIGHT: Observed<'_> = Observed {
        is_redirected: false,
        sees_redirects: true,
        has_connected: false,
        never_left: false,
        body: Some(&[]),
    };

    fn effect(result: Result<u16, ErrorKind>, observed: Observed<'_>) -> Effect {
        with_outcome(result, |outcome| Effect::of(outcome, &AssessOptions::default(), &observed))
    }

    #[test]
    fn a_bare_status_is_a_proof_only_if_it_is_a_4xx_that_comes_before_the_handler() {
        let proofs = (200..600).filter(|&status| effect(Ok(status), IN_SIGHT) != Effect::Possible);
        assert!(proofs.eq((400..499).filter(|&status| status != 408)));
    }

    #[test]
    fn no_proof_counts_after_a_redirect() {
        let redirected = Observed { is_redirected: true, never_left: true, ..IN_SIGHT };
        for result in [Ok(401), Ok(429), Err(ErrorKind::Connect), Err(ErrorKind::NotSent)] {
            assert_eq!(effect(result, IN_SIGHT), Effect::None, "{result:?}");
            assert_eq!(effect(result, redirected), Effect::Possible, "{result:?}");
        }
    }

    #[test]
    fn an_error_is_a_proof_only_if_it_is_known_to_come_before_sending() {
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
            assert_eq!(effect(Err(kind), IN_SIGHT) == Effect::None, unsent, "{kind}");
            let connected = Observed { has_connected: true, ..IN_SIGHT };
            assert_eq!(effect(Err(kind), connected), Effect::Possible, "{kind}");
            let unseen = Observed { sees_redirects: false, ..IN_SIGHT };
            assert_eq!(effect(Err(kind), unseen), Effect::Possible, "{kind}");
        }
    }
}
