//! Servers that allow so many requests in each fixed window.

use std::time::Duration;

use http::header::RETRY_AFTER;
use http::{Response, StatusCode};
use reqwest::Body;
use reqwest_resilience::{RateLimit, Resilience};

use crate::contender::{Contender, Results};
use crate::support::api::reply;
use crate::support::report::Target::{AtMost, Exactly};
use crate::support::server::{Arrival, Link, Server, Tally};

/// Every run makes this many windows' worth of calls at once.
const WINDOWS: u32 = 5;

#[derive(Clone, Copy)]
pub(crate) struct Quota {
    pub(crate) requests: u32,
    pub(crate) window: Duration,
    pub(crate) round_trip: Duration,
}

/// How the client comes to know the quota.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Knowledge {
    Configured,
    Advertised,
    OnlyRefusals,
    /// Not even a `Retry-After`.
    Nothing,
}

impl Quota {
    /// Three rows. Their targets are in windows, so that they are the same for every quota.
    pub(crate) async fn compare(self, name: &str, contenders: &[Contender], link: Link) {
        let calls = self.requests * WINDOWS;
        let first = format!("{calls} calls at once, quota {name}; a fixed rate of 95% of it");
        for (scenario, knowledge, most_throttled, most_windows) in [
            (&*first, Knowledge::Configured, 0.0, 6),
            ("The same, `adaptive()`, quota in `RateLimit` headers", Knowledge::Advertised, 2.0, 6),
            (
                "The same, `adaptive()`, only 429 and `Retry-After`",
                Knowledge::OnlyRefusals,
                25.0,
                9,
            ),
        ] {
            let measures = [
                Tally::SUCCESSES.must_be(Exactly(calls.into())),
                Tally::THROTTLED.must_be(AtMost(most_throttled)),
                Tally::SECONDS.must_be(AtMost((self.window * most_windows).as_secs_f64())),
            ];
            let run = async |contender| self.run(contender, knowledge, link).await;
            Results::in_turn(contenders, run).await.print(scenario, &measures);
        }
    }

    async fn run(self, contender: Contender, knowledge: Knowledge, link: Link) -> Tally {
        let limit = match knowledge {
            Knowledge::Configured => RateLimit::per_period(self.requests * 95 / 100, self.window),
            _ => RateLimit::adaptive(),
        };
        // This is the default deadline when the window is a second.
        let ours = Resilience::builder().rate_limit(limit).deadline(self.window * 30);
        let client = contender.client_for_quota(ours, self.window * WINDOWS);
        let server = Server::new(self.round_trip, self.enforce(knowledge));
        let calls = self.requests * WINDOWS;
        server.tally(server.connect(client, link), calls, calls).await
    }

    pub(crate) fn enforce(self, knowledge: Knowledge) -> impl FnMut(&Arrival) -> Response<Body> {
        let (mut window_end, mut remaining) = (Duration::ZERO, 0);
        move |arrival| {
            while window_end <= arrival.at {
                (window_end, remaining) = (window_end + self.window, self.requests);
            }
            let reset = (window_end - arrival.at).as_secs_f64().ceil() as u64;
            let mut response = reply(StatusCode::OK);
            if remaining > 0 {
                remaining -= 1;
            } else {
                *response.status_mut() = StatusCode::TOO_MANY_REQUESTS;
                if knowledge != Knowledge::Nothing {
                    response.headers_mut().insert(RETRY_AFTER, reset.into());
                }
            }
            if knowledge == Knowledge::Advertised {
                let policy = format!(r#""api";q={};w={}"#, self.requests, self.window.as_secs());
                let state = format!(r#""api";r={remaining};t={reset}"#);
                response.headers_mut().insert("ratelimit-policy", policy.parse().unwrap());
                response.headers_mut().insert("ratelimit", state.parse().unwrap());
            }
            response
        }
    }
}

/// What `adaptive()` costs when there is nothing to adapt to.
pub(crate) async fn no_quota() {
    let results = Results::in_turn(Contender::ALL, async |contender| {
        let server = Server::failing(|_| false);
        let client = contender.client(Resilience::builder().rate_limit(RateLimit::adaptive()));
        server.tally(server.connect(client, Link::Loopback), 50, 20_000).await
    });
    let measures =
        [Tally::SUCCESSES.must_be(Exactly(20_000.0)), Tally::SECONDS.must_be(AtMost(10.0))];
    results.await.print("`adaptive()`, no quota at all; 20,000 calls from 50 tasks", &measures);
}
