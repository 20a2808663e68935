//! A request as it is stored: complete, limited in size and without credentials.

use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, Method};
use reqwest::{Body, Request};
use url::Url;

use crate::outbox::error::Error;
use crate::outbox::store::db::Row;
use crate::retry::key::{self, IDEMPOTENCY_KEY};
use crate::util::origin::{has_credentials, is_http};
use crate::util::secrets::Grade;

/// The most bytes of URL and headers together.
const MAX_HEAD: usize = 64 * 1024;
const USE_AUTH: &str = "credentials are not stored, so give the worker's client an `Auth`";

/// A request in the form of its columns.
pub(in crate::outbox) struct StoredRequest {
    pub(in crate::outbox) method: Method,
    pub(in crate::outbox) url: Url,
    /// One `name: value\r\n` for each header except the idempotency key.
    pub(in crate::outbox) headers: Bytes,
    pub(in crate::outbox) key: Option<String>,
    pub(in crate::outbox) body: Option<Bytes>,
    pub(in crate::outbox) timeout: Option<Duration>,
}

/// Names a column that cannot be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::outbox) struct Damaged(pub(in crate::outbox) &'static str);

impl StoredRequest {
    pub(in crate::outbox) const COLUMNS: &str =
        "method, url, headers, idempotency_key, body, timeout";

    pub(in crate::outbox) fn new(request: Request, body_limit: usize) -> Result<Self, Error> {
        let url = request.url();
        if !is_http(url) {
            return Err(Error::invalid("its URL is neither `http` nor `https`"));
        }
        if request.timeout().is_some_and(Duration::is_zero) {
            return Err(Error::invalid("its timeout is zero, so it could never be sent"));
        }
        let headers = encode_headers(request.headers());
        let head = url.as_str().len() + headers.len();
        if head > MAX_HEAD {
            return Err(Error::invalid(format_args!(
                "its URL and headers have {head} bytes, and the limit is {MAX_HEAD}"
            )));
        }
        let key = key::supplied(request.headers(), &IDEMPOTENCY_KEY, None)
            .map(|key| String::from_utf8(key.as_bytes().to_vec()))
            .transpose()
            .map_err(|_| Error::invalid("its idempotency key is not UTF-8"))?;
        let body = request.body().map(|body| copy_body(body, body_limit));
        Ok(Self {
            method: request.method().clone(),
            url: url.clone(),
            headers,
            key,
            body: body.transpose()?,
            timeout: request.timeout().copied(),
        })
    }

    /// Rebuilds the request from [`Self::COLUMNS`].
    pub(in crate::outbox) fn restore(row: &Row) -> Result<Request, Damaged> {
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

pub(super) fn refuse_credentials(
    request: &Request,
    allowed: &[String],
    is_webhook: bool,
) -> Result<(), Error> {
    if has_credentials(request.url()) {
        return Err(Error::invalid(format_args!(
            "its URL has a user name or a password; {USE_AUTH}"
        )));
    }
    let key = IDEMPOTENCY_KEY;
    let headers = Grade::WellKnown.headers(request.headers(), &key);
    let headers = headers.map(|(name, _)| (name.as_str().into(), "header"));
    let parameters = Grade::WellKnown.parameters(request.url()).filter(|_| !is_webhook);
    let mut all = headers.chain(parameters.map(|(name, _)| (name, "query parameter")));
    match all.find(|(name, _)| !allowed.iter().any(|it| it.eq_ignore_ascii_case(name))) {
        Some((name, place)) => Err(Error::invalid(format_args!(
            "its `{:.64}` {place} is a credential or is marked sensitive; {USE_AUTH} or a signer, \
             or call `Message::allow_credential`",
            name.escape_debug().to_string()
        ))),
        None => Ok(()),
    }
}

fn copy_body(body: &Body, limit: usize) -> Result<Bytes, Error> {
    match body.as_bytes() {
        Some(bytes) if bytes.len() <= limit => Ok(Bytes::copy_from_slice(bytes)),
        Some(bytes) => Err(Error::invalid(format_args!(
            "its body has {} bytes, and `Outbox::body_limit` is {limit}",
            bytes.len()
        ))),
        None => Err(Error::invalid(
            "its body is a stream or a multipart form; collect it into bytes first",
        )),
    }
}

/// A header name cannot contain a colon, and a value cannot contain a line break, so nothing needs
/// escaping.
fn encode_headers(headers: &HeaderMap) -> Bytes {
    let kept = headers.iter().filter(|(name, _)| **name != IDEMPOTENCY_KEY);
    let parts =
        kept.flat_map(|(name, value)| [name.as_str().as_bytes(), b": ", value.as_bytes(), b"\r\n"]);
    Vec::from_iter(parts).concat().into()
}

fn decode_headers(bytes: &[u8]) -> Option<HeaderMap> {
    let mut headers = HeaderMap::new();
    for line in bytes.split_inclusive(|&byte| byte == b'\n') {
        let (name, rest) = line.split_at(line.iter().position(|&byte| byte == b':')?);
        let value = rest.strip_prefix(b": ")?.strip_suffix(b"\r\n")?;
        let name = HeaderName::from_bytes(name).ok()?;
        headers.try_append(name, value.try_into().ok()?).ok()?;
    }
    Some(headers)
}

/// Rejects a blank key, which would make a resend look safe without preventing a duplicate.
fn decode_key(bytes: Bytes) -> Option<HeaderValue> {
    let key = HeaderValue::from_maybe_shared(bytes).ok()?;
    (!key.as_bytes().trim_ascii().is_empty()).then_some(key)
}

/// Reads a column strictly, because a request with repaired text might go to the wrong place.
pub(in crate::outbox) fn parse<T>(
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn headers_come_back_byte_for_byte() {
        let mut headers = HeaderMap::new();
        for value in [&b""[..], b" padded\t", b"a: b", b"\xff\xfe"] {
            headers.append("x-many", value.try_into().unwrap());
        }
        assert_eq!(decode_headers(&encode_headers(&headers)), Some(headers));
    }

    #[test]
    fn damaged_headers_are_not_guessed_at() {
        for bytes in ["a: b", "a:b\r\n", "a b: c\r\n", "a: \0\r\n", "\r\n"] {
            assert_eq!(decode_headers(bytes.as_bytes()), None, "{bytes:?}");
        }
    }
}
