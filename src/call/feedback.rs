//! Telling the budget, the circuit, the limits, the token and the endpoint what came of an attempt.

use std::thread;
use std::time::Duration;

use http::StatusCode;
use http::response::Parts;
use tokio::time::Instant;

use super::admission::Admission;
use super::gates::Gates;
use crate::balance::EndpointSignal;
use crate::limit::{LimitFeedback, Reserved, Signal};
use crate::report::ErrorKind;
use crate::retry::{Assessment, Class, Effect, says_overloaded};
use crate::telemetry::Event;

/// All that the gates learn about one attempt.
pub(super) struct Feedback<'a> {
    pub(super) assessment: &'a Assessment,
    /// The status and headers, if a response came.
    pub(super) head: Option<&'a Parts>,
    pub(super) latency: Duration,
    pub(super) end: Instant,
    pub(super) token: TokenFeedback,
}

#[derive(Clone, Copy)]
pub(super) enum TokenFeedback {
    NotRefused,
    Refused,
    /// The call had already refreshed its token once.
    RefusedAgain,
}

/// What an attempt shows about the server, as the breaker counts it.
#[derive(Clone, Copy, PartialEq)]
enum ServerSignal {
    Working,
    Failed,
    /// The attempt says nothing about the server.
    Unknown,
}

impl Gates<'_> {
    /// Passes `feedback` to every gate. Gives the cost that the attempt has reserved, if any.
    #[inline]
    pub(super) fn settle(
        &self,
        admission: &mut Admission<'_>,
        feedback: &Feedback<'_>,
    ) -> Option<Reserved> {
        let (assessment, now) = (feedback.assessment, feedback.end);
        if let (Some(tokens), Some(credential)) = (&admission.host.tokens, &admission.credential) {
            let headers = feedback.head.map(|head| &head.headers);
            match feedback.token {
                TokenFeedback::NotRefused if feedback.is_answer() => tokens.accepted(credential),
                TokenFeedback::NotRefused => {}
                TokenFeedback::Refused => tokens.refused(credential, headers, false, now),
                TokenFeedback::RefusedAgain => tokens.refused(credential, headers, true, now),
            }
        }
        let server = self.server_signal(feedback);
        let time = feedback.latency + admission.prepared_in;
        if assessment.error_kind == Some(ErrorKind::Deadline) && admission.has_queued {
            self.record_deadline_miss(time, now);
        } else if feedback.head.is_some() {
            self.record_latency(time, assessment.class == Class::Success, now);
        }
        if feedback.is_answer() {
            self.budget.earn(&self.plan.settings().api.retry_budget);
        }
        self.settle_circuit(admission, server, now);
        if admission.endpoint.is_some() {
            self.settle_endpoint(admission, feedback.endpoint_signal(server), now);
        }
        admission.permits.as_mut()?.record(&LimitFeedback {
            signal: feedback.rate_signal(),
            headers: feedback.head.map(|head| &head.headers),
            is_overload: self.is_overload(feedback, server),
            is_rejected: assessment.effect != Effect::Possible,
            ..self.limit_feedback(feedback.latency, now)
        })
    }

    /// Settles an attempt whose caller has dropped it.
    #[cold]
    fn settle_dropped(&self, admission: &mut Admission<'_>) {
        // A panic is not the server's fault, and a hook must not run during one.
        if thread::panicking() {
            return;
        }
        let now = Instant::now();
        let time = now - admission.at;
        if self.was_too_slow(time) {
            self.settle_circuit(admission, ServerSignal::Failed, now);
            self.settle_endpoint(admission, EndpointSignal::Failed, now);
        }
        if let Some(permits) = &mut admission.permits {
            let is_overload = self.was_slower_than_usual(time);
            permits.record(&LimitFeedback { is_overload, ..self.limit_feedback(time, now) });
        }
    }

    #[inline]
    fn settle_circuit(&self, admission: &mut Admission<'_>, server: ServerSignal, now: Instant) {
        let breaker = &self.plan.settings().api.circuit_breaker;
        if let (Some(permit), Some(breaker)) = (admission.circuit.take(), breaker)
            && server != ServerSignal::Unknown
        {
            let change = permit.settle(breaker, server == ServerSignal::Failed, now);
            self.report_change(change, admission.endpoint());
        }
    }

    pub(super) fn settle_endpoint(
        &self,
        admission: &mut Admission<'_>,
        signal: EndpointSignal,
        now: Instant,
    ) {
        if let Some(is_left_out) = admission.endpoint.as_mut().and_then(|it| it.record(signal, now))
        {
            let api = self.plan.settings().api.name.as_deref();
            self.plan.emit_at(admission.endpoint(), Event::Endpoint { is_left_out, api });
        }
    }

    /// The feedback for an attempt that has shown nothing.
    #[inline]
    fn limit_feedback(&self, latency: Duration, now: Instant) -> LimitFeedback<'_> {
        let read_timeout = self.plan.timeouts.read;
        LimitFeedback {
            signal: Signal::Neutral,
            headers: None,
            resource: self.resource(),
            is_overload: false,
            is_rejected: false,
            latency,
            time_allowed: self.plan.time_allowed().map_or(read_timeout, |it| it.min(read_timeout)),
            now,
        }
    }

    #[inline]
    fn is_overload(
        &self,
        &Feedback { assessment, head, latency, .. }: &Feedback<'_>,
        server: ServerSignal,
    ) -> bool {
        use ErrorKind::{ConnectTimeout, Deadline, ReadTimeout};
        assessment.class.is_transient()
            && match assessment.error_kind {
                Some(ConnectTimeout | Deadline | ReadTimeout) => {
                    server == ServerSignal::Failed || self.was_slower_than_usual(latency)
                }
                _ => {
                    head.is_some_and(|head| assessment.is_throttled || says_overloaded(head.status))
                }
            }
    }

    #[inline]
    fn server_signal(
        &self,
        &Feedback { assessment, head, latency, .. }: &Feedback<'_>,
    ) -> ServerSignal {
        // Callers with short timeouts must not open the circuit for all the others.
        let was_cut_short = |kind| self.was_cut_short(kind, latency);
        if assessment.error_kind.is_some_and(was_cut_short) && !self.was_too_slow(latency) {
            return ServerSignal::Unknown;
        }
        let failed = assessment.class.is_transient();
        match head {
            Some(head) if failed && !assessment.is_throttled && !head.status.is_client_error() => {
                ServerSignal::Failed
            }
            Some(_) => ServerSignal::Working,
            None if failed && !assessment.is_resent_at_once => ServerSignal::Failed,
            None => ServerSignal::Unknown,
        }
    }
}

impl Feedback<'_> {
    /// Whether a response came that is not a transient failure.
    #[inline]
    fn is_answer(&self) -> bool {
        self.head.is_some() && !self.assessment.class.is_transient()
    }

    fn endpoint_signal(&self, server: ServerSignal) -> EndpointSignal {
        match server {
            ServerSignal::Failed => EndpointSignal::Failed,
            _ if self.assessment.shows_broken_endpoint() => EndpointSignal::Failed,
            ServerSignal::Working if self.is_answer() => EndpointSignal::Answered,
            ServerSignal::Working => EndpointSignal::Throttled,
            ServerSignal::Unknown => EndpointSignal::Unfinished,
        }
    }

    #[inline]
    fn rate_signal(&self) -> Signal {
        let is_429 = || self.head.is_some_and(|head| head.status == StatusCode::TOO_MANY_REQUESTS);
        if self.is_answer() {
            Signal::Passed
        } else if self.assessment.is_throttled || is_429() {
            Signal::Throttled { retry_after: self.assessment.retry_after }
        } else {
            Signal::Neutral
        }
    }
}

/// An attempt's admission while the attempt runs. If the caller drops the call meanwhile, this
/// tells the gates.
pub(super) struct RunningAttempt<'r, 'a> {
    gates: &'a Gates<'a>,
    pub(super) admission: &'r mut Admission<'a>,
    has_ended: bool,
}

impl<'r, 'a> RunningAttempt<'r, 'a> {
    #[inline]
    pub(super) fn new(gates: &'a Gates<'a>, admission: &'r mut Admission<'a>) -> Self {
        Self { gates, admission, has_ended: false }
    }

    /// The attempt has been settled, or has lost its race.
    #[inline]
    pub(super) fn end(mut self) {
        self.has_ended = true;
    }
}

impl Drop for RunningAttempt<'_, '_> {
    #[inline]
    fn drop(&mut self) {
        if !self.has_ended {
            self.gates.settle_dropped(self.admission);
        }
    }
}
