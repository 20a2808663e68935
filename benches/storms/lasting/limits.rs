//! More calls than a known limit allows. The server enforces the limit too.

use std::sync::Mutex;
use std::time::Duration;

use futures_util::future::join_all;
use http::StatusCode;
use rand::RngExt;
use reqwest_resilience::{CallOptions, Concurrency, RateLimit, Resilience, ResilienceBuilder};
use tokio::sync::Semaphore;
use tokio::time::sleep;

use super::client::{Setup, Tuning, compare};
use super::run::{Call, FIVE_MINUTES, Load, Run, Script, rng_of};
use crate::support::api::{Answer, reply};
use crate::support::report::Target::{AtLeast, AtMost, Under};
use crate::support::report::{self, Measure};
use crate::support::server::Link;

const RATE: u32 = 50;
/// The server allows this many requests at once above its rate.
const BURST: f64 = 10.0;
/// Both kinds of latency have a mean of about 200 ms, so this cap allows about the same rate.
const CAP: u32 = 10;

const MEASURES: [Measure<Run>; 4] = [
    Run::SHARE.must_be(AtLeast(95.0)),
    Run::IN_DOUBT.must_be(AtMost(0.5)),
    Run::TOLD_AT_ONCE.must_be(AtLeast(90.0)),
    Run::REFUSALS,
];

#[derive(Clone, Copy)]
struct Scenario {
    is_cap: bool,
    is_heavy_tailed: bool,
    times_the_limit: f64,
}

impl Scenario {
    fn all() -> impl Iterator<Item = Self> {
        let limits = [(false, false), (false, true), (true, false), (true, true)];
        limits.into_iter().flat_map(|(is_cap, is_heavy_tailed)| {
            [2.0, 10.0].map(|times_the_limit| Self { is_cap, is_heavy_tailed, times_the_limit })
        })
    }

    fn name(self) -> String {
        let limit = if self.is_cap { "10 in flight" } else { "50 a second" };
        let latency = if self.is_heavy_tailed { "heavy-tailed" } else { "steady" };
        format!("{} × {limit}, {latency}", self.times_the_limit)
    }

    fn clients(self) -> (ResilienceBuilder, Option<Tuning>) {
        let ours = Resilience::builder();
        if self.is_cap {
            let tuning = Tuning::InFlight { calls: CAP, per_second: RATE };
            (ours.concurrency(Concurrency::fixed(CAP)), Some(tuning))
        } else {
            (ours.rate_limit(RateLimit::per_second(RATE)), Some(Tuning::PerSecond(RATE)))
        }
    }

    fn latency(self, call: usize) -> Duration {
        let mut rng = rng_of(call);
        Duration::from_millis(match self.is_heavy_tailed {
            true if rng.random_ratio(1, 20) => rng.random_range(1000..=4000),
            true => 80,
            false => 200,
        })
    }

    fn load(self) -> Load {
        Load::random(f64::from(RATE) * self.times_the_limit, FIVE_MINUTES)
    }

    async fn run(self, load: Load, setup: Setup, link: Link) -> Run {
        let (slots, allowance) = (Semaphore::new(CAP as usize), Mutex::default());
        let run = load.offer(setup, Server { scenario: self, slots, allowance }, link).await;
        // A cap's limit is the cap over the mean latency.
        let time: Duration = run.successes().map(|call| self.latency(call.number)).sum();
        let of_cap = f64::from(CAP) * run.successes().count() as f64 / time.as_secs_f64();
        run.with_limit(if self.is_cap { of_cap } else { RATE.into() })
    }
}

pub(super) async fn overload() {
    for scenario in Scenario::all() {
        let run = async |setup| scenario.run(scenario.load(), setup, Link::InProcess).await;
        compare(&scenario.name(), &MEASURES, scenario.clients(), run).await;
    }
    let [share, in_doubt, told, _] = MEASURES;
    let measures = [share, in_doubt, told, Run::P99_WAIT.must_be(Under(1.1))];
    for scenario in Scenario::all() {
        let (ours, tuning) = scenario.clients();
        let clients = (ours.max_queue_wait(Duration::from_secs(1)), tuning);
        let run = async |setup| scenario.run(scenario.load(), setup, Link::InProcess).await;
        compare(&format!("{}; wait of 1 s", scenario.name()), &measures, clients, run).await;
    }
}

pub(super) async fn confirm(link: Link) {
    let runs = Scenario::all().map(|it| it.run(it.load(), Setup::ours(it.clients().0), link));
    for (scenario, run) in Scenario::all().zip(join_all(runs).await) {
        report::compare(&scenario.name(), &MEASURES, &run, []);
    }
}

/// Background calls are offered at twice the limit, and other calls at a fifth of it.
pub(super) async fn priorities() {
    fn is_foreground(number: usize) -> bool {
        rng_of(number).random_ratio(1, 11)
    }
    fn share_of_the_rest(run: &Run) -> f64 {
        let foreground = run.successes().filter(|call| is_foreground(call.number)).count() as f64;
        100.0 * (run.successes().count() as f64 - foreground)
            / (run.limit * run.seconds() - foreground)
    }
    fn foreground_successes(run: &Run) -> f64 {
        let calls = run.calls.iter().filter(|call| is_foreground(call.number));
        100.0 * calls.clone().filter(|call| call.succeeded()).count() as f64 / calls.count() as f64
    }
    let turns = |run: &Run| run.p99_wait(|call: &Call| is_foreground(call.number)) * run.limit;
    let measures = [
        Measure::new(foreground_successes, 1, "% of the foreground succeeds")
            .must_be(AtLeast(100.0)),
        Measure::new(turns, 1, " turns of wait").must_be(Under(3.0)),
        Measure::new(share_of_the_rest, 1, "% of the rest to the background")
            .must_be(AtLeast(90.0)),
    ];
    let scenario = Scenario { is_cap: false, is_heavy_tailed: false, times_the_limit: 2.2 };
    let run = async |setup| {
        let mut load = scenario.load();
        for (number, (_, options)) in load.calls.iter_mut().enumerate() {
            *options = CallOptions::new().background(!is_foreground(number));
        }
        scenario.run(load, setup, Link::InProcess).await
    };
    let name = "50 a second; 100 in the background and 10 in the foreground";
    compare(name, &measures, scenario.clients(), run).await;
}

struct Server {
    scenario: Scenario,
    slots: Semaphore,
    /// How much of its burst was used, and when.
    allowance: Mutex<(f64, Duration)>,
}

impl Server {
    fn is_within_rate(&self, at: Duration) -> bool {
        let (used, since) = &mut *self.allowance.lock().unwrap();
        *used = (*used - at.saturating_sub(*since).as_secs_f64() * f64::from(RATE)).max(0.0);
        *since = at;
        let is_within = *used + 1.0 <= BURST;
        *used += f64::from(is_within);
        is_within
    }
}

impl Script for Server {
    async fn answer(&self, call: usize, at: Duration) -> Answer {
        let slot = self.slots.try_acquire();
        if self.scenario.is_cap && slot.is_err() {
            return Ok(reply(StatusCode::SERVICE_UNAVAILABLE));
        }
        if !self.scenario.is_cap && !self.is_within_rate(at) {
            return Ok(reply(StatusCode::TOO_MANY_REQUESTS));
        }
        sleep(self.scenario.latency(call)).await;
        Ok(reply(StatusCode::OK))
    }
}
