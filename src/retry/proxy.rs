//! Signs that a 503 or a 408 came after the request's handler had run.
//!
//! Both statuses are meant as refusals. But Envoy answers 503 when its connection to the server
//! breaks, Heroku's router when the server is slow, and tower-http's timeout layer answers 408.

use std::time::Duration;

use http::header::{CONTENT_TYPE, SERVER};
use http::{HeaderMap, StatusCode};

use super::classify::standard;
use crate::transport::ReadAhead;

/// A refusal is quick. An answer that takes this long is more likely a timeout.
pub(super) const SLOW_ANSWER: Duration = Duration::from_secs(2);

const MAX_EXPLANATION: usize = 1024;

/// Envoy's reasons for a reset that it gives only if the server did not get the request.
const NOT_FORWARDED: [&str; 4] =
    ["connection failure", "connection timeout", "overflow", "refused stream reset"];

/// Whether `status` may mean a refusal as well as a failure after the handler ran.
#[inline]
pub(crate) fn is_ambiguous(status: StatusCode) -> bool {
    matches!(standard(status), StatusCode::SERVICE_UNAVAILABLE | StatusCode::REQUEST_TIMEOUT)
}

/// How much to read of an ambiguous answer, if its body may hold Envoy's explanation.
pub(crate) fn to_explain(headers: &HeaderMap, length: Option<u64>) -> Option<ReadAhead> {
    // A CDN in front of Envoy replaces the `Server` header.
    let is_short_text = length.is_some_and(|length| length <= MAX_EXPLANATION as u64)
        && headers.get(CONTENT_TYPE).is_some_and(|it| it.as_bytes().starts_with(b"text/plain"));
    let extent = ReadAhead { bytes: MAX_EXPLANATION, time: Some(Duration::from_millis(500)) };
    (is_envoy(headers) || is_short_text).then_some(extent)
}

/// Istio's proxies call themselves `istio-envoy`.
pub(super) fn is_envoy(headers: &HeaderMap) -> bool {
    headers.get(SERVER).is_some_and(|name| name.as_bytes().ends_with(b"envoy"))
}

/// Whether `body` is Envoy's report that it lost a request which the server may have got.
pub(crate) fn reports_lost_request(body: &[u8]) -> bool {
    let text = String::from_utf8_lossy(&body[..body.len().min(MAX_EXPLANATION)]);
    let Some((before, reasons)) = text.split_once("reset reason: ") else {
        return false;
    };
    let reason = reasons.split(',').next().unwrap_or_default();
    // After retries of its own, Envoy gives the reason only for the last one.
    before.contains("retried") || !NOT_FORWARDED.iter().any(|unsent| reason.contains(unsent))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::util::testing::headers;

    #[test]
    fn only_a_reset_after_forwarding_is_a_lost_request() {
        for (ending, is_lost) in [
            ("reset reason: connection termination", true),
            ("reset reason: remote reset", true),
            ("reset reason: protocol error", true),
            ("reset reason: local reset, transport failure reason: connection timeout", true),
            ("retried and the latest reset reason: connection timeout", true),
            ("reset reason: remote connection failure, transport failure reason: refused", false),
            ("reset reason: connection timeout", false),
            ("reset reason: overflow", false),
            ("reset reason: remote refused stream reset", false),
        ] {
            let body =
                format!("upstream connect error or disconnect/reset before headers. {ending}");
            assert_eq!(reports_lost_request(body.as_bytes()), is_lost, "{ending}");
        }
        assert!(!reports_lost_request(b"no healthy upstream"));
    }

    #[test]
    fn only_a_body_that_may_be_envoys_is_read() {
        for (server, content_type, length, is_read) in [
            ("istio-envoy", "", None, true),
            ("cloudflare", "text/plain; charset=utf-8", Some(1024), true),
            ("cloudflare", "text/plain", Some(1025), false),
            ("cloudflare", "text/plain", None, false),
            ("nginx", "text/html", Some(100), false),
        ] {
            let headers = headers(&[("server", server), ("content-type", content_type)]);
            assert_eq!(to_explain(&headers, length).is_some(), is_read, "{headers:?} {length:?}");
        }
    }

    #[test]
    fn a_503_a_408_and_what_counts_as_them_are_ambiguous() {
        let ambiguous = (100..600).filter(|&it| is_ambiguous(StatusCode::from_u16(it).unwrap()));
        assert_eq!(Vec::from_iter(ambiguous), [408, 503, 529]);
    }
}
