//! The forms that have a "remaining" and a "reset": as two headers, or as two fields of one.

use std::time::SystemTime;

use http::HeaderMap;
use smallvec::SmallVec;

use super::{BucketName, Quota, QuotaWindow};
use crate::retry::retry_after::{any_date, number, server_time};
use crate::util::time::parse_duration;

/// A reset above this is an epoch time in seconds, and above 1,000 times this, in milliseconds.
const EPOCH_TIMES: f64 = 1e9;

/// Words in a header's name that give its window's length.
const LENGTHS: [(&str, f64); 4] =
    [("-second", 1.0), ("-minute", 60.0), ("-hour", 3600.0), ("-day", 86_400.0)];

pub(crate) fn read(quota: &mut Quota, headers: &HeaderMap, now: SystemTime) {
    // If a window has no reset header, its length is used, since the reset cannot be later.
    let mut by_length = SmallVec::<[QuotaWindow; 2]>::new();
    for (name, value) in headers {
        let name = name.as_str();
        let is_about_quota = name.contains("ratelimit") || name.contains("rate-limit");
        let Some(value) = is_about_quota.then(|| value.to_str().ok()).flatten() else { continue };

        if let Some((before, after)) = name.split_once("remaining") {
            let partner = |word| headers.get([before, word, after].concat())?.to_str().ok();
            // Tyk says "no quota" with a limit of -1, and nothing remaining.
            let has_limit = || partner("limit").is_none_or(|limit| !limit.starts_with('-'));
            let Some(remaining) = count(value).filter(|&left| left > 0.0 || has_limit()) else {
                continue;
            };
            let length =
                LENGTHS.iter().find(|(word, _)| name.contains(word)).map(|&(_, length)| length);
            let counts_requests = !name.contains("token");
            let window = |reset, length| QuotaWindow { remaining, reset, length, counts_requests };
            let reset = partner("reset-after").or_else(|| partner("reset"));
            if let Some(reset) = reset.and_then(|text| time_until(text, headers, now)) {
                quota.windows.push(window(reset, length));
            } else if let Some(length) =
                length.or_else(|| Some(count(partner("interval-milliseconds")?)? / 1000.0))
            {
                by_length.push(window(length, Some(length)));
            }
        } else if name.ends_with("-resource") || name.ends_with("-bucket") {
            quota.bucket = Some(BucketName::of_resource(value));
        } else if name.ends_with("-scope") {
            quota.is_scoped = !value.eq_ignore_ascii_case("global");
        } else if let Some(window) = from_fields(value, headers, now) {
            quota.windows.push(window);
            // Zendesk has a header for each endpoint that has a limit of its own.
            if !name.ends_with("ratelimit") {
                quota.bucket = Some(BucketName::of_resource(name));
            }
        }
    }
    if quota.windows.is_empty() {
        quota.windows = by_length;
    }
}

fn from_fields(text: &str, headers: &HeaderMap, now: SystemTime) -> Option<QuotaWindow> {
    let field = |names: &[&str]| {
        let mut fields = text.split([',', ';']).filter_map(|field| field.split_once('='));
        fields.find(|(name, _)| names.contains(&name.trim())).map(|(_, value)| value)
    };
    let remaining = count(field(&["remaining"])?)?;
    let reset = time_until(field(&["reset", "resets"])?, headers, now)?;
    Some(QuotaWindow { remaining, reset, length: None, counts_requests: true })
}

/// The seconds until a reset.
fn time_until(text: &str, headers: &HeaderMap, now: SystemTime) -> Option<f64> {
    let since_epoch =
        |time: SystemTime| Some(time.duration_since(SystemTime::UNIX_EPOCH).ok()?.as_secs_f64());
    let epoch_time = match count(text) {
        Some(delay) if delay < EPOCH_TIMES => return Some(delay),
        Some(millis) if millis >= EPOCH_TIMES * 1000.0 => millis / 1000.0,
        Some(seconds) => seconds,
        None => match parse_duration(text) {
            Some(delay) => return Some(delay.as_secs_f64()),
            None => since_epoch(any_date(text)?)?,
        },
    };
    Some((epoch_time - since_epoch(server_time(headers, now))?).max(0.0))
}

fn count(text: &str) -> Option<f64> {
    number(text).filter(|number| number.is_finite())
}
