//! Storing the results of deliveries.

use std::borrow::Cow;
use std::time::Duration;

use bytes::Bytes;
use http::StatusCode;

use super::claim::ClaimedRow;
use super::{Destination, ordering};
use crate::outbox::error::Error;
use crate::outbox::model::record::Record;
use crate::outbox::model::status::{Failure, Status};
use crate::outbox::store::db::{Arg, Session, Statement, millis};

/// The row keeps its lease id (`token` in this SQL), and no value is an increment. So a report
/// whose commit was not confirmed can be written again, with the same effect.
const WRITE: &str = "
    WITH r (message, token, new_status, wait, new_failure, new_tries, acted,
            error, code, content, truncated) AS ({values}),
         chosen (id) AS (SELECT message FROM r)
    UPDATE resilience_outbox
    SET status = new_status, updated_at = {now}, due_at = {now} + wait, lease_until = NULL,
        line = CASE new_status WHEN 'success' THEN NULL ELSE line END,
        failure = new_failure, tries = new_tries, may_have_acted = acted,
        last_error = CASE WHEN code IS NULL THEN coalesce(error, last_error) END,
        response_status = coalesce(code, response_status),
        response_body = coalesce(content, response_body),
        response_truncated = coalesce(truncated, response_truncated)
    FROM r WHERE {is_chosen} AND id = message AND lease = token
    RETURNING {columns}";

/// What happens to a message after a try.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::outbox) enum NextStep {
    Success,
    Retry(Duration),
    Failed(Failure),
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
    pub(in crate::outbox) claimed: ClaimedRow,
    pub(in crate::outbox) next_step: NextStep,
    pub(in crate::outbox) tries: u32,
    pub(in crate::outbox) may_have_acted: bool,
    pub(in crate::outbox) details: TryDetails,
}

impl Report {
    fn row(&self) -> [Arg; 11] {
        let (status, wait, failure) = match self.next_step {
            NextStep::Success => (Status::Success, None, None),
            NextStep::Retry(wait) => (Status::Retry, Some(wait), None),
            NextStep::Failed(failure) => (Status::Failed, None, Some(failure)),
        };
        let (error, response) = match &self.details {
            TryDetails::Unchanged => (None, None),
            TryDetails::Error(label) => (Some(label.as_ref()), None),
            TryDetails::Response(response) => (None, Some(response)),
        };
        [
            self.claimed.id.into(),
            self.claimed.lease.id.into(),
            status.as_str().into(),
            wait.map(millis).into(),
            failure.map(Failure::as_str).into(),
            self.tries.into(),
            self.may_have_acted.into(),
            error.into(),
            response.map(|it| it.status.as_u16()).into(),
            response.map(|it| it.body.clone()).into(),
            response.map(|it| it.truncated).into(),
        ]
    }
}

#[derive(Default)]
pub(in crate::outbox) struct Written {
    /// The messages that reached a final status, if their records were asked for.
    pub(in crate::outbox) finished: Vec<Record>,
    /// The destinations for which an ordered message became due.
    pub(in crate::outbox) destinations: Vec<Destination>,
}

/// Writes each report whose message is still under the same lease.
pub(in crate::outbox) async fn write(
    tx: &mut dyn Session,
    reports: &[Report],
    want_records: bool,
) -> Result<Written, Error> {
    let columns = if want_records { Record::COLUMNS } else { "id" };
    let mut finished = Vec::new();
    for batch in reports.chunks(Statement::MAX_VALUES) {
        let write = Statement::new(WRITE).with("{columns}", columns);
        let rows = tx.fetch(write.values(batch.iter().map(Report::row))).await?;
        if rows.len() < batch.len() {
            let count = batch.len() - rows.len();
            tracing::warn!(count, "outbox results came after their leases were lost");
        }
        if want_records {
            finished.extend(Record::read_all(&rows)?);
        }
    }
    finished.retain(|record| record.status().is_final());

    let delivered = reports.iter().filter(|it| it.next_step == NextStep::Success);
    let keys = Vec::from_iter(delivered.filter_map(|it| it.claimed.ordering_key.clone()));
    let destinations = ordering::advance(tx, &keys).await?;
    Ok(Written { finished, destinations })
}
