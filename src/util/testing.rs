//! Shorthands for unit tests.

use std::time::SystemTime;

/// Sets the time of day on this thread, where it then stands still.
pub(crate) fn set_wall_clock(time: SystemTime) {
    super::time::STOPPED_WALL_CLOCK.set(Some(time));
}

pub(crate) fn headers(pairs: &[(&'static str, &str)]) -> http::HeaderMap {
    let name = http::HeaderName::from_static;
    pairs.iter().map(|(key, value)| (name(key), value.as_bytes().try_into().unwrap())).collect()
}
