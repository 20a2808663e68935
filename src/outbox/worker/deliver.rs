//! Delivering one claimed message: make one try, renew the lease meanwhile, and build the report.

use std::panic::AssertUnwindSafe;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use reqwest::{Request, Response, StatusCode};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until};
use tracing::Instrument;

use super::call::{Mode, TrackedCall};
use super::checkpoint::{Denial, MarkRequest, SendCheckpoint};
use super::middleware::MessageTag;
use super::outcome::TryOutcome;
use super::rules::MessageFacts;
use super::{Worker, events};
use crate::outbox::model::{Failure, Observation, Try};
use crate::outbox::store::claim::{Claim, ClaimedRow};
use crate::outbox::store::columns::Damaged;
use crate::outbox::store::lease;
use crate::outbox::store::report::{Disposition, Report, StoredResponse, TryDetails};
use crate::report::{Effect, ErrorKind};
use crate::retry::{Ending, proxy};
use crate::transport::{ReadAhead, Reply, Timeouts, carrying};

/// The longest wait for the part of a response's body that is stored.
const BODY_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct EndedDelivery {
    pub(crate) report: Report,
    /// The response with its whole body, if a caller waits for it.
    pub(crate) response: Option<Response>,
    /// The client refused to send, and would probably refuse this destination's other messages too.
    pub(crate) was_refused: bool,
    pub(crate) took: Duration,
}

impl EndedDelivery {
    fn new(report: Report) -> Self {
        let took = report.claimed.taken_at.elapsed();
        Self { report, response: None, was_refused: false, took }
    }

    /// The message fails without a try.
    fn failed(report: Report, failure: Failure, label: Option<String>) -> Self {
        let details = label.map_or(TryDetails::Unchanged, |label| TryDetails::Error(label.into()));
        Self::new(Report { disposition: Disposition::Failed(failure), details, ..report })
    }
}

/// How a call through the user's client ended.
enum CallEnd {
    Returned(reqwest_middleware::Result<Response>),
    /// The request was denied its mark, or the lease was lost.
    Revoked,
    TimedOut,
    /// Its destination's writes are spaced, and it got no permit in time.
    Spaced,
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
    /// Makes one try, if the rules allow it.
    pub(crate) async fn deliver(
        self: Arc<Self>,
        claim: Claim,
        requests: mpsc::UnboundedSender<MarkRequest>,
        mode: Mode,
    ) -> EndedDelivery {
        let facts = MessageFacts::of(&claim);
        let Claim { claimed, may_have_acted, log, contents, .. } = claim;
        let claimed = Arc::new(claimed);
        let mut report = Report {
            claimed: claimed.clone(),
            disposition: Disposition::Release,
            tries: claimed.tries,
            may_have_acted,
            endpoint: claimed.endpoint.clone(),
            details: TryDetails::Unchanged,
            log,
            observation: None,
        };
        let request = match (contents, self.rules.reason_not_to_send(&facts)) {
            (Ok((request, _)), None) => request,
            (Ok(_), Some(failure)) => return EndedDelivery::failed(report, failure, None),
            (Err(Damaged(column)), _) => {
                let label = format!("damaged_{column}");
                return EndedDelivery::failed(report, Failure::Damaged, Some(label));
            }
        };
        let checkpoint = Arc::new(SendCheckpoint::new(
            self.rules.clone(),
            self.client_facts.clone(),
            claimed,
            facts,
            request.url().clone(),
            requests,
        ));
        let tried = AssertUnwindSafe(self.try_once(request, &checkpoint, mode)).catch_unwind();
        let tried = tried.instrument(span(&checkpoint.claimed)).await;
        let panicked = |_| Some(TryResult::unanswered(TryOutcome::UNKNOWN, "panic"));
        if let Some(mut result) = tried.unwrap_or_else(panicked) {
            let was_refused = result.outcome.ending == Ending::NotSent;
            // Dropping the response at once frees its connection.
            let response = result.response.take().filter(|_| mode == Mode::SendNow);
            self.add_result(&mut report, &checkpoint, result);
            EndedDelivery { response, was_refused, ..EndedDelivery::new(report) }
        } else if let Some(Denial::EndpointRemoved) = checkpoint.denial() {
            EndedDelivery::failed(report, Failure::OutcomeUnknown, Some("endpoint_removed".into()))
        } else if let Some(failure) = self.rules.reason_not_to_send(&checkpoint.facts()) {
            // Time has passed, or the client's settings forbid what the message allows.
            EndedDelivery::failed(report, failure, None)
        } else {
            EndedDelivery::new(report)
        }
    }

    fn add_result(&self, report: &mut Report, checkpoint: &SendCheckpoint, result: TryResult) {
        let TryResult { mut outcome, details, .. } = result;
        let (claimed, left_at) = (&checkpoint.claimed, checkpoint.left_at());
        if left_at.is_none() && !matches!(details, TryDetails::Response(_)) {
            // A middleware failed before the request could leave.
            outcome.effect = Effect::None;
        }
        let facts = checkpoint.facts().with(&outcome);
        report.disposition = self.rules.disposition(&facts, &outcome, checkpoint.sample);
        report.tries = facts.tries;
        report.may_have_acted = facts.may_have_acted();
        if outcome.effect == Effect::Possible {
            report.endpoint = checkpoint.endpoint();
        }

        let started = left_at.unwrap_or(claimed.taken_at);
        let sent_at = claimed.taken_at_db + (started - claimed.taken_at);
        let signal = outcome.signal(checkpoint.max_retry_after());
        report.observation =
            signal.map(|signal| Observation { signal, message: claimed.id, sent_at });
        let result = match &details {
            TryDetails::Response(response) => Some(Ok(response.status)),
            TryDetails::Error(label) => Some(Err(label.to_string())),
            TryDetails::Unchanged => None,
        };
        if let Some(result) = result.filter(|_| outcome.ending != Ending::NotSent) {
            let (number, duration, effect) = (facts.tries, started.elapsed(), outcome.effect);
            report.log.push(Try { number, started_at: sent_at, duration, effect, result });
        }
        report.details = details;
    }

    /// Returns `None` if no try took place, because the request was not allowed to leave.
    async fn try_once(
        &self,
        request: Request,
        checkpoint: &Arc<SendCheckpoint>,
        mode: Mode,
    ) -> Option<TryResult> {
        let mut lease_lost = pin!(self.keep_lease(&checkpoint.claimed));
        // `execute` skips what the client's `with_init` adds, such as a partition.
        let mut initialised = self.client.request(request.method().clone(), request.url().clone());
        let (call, mut extensions) =
            TrackedCall::new(checkpoint, initialised.extensions().get(), mode);
        let request = carrying(request, MessageTag);
        let (destination, mut permit) = (&checkpoint.claimed.backlog.destination, None);
        let sending = async {
            if !checkpoint.facts().is_safe_to_resend() {
                match self.spacings.wait(destination).await {
                    Ok(granted) => permit = granted,
                    Err(_) => return CallEnd::Spaced,
                }
            }
            checkpoint.before_call().await;
            CallEnd::Returned(self.client.execute_with_extensions(request, &mut extensions).await)
        };
        let end = tokio::select! {
            biased;
            end = sending => end,
            () = self.time_out(checkpoint) => CallEnd::TimedOut,
            () = checkpoint.denied.notified() => CallEnd::Revoked,
            () = &mut lease_lost => CallEnd::Revoked,
        };
        match checkpoint.denial() {
            Some(Denial::EndpointRemoved) => return None,
            Some(Denial::UnsafeToResend) => {
                return Some(TryResult::unanswered(TryOutcome::UNKNOWN, "unsafe_to_resend"));
            }
            Some(Denial::Unsigned) => {
                self.client_facts.warned_of_no_signer.get_or_init(events::no_signer);
                return Some(TryResult::unanswered(TryOutcome::NOT_SENT, "unsigned_webhook"));
            }
            Some(Denial::NotAWebhook) => {
                self.client_facts.warned_of_webhook_client.get_or_init(events::webhook_client);
                return Some(TryResult::unanswered(TryOutcome::NOT_SENT, "not_a_webhook"));
            }
            None => {}
        }
        let left_at = checkpoint.left_at();
        let (outcome, label) = match end {
            CallEnd::Returned(Ok(response)) => {
                let (reply, stored) = self.read_start(response, checkpoint, lease_lost).await;
                let history = call.history(Ok(&reply));
                let outcome = checkpoint.outcome(&history);
                let met_503 = stored.status == StatusCode::SERVICE_UNAVAILABLE
                    && outcome.effect == Effect::Possible
                    && !checkpoint.facts().is_safe_to_resend();
                if let Some(left_at) = left_at
                    && self.spacings.record(destination, permit, met_503, left_at)
                {
                    events::spacing_begins(destination);
                }
                let details = TryDetails::Response(stored);
                let response = Some(reply.into_response(history));
                return Some(TryResult { outcome, details, response });
            }
            CallEnd::Returned(Err(error)) => {
                (checkpoint.outcome(&call.history(Err(&error))), ErrorKind::of(&error).as_str())
            }
            CallEnd::Revoked if left_at.is_some() => (call.cut_off(), "lease_lost"),
            CallEnd::Revoked => return None,
            CallEnd::TimedOut if left_at.is_some() => (call.cut_off(), "try_timeout"),
            CallEnd::TimedOut => (TryOutcome::NOT_SENT, "try_timeout"),
            CallEnd::Spaced => (TryOutcome::NOT_SENT, "spaced"),
        };
        Some(TryResult::unanswered(outcome, label))
    }

    /// Completes when the try has taken too long. The default must not cut short a deadline that
    /// the user has set, or that their timeouts need.
    async fn time_out(&self, checkpoint: &SendCheckpoint) {
        sleep(self.try_timeout).await;
        if let Some(deadline) = checkpoint.deadline().filter(|_| !self.is_try_timeout_set) {
            sleep(deadline.saturating_mul(2).saturating_sub(self.try_timeout)).await;
        }
    }

    /// Keeps renewing the lease. Completes when the message has been sent again or settled.
    ///
    /// A database that does not answer is no reason to stop. A request that has not left cannot
    /// leave without it, and the result of one that has left is still worth having.
    async fn keep_lease(&self, claimed: &ClaimedRow) {
        let ClaimedRow { id, lease, tries, .. } = *claimed;
        let mut renewed_at = claimed.taken_at;
        loop {
            sleep_until(renewed_at + lease.length / 3).await;
            let asked_at = Instant::now();
            // The box keeps this state out of the many deliveries that never renew.
            match Box::pin(lease::renew(&mut &*self.outbox.pools.writer, id, lease, tries)).await {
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
        checkpoint: &SendCheckpoint,
        lease_lost: Pin<&mut impl Future>,
    ) -> (Box<Reply>, StoredResponse) {
        let (limit, timeouts) = (self.response_limit, Timeouts::NONE);
        let mut reply = Reply::new(response, &timeouts, false);
        // Read one extra byte, to tell a body that fits exactly from one that is too long.
        let mut extent = ReadAhead { bytes: limit + 1, time: None };
        if proxy::is_ambiguous(reply.head.status) {
            extent.bytes = extent.bytes.max(proxy::MAX_EXPLANATION);
        }
        let in_time = tokio::select! {
            biased;
            () = reply.read_ahead(extent, &timeouts) => true,
            () = sleep(BODY_TIMEOUT) => false,
            _ = lease_lost => false,
        };
        let start = reply.start_of_body();
        let (status, mut body) = (reply.head.status, start[..start.len().min(limit)].to_vec());
        let truncated = !in_time || start.len() > limit || reply.body_failure().is_some();
        checkpoint.departures.lock().secrets.blank(status, &mut body, truncated);
        (reply, StoredResponse { status, body: body.into(), truncated })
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
