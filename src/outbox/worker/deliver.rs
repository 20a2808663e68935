//! Delivering one claimed message: make one try, renew the lease meanwhile, and build the report.

use std::panic::AssertUnwindSafe;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use reqwest::{Request, Response};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tracing::Instrument;

use super::Worker;
use super::call::TrackedCall;
use super::rules::{DeliveryState, TryOutcome};
use super::send_gate::{Denial, MarkRequest, SendGate};
use crate::ErrorKind;
use crate::outbox::model::health::Observation;
use crate::outbox::model::request::Damaged;
use crate::outbox::model::status::Failure;
use crate::outbox::model::try_log::Try;
use crate::outbox::store::claim::{Claim, ClaimedRow};
use crate::outbox::store::lease;
use crate::outbox::store::report::{NextStep, Report, StoredResponse, TryDetails};
use crate::retry::{Effect, Ending};
use crate::transport::{ReadAhead, Reply, Timeouts};

/// The longest wait for the part of a response's body that is stored.
const BODY_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct Delivered {
    pub(super) report: Report,
    /// For a caller that waits for it, who can still read its whole body.
    pub(super) response: Option<Response>,
    /// The client refused to send, and would probably refuse this destination's other messages too.
    pub(super) was_refused: bool,
    pub(super) took: Duration,
}

/// How a call through the user's client ended.
enum CallEnd {
    Returned(reqwest_middleware::Result<Response>),
    /// The request was denied its mark, or the lease was lost.
    Revoked,
    TimedOut,
}

struct TryResult {
    outcome: TryOutcome,
    details: TryDetails,
    response: Option<Response>,
}

impl TryResult {
    fn unanswered(outcome: TryOutcome, label: &'static str) -> Self {
        Self { outcome, details: TryDetails::Error(label.into()), response: None }
    }
}

impl Worker {
    /// A delivery that nobody waits for `is_background`, and yields to other calls of the client.
    pub(super) async fn deliver(
        self: Arc<Self>,
        claim: Claim,
        requests: mpsc::UnboundedSender<MarkRequest>,
        is_background: bool,
    ) -> Delivered {
        let state = DeliveryState::of(&claim);
        let Claim { claimed, may_have_acted, log, contents, .. } = claim;
        let claimed = Arc::new(claimed);
        let mut report = Report {
            claimed: claimed.clone(),
            next_step: NextStep::Release,
            tries: claimed.tries,
            may_have_acted,
            endpoint: claimed.endpoint.clone(),
            details: TryDetails::Unchanged,
            log,
            observation: None,
        };
        let (mut response, mut was_refused) = (None, false);
        match (contents, self.rules.reason_not_to_send(&state)) {
            (Err(Damaged(column)), _) => {
                report.next_step = NextStep::Failed(Failure::Damaged);
                report.details = TryDetails::Error(format!("damaged_{column}").into());
            }
            (Ok(_), Some(failure)) => report.next_step = NextStep::Failed(failure),
            (Ok((request, _)), None) => {
                let url = request.url().clone();
                let gate =
                    Arc::new(SendGate::new(self.clone(), claimed.clone(), state, url, requests));
                let tried = AssertUnwindSafe(self.try_once(request, &gate, is_background));
                let tried = tried.catch_unwind().instrument(span(&claimed)).await;
                let panicked = |_| Some(TryResult::unanswered(TryOutcome::UNKNOWN, "panic"));
                if let Some(mut result) = tried.unwrap_or_else(panicked) {
                    was_refused = result.outcome.ending == Ending::NotSent;
                    // Dropping the response at once frees its connection.
                    response = result.response.take().filter(|_| !is_background);
                    self.add_result(&mut report, &gate, result);
                } else if let Some(Denial::EndpointRemoved) = gate.denial() {
                    report.next_step = NextStep::Failed(Failure::OutcomeUnknown);
                    report.details = TryDetails::Error("endpoint_removed".into());
                }
            }
        }
        Delivered { report, response, was_refused, took: claimed.taken_at.elapsed() }
    }

    fn add_result(&self, report: &mut Report, gate: &SendGate, result: TryResult) {
        let TryResult { mut outcome, details, .. } = result;
        let (claimed, left_at) = (&gate.claimed, gate.left_at());
        if left_at.is_none() && !matches!(details, TryDetails::Response(_)) {
            // A middleware failed before the request could leave.
            outcome.effect = Effect::None;
        }
        let state = gate.state.after(claimed.taken_at.elapsed()).with(&outcome);
        report.next_step = self.rules.next_step(&state, &outcome, gate.sample);
        report.tries = state.tries;
        report.may_have_acted = state.may_have_acted();
        if outcome.ties_to_endpoint || outcome.effect == Effect::Possible {
            report.endpoint = gate.endpoint();
        }

        let started = left_at.unwrap_or(claimed.taken_at);
        let sent_at = claimed.taken_on + (started - claimed.taken_at);
        let signal = outcome.signal(gate.max_retry_after());
        report.observation =
            signal.map(|signal| Observation { signal, message: claimed.id, sent_at });
        let result = match &details {
            TryDetails::Response(response) => Some(Ok(response.status)),
            TryDetails::Error(label) => Some(Err(label.to_string())),
            TryDetails::Unchanged => None,
        };
        if let Some(result) = result.filter(|_| outcome.ending != Ending::NotSent) {
            let number = state.tries;
            let duration = started.elapsed();
            let effect = outcome.effect;
            report.log.push(Try { number, started_at: sent_at, duration, effect, result });
        }
        report.details = details;
    }

    /// `None` if the message turned out not to be this worker's to send.
    async fn try_once(
        &self,
        request: Request,
        gate: &Arc<SendGate>,
        is_background: bool,
    ) -> Option<TryResult> {
        let mut lease_lost = pin!(self.keep_lease(&gate.claimed));
        let (mut call, mut extensions) = TrackedCall::new(&request, gate, is_background);
        let sending = async {
            gate.before_call().await;
            call.start();
            self.client.execute_with_extensions(request, &mut extensions).await
        };
        let end = tokio::select! {
            biased;
            end = timeout(self.try_timeout, sending) => {
                end.map_or(CallEnd::TimedOut, CallEnd::Returned)
            }
            () = gate.denied.notified() => CallEnd::Revoked,
            () = &mut lease_lost => CallEnd::Revoked,
        };
        match gate.denial() {
            Some(Denial::EndpointRemoved) => return None,
            Some(Denial::NeedsUpgrade) => {
                self.warn_of_upgrade();
                return Some(TryResult::unanswered(TryOutcome::NOT_SENT, "needs_upgrade"));
            }
            Some(Denial::Unsigned) => {
                self.warn_of_unsigned_webhook();
                return Some(TryResult::unanswered(TryOutcome::NOT_SENT, "unsigned_webhook"));
            }
            Some(Denial::NotAWebhook) => {
                self.warn_of_webhook_client();
                return Some(TryResult::unanswered(TryOutcome::NOT_SENT, "not_a_webhook"));
            }
            None => {}
        }
        let has_left = gate.left_at().is_some();
        let result = match end {
            CallEnd::Returned(result) => result,
            CallEnd::Revoked => {
                return has_left.then(|| TryResult::unanswered(call.cut_off(), "lease_lost"));
            }
            CallEnd::TimedOut => {
                let outcome = if has_left { call.cut_off() } else { TryOutcome::NOT_SENT };
                return Some(TryResult::unanswered(outcome, "try_timeout"));
            }
        };
        self.warn_of_client(&call, &result, &gate.claimed);
        let mut history = call.history(&result);
        Some(match result {
            Ok(response) => {
                let (reply, stored) = self.read_start(response, lease_lost).await;
                call.add_body(&mut history, reply.start_of_body());
                let outcome = TryOutcome::of(&history, &gate.state);
                let response = Some(reply.into_response(history));
                TryResult { outcome, details: TryDetails::Response(stored), response }
            }
            Err(error) => {
                let outcome = TryOutcome::of(&history, &gate.state);
                TryResult::unanswered(outcome, ErrorKind::of(&error).as_str())
            }
        })
    }

    /// Keeps renewing the lease. Completes when the message has been sent again or settled.
    ///
    /// A database that does not answer is no reason to stop. A request that has not left cannot
    /// leave without it, and the result of one that has left is still worth having.
    async fn keep_lease(&self, claimed: &ClaimedRow) {
        let mut renewed_at = claimed.taken_at;
        loop {
            sleep_until(renewed_at + claimed.lease.length / 3).await;
            let asked_at = Instant::now();
            // Most deliveries end before this, so they should not carry its state.
            match Box::pin(lease::renew(&mut &*self.outbox.pools.writer, claimed)).await {
                Ok(true) => renewed_at = asked_at,
                Ok(false) => return,
                Err(_) => sleep(self.database_pause()).await,
            }
        }
    }

    /// Copies the start of the body, and leaves all of it for the caller of `send_now`.
    async fn read_start(
        &self,
        response: Response,
        lease_lost: Pin<&mut impl Future>,
    ) -> (Reply, StoredResponse) {
        let (limit, read) = (self.response_limit, self.try_timeout);
        let timeouts = Timeouts { connect: read, read, deadline: None, total: None };
        let mut reply = Reply::new(response, &timeouts, None);
        // Read one extra byte, to tell a body that fits exactly from one that is too long.
        let extent = ReadAhead { bytes: limit + 1, time: None };
        let in_time = tokio::select! {
            biased;
            () = reply.read_ahead(extent, &timeouts) => true,
            () = sleep(BODY_TIMEOUT) => false,
            _ = lease_lost => false,
        };
        let start = reply.start_of_body();
        let stored = StoredResponse {
            status: reply.head.status,
            body: Bytes::copy_from_slice(&start[..start.len().min(limit)]),
            truncated: !in_time || start.len() > limit || reply.body_failure().is_some(),
        };
        (reply, stored)
    }
}

fn span(claimed: &ClaimedRow) -> tracing::Span {
    tracing::info_span!(
        "outbox.try",
        outbox.id = i64::from(claimed.id),
        outbox.queue = &*claimed.backlog.queue,
        "outbox.try" = claimed.tries.saturating_add(1),
    )
}
