//! Reading `Retry-After` (RFC 9110, section 10.2.3) and vendors' headers like it.
//!
//! Retrying too early harms the server, so an ambiguous header means the longer wait: a number that
//! overflows becomes the longest duration, and of several values the longest is used.

use std::time::{Duration, SystemTime};

use http::HeaderMap;
use http::header::RETRY_AFTER;

use super::Quota;
use super::wait::{Waits, number};
use crate::util::time::seconds;

const IN_MILLISECONDS: [&str; 3] = ["retry-after-ms", "x-ms-retry-after-ms", "x-amz-retry-after"];

/// A wait up to this long is obeyed even if it looks like a quota's reset. The match may be chance,
/// and a short wait costs little.
const LONG_WAIT: Duration = Duration::from_secs(60);

/// The wait that a failed response calls for.
///
/// If a throttled response names no wait, this is the time until its empty quota refills. Some
/// limiters put their reset in `Retry-After` on every answer. So if the response is not throttled,
/// a long wait that only repeats the reset is ignored.
pub(crate) fn of_failure(
    headers: &HeaderMap,
    is_throttled: bool,
    now: SystemTime,
) -> Option<Duration> {
    match parse(headers, now) {
        None if is_throttled => Quota::parse(headers, true, now)?.exhausted_for(),
        Some(wait) if !is_throttled && wait > LONG_WAIT && is_only_a_reset(wait, headers, now) => {
            None
        }
        asked => asked,
    }
}

/// Whether a response asks for a wait of its own, and does not only repeat the reset of a quota
/// that has room left.
pub(crate) fn is_deliberate(headers: &HeaderMap, now: SystemTime) -> bool {
    parse(headers, now).is_some_and(|wait| !is_only_a_reset(wait, headers, now))
}

fn is_only_a_reset(wait: Duration, headers: &HeaderMap, now: SystemTime) -> bool {
    Quota::parse(headers, false, now).is_some_and(|quota| quota.has_room_until(wait))
}

/// The wait that a response asks for, if it can be read. `now` is used if `Date` is missing.
fn parse(headers: &HeaderMap, now: SystemTime) -> Option<Duration> {
    let longest = |name: &str, read: &dyn Fn(&str) -> Option<Duration>| {
        // The comma after a date's weekday splits it too, but the rest is a date by itself.
        let lists = headers.get_all(name).iter();
        let values = lists.flat_map(|list| list.as_bytes().split(|&byte| byte == b','));
        values.filter_map(|value| read(str::from_utf8(value).ok()?)).max()
    };
    let in_millis =
        IN_MILLISECONDS.map(|name| longest(name, &|ms| Some(seconds(number(ms)? / 1e3))));
    let standard = longest(RETRY_AFTER.as_str(), &|text| Waits { headers, now }.parse(text));
    in_millis.into_iter().fold(standard, Option::max)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::util::testing::headers;

    /// 30 s before `Sun, 06 Nov 1994 08:49:37 GMT`.
    const NOW: Duration = Duration::from_secs(784_111_747);

    fn wait(pairs: &[(&'static str, &str)]) -> Option<Duration> {
        parse(&headers(pairs), SystemTime::UNIX_EPOCH + NOW)
    }

    #[test]
    fn the_longest_readable_value_of_a_list_counts() {
        for text in [
            "5, 30, 10",
            "soon, 30",
            "bientôt, 30",
            "Sun, 06 Nov 1994 08:49:37 GMT",
            "sun,6 NOV 1994 8:49:37 +0000",
            "SUNDAY, 6-nov-94 08:49:37 UTC",
            "sun nov 06 08:49:37 1994",
            "Sun, 06 Nov 1994 08:49:17 GMT, Sun, 06 Nov 1994 08:49:37 GMT, 7",
        ] {
            assert_eq!(wait(&[("retry-after", text)]), Some(Duration::from_secs(30)), "{text}");
        }
    }

    #[test]
    fn the_longest_of_all_headers_counts() {
        let pairs = [("retry-after", "1"), ("retry-after-ms", "1500"), ("retry-after", "1.25")];
        assert_eq!(wait(&pairs), Some(Duration::from_millis(1500)));
    }

    #[test]
    fn a_quotas_reset_is_a_wait_only_for_a_throttled_call() {
        for (retry_after, quota, is_throttled, expected) in [
            ("", "a;r=0;t=40", true, Some(40)),
            ("", "a;r=0;t=40", false, None),
            ("600", "a;r=5;t=602", false, None),
            ("600", "a;r=5;t=603", false, Some(600)),
            ("600", "a;r=5;t=600", true, Some(600)),
            ("600", "a;r=0;t=600", false, Some(600)),
            ("600", "", false, Some(600)),
            ("60", "a;r=5;t=60", false, Some(60)),
        ] {
            let headers = headers(&[("retry-after", retry_after), ("ratelimit", quota)]);
            let wait = of_failure(&headers, is_throttled, SystemTime::now());
            assert_eq!(wait, expected.map(Duration::from_secs), "{retry_after} {quota}");
        }
    }

    #[test]
    fn a_date_is_measured_on_the_servers_clock() {
        let asked = ("retry-after", "Sun, 06 Nov 1994 08:49:37 GMT");
        assert_eq!(
            wait(&[asked, ("date", "Sun, 06 Nov 1994 08:49:35 GMT")]),
            Some(Duration::from_secs(2))
        );
        assert_eq!(wait(&[asked, ("date", "Sun, 06 Nov 1994 09:00:00 GMT")]), Some(Duration::ZERO));
    }
}
