//! The one parser for the waits and resets that servers send, in any header.
//!
//! | Form | Examples |
//! | --- | --- |
//! | Seconds | `30`, `64.57` |
//! | An epoch time, in seconds or milliseconds | `1772532002`, `1772532002000` |
//! | A duration | `6m0s`, `20ms` |
//! | An HTTP date, in any of its three forms | `Tue, 03 Mar 2026 10:00:02 GMT` |
//! | An RFC 3339 time, with or without seconds | `2026-03-03T11:00:02+01:00` |

use std::time::{Duration, SystemTime};

use http::HeaderMap;
use http::header::DATE;

use crate::util::time::{parse_duration, seconds};

const MONTHS: [&str; 12] =
    ["JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC"];

/// A longer `Date` is ignored, since it is parsed again for each time that the response names.
const MAX_DATE_BYTES: usize = 100;

/// Turns what one response says into waits. Its times are measured from its own `Date`, since the
/// server's clock may differ from ours.
#[derive(Clone, Copy)]
pub(crate) struct Waits<'a> {
    pub(crate) headers: &'a HeaderMap,
    /// Our own time, which counts if `Date` is missing.
    pub(crate) now: SystemTime,
}

impl Waits<'_> {
    pub(crate) fn parse(self, text: &str) -> Option<Duration> {
        match number(text) {
            Some(number) => Some(self.of_number(number)),
            None => parse_duration(text).or_else(|| Some(self.until(date(text)?))),
        }
    }

    /// Nobody asks for a wait of over 32 years, so such a number is an epoch time: in seconds, or
    /// from 1e12 in milliseconds. From 1e14 it is too large even for that, and is a wait again.
    pub(crate) fn of_number(self, number: f64) -> Duration {
        match number {
            ..=1e9 | 1e14.. => seconds(number),
            1e12.. => self.until(seconds(number / 1000.0)),
            _ => self.until(seconds(number)),
        }
    }

    fn until(self, since_epoch: Duration) -> Duration {
        let theirs = self.headers.get(DATE).filter(|value| value.len() <= MAX_DATE_BYTES);
        let theirs = theirs.and_then(|value| date(value.to_str().ok()?));
        let ours = self.now.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        since_epoch.saturating_sub(theirs.unwrap_or(ours))
    }
}

/// Digits with an optional fraction. `f64` alone would also take `-5`, `1e9` and `NaN`.
pub(crate) fn number(text: &str) -> Option<f64> {
    let text = text.trim();
    text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.').then(|| text.parse().ok())?
}

/// A date, as the time since the epoch. Without a zone it is in UTC.
fn date(text: &str) -> Option<Duration> {
    let text = text.trim().to_ascii_uppercase();
    let text = ["GMT", "UTC", "UT", "Z"].iter().fold(&*text, |text, z| text.trim_end_matches(z));
    // Before the time of day, a hyphen is a part of the date.
    let zone = text.rfind(['+', '-']).filter(|&at| text[..at].contains(':'));
    let (local, zone) = text.split_at(zone.unwrap_or(text.len()));

    let words = Vec::from_iter(local.split([' ', ',', '-']).filter(|word| !word.is_empty()));
    let (year, month, day, time) = match words[..] {
        [year, month, rest] => rest.split_once('T').map(|(day, time)| (year, month, day, time))?,
        [year, month, day, time] if year.len() == 4 => (year, month, day, time),
        [_weekday, month, day, time, year] if time.contains(':') => (year, month, day, time),
        [.., day, month, year, time] => (year, month, day, time),
        _ => return None,
    };
    // Two digits mean a year from 1970 to 2069.
    let year = year.parse().map(|y: u16| if y < 100 { 1970 + (y + 30) % 100 } else { y }).ok()?;
    let month = MONTHS.iter().position(|m| *m == month).map(|i| i + 1).or(month.parse().ok())?;
    let (hour, rest) = time.split_once(':')?;
    let no_seconds = if rest.contains(':') { "" } else { ":00" };
    let utc = format!("{year}-{month:02}-{day:0>2}T{hour:0>2}:{rest}{no_seconds}Z");
    let utc = humantime::parse_rfc3339(&utc).ok()?.duration_since(SystemTime::UNIX_EPOCH).ok()?;

    let Some((sign, offset)) = zone.trim().split_at_checked(1) else { return Some(utc) };
    let hhmm: u16 = format!("{:0<4}", offset.replace(':', "")).parse().ok()?;
    let offset = Duration::from_secs(u64::from(hhmm / 100 * 60 + hhmm % 100) * 60);
    if sign == "+" { utc.checked_sub(offset) } else { Some(utc + offset) }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// At `Tue, 03 Mar 2026 09:59:32 GMT`.
    fn wait(text: &str) -> Option<Duration> {
        let now = SystemTime::UNIX_EPOCH + Duration::from_secs(1_772_531_972);
        Waits { headers: &HeaderMap::new(), now }.parse(text)
    }

    #[test]
    fn every_spelling_of_one_wait_means_the_same() {
        for text in [
            "30",
            " 030.0 ",
            "0m30s",
            "30000ms",
            "1772532002",
            "1772532002000",
            "Tue, 03 Mar 2026 10:00:02 GMT",
            "tue,3 MAR 2026 10:00:02 utc",
            "Tue, 03 Mar 2026 9:00:02 -0100",
            "Tuesday, 03-Mar-26 10:00:02 GMT",
            "Tue Mar  3 10:00:02 2026",
            "2026-03-03T10:00:02Z",
            "2026-03-03t10:00:02.000z",
            "2026-03-03T11:00:02+01:00",
            "2026-03-03T15:30:02.000+0530",
            "2026-03-02T23:00:02-11",
            "2026-03-03T10:00:02",
            "2026-03-03 11:00:02 +0100",
            "2026-03-03 10:00:02 +0000 UTC",
        ] {
            assert_eq!(wait(text), Some(Duration::from_secs(30)), "{text}");
        }
        assert_eq!(wait("2026-03-03T11:00+01:00"), Some(Duration::from_secs(28)));
    }

    #[test]
    fn a_time_that_has_passed_is_no_wait() {
        for text in ["1772531971", "Sunday, 06-Nov-94 08:49:37 GMT"] {
            assert_eq!(wait(text), Some(Duration::ZERO), "{text}");
        }
    }

    #[test]
    fn a_number_too_large_to_hold_is_too_long() {
        for text in ["18446744073709551616", &"9".repeat(400)] {
            assert_eq!(wait(text), Some(Duration::MAX));
        }
    }

    #[test]
    fn an_unreadable_value_is_absent() {
        for text in [
            "",
            ".",
            "-5",
            "1e3",
            "NaN",
            "inf",
            "1.2.3",
            "é",
            "Tue, 03 Mar 2026 10:00:02 PST",
            "03 Mar 2026 10:00:02 PST",
            "2026-02-30T10:00:02Z",
            "2026-03-03T10:00:02+é",
            "2026-03-03T10:00:02+99:99:99",
            "2026-03-éT1:é",
            "1970-01-01T00:00:00+01:00",
        ] {
            assert_eq!(wait(text), None, "{text}");
        }
    }
}
