//! Storing the results of deliveries.

use std::borrow::Cow;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::StatusCode;

use super::claim::ClaimedRow;
use super::db::{Arg, Session, Statement};
use super::lease::{DUE_AGAIN, IS_STILL_OPEN, MessageLease, WAITING_STATUS};
use super::{health, ordering, pause};
use crate::outbox::error::Error;
use crate::outbox::model::{
    Backlog, Destination, Failure, HealthSignal, Observation, Record, Status, TryLog,
};

/// The row keeps its lease id, and no value is an increment. So a report whose commit was not
/// confirmed can be written again, with the same effect.
///
/// A mark sets `first_try_at`, in case its worker dies. If the try did not act, this clears it.
const WRITE: &str = "
    WITH r (message, token, new_status, wait, new_failure, new_tries, acted, tied_to, log,
            keeps_first_try, error, code, content, truncated) AS ({values}),
         chosen (id) AS (SELECT message FROM r)
    UPDATE resilience_outbox
    SET status = coalesce(new_status, {waiting_status}), updated_at = {now},
        due_at = CASE WHEN new_status IS NULL THEN {due_again} ELSE {now} + wait END,
        lease = token, lease_until = NULL, endpoint = tied_to,
        line = CASE new_status WHEN 'success' THEN NULL ELSE line END,
        failure = new_failure, tries = new_tries, may_have_acted = acted, try_log = log,
        first_try_at = CASE WHEN keeps_first_try THEN first_try_at END,
        last_error = CASE WHEN code IS NULL THEN coalesce(error, last_error) END,
        response_status = coalesce(code, response_status),
        response_body = coalesce(content, response_body),
        response_truncated = coalesce(truncated, response_truncated)
    FROM r WHERE {is_chosen} AND id = message AND (lease = token OR {is_still_open})
    RETURNING {columns}, lease, EXISTS (
        SELECT 1 FROM resilience_outbox_destinations AS d
        WHERE d.lane = substr(resilience_outbox.lane, 1, 512)
            AND d.partition_name = coalesce(resilience_outbox.partition_name, '') {bytewise}
    ) AS has_health_row";

/// What happens to a message after a try.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Disposition {
    Success,
    Retry(Duration),
    Failed(Failure),
    /// The worker did not send it after all, so it waits as it did before the claim.
    Release,
}

/// The error or response of a try, stored for diagnosis.
pub(crate) enum TryDetails {
    /// Nothing was sent, so keep the previous try's details.
    Unchanged,
    Error(Cow<'static, str>),
    Response(StoredResponse),
}

pub(crate) struct StoredResponse {
    pub(crate) status: StatusCode,
    pub(crate) body: Bytes,
    pub(crate) truncated: bool,
}

/// All that a worker writes about a message when its delivery has ended.
pub(crate) struct Report {
    pub(crate) claimed: Arc<ClaimedRow>,
    pub(crate) disposition: Disposition,
    pub(crate) tries: u32,
    pub(crate) may_have_acted: bool,
    /// The endpoint that later tries must stay with.
    pub(crate) endpoint: Option<String>,
    pub(crate) details: TryDetails,
    pub(crate) log: TryLog,
    /// What the try shows about the destination, if the request was sent.
    pub(crate) observation: Option<Observation>,
}

impl Report {
    /// Whether it is a success that no other message waits for. Claims need not wait until such a
    /// report is written.
    pub(crate) fn is_routine(&self) -> bool {
        self.disposition == Disposition::Success && self.claimed.ordering_key.is_none()
    }

    /// Whether the receiver of a webhook has answered 410, to say that it wants no more of them.
    fn is_gone(&self) -> bool {
        let TryDetails::Response(response) = &self.details else { return false };
        self.claimed.is_webhook && response.status == StatusCode::GONE
    }

    fn row(&self) -> [Arg; 14] {
        let (status, wait, failure) = match self.disposition {
            Disposition::Success => (Some(Status::Success), None, None),
            Disposition::Retry(wait) => (Some(Status::Retry), Some(wait), None),
            Disposition::Failed(failure) => (Some(Status::Failed), None, Some(failure)),
            Disposition::Release => (None, None, None),
        };
        let (error, response) = match &self.details {
            TryDetails::Unchanged => (None, None),
            TryDetails::Error(label) => (Some(label.as_ref()), None),
            TryDetails::Response(response) => (None, Some(response)),
        };
        [
            self.claimed.id.into(),
            self.claimed.lease.id.into(),
            status.map(Status::as_str).into(),
            wait.into(),
            failure.map(Failure::as_str).into(),
            self.tries.into(),
            self.may_have_acted.into(),
            self.endpoint.clone().into(),
            self.log.to_string().into(),
            (self.claimed.has_first_try || self.may_have_acted).into(),
            error.into(),
            response.map(|response| response.status.as_u16()).into(),
            response.map(|response| response.body.clone()).into(),
            response.map(|response| response.truncated).into(),
        ]
    }
}

/// What writing a batch of reports has changed.
#[derive(Default)]
pub(crate) struct Written {
    /// The reports that were written. The messages of the others were sent again or settled
    /// meanwhile.
    pub(crate) recorded: HashSet<MessageLease>,
    /// The messages that reached a final status, if their records were asked for.
    pub(crate) finished: Vec<Record>,
    /// The backlogs in which an ordered message became due, or whose destination has answered
    /// again.
    pub(crate) backlogs: Vec<Backlog>,
    pub(crate) rest_changes: Vec<health::RestChange>,
    /// The destinations that these reports have paused.
    pub(crate) paused: Vec<Destination>,
}

/// Writes the reports, and what they show about their destinations. `first_gap` is the worker's
/// first backoff.
pub(crate) async fn write(
    tx: &mut dyn Session,
    reports: &[Report],
    first_gap: Duration,
    want_records: bool,
) -> Result<Written, Error> {
    let write = Statement::new(WRITE)
        .with("columns", if want_records { Record::COLUMNS } else { "id" })
        .with("waiting_status", WAITING_STATUS)
        .with("due_again", DUE_AGAIN)
        .with("is_still_open", IS_STILL_OPEN);
    let rows = tx.fetch(write.values(reports.iter().map(Report::row))).await?;
    let mut has_health_row = HashMap::new();
    for row in &rows {
        has_health_row.insert(MessageLease::read(row)?, row.get::<bool>("has_health_row")?);
    }
    let mut finished = if want_records { Record::read_all(&rows)? } else { Vec::new() };
    finished.retain(|record| record.status().is_final());

    let (mut keys, mut recovering) = (Vec::new(), Vec::new());
    let (mut observed, mut unhealthy, mut gone) = (Vec::new(), HashSet::new(), BTreeSet::new());
    for report in reports {
        let Some(&has_row) = has_health_row.get(&report.claimed.message_lease()) else { continue };
        let ClaimedRow { backlog, ordering_key, .. } = &*report.claimed;
        let destination = &backlog.destination;
        if report.disposition == Disposition::Success {
            keys.extend(ordering_key.clone());
        }
        if has_row && report.is_routine() {
            recovering.push(backlog.clone());
        }
        if has_row || report.observation.is_some_and(|seen| seen.signal != HealthSignal::Answered) {
            unhealthy.insert(destination);
        }
        if report.is_gone() {
            gone.insert(destination);
        }
        observed.extend(report.observation.map(|observation| (destination, observation)));
    }
    // A healthy destination has no row, and answers from it change nothing.
    observed.retain(|(destination, _)| unhealthy.contains(destination));

    let mut backlogs = ordering::advance(tx, &keys).await?;
    backlogs.extend(recovering);
    let rest_changes = health::observe(tx, &observed, first_gap).await?;
    let paused = pause::destinations(tx, gone).await?;
    let recorded = has_health_row.into_keys().collect();
    Ok(Written { recorded, finished, backlogs, rest_changes, paused })
}
