//! Time arithmetic that saturates, since both users and servers supply durations.

use std::time::{Duration, SystemTime};

use tokio::time::{Instant, sleep_until};

/// Longer than any real wait, but small enough for every platform's `Instant`.
const FOREVER: Duration = Duration::from_secs(30 * 365 * 24 * 60 * 60);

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

/// The time of day. In unit tests it stands still, until a test sets it.
#[inline]
pub(crate) fn wall_clock() -> SystemTime {
    #[cfg(test)]
    return super::testing::WALL_CLOCK.get();
    #[cfg(not(test))]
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

/// Reads a duration with its unit, such as `1.5s` or `2h 30m`.
pub(crate) fn parse_duration(text: &str) -> Option<Duration> {
    // To `humantime`, `2M` would be two months.
    humantime::parse_duration(&text.to_lowercase()).ok()
}

pub(crate) fn millis(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}
