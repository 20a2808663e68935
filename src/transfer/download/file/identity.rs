//! A hash that tells whether a saved part belongs to this download.
//!
//! A validator means something only for one resource: two files can have the same `ETag` or date.
//! The hash is stored on disk, so what goes into it must stay the same from release to release.

use reqwest::Request;
use url::Position;
use uuid::Uuid;

use crate::state::PartitionName;
use crate::transfer::download::validator::ValidatorChoice;

/// Headers that differ from run to run and select nothing. Any other header may select the content,
/// whether or not the server says so in `Vary`.
const INCIDENTAL: [&str; 16] = [
    "b3",
    "baggage",
    "date",
    "idempotency-key",
    "proxy-authorization",
    "request-id",
    "sentry-trace",
    "traceparent",
    "tracestate",
    "x-amzn-trace-id",
    "x-b3-parentspanid",
    "x-b3-spanid",
    "x-b3-traceid",
    "x-correlation-id",
    "x-ms-client-request-id",
    "x-request-id",
];

pub(crate) type DownloadId = uuid::fmt::Simple;

pub(crate) fn of(
    request: &Request,
    partition: Option<&PartitionName>,
    validator: &ValidatorChoice,
    checksum: Option<&str>,
) -> DownloadId {
    // Each field is hashed under the hash so far, so bytes cannot move from one to the next.
    let mut hash = Uuid::NAMESPACE_URL;
    let mut add = |field: &[u8]| hash = Uuid::new_v5(&hash, field);
    add(request.url()[..Position::AfterQuery].as_bytes());
    add(&[u8::from(partition.is_some())]);
    add(partition.map_or("", PartitionName::as_str).as_bytes());
    add(match validator {
        ValidatorChoice::Standard => b"",
        ValidatorChoice::Header(name) => name.as_ref(),
        ValidatorChoice::Immutable => b"(immutable)",
    });
    add(request.body().and_then(|body| body.as_bytes()).unwrap_or_default());

    let mut headers = Vec::from_iter(request.headers());
    headers.retain(|(name, _)| !INCIDENTAL.contains(&name.as_str()));
    // The sort is stable, so the values of one header keep their order.
    headers.sort_by_key(|(name, _)| name.as_str());
    for (name, value) in headers {
        add(name.as_ref());
        add(value.as_bytes());
    }
    // Bytes that only a checksum vouches for belong to the downloads with that checksum.
    if let Some(checksum) = checksum {
        add(checksum.as_bytes());
    }
    hash.simple()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::util::testing::headers;

    #[test]
    fn the_hash_stays_the_same_from_release_to_release() {
        let url = "https://example.com/a?b#fragment".parse().unwrap();
        let mut request = Request::new(http::Method::GET, url);
        *request.headers_mut() = headers(&[("x-b", "2"), ("traceparent", "3"), ("accept", "1")]);
        let partition = PartitionName::new("tenant");
        let identity = of(&request, Some(&partition), &ValidatorChoice::Standard, None);
        assert_eq!(identity.to_string(), "0947f21a5104519ab021ef5a90c12d8f");
    }
}
