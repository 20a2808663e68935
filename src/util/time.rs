//! Time arithmetic that saturates, since both users and servers supply durations.

use std::time::{Duration, SystemTime};

use tokio::time::{Instant, sleep_until};

/// Longer than any real wait, but small enough for every platform's `Instant`.
pub(crate) const FOREVER: Duration = Duration::from_secs(30 * 365 * 24 * 60 * 60);

/// The instant `wait` after `start`.
pub(crate) fn after(start: Instant, wait: Duration) -> Instant {
    start + wait.min(FOREVER)
}

/// Sleeps, unless `wait` is zero. A timer of no length would last until the runtime's next tick.
pub(crate) async fn pause(wait: Duration) {
    if !wait.is_zero() {
        sleep_until(after(Instant::now(), wait)).await;
    }
}

#[cfg(any(test, feature = "testing"))]
thread_local! {
    /// The time of day on this thread, if a test has stopped it.
    pub(crate) static STOPPED_WALL_CLOCK: std::cell::Cell<Option<SystemTime>> =
        const { std::cell::Cell::new(None) };
}

/// The time of day.
pub(crate) fn wall_clock() -> SystemTime {
    #[cfg(any(test, feature = "testing"))]
    if let Some(time) = STOPPED_WALL_CLOCK.get() {
        return time;
    }
    SystemTime::now()
}

/// A count of seconds, which must not be negative, as a duration.
pub(crate) fn seconds(count: f64) -> Duration {
    Duration::try_from_secs_f64(count).unwrap_or(Duration::MAX)
}

/// `duration` times `factor`, which must not be negative.
pub(crate) fn scale(duration: Duration, factor: f64) -> Duration {
    seconds(duration.as_secs_f64() * factor)
}

/// Reads a duration with its unit, such as `1.5s` or `2h 30m`. The text can have 100 bytes, and
/// each number 10 digits.
pub(crate) fn parse_duration(text: &str) -> Option<Duration> {
    // `humantime` panics if the parts add up to exactly 2^64 seconds. These bounds rule that out.
    let digits = |number: &str| number.bytes().filter(u8::is_ascii_digit).count();
    let mut numbers = text.split(|c: char| c.is_alphabetic() || c == '.');
    if text.len() > 100 || numbers.any(|number| digits(number) > 10) {
        return None;
    }
    // To `humantime`, `2M` would be two months.
    humantime::parse_duration(&text.to_lowercase()).ok()
}

pub(crate) fn millis(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_duration_is_read_as_people_type_it() {
        for text in ["90s", "1m 30s", "1.5 min", "1M30S", "90000ms", "1m29.999999999s 1ns"] {
            assert_eq!(parse_duration(text), Some(Duration::from_secs(90)), "{text}");
        }
    }

    #[test]
    fn a_sum_of_two_to_the_64_seconds_is_refused_without_a_panic() {
        let in_many_parts = "9999999999y ".repeat(58) + "4542046148y 7months 15d 17h 5m 3s 1000ms";
        for text in ["18446744073709551615s1000ms", "1844674407 3709551615s 1000ms", &in_many_parts]
        {
            assert_eq!(parse_duration(text), None, "{text}");
        }
    }

    #[test]
    fn the_longest_number_has_ten_digits() {
        assert_eq!(parse_duration("9999999999ns"), Some(Duration::from_nanos(9_999_999_999)));
        assert_eq!(parse_duration("10000000000ns"), None);
    }
}
