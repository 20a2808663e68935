//! The forms that have a "remaining" and a "reset": as two headers, or as two fields of one.

use smallvec::SmallVec;

use super::{BucketName, Quota, QuotaWindow};
use crate::retry::wait::{Waits, number};

/// Words in a header's name that give its window's length.
const LENGTHS: [(&str, f64); 4] =
    [("-second", 1.0), ("-minute", 60.0), ("-hour", 3600.0), ("-day", 86_400.0)];

/// The most header lines that are read. Each may parse a partner header, which can be long.
const MAX_LINES: usize = 100;

pub(crate) fn is_about_quota(name: &str) -> bool {
    name.contains("ratelimit") || name.contains("rate-limit")
}

pub(crate) fn read(quota: &mut Quota, waits @ Waits { headers, .. }: Waits<'_>) {
    // If a window has no reset header, its length is used, since the reset cannot be later.
    let mut by_length = SmallVec::<[QuotaWindow; 2]>::new();
    let lines = headers.iter().map(|(name, value)| (name.as_str(), value));
    for (name, value) in lines.filter(|(name, _)| is_about_quota(name)).take(MAX_LINES) {
        let Ok(value) = value.to_str() else { continue };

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
            let window = |reset, length, refills_to| QuotaWindow {
                remaining,
                reset,
                length,
                counts_requests,
                refills_to,
            };
            let text = partner("reset-after").or_else(|| partner("reset")).unwrap_or_default();
            if let Some(reset) = waits.parse(text) {
                let refills = length.is_none() && refills_evenly(name, text);
                let size = refills.then(|| count(partner("limit")?)).flatten();
                quota.windows.push(window(reset.as_secs_f64(), length, size));
            } else if let Some(length) =
                length.or_else(|| Some(count(partner("interval-milliseconds")?)? / 1000.0))
            {
                by_length.push(window(length, Some(length), None));
            }
        } else if name.ends_with("-resource") || name.ends_with("-bucket") {
            quota.bucket = Some(BucketName::of_resource(value));
        } else if name.ends_with("-scope") {
            quota.is_scoped = !value.eq_ignore_ascii_case("global");
        } else if let Some(window) = from_fields(value, waits) {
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

/// No header says how a quota refills, so this looks for the style of OpenAI and Anthropic: the
/// header's name has the unit, and the reset is a duration or a date. Gateways that copy those
/// names for a fixed window give a plain number.
fn refills_evenly(name: &str, reset: &str) -> bool {
    (name.contains("-requests") || name.contains("-tokens")) && number(reset).is_none()
}

fn from_fields(text: &str, waits: Waits<'_>) -> Option<QuotaWindow> {
    let field = |names: &[&str]| {
        let mut fields = text.split([',', ';']).filter_map(|field| field.split_once('='));
        fields.find(|(name, _)| names.contains(&name.trim())).map(|(_, value)| value)
    };
    let remaining = count(field(&["remaining"])?)?;
    let reset = waits.parse(field(&["reset", "resets"])?)?.as_secs_f64();
    Some(QuotaWindow { remaining, reset, length: None, counts_requests: true, refills_to: None })
}

fn count(text: &str) -> Option<f64> {
    number(text).filter(|number| number.is_finite())
}
