//! Quotas in fixed windows, which `RateLimit::adaptive()` has to find.

use std::sync::Mutex;
use std::time::Duration;

use reqwest_resilience::{CallOptions, RateLimit, Resilience};
use tokio::time::sleep;

use super::client::{Tuning, compare};
use super::run::{FIVE_MINUTES, Load, Run, Script};
use crate::quotas::{Knowledge, Quota};
use crate::support::api::Answer;
use crate::support::report::Measure;
use crate::support::report::Target::{AtLeast, AtMost};
use crate::support::server::{Arrival, Link};

const ROUND_TRIP: Duration = Duration::from_millis(50);

fn quota(requests: u32, seconds: u64) -> Quota {
    Quota { requests, window: Duration::from_secs(seconds), round_trip: ROUND_TRIP }
}

fn per_second(quota: Quota) -> f64 {
    f64::from(quota.requests) / quota.window.as_secs_f64()
}

pub(super) async fn hidden() {
    let measures = [Run::SHARE.must_be(AtLeast(70.0)), Run::REFUSALS.must_be(AtMost(0.25))];
    for quota in [quota(100, 1), quota(5, 1), quota(100, 10), quota(60, 60), quota(3000, 60)] {
        for (knowledge, note) in
            [(Knowledge::OnlyRefusals, "with"), (Knowledge::Nothing, "without")]
        {
            let run = async |setup| {
                let load =
                    Load::random(2.0 * per_second(quota), FIVE_MINUTES.max(quota.window * 30));
                let run = load.offer(setup, server(quota, knowledge), Link::InProcess).await;
                run.with_limit(per_second(quota))
            };
            let Quota { requests, window, .. } = quota;
            let name = format!("Hidden: {requests} in {window:?}, {note} `Retry-After`");
            let ours = Resilience::builder().rate_limit(RateLimit::adaptive());
            let tuning = Tuning::PerSecond(per_second(quota) as u32);
            compare(&name, &measures, (ours, Some(tuning)), run).await;
        }
    }
}

/// The calls that succeeded, of those that the quota has room for.
struct Fit {
    percent: f64,
    throttled: f64,
}

pub(super) async fn advertised() {
    let measures = [
        Measure::new(|it: &Fit| it.percent, 1, "% of those that fit").must_be(AtLeast(100.0)),
        Measure::new(|it: &Fit| it.throttled, 1, " × 429 a window").must_be(AtMost(2.0)),
    ];
    for quota in [quota(100, 1), quota(60, 60), quota(100, 900), quota(50, 3600)] {
        let Quota { requests, window, .. } = quota;
        for (is_burst, arrivals) in [(true, "90% of it at once in each"), (false, "twice as many")]
        {
            let run = async |setup| {
                let mut load = Load::random(2.0 * per_second(quota), window * 3);
                if is_burst {
                    let burst = |n| {
                        vec![
                            (window * n + window / 10, CallOptions::new());
                            requests as usize * 9 / 10
                        ]
                    };
                    load.calls = (0..3).flat_map(burst).collect();
                }
                let fit = load.calls.len().min(3 * requests as usize);
                let run =
                    load.offer(setup, server(quota, Knowledge::Advertised), Link::InProcess).await;
                let succeeded = run.calls.iter().filter(|call| call.succeeded()).count().min(fit);
                Fit {
                    percent: 100.0 * succeeded as f64 / fit as f64,
                    throttled: run.refusals.len() as f64 / 3.0,
                }
            };
            let ours =
                Resilience::builder().rate_limit(RateLimit::adaptive()).max_retry_after(window);
            let name = format!("Advertised: {requests} in {window:?}; three windows, {arrivals}");
            compare(&name, &measures, (ours, None), run).await;
        }
    }
}

fn server(quota: Quota, knowledge: Knowledge) -> impl Script {
    Metered(Mutex::new(quota.enforce(knowledge)))
}

struct Metered<F>(Mutex<F>);

impl<F: FnMut(&Arrival) -> http::Response<reqwest::Body> + Send + 'static> Script for Metered<F> {
    async fn answer(&self, call: usize, at: Duration) -> Answer {
        let response =
            self.0.lock().unwrap()(&Arrival { call: call as u32, at: at + ROUND_TRIP / 2 });
        sleep(ROUND_TRIP).await;
        Ok(response)
    }
}
