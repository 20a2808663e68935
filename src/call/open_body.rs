//! The rest of an attempt whose body is still open when its call returns.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::thread;

use tokio::time::Instant;

use super::admission::Admission;
use super::gates::announce_circuit;
use crate::balance::EndpointBody;
use crate::breaker::CircuitBody;
use crate::report::{BodyEnd, EndpointName, ErrorKind};
use crate::state::PartitionName;
use crate::target::Target;
use crate::telemetry::{Event, Reporter};
use crate::transport::Reply;

/// Tells the log, the circuit and the endpoint how the body has ended, when it is dropped. A body
/// that its caller has stopped reading counts as whole.
pub(crate) struct OpenBody {
    end: Arc<BodyEnd>,
    reporter: Reporter,
    target: Arc<Target>,
    partition: Option<PartitionName>,
    at: Option<Arc<EndpointName>>,
    /// The circuit and the endpoint are `None` if they have already counted the head as a failure.
    circuit: Option<CircuitBody>,
    endpoint: Option<EndpointBody>,
}

impl OpenBody {
    /// Moves what the settled attempt still has to report into a guard on the response's body.
    #[inline(never)]
    pub(crate) fn attach(admission: &mut Admission<'_>, is_answer: bool, reply: &mut Reply) {
        let plan = admission.gates.plan;
        let (index, start) = (admission.index, admission.at);
        let is_impatient = plan.has_short_timeouts().into();
        let end = Arc::new(BodyEnd { index, start, is_impatient, broken: OnceLock::new() });
        let body = Self {
            end: Arc::clone(&end),
            reporter: plan.reporter(),
            target: Arc::clone(&plan.options.target),
            partition: plan.options.partition().cloned(),
            at: admission.endpoint().map(|endpoint| Arc::clone(&endpoint.name)),
            circuit: admission.circuit.take().map(|permit| permit.into_open_body()),
            endpoint: admission.endpoint.as_ref().filter(|_| is_answer).map(|at| at.open_body()),
        };
        reply.guard(end, Box::new(body));
    }

    fn blames_server(&self, kind: ErrorKind) -> bool {
        match kind {
            ErrorKind::ConnectionLost | ErrorKind::InvalidResponse => true,
            kind => kind == ErrorKind::ReadTimeout && !self.end.is_impatient.load(Relaxed),
        }
    }
}

impl Drop for OpenBody {
    fn drop(&mut self) {
        let (at, index) = (self.at.as_deref(), self.end.index);
        // A hook must not run during a panic.
        let broken = self.end.broken.get().filter(|_| !thread::panicking());
        let attempt = broken.map(|history| &history.attempts[index]);
        if let Some(attempt) = attempt {
            self.reporter.emit(at, Event::BodyBroke { attempt: (index, attempt) });
        }
        let kind = attempt.and_then(|attempt| attempt.error_kind);
        let is_broken = kind.is_some_and(|kind| self.blames_server(kind));

        if let Some((body, breaker)) =
            self.circuit.take().zip(self.target.settings.circuit_breaker.as_ref())
            && let Some(state) = body.end(breaker, is_broken, Instant::now())
        {
            let url = at.map_or(self.reporter.request.url(), |at| &at.url);
            let emit = |event: Event<'_>| self.reporter.emit(at, event);
            announce_circuit(state, &self.target, self.partition.as_ref(), url, emit);
        }
        if let Some(body) = self.endpoint.take()
            && let Some(is_left_out) = body.end(is_broken, Instant::now())
        {
            let api = self.target.api_name.as_deref();
            self.reporter.emit(at, Event::Endpoint { is_left_out, api });
        }
    }
}
