//! An API with a quota of tokens, called with estimates that are wrong.

use std::sync::Mutex;
use std::time::Duration;

use http::StatusCode;
use rand::RngExt;
use reqwest_resilience::{CallOptions, CostLimit, Resilience};
use tokio::time::sleep;

use super::client::compare;
use super::run::{COST, FIVE_MINUTES, Load, Run, Script, rng_of};
use crate::support::api::{Answer, reply};
use crate::support::report::Measure;
use crate::support::report::Target::{AtLeast, Under};
use crate::support::server::Link;

const TOKENS_A_MINUTE: u64 = 200_000;
const TOKENS_A_SECOND: f64 = TOKENS_A_MINUTE as f64 / 60.0;
const MEAN_TOKENS: u64 = 1100;

fn tokens_of(call: usize) -> u64 {
    rng_of(call).random_range(200..=2 * MEAN_TOKENS - 200)
}

pub(super) async fn tokens() {
    fn share(run: &Run) -> f64 {
        let used: u64 = run.successes().map(|call| tokens_of(call.number)).sum();
        100.0 * used as f64 / run.seconds() / TOKENS_A_SECOND
    }
    let throttled =
        |run: &Run| 100.0 * run.refusals() / (run.refusals() + run.successes().count() as f64);
    let measures = [
        Measure::new(share, 1, "% of the quota").must_be(AtLeast(85.0)),
        Measure::new(throttled, 1, "% 429s").must_be(Under(2.0)),
    ];
    // The estimate is the true cost times a power of 3 from this range.
    let errors = [
        ("up to 3 times off", -1.0..=1.0),
        ("3 times too low", -1.0..=-1.0),
        ("3 times too high", 1.0..=1.0),
    ];
    for (refills_evenly, counted) in [(true, "refilled evenly"), (false, "in fixed windows")] {
        for (error, powers) in errors.clone() {
            let run = async |setup| {
                let mut load =
                    Load::random(2.0 * TOKENS_A_SECOND / MEAN_TOKENS as f64, FIVE_MINUTES * 2);
                let mut rng = rng_of(usize::MAX / 2);
                for (call, (_, options)) in load.calls.iter_mut().enumerate() {
                    let factor = 3_f64.powf(rng.random_range(powers.clone()));
                    *options = CallOptions::new().cost((tokens_of(call) as f64 * factor) as u64);
                }
                load.offer(setup, Llm { refills_evenly, used: Mutex::default() }, Link::InProcess)
                    .await
            };
            let ours = Resilience::builder().cost_limit(CostLimit::per_minute(TOKENS_A_MINUTE));
            let name = format!("200,000 tokens a minute, {counted}; estimates {error}");
            compare(&name, &measures, (ours, None), run).await;
        }
    }
}

/// It charges the true cost when a request arrives, and answers at 300 tokens a second.
struct Llm {
    refills_evenly: bool,
    /// The tokens that count against the quota, and when that was worked out.
    used: Mutex<(f64, Duration)>,
}

impl Llm {
    /// Fails with the seconds to wait.
    fn charge(&self, tokens: f64, at: Duration) -> Result<(), u64> {
        let (used, since) = &mut *self.used.lock().unwrap();
        if self.refills_evenly {
            *used = (*used - (at - *since).as_secs_f64() * TOKENS_A_SECOND).max(0.0);
        } else if at.as_secs() / 60 > since.as_secs() / 60 {
            *used = 0.0;
        }
        *since = at;
        match *used + tokens - TOKENS_A_MINUTE as f64 {
            ..=0.0 => *used += tokens,
            excess if self.refills_evenly => return Err((excess / TOKENS_A_SECOND).ceil() as u64),
            _ => return Err(60 - at.as_secs() % 60),
        }
        Ok(())
    }
}

impl Script for Llm {
    async fn answer(&self, call: usize, at: Duration) -> Answer {
        let tokens = tokens_of(call);
        let (status, header, value, time) = match self.charge(tokens as f64, at) {
            Ok(()) => (StatusCode::OK, COST, tokens, tokens * 1000 / 300),
            Err(wait) => (StatusCode::TOO_MANY_REQUESTS, "retry-after", wait, 50),
        };
        sleep(Duration::from_millis(time)).await;
        let mut response = reply(status);
        response.headers_mut().insert(header, value.into());
        Ok(response)
    }
}
