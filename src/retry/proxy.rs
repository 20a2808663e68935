//! Whether a 503 or a 408 shows that it is a refusal.
//!
//! Both statuses are meant as refusals. But Envoy answers 503 when its connection to the server
//! breaks, Heroku's router when the server is slow, and tower-http's timeout layer answers 408. So
//! the status alone proves nothing, however quickly it comes.

use std::time::{Duration, SystemTime};

use http::header::{CONTENT_TYPE, SERVER};
use http::{HeaderMap, StatusCode};

use super::classify::standard;
use super::retry_after;
use crate::transport::ReadAhead;

/// How much of a body is read to find a proxy's explanation, and for how long.
pub(crate) const MAX_EXPLANATION: usize = 1024;
const TIME_FOR_EXPLANATION: Duration = Duration::from_millis(500);

const RESET_REASON: &str = "reset reason: ";

/// Envoy's reasons for a reset that it gives only if the server did not get the request.
const NOT_FORWARDED: [&str; 3] = ["connection failure", "connection timeout", "overflow"];

/// nginx sends this page when one of its own limits refuses a request. When its upstream fails, it
/// answers 502 or 504.
const NGINX_PAGE: &str =
    "<center><h1>503 Service Temporarily Unavailable</h1></center>\r\n<hr><center>nginx";

/// Whether `status` may mean a refusal as well as a failure after the handler ran.
pub(crate) fn is_ambiguous(status: StatusCode) -> bool {
    matches!(standard(status), StatusCode::SERVICE_UNAVAILABLE | StatusCode::REQUEST_TIMEOUT)
}

/// How much to read of an ambiguous answer, if its body may be Envoy's or nginx's explanation.
pub(crate) fn to_explain(headers: &HeaderMap, length: Option<u64>) -> Option<ReadAhead> {
    // A CDN in front of the proxy replaces the `Server` header, so any short text is read.
    let is_short_text = length.is_some_and(|length| length <= MAX_EXPLANATION as u64)
        && headers.get(CONTENT_TYPE).is_some_and(|value| value.as_bytes().starts_with(b"text/"));
    let extent = ReadAhead { bytes: MAX_EXPLANATION, time: Some(TIME_FOR_EXPLANATION) };
    (is_envoy(headers) || is_short_text).then_some(extent)
}

/// Whether an answer shows that it is a refusal. `body` is its start, or `None` if reading failed.
pub(crate) fn shows_refusal(headers: &HeaderMap, body: Option<&[u8]>) -> bool {
    let text = text_of(body.unwrap_or_default());
    headers.contains_key("x-envoy-overloaded")
        || retry_after::is_deliberate(headers, SystemTime::now())
        || text == "no healthy upstream"
        || envoy_forwarded(&text) == Some(false)
        || text.contains(NGINX_PAGE)
}

/// Whether Envoy reports that it lost a request that the server may have got. It is also true for
/// an answer from Envoy whose body could not be read. This outweighs any sign of a refusal.
pub(crate) fn may_be_lost_by_envoy(headers: &HeaderMap, body: Option<&[u8]>) -> bool {
    body.map_or(is_envoy(headers), |body| envoy_forwarded(&text_of(body)) == Some(true))
}

/// Istio's proxies call themselves `istio-envoy`.
fn is_envoy(headers: &HeaderMap) -> bool {
    headers.get(SERVER).is_some_and(|name| name.as_bytes().ends_with(b"envoy"))
}

fn text_of(body: &[u8]) -> std::borrow::Cow<'_, str> {
    String::from_utf8_lossy(&body[..body.len().min(MAX_EXPLANATION)])
}

/// If `text` is Envoy's report of a reset, whether the server may have got the request.
fn envoy_forwarded(text: &str) -> Option<bool> {
    let (before, reasons) = text.split_once(RESET_REASON)?;
    let reason = reasons.split(',').next().unwrap_or_default();
    // After retries of its own, Envoy gives the reason only for the last one.
    Some(before.contains("retried") || !NOT_FORWARDED.iter().any(|unsent| reason.contains(unsent)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::util::testing::headers;

    #[test]
    fn envoys_report_is_a_refusal_only_if_it_did_not_forward() {
        for (ending, is_lost) in [
            ("reset reason: connection termination", true),
            ("reset reason: remote reset", true),
            ("reset reason: protocol error", true),
            ("reset reason: local reset, transport failure reason: connection timeout", true),
            ("retried and the latest reset reason: connection timeout", true),
            ("reset reason: remote refused stream reset", true),
            ("reset reason: remote connection failure, transport failure reason: refused", false),
            ("reset reason: connection timeout", false),
            ("reset reason: overflow", false),
        ] {
            let text =
                format!("upstream connect error or disconnect/reset before headers. {ending}");
            let (headers, body) = (HeaderMap::new(), Some(text.as_bytes()));
            assert_eq!(may_be_lost_by_envoy(&headers, body), is_lost, "{ending}");
            assert_eq!(shows_refusal(&headers, body), !is_lost, "{ending}");
        }
    }

    #[test]
    fn a_refusal_must_show_in_a_header_or_in_a_known_page() {
        let heading = "<center><h1>503 Service Temporarily Unavailable</h1></center>\r\n";
        let with_room = [("x-ratelimit-remaining", "7"), ("x-ratelimit-reset", "3")];
        for (pairs, body, expected) in [
            (&[][..], "", false),
            (&[("retry-after", "0")], "", true),
            (&[("retry-after", "soon")], "", false),
            (&[("retry-after", "3"), with_room[0], with_room[1]], "", false),
            (&[("retry-after", "30"), with_room[0], with_room[1]], "", true),
            (&[("retry-after", "3"), ("x-ratelimit-remaining", "0"), with_room[1]], "", true),
            (&[("x-envoy-overloaded", "true")], "", true),
            (&[], "no healthy upstream", true),
            (&[], &format!("{heading}<hr><center>nginx/1.22.1</center>"), true),
            // AWS's load balancer has the same heading.
            (&[], &format!("{heading}</body>"), false),
        ] {
            let shows = shows_refusal(&headers(pairs), Some(body.as_bytes()));
            assert_eq!(shows, expected, "{pairs:?} {body}");
        }
    }

    #[test]
    fn only_a_body_that_may_be_a_proxys_is_read() {
        for (server, content_type, length, is_read) in [
            ("istio-envoy", "", None, true),
            ("cloudflare", "text/plain; charset=utf-8", Some(1024), true),
            ("cloudflare", "text/plain", Some(1025), false),
            ("cloudflare", "text/plain", None, false),
            ("nginx", "text/html", Some(190), true),
            ("nginx", "application/json", Some(190), false),
        ] {
            let headers = headers(&[("server", server), ("content-type", content_type)]);
            assert_eq!(to_explain(&headers, length).is_some(), is_read, "{headers:?} {length:?}");
        }
    }

    #[test]
    fn a_503_a_408_and_what_counts_as_them_are_ambiguous() {
        let ambiguous =
            (100..600).filter(|&code| is_ambiguous(StatusCode::from_u16(code).unwrap()));
        assert_eq!(Vec::from_iter(ambiguous), [408, 503, 529]);
    }
}
