//! Delivering one claimed message: make one try, renew the lease meanwhile, and build the report.

use std::panic::AssertUnwindSafe;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use reqwest::{Request, Response};
use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};

use super::Worker;
use super::call::TrackedCall;
use super::rules::{DeliveryState, TryOutcome};
use crate::ErrorKind;
use crate::outbox::error::Error;
use crate::outbox::model::message::Labels;
use crate::outbox::model::request::Damaged;
use crate::outbox::model::status::Failure;
use crate::outbox::store::claim::{Claim, ClaimedRow};
use crate::outbox::store::report::{NextStep, Report, StoredResponse, TryDetails};
use crate::retry::Ending;
use crate::transport::{ReadAhead, Reply, Timeouts};
use crate::util::jitter;

/// The longest wait for the part of a response's body that is stored.
const BODY_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct Delivered {
    pub(super) report: Report,
    /// The caller can still read its whole body.
    pub(super) response: Option<Response>,
    /// The client refused to send, and would refuse any other message to this origin too.
    pub(super) destination_refused: bool,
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
    pub(super) async fn deliver(self: Arc<Self>, claim: Claim, is_background: bool) -> Delivered {
        let Claim { claimed, labels, tries, may_have_acted, last_status, key_left, contents } =
            claim;
        let fail_untried = |claimed, failure, details| {
            let next_step = NextStep::Failed(failure);
            let report = Report { claimed, next_step, tries, may_have_acted, details };
            log(&report, &labels);
            Delivered { report, response: None, destination_refused: false }
        };
        let (request, repeat) = match contents {
            Ok(contents) => contents,
            Err(Damaged(column)) => {
                let details = TryDetails::Error(format!("damaged_{column}").into());
                return fail_untried(claimed, Failure::Damaged, details);
            }
        };
        let method = request.method().clone();
        let mut state =
            DeliveryState { method, repeat, key_left, tries, may_have_acted, last_status };
        if let Some(failure) = self.rules.reason_not_to_send(&state) {
            return fail_untried(claimed, failure, TryDetails::Unchanged);
        }

        let tried =
            AssertUnwindSafe(self.try_once(request, &state, &labels, &claimed, is_background));
        let TryResult { outcome, details, response } = (tried.catch_unwind().await)
            .unwrap_or_else(|_| TryResult::unanswered(TryOutcome::UNKNOWN, "panic"));
        state.add(&outcome, claimed.taken_at.elapsed());
        let next_step = self.rules.next_step(&state, &outcome, jitter::sample());
        let DeliveryState { tries, may_have_acted, .. } = state;
        let report = Report { claimed, next_step, tries, may_have_acted, details };
        log(&report, &labels);
        let destination_refused = outcome.ending == Ending::NotSent && labels.partition.is_none();
        Delivered { report, response, destination_refused }
    }

    /// The call is cancelled when the lease is lost. Otherwise it might wait in the client and be
    /// sent after the message was requeued, or after a later message was delivered.
    async fn try_once(
        &self,
        request: Request,
        state: &DeliveryState,
        labels: &Labels,
        claimed: &ClaimedRow,
        is_background: bool,
    ) -> TryResult {
        if claimed.taken_at.elapsed() >= claimed.lease.length {
            return TryResult::unanswered(TryOutcome::NOT_SENT, "lease_lost");
        }
        let mut lease_lost = pin!(self.hold(claimed));
        let (call, mut extensions) = TrackedCall::new(&request, state, labels, is_background);
        let ended = tokio::select! {
            biased;
            () = &mut lease_lost => Err("lease_lost"),
            ended = timeout(
                self.try_timeout,
                self.client.execute_with_extensions(request, &mut extensions),
            ) => ended.map_err(|_| "try_timeout"),
        };
        let result = match ended {
            Ok(result) => result,
            Err(label) => return TryResult::unanswered(call.cut_off(), label),
        };
        if result.as_ref().is_ok_and(|response| call.may_have_lost_its_body(response)) {
            let id = i64::from(claimed.id);
            tracing::warn!(outbox.id = id, "an outbox write was redirected, perhaps as a GET");
        }
        let mut history = call.history(&result);
        match result {
            Ok(response) => {
                let (reply, stored) = self.read_start(response, lease_lost).await;
                call.add_body(&mut history, reply.start_of_body());
                let outcome = TryOutcome::from(&history);
                let response = Some(reply.into_response(history));
                TryResult { outcome, details: TryDetails::Response(stored), response }
            }
            Err(error) => TryResult::unanswered((&history).into(), ErrorKind::of(&error).as_str()),
        }
    }

    /// Keeps renewing the lease. Completes when the lease is lost, or was not renewed in time.
    async fn hold(&self, claimed: &ClaimedRow) {
        let ClaimedRow { id, lease, taken_at: mut renewed_at, .. } = *claimed;
        let renew = async || {
            let mut session = self.outbox.pools.writer.acquire().await?;
            let asked_at = Instant::now();
            let is_held = lease.renew(&mut *session, id).await?;
            Ok::<_, Error>(is_held.then_some(asked_at))
        };
        loop {
            sleep_until(renewed_at + lease.length / 3).await;
            let until_answered = async {
                loop {
                    match renew().await {
                        Ok(answer) => break answer,
                        Err(_) => sleep(self.database_pause()).await,
                    }
                }
            };
            match timeout_at(renewed_at + lease.length, until_answered).await {
                Ok(Some(at)) => renewed_at = at,
                Ok(None) | Err(_) => return,
            }
        }
    }

    /// Copies the start of the body, and leaves all of it for the caller of `send_now`.
    async fn read_start(
        &self,
        response: Response,
        lease_lost: Pin<&mut impl Future>,
    ) -> (Reply, StoredResponse) {
        let (limit, patience) = (self.response_limit, self.try_timeout);
        let timeouts = Timeouts { connect: patience, read: patience, deadline: None, total: None };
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

/// Logs only a failed message, which needs a person's attention. The client logs the call itself.
fn log(report: &Report, labels: &Labels) {
    if let NextStep::Failed(failure) = report.next_step {
        tracing::warn!(
            outbox.id = i64::from(report.claimed.id),
            outbox.failure = failure.as_str(),
            outbox.tries = report.tries,
            service = labels.service,
            operation = labels.operation,
            entity_id = labels.entity,
            "outbox message failed",
        );
    }
}
