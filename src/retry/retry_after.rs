//! Reading `Retry-After` (RFC 9110, section 10.2.3) and vendors' headers like it.
//!
//! Retrying too early harms the server, so an ambiguous header means the longer wait: a number that
//! overflows becomes the longest duration, and of several values the longest is used.

use std::time::{Duration, SystemTime};

use http::HeaderMap;
use http::header::{DATE, RETRY_AFTER};

use super::Quota;
use crate::util::time::seconds;

const IN_MILLISECONDS: [&str; 3] = ["retry-after-ms", "x-ms-retry-after-ms", "x-amz-retry-after"];

/// A shorter wait is obeyed even if it looks like a quota's reset. The match may be chance, and a
/// short wait costs little.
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
    // Lossy, so that a stray byte spoils one value of a list and not all of them.
    let texts =
        |name| headers.get_all(name).iter().map(|value| String::from_utf8_lossy(value.as_bytes()));
    let numbers = |name| texts(name).filter_map(|list| largest_number(&list));
    let until =
        |date: SystemTime| date.duration_since(server_time(headers, now)).unwrap_or_default();

    let in_seconds = numbers(RETRY_AFTER.as_str()).map(seconds);
    let in_millis =
        IN_MILLISECONDS.into_iter().flat_map(numbers).map(|millis| seconds(millis / 1000.0));
    let by_date = texts(RETRY_AFTER.as_str()).flat_map(|list| dates(&list)).map(until);
    in_seconds.chain(in_millis).chain(by_date).max()
}

/// The time by the server's clock, which is the one its dates are measured on.
pub(crate) fn server_time(headers: &HeaderMap, now: SystemTime) -> SystemTime {
    headers.get(DATE).and_then(|value| date(value.to_str().ok()?)).unwrap_or(now)
}

/// Digits with an optional fraction. `f64` alone would also take `-5`, `1e9` and `NaN`.
pub(crate) fn number(text: &str) -> Option<f64> {
    let text = text.trim();
    text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.').then(|| text.parse().ok())?
}

fn largest_number(list: &str) -> Option<f64> {
    list.split(',').filter_map(number).max_by(f64::total_cmp)
}

/// The dates in a comma-separated list. A date may itself contain a comma, after the weekday.
fn dates(list: &str) -> Vec<SystemTime> {
    let parts: Vec<_> = list.split(',').collect();
    let pairs = parts.windows(2).filter_map(|pair| date(&pair.join(", ")));
    parts.iter().filter_map(|part| any_date(part)).chain(pairs).collect()
}

/// An HTTP date, or one of RFC 3339 in UTC, with or without its seconds.
pub(crate) fn any_date(text: &str) -> Option<SystemTime> {
    let rfc3339 = |text: &str| humantime::parse_rfc3339(text).ok();
    let text = text.trim();
    date(text).or_else(|| rfc3339(text)).or_else(|| rfc3339(&text.replace('Z', ":00Z")))
}

/// Parses an HTTP date in any of its three forms, after normalising it for the strict `httpdate`.
fn date(text: &str) -> Option<SystemTime> {
    let words: Vec<_> = text.split_whitespace().take(7).map(title_case).collect();
    let is_gmt =
        |zone: &str| matches!(zone, "Gmt" | "Utc" | "Ut" | "Z" | "+0000" | "-0000" | "+00:00");
    let standard = match words.as_slice() {
        [weekday, day, month, year, time, zone] if is_gmt(zone) => {
            format!("{weekday} {day:0>2} {month} {year} {time:0>8} GMT")
        }
        [weekday, date, time, zone] if is_gmt(zone) => {
            format!("{weekday} {date:0>9} {time:0>8} GMT")
        }
        [weekday, month, day, time, year] => {
            format!("{weekday} {month} {day:>2} {time:0>8} {year}")
        }
        _ => return None,
    };
    httpdate::parse_http_date(&standard).ok()
}

/// `06-NOV-94` becomes `06-Nov-94`.
fn title_case(word: &str) -> String {
    let mut word = word.to_ascii_lowercase();
    if let Some(first) = word.find(|c: char| c.is_ascii_alphabetic()) {
        word[first..=first].make_ascii_uppercase();
    }
    word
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
    fn every_spelling_of_one_wait_means_the_same() {
        for text in [
            "30",
            " 030.0 ",
            "5, 30, 10",
            "soon, 30",
            "bientôt, 30",
            "Sun, 06 Nov 1994 08:49:37 GMT",
            "sun, 6 NOV 1994 8:49:37 utc",
            "Sun, 06 Nov 1994 08:49:37 +0000",
            "Sun,06 Nov 1994 08:49:37 GMT",
            "Sunday, 06-Nov-94 08:49:37 GMT",
            "SUNDAY, 6-nov-94 08:49:37 UTC",
            "Sun Nov  6 08:49:37 1994",
            "1994-11-06T08:49:37Z",
            "sun nov 6 08:49:37 1994",
            "Sun Nov 06 08:49:37 1994",
            "Sun, 06 Nov 1994 08:49:17 GMT, Sun, 06 Nov 1994 08:49:37 GMT, 7",
        ] {
            assert_eq!(wait(&[("retry-after", text)]), Some(Duration::from_secs(30)), "{text}");
        }
    }

    #[test]
    fn an_unreadable_value_is_absent() {
        for text in [
            "",
            ".",
            "1m0s",
            "-5",
            "1e3",
            "NaN",
            "inf",
            "1.2.3",
            "é",
            "Sun, 06 Nov 1994 08:49:37 PST",
            "Sunday, 06-Nov-94 08:49:37 PST",
        ] {
            assert_eq!(wait(&[("retry-after", text)]), None, "{text}");
        }
    }

    #[test]
    fn a_number_too_large_to_hold_is_too_long() {
        for text in ["18446744073709551616", &"9".repeat(400)] {
            assert_eq!(wait(&[("retry-after", text)]), Some(Duration::MAX));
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
