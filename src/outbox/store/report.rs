//! Storing the results of deliveries.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::StatusCode;

use super::claim::ClaimedRow;
use super::lease::{IS_STILL_OPEN, MessageLease, WAITING_STATUS};
use super::{health, ordering, pause};
use crate::outbox::error::Error;
use crate::outbox::model::destination::{Backlog, Destination};
use crate::outbox::model::health::{HealthSignal, Observation};
use crate::outbox::model::record::Record;
use crate::outbox::model::status::{Failure, Status};
use crate::outbox::model::try_log::TryLog;
use crate::outbox::store::db::{Arg, Session, Statement};

/// The row keeps its lease id (`token` in this SQL), and no value is an increment. So a report
/// whose commit was not confirmed can be written again, with the same effect.
///
/// A mark sets `first_try_at`, in case its worker dies. If the try did not act, this clears it.
const WRITE: &str = "
    WITH r (message, token, new_status, wait, new_failure, new_tries, acted, tied_to, log,
            keeps_first_try, error, code, content, truncated) AS ({values}),
         chosen (id) AS (SELECT message FROM r)
    UPDATE resilience_outbox
    SET status = coalesce(new_status, {waiting_status}), updated_at = {now},
        due_at = CASE WHEN new_status IS NULL THEN coalesce(due_at, not_before) ELSE {now} + wait END,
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
pub(in crate::outbox) enum NextStep {
    Success,
    Retry(Duration),
    Failed(Failure),
    /// The worker did not send it after all, so it waits as it did before the claim.
    Release,
}

/// The error or response of a try, stored for diagnosis.
pub(in crate::outbox) enum TryDetails {
    /// Nothing was sent, so keep the previous try's details.
    Unchanged,
    Error(Cow<'static, str>),
    Response(StoredResponse),
}

pub(in crate::outbox) struct StoredResponse {
    pub(in crate::outbox) status: StatusCode,
    pub(in crate::outbox) body: Bytes,
    pub(in crate::outbox) truncated: bool,
}

pub(in crate::outbox) struct Report {
    pub(in crate::outbox) claimed: Arc<ClaimedRow>,
    pub(in crate::outbox) next_step: NextStep,
    pub(in crate::outbox) tries: u32,
    pub(in crate::outbox) may_have_acted: bool,
    /// The endpoint that later tries must stay with.
    pub(in crate::outbox) endpoint: Option<String>,
    pub(in crate::outbox) details: TryDetails,
    pub(in crate::outbox) log: TryLog,
    /// What it shows about the destination, if the request was sent.
    pub(in crate::outbox) observation: Option<Observation>,
}

impl Report {
    /// A success that no other message waits for. So claims need not wait until it is written.
    pub(in crate::outbox) fn is_routine(&self) -> bool {
        self.next_step == NextStep::Success && self.claimed.ordering_key.is_none()
    }

    /// The receiver of a webhook wants no more of them.
    fn is_gone(&self) -> bool {
        self.claimed.is_webhook
            && matches!(&self.details, TryDetails::Response(it) if it.status == StatusCode::GONE)
    }

    fn row(&self) -> [Arg; 14] {
        let (status, wait, failure) = match self.next_step {
            NextStep::Success => (Some(Status::Success), None, None),
            NextStep::Retry(wait) => (Some(Status::Retry), Some(wait), None),
            NextStep::Failed(failure) => (Some(Status::Failed), None, Some(failure)),
            NextStep::Release => (None, None, None),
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
            response.map(|it| it.status.as_u16()).into(),
            response.map(|it| it.body.clone()).into(),
            response.map(|it| it.truncated).into(),
        ]
    }
}

#[derive(Default)]
pub(in crate::outbox) struct Written {
    /// The reports that counted. The messages of the others were sent again or settled meanwhile.
    pub(in crate::outbox) recorded: HashSet<MessageLease>,
    /// The messages that reached a final status, if their records were asked for.
    pub(in crate::outbox) finished: Vec<Record>,
    /// The backlogs in which an ordered message became due, or whose destination has answered
    /// again.
    pub(in crate::outbox) backlogs: Vec<Backlog>,
    pub(in crate::outbox) changes: Vec<health::RestChange>,
    /// The destinations that these reports have paused.
    pub(in crate::outbox) paused: Vec<Destination>,
}

/// Writes the reports, and what they show about their destinations. `first_gap` is the worker's
/// first backoff.
pub(in crate::outbox) async fn write(
    tx: &mut dyn Session,
    reports: &[Report],
    first_gap: Duration,
    want_records: bool,
) -> Result<Written, Error> {
    let write = Statement::new(WRITE)
        .with("columns", if want_records { Record::COLUMNS } else { "id" })
        .with("waiting_status", WAITING_STATUS)
        .with("is_still_open", IS_STILL_OPEN);
    let rows = tx.fetch(write.values(reports.iter().map(Report::row))).await?;
    let mut has_health_row = HashMap::new();
    for row in &rows {
        let message_lease = MessageLease { message: row.get("id")?, lease: row.get("lease")? };
        has_health_row.insert(message_lease, row.get::<bool>("has_health_row")?);
    }
    let mut finished = if want_records { Record::read_all(&rows)? } else { Vec::new() };
    finished.retain(|record| record.status().is_final());

    let counted =
        || reports.iter().filter(|it| has_health_row.contains_key(&it.claimed.message_lease()));
    let delivered = counted().filter(|it| it.next_step == NextStep::Success);
    let keys = Vec::from_iter(delivered.filter_map(|it| it.claimed.ordering_key.clone()));
    let mut backlogs = ordering::advance(tx, &keys).await?;

    let recovering =
        counted().filter(|it| it.is_routine() && has_health_row[&it.claimed.message_lease()]);
    backlogs.extend(recovering.map(|it| it.claimed.backlog.clone()));

    // A healthy destination has no row, and answers from it change nothing.
    let is_news = |it: &&Report| {
        has_health_row[&it.claimed.message_lease()]
            || it.observation.is_some_and(|it| it.signal != HealthSignal::Answered)
    };
    let unhealthy = HashSet::<_>::from_iter(counted().filter(is_news).map(destination));
    let seen = counted().filter(|it| unhealthy.contains(destination(it)));
    let seen = Vec::from_iter(seen.filter_map(|it| Some((destination(it), it.observation?))));
    let changes = health::observe(tx, &seen, first_gap).await?;
    let paused =
        pause::destinations(tx, counted().filter(|it| it.is_gone()).map(destination).collect())
            .await?;
    Ok(Written {
        recorded: has_health_row.into_keys().collect(),
        finished,
        backlogs,
        changes,
        paused,
    })
}

fn destination(report: &Report) -> &Destination {
    &report.claimed.backlog.destination
}
