//! A request as it is stored: complete, limited in size and without credentials.

use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, HeaderName, Method};
use reqwest::{Body, Request};
use url::Url;

use crate::idempotency::key::{self, IDEMPOTENCY_KEY};
use crate::outbox::error::Error;
use crate::util::origin::{has_credentials, is_http};
use crate::util::secrets::Grade;

/// The most bytes of URL and headers together.
const MAX_HEAD: usize = 64 * 1024;
const USE_AUTH: &str = "credentials are not stored, so give the worker's client an `Auth`";

/// A request in the form of its columns.
pub(crate) struct StoredRequest {
    pub(crate) method: Method,
    pub(crate) url: Url,
    /// One `name: value\r\n` for each header except the idempotency key.
    pub(crate) headers: Bytes,
    pub(crate) key: Option<String>,
    pub(crate) body: Option<Bytes>,
    pub(crate) timeout: Option<Duration>,
}

impl StoredRequest {
    pub(crate) fn new(request: Request, body_limit: usize) -> Result<Self, Error> {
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
}

pub(crate) fn refuse_credentials(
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
    let mut found = headers.chain(parameters.map(|(name, _)| (name, "query parameter")));
    match found.find(|(name, _)| !allowed.iter().any(|allowed| allowed.eq_ignore_ascii_case(name)))
    {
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

pub(crate) fn decode_headers(bytes: &[u8]) -> Option<HeaderMap> {
    let mut headers = HeaderMap::new();
    for line in bytes.split_inclusive(|&byte| byte == b'\n') {
        let (name, rest) = line.split_at(line.iter().position(|&byte| byte == b':')?);
        let value = rest.strip_prefix(b": ")?.strip_suffix(b"\r\n")?;
        let name = HeaderName::from_bytes(name).ok()?;
        headers.try_append(name, value.try_into().ok()?).ok()?;
    }
    Some(headers)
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
