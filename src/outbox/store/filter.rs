//! A [`Filter`] as SQL.

use super::db::Statement;
use crate::outbox::error::Error;
use crate::outbox::model::{Failure, Filter, Status};

impl Statement {
    /// Adds the filter's conditions to `{conditions}`. Call it after every [`bind`](Self::bind).
    pub(crate) fn filter(self, filter: &Filter) -> Result<Self, Error> {
        let status = filter.status.or(filter.failure.map(|_| Status::Failed));
        Ok(self
            .and("{queue} =", filter.queue.as_deref().map(label))
            .and("lane =", filter.stored_origin()?)
            .and("partition_name =", filter.partition.as_deref().map(label))
            .and("service =", filter.service.as_deref().map(label))
            .and("entity =", filter.entity.as_deref().map(label))
            .and("status =", status.map(Status::as_str))
            .and("failure =", filter.failure.map(Failure::as_str))
            .and("may_have_acted =", filter.may_have_acted)
            .and("created_at >=", filter.enqueued_after)
            .and("created_at <", filter.enqueued_before)
            .and("updated_at <= {now} -", filter.unchanged_for))
    }
}

/// PostgreSQL rejects a NUL even in a query. No stored label contains one, so such a label becomes
/// null, which matches nothing.
fn label(text: &str) -> Option<&str> {
    (!text.contains('\0')).then_some(text)
}
