//! Reading the quota that a server advertises.
//!
//! | Form | Example |
//! | --- | --- |
//! | The IETF draft | `RateLimit: "api";r=5;t=30` and `RateLimit-Policy: "api";q=100;w=60` |
//! | Its 12th version | `RateLimit: "api";a=5;w=30` |
//! | Its 7th version | `RateLimit: limit=100, remaining=5, reset=30` and `RateLimit-Policy: 100;w=60` |
//! | Earlier ones | `RateLimit-Remaining: 5` and `RateLimit-Reset: 30` |
//! | GitHub and others | `X-RateLimit-Remaining: 5` and `X-RateLimit-Reset`, a delay or an epoch time |

use std::time::{Duration, SystemTime};

use http::HeaderMap;
use http::header::AGE;
use sfv::{BareItem, Dictionary, Item, List, ListEntry, Parser};

use crate::retry::retry_after::{number, server_time};
use crate::util::time::seconds;

/// A reset above this is an epoch time in seconds, and above 1,000 times this, in milliseconds.
const EPOCH_TIMES: f64 = 1e9;

/// The most seconds that a quota is spread over. If a daily quota of 1,000 were spread over the
/// whole day, the second call would be refused with 999 left.
const MAX_WINDOW_SECS: f64 = 60.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Quota {
    /// Requests a second, by the tightest policy.
    pub(super) policy: Option<f64>,
    /// The window that is closest to running out.
    pub(super) window: Option<QuotaWindow>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct QuotaWindow {
    remaining: f64,
    /// Seconds until the quota refills. Servers round it up.
    reset: f64,
}

impl Quota {
    /// `now` is used if `Date` is missing. Malformed values are ignored, as the draft asks.
    pub(crate) fn parse(headers: &HeaderMap, now: SystemTime) -> Option<Self> {
        // A cached response shows an outdated quota.
        if headers.get(AGE).is_some_and(|age| age != "0") {
            return None;
        }
        let policy = items(headers, "ratelimit-policy").filter_map(policy).min_by(f64::total_cmp);
        let windows = items(headers, "ratelimit")
            .filter_map(from_item)
            .chain(from_dictionary(headers))
            .chain(from_pair(headers, "ratelimit-remaining", "ratelimit-reset", now))
            .chain(from_pair(headers, "x-ratelimit-remaining", "x-ratelimit-reset", now));
        let window =
            windows.min_by(|a, b| a.rate().total_cmp(&b.rate()).then(b.reset.total_cmp(&a.reset)));
        (policy.is_some() || window.is_some()).then_some(Self { policy, window })
    }

    /// How long until there is quota again, if there is none now.
    pub(crate) fn exhausted_for(&self) -> Option<Duration> {
        self.window.filter(|window| window.remaining < 1.0).map(|window| seconds(window.reset))
    }

    /// The rate that the quota allows a client that is going at `current`.
    ///
    /// The true time to the reset is up to a second less than the header says. Dividing by the
    /// header's value would slow the client towards the end of every window. So the policy's rate,
    /// or else the current one, is kept if the remaining quota covers it for the shorter time.
    pub(crate) fn rate(&self, current: f64) -> Option<f64> {
        let Some(window) = self.window.filter(|window| window.remaining >= 1.0) else {
            return self.policy;
        };
        let at_most = window.remaining / (window.reset - 1.0).clamp(0.0, MAX_WINDOW_SECS);
        Some(self.policy.unwrap_or(current.max(window.rate())).min(at_most))
    }
}

impl QuotaWindow {
    fn new(remaining: Option<f64>, reset: Option<f64>) -> Option<Self> {
        Some(Self { remaining: remaining?, reset: reset? })
    }

    fn rate(&self) -> f64 {
        self.remaining / self.reset.clamp(1.0, MAX_WINDOW_SECS)
    }
}

fn policy(item: Item) -> Option<f64> {
    let unit = item.params.get("qu").and_then(BareItem::as_string);
    let requests = parameter(&item, "q").or(count(&item.bare_item))?;
    let window = parameter(&item, "w")?;
    let counts_requests = unit.is_none_or(|unit| unit.as_str() == "requests");
    (counts_requests && requests > 0.0 && window > 0.0)
        .then(|| requests / window.min(MAX_WINDOW_SECS))
}

fn from_item(item: Item) -> Option<QuotaWindow> {
    let window =
        |remaining, reset| QuotaWindow::new(parameter(&item, remaining), parameter(&item, reset));
    window("r", "t").or_else(|| window("a", "w"))
}

fn from_dictionary(headers: &HeaderMap) -> Option<QuotaWindow> {
    let fields: Dictionary = Parser::new(headers.get("ratelimit")?).parse().ok()?;
    let field = |name| match fields.get(name)? {
        ListEntry::Item(item) => count(&item.bare_item),
        ListEntry::InnerList(_) => None,
    };
    QuotaWindow::new(field("remaining"), field("reset"))
}

fn from_pair(
    headers: &HeaderMap,
    remaining: &str,
    reset: &str,
    now: SystemTime,
) -> Option<QuotaWindow> {
    let field = |name| number(headers.get(name)?.to_str().ok()?).filter(|n| n.is_finite());
    let reset = match field(reset)? {
        delay if delay < EPOCH_TIMES => delay,
        epoch => {
            let epoch = if epoch < EPOCH_TIMES * 1000.0 { epoch } else { epoch / 1000.0 };
            let now = server_time(headers, now).duration_since(SystemTime::UNIX_EPOCH).ok()?;
            (epoch - now.as_secs_f64()).max(0.0)
        }
    };
    QuotaWindow::new(field(remaining), Some(reset))
}

fn items(headers: &HeaderMap, name: &'static str) -> impl Iterator<Item = Item> {
    let lists =
        headers.get_all(name).iter().filter_map(|line| Parser::new(line).parse::<List>().ok());
    lists.flatten().filter_map(|entry| match entry {
        ListEntry::Item(item) => Some(item),
        ListEntry::InnerList(_) => None,
    })
}

fn parameter(item: &Item, name: &str) -> Option<f64> {
    count(item.params.get(name)?)
}

fn count(item: &BareItem) -> Option<f64> {
    u64::try_from(i64::from(item.as_integer()?)).ok().map(|count| count as f64)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::util::testing::headers;

    fn quota(pairs: &[(&'static str, &str)]) -> Option<Quota> {
        Quota::parse(&headers(pairs), SystemTime::UNIX_EPOCH + Duration::from_secs(1_700_000_000))
    }

    #[test]
    fn every_form_gives_the_same_window() {
        let remaining = ("x-ratelimit-remaining", "5");
        for pairs in [
            &[("ratelimit", r#""api";r=5;t=30"#)][..],
            &[("ratelimit", r#""burst";r=4;t=1, "api";r=5;t=30;pk=:YQ==:"#)],
            &[("ratelimit", r#""api";a=5;w=30"#), ("age", "0")],
            &[("ratelimit", "limit=100, remaining=5, reset=30")],
            &[("ratelimit-remaining", "5"), ("ratelimit-reset", "30")],
            &[remaining, ("x-ratelimit-reset", "30")],
            &[remaining, ("x-ratelimit-reset", "1700000030")],
            &[remaining, ("x-ratelimit-reset", "1700000030000")],
            &[
                remaining,
                ("x-ratelimit-reset", "1700000130"),
                ("date", "Tue, 14 Nov 2023 22:15:00 GMT"),
            ],
        ] {
            assert_eq!(
                quota(pairs).unwrap().window,
                QuotaWindow::new(Some(5.0), Some(30.0)),
                "{pairs:?}"
            );
        }
    }

    #[test]
    fn the_tightest_policy_on_requests_counts() {
        for text in [
            "120;w=60",
            r#""a";q=10;w=1, "b";q=120;w=60;qu="requests", "c";q=1;w=9;qu="content-bytes""#,
        ] {
            assert_eq!(
                quota(&[("ratelimit-policy", text)]).unwrap().rate(50.0),
                Some(2.0),
                "{text}"
            );
        }
    }

    #[test]
    fn a_long_quota_is_spread_over_a_minute() {
        let daily = ("ratelimit-policy", "day;q=1200;w=86400");
        assert_eq!(quota(&[daily]).unwrap().rate(5.0), Some(20.0));
        assert_eq!(
            quota(&[daily, ("ratelimit", "day;r=600;t=80000")]).unwrap().rate(5.0),
            Some(10.0)
        );
    }

    #[test]
    fn a_cached_answer_says_nothing_of_the_quota() {
        assert_eq!(quota(&[("ratelimit", "a;r=0;t=9"), ("age", "500")]), None);
    }

    #[test]
    fn nonsense_is_ignored() {
        for text in [
            r#""a";q=0;w=1"#,
            r#""a";q=5;w=0"#,
            r#""a";q=-5;w=1;r=-1;t=1"#,
            r#""a";r=1"#,
            "(1 2)",
            "é",
        ] {
            assert_eq!(quota(&[("ratelimit-policy", text), ("ratelimit", text)]), None, "{text}");
        }
    }

    #[test]
    fn a_rate_that_fits_the_rounded_window_stands() {
        let rate = |text, current| quota(&[("ratelimit", text)]).unwrap().rate(current);
        assert_eq!(
            [10.0, 22.0, 99.0].map(|now| rate("a;r=100;t=5", now)),
            [20.0, 22.0, 25.0].map(Some)
        );
        assert_eq!(rate("a;r=3;t=1", 95.0), Some(95.0));
        assert_eq!(rate("a;r=1;t=3", 95.0), Some(0.5));
        assert_eq!(rate("a;r=0;t=1", 95.0), None);
    }

    #[test]
    fn the_longest_exhausted_window_is_waited_out() {
        let wait = |text| quota(&[("ratelimit", text)]).unwrap().exhausted_for();
        assert_eq!(wait("a;r=0;t=1, b;r=0;t=9, c;r=1;t=99"), Some(Duration::from_secs(9)));
        assert_eq!(wait("c;r=1;t=99"), None);
    }
}
