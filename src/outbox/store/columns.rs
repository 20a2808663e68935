//! Reading the types of the model from the columns of a row.

use bytes::Bytes;
use http::{HeaderValue, Method};
use reqwest::Request;
use url::Url;

use super::db::{Arg, Row};
use crate::idempotency::key::IDEMPOTENCY_KEY;
use crate::outbox::error::Error;
use crate::outbox::model::{
    Backlog, DEFAULT_QUEUE, Destination, Labels, Record, StoredRequest, decode_headers,
};
use crate::util::origin::is_http;

impl Destination {
    pub(crate) fn read(row: &Row) -> Result<Self, Error> {
        let partition = row.optional::<String>("partition_name")?.unwrap_or_default();
        Ok(Self::new(&row.get::<Bytes>("lane")?, &partition))
    }

    pub(crate) fn args(&self) -> [Arg; 2] {
        [self.origin.clone().into(), (&*self.partition).into()]
    }
}

impl Backlog {
    pub(crate) const COLUMNS: &str = "queue, lane, partition_name";

    pub(crate) fn read(row: &Row) -> Result<Self, Error> {
        let queue = row.optional::<String>("queue")?;
        let queue = queue.as_deref().unwrap_or(DEFAULT_QUEUE).into();
        Ok(Self { queue, destination: Destination::read(row)? })
    }

    /// The values of `w_queue`, `w_origin` and `w_partition`, as statements call them.
    pub(crate) fn args(&self) -> [Arg; 3] {
        let [origin, partition] = self.destination.args();
        [(&*self.queue).into(), origin, partition]
    }
}

impl Labels {
    pub(crate) fn read(row: &Row) -> Result<Self, Error> {
        Ok(Self {
            entity: row.optional("entity")?,
            service: row.optional("service")?,
            operation: row.optional("operation")?,
            partition: row.optional("partition_name")?,
        })
    }
}

impl Record {
    pub(crate) const COLUMNS: &str = "id, status, failure, entity, service, operation,
        partition_name, idempotency_key, tries, may_have_acted, created_at, updated_at, due_at,
        last_error, response_status, response_body, response_truncated, queue, lane, try_log,
        expires_at";

    pub(crate) fn read_all(rows: &[Row]) -> Result<Vec<Self>, Error> {
        rows.iter().map(Self::read).collect()
    }

    fn read(row: &Row) -> Result<Self, Error> {
        Ok(Self {
            id: row.get("id")?,
            status: row.get("status")?,
            failure: row.optional("failure")?,
            queue: row.optional("queue")?,
            origin: row.get("lane")?,
            log: row.optional("try_log")?.unwrap_or_default(),
            expires_at: row.optional("expires_at")?,
            labels: Labels::read(row)?,
            key: row.optional("idempotency_key")?,
            tries: row.get("tries")?,
            may_have_acted: row.get("may_have_acted")?,
            created_at: row.get("created_at")?,
            updated_at: row.get("updated_at")?,
            next_try_at: row.optional("due_at")?,
            last_error: row.optional("last_error")?,
            response_status: row.optional("response_status")?,
            response_body: row.optional("response_body")?,
            response_truncated: row.optional("response_truncated")?.unwrap_or(false),
        })
    }
}

/// Names a column that cannot be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Damaged(pub(crate) &'static str);

impl StoredRequest {
    pub(crate) const COLUMNS: &str = "method, url, headers, idempotency_key, body, timeout";

    /// Rebuilds the request from [`Self::COLUMNS`].
    pub(crate) fn restore(row: &Row) -> Result<Request, Damaged> {
        let method = parse(row, "method", |bytes| Method::from_bytes(&bytes).ok())?;
        let url = parse(row, "url", |bytes| {
            Url::parse(str::from_utf8(&bytes).ok()?).ok().filter(is_http)
        })?;
        let mut headers = parse(row, "headers", |bytes| decode_headers(&bytes))?;
        if let Some(key) = parse_optional(row, "idempotency_key", decode_key)? {
            headers.try_insert(IDEMPOTENCY_KEY, key).map_err(|_| Damaged("headers"))?;
        }
        let mut request = Request::new(method, url);
        *request.headers_mut() = headers;
        *request.body_mut() = parse_optional(row, "body", |bytes| Some(bytes.into()))?;
        *request.timeout_mut() = row.optional("timeout").map_err(|_| Damaged("timeout"))?;
        Ok(request)
    }
}

/// Rejects a blank key, which would make a resend look safe without preventing a duplicate.
fn decode_key(bytes: Bytes) -> Option<HeaderValue> {
    let key = HeaderValue::from_maybe_shared(bytes).ok()?;
    (!key.as_bytes().trim_ascii().is_empty()).then_some(key)
}

/// Reads a column strictly, because a request with repaired text might go to the wrong place.
pub(crate) fn parse<T>(
    row: &Row,
    column: &'static str,
    parser: impl FnOnce(Bytes) -> Option<T>,
) -> Result<T, Damaged> {
    parse_optional(row, column, parser)?.ok_or(Damaged(column))
}

fn parse_optional<T>(
    row: &Row,
    column: &'static str,
    parser: impl FnOnce(Bytes) -> Option<T>,
) -> Result<Option<T>, Damaged> {
    let bytes = row.optional(column).map_err(|_| Damaged(column))?;
    bytes.map(|bytes| parser(bytes).ok_or(Damaged(column))).transpose()
}
