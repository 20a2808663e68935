//! Reading the quota that a server advertises.
//!
//! Vendors differ in the names of their headers, but use only three shapes:
//!
//! | Shape | Examples |
//! | --- | --- |
//! | The IETF draft's items | `RateLimit: "api";r=5;t=30` or `"api";a=5;w=30`, and `RateLimit-Policy: "api";q=100;w=60` |
//! | Fields in one header | `RateLimit: limit=100, remaining=5, reset=30` or `total=100; remaining=5; resets=30` |
//! | A pair of headers | `X-RateLimit-Remaining` and `X-RateLimit-Reset`, with any prefix or suffix |
//!
//! A reset may have any form that [`wait`](super::wait) reads. Malformed values are ignored, as the
//! draft asks.
//!
//! Most quotas are fixed windows, which give no room before the reset. At OpenAI and Anthropic the
//! units come back one by one, and the reset is when all are back.

mod items;
mod pairs;

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::time::{Duration, SystemTime};

use http::HeaderMap;
use http::header::AGE;
use smallvec::SmallVec;

use super::wait::Waits;
use crate::util::time::seconds;

/// A request needs an unknown number of a model's tokens. So it waits until this share is back.
const SHARE_OF_TOKENS: f64 = 0.1;

/// Servers round, so a wait within this many seconds of a reset may be that reset.
const ROUNDING: f64 = 2.0;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Quota {
    pub(crate) windows: SmallVec<[QuotaWindow; 2]>,
    /// Holds only the policies that count requests.
    pub(crate) policies: SmallVec<[QuotaPolicy; 2]>,
    pub(crate) bucket: Option<BucketName>,
    /// The server says that a 429 is about this bucket alone.
    is_scoped: bool,
}

/// All times here are in seconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct QuotaWindow {
    pub(crate) remaining: f64,
    /// The time until the quota is full again. Servers round it up.
    pub(crate) reset: f64,
    pub(crate) length: Option<f64>,
    /// False if the window counts tokens, bytes or points.
    pub(crate) counts_requests: bool,
    /// The size of the quota, if its units come back one by one.
    pub(crate) refills_to: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct QuotaPolicy {
    pub(crate) requests: f64,
    pub(crate) length: f64,
}

/// The hash of the name that a server gives a quota.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct BucketName {
    hash: u64,
    /// The name is that of a policy. The IETF draft requires a name, so having one does not show
    /// that the server has other quotas.
    pub(crate) may_cover_all: bool,
}

impl BucketName {
    pub(crate) fn of_resource(name: &str) -> Self {
        let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(name);
        Self { hash, may_cover_all: false }
    }

    /// The bucket of requests that count under all these policies, in any order.
    fn of_policies<'a>(names: impl Iterator<Item = &'a str>) -> Option<Self> {
        let hash = names.map(|name| Self::of_resource(name).hash).reduce(u64::wrapping_add)?;
        Some(Self { hash, may_cover_all: true })
    }
}

impl Quota {
    /// The quota that a response advertises, if any. `now` counts if `Date` is missing.
    pub(crate) fn parse(headers: &HeaderMap, is_throttled: bool, now: SystemTime) -> Option<Self> {
        // A cached response shows an outdated quota.
        if headers.get(AGE).is_some_and(|age| age != "0") {
            return None;
        }
        let (mut quota, waits) = (Self::default(), Waits { headers, now });
        items::read(&mut quota, waits, "ratelimit", "ratelimit-policy");
        if is_throttled {
            // Atlassian's name for a quota that it may not enforce yet.
            items::read(&mut quota, waits, "beta-ratelimit", "beta-ratelimit-policy");
        }
        pairs::read(&mut quota, waits);
        (!quota.windows.is_empty() || !quota.policies.is_empty()).then_some(quota)
    }

    /// A quick test. If it is false, [`Self::parse`] would find nothing.
    pub(crate) fn may_be_in(headers: &HeaderMap) -> bool {
        headers.keys().any(|name| pairs::is_about_quota(name.as_str()))
    }

    /// How long until there is quota again, if there is none now.
    pub(crate) fn exhausted_for(&self) -> Option<Duration> {
        self.windows
            .iter()
            .filter(|window| window.is_empty())
            .map(|window| seconds(window.step().unwrap_or(window.reset)))
            .max()
    }

    /// Whether a 429 with this quota is about this bucket, and not about the whole API.
    pub(crate) fn explains_throttling(&self) -> bool {
        self.is_scoped || self.exhausted_for().is_some()
    }

    pub(crate) fn request_windows(&self) -> impl Iterator<Item = &QuotaWindow> {
        self.windows.iter().filter(|window| window.counts_requests)
    }

    /// Whether the quota has room, and `wait` may be just the time to its reset.
    pub(crate) fn has_room_until(&self, wait: Duration) -> bool {
        let is_reset = |window: &QuotaWindow| (window.reset - wait.as_secs_f64()).abs() <= ROUNDING;
        self.exhausted_for().is_none() && self.windows.iter().any(is_reset)
    }
}

impl QuotaWindow {
    pub(crate) fn is_empty(&self) -> bool {
        self.remaining < 1.0
    }

    /// If the units come back one by one, the time in which they make room for one request.
    pub(crate) fn step(&self) -> Option<f64> {
        let missing = (self.refills_to? - self.remaining).max(1.0);
        Some(if self.counts_requests { self.reset / missing } else { self.reset * SHARE_OF_TOKENS })
    }
}

#[cfg(test)]
mod tests;
