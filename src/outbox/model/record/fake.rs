//! Records for users' tests of an `on_finish` hook.

use std::time::SystemTime;

use bytes::Bytes;
use http::StatusCode;

use super::{MessageId, Record};
use crate::outbox::error::Error;
use crate::outbox::model::message::{Accepted, Message};
use crate::outbox::model::status::{Failure, Status};
use crate::outbox::model::try_log::TryLog;
use crate::util::origin;

/// # For tests
///
/// These need the feature `testing`.
impl Record {
    /// The record of a `message` that has just succeeded at its first try. Its log of tries is
    /// empty.
    ///
    /// # Errors
    ///
    /// If an outbox would not accept the message.
    pub fn fake(id: MessageId, message: Message) -> Result<Self, Error> {
        let Accepted { request, options } = message.accept(usize::MAX)?;
        let now = SystemTime::now();
        Ok(Self {
            id,
            status: Status::Success,
            failure: None,
            queue: options.queue,
            origin: origin::of(&request.url).into(),
            log: TryLog::default(),
            expires_at: options.expire_after.and_then(|time| now.checked_add(time)),
            labels: options.labels,
            key: request.key,
            tries: 1,
            may_have_acted: true,
            created_at: now,
            updated_at: now,
            next_try_at: None,
            last_error: None,
            response_status: None,
            response_body: None,
            response_truncated: false,
        })
    }

    /// Makes it a failed message. It may have acted only if the failure is
    /// [`OutcomeUnknown`](Failure::OutcomeUnknown).
    #[must_use]
    pub fn with_failure(self, failure: Failure) -> Self {
        let may_have_acted = failure == Failure::OutcomeUnknown;
        Self { status: Status::Failed, failure: Some(failure), may_have_acted, ..self }
    }

    /// Sets its last response.
    #[must_use]
    pub fn with_response(self, status: StatusCode, body: impl Into<Bytes>) -> Self {
        Self { response_status: Some(status), response_body: Some(body.into()), ..self }
    }
}
