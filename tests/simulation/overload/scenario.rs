//! All that a seed decides about one overload.

use std::ops::Range;
use std::time::Duration;

use reqwest_resilience::{
    Api, CircuitBreaker, Concurrency, CostLimit, RateLimit, Resilience, Route,
};

use crate::ms;
use crate::random::Random;

pub(super) const URL: &str = "http://127.0.0.1:1";
/// Calls arrive until its end. The time before it lets the client learn.
pub(super) const JUDGED: Range<Duration> = ms(30_000)..ms(70_000);
/// From then on, answers take [`Scenario::latency`]. Before, they may be quicker.
pub(super) const SLOWDOWN: Duration = ms(12_000);

const COST: u64 = 10;

#[derive(Debug)]
pub(super) struct Scenario {
    /// Those of the route, and those of its API. Every call meets both.
    pub(super) limits: [Limits; 2],
    pub(super) latency: Duration,
    pub(super) was_quicker: bool,
    /// The time from a response's head to the end of its body.
    pub(super) streams_for: Duration,
    pub(super) deadline: Duration,
    pub(super) max_queue_wait: Option<Duration>,
    has_breaker: bool,
    pub(super) times_the_limit: u32,
    pub(super) percent_in_background: u32,
    /// These callers leave the queue early.
    pub(super) percent_impatient: u32,
    /// These callers stop polling for a while, if their call is still in the queue.
    pub(super) percent_absent: u32,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Limits {
    per_second: Option<u32>,
    concurrency: Option<u32>,
    /// The calls a second that the cost limit has units for.
    paid_per_second: Option<u32>,
}

impl Scenario {
    pub(super) fn draw(seed: u64) -> Self {
        let random = &mut Random::new(seed);
        let mut limits = [Limits::draw(random, 20), Limits::draw(random, 45)];
        if limits.iter().all(|it| it.per_second.or(it.concurrency).or(it.paid_per_second).is_none())
        {
            limits[1].concurrency = Some(3);
        }
        Self {
            limits,
            latency: random.millis(&[200, 500]),
            was_quicker: random.chance(40),
            streams_for: random.millis(&[0, 0, 300]),
            deadline: random.millis(&[3000, 8000]),
            max_queue_wait: random.maybe(30, |random| random.millis(&[1500, 2500])),
            has_breaker: random.chance(50),
            times_the_limit: random.pick(&[2, 5]),
            percent_in_background: random.pick(&[0, 0, 30, 90]),
            percent_impatient: random.pick(&[0, 0, 15]),
            percent_absent: random.pick(&[0, 0, 10, 40]),
        }
    }

    pub(super) fn resilience(&self) -> Resilience {
        macro_rules! limited {
            ($level:expr, $limits:expr) => {{
                let (mut level, limits) = ($level, $limits);
                if let Some(rate) = limits.per_second.map(RateLimit::per_second) {
                    level = level.rate_limit(rate);
                }
                if let Some(calls) = limits.concurrency {
                    level = level.concurrency(Concurrency::fixed(calls));
                }
                if let Some(calls) = limits.paid_per_second {
                    level = level.cost_limit(
                        CostLimit::per_period(COST * u64::from(calls), ms(1000)).burst(COST),
                    );
                }
                level
            }};
        }
        let route = limited!(Route::new("/{call}"), self.limits[0]);
        let mut api = limited!(Api::new("api", URL).route(route), self.limits[1]);
        if self.has_breaker {
            api = api.circuit_breaker(CircuitBreaker::default());
        }
        api = self.max_queue_wait.into_iter().fold(api, Api::max_queue_wait);
        Resilience::builder().deadline(self.deadline).cost(COST).api(api).build().unwrap()
    }

    pub(super) fn limit_count(&self) -> usize {
        let all = self.limits.iter();
        all.flat_map(|it| [it.per_second, it.concurrency, it.paid_per_second]).flatten().count()
    }

    /// The least time between two requests.
    pub(super) fn interval(&self) -> Duration {
        let rates = self.limits.iter().flat_map(|it| [it.per_second, it.paid_per_second]);
        rates.flatten().min().map_or(Duration::ZERO, |rate| ms(1000) / rate)
    }

    /// The cap on requests whose body has not ended.
    pub(super) fn cap(&self) -> Option<u32> {
        self.limits.iter().filter_map(|limits| limits.concurrency).min()
    }

    /// The mean time between two requests that the tightest limit allows.
    pub(super) fn mean_gap(&self) -> Duration {
        let of_cap = self.cap().map(|cap| (self.latency + self.streams_for) / cap);
        self.interval().max(of_cap.unwrap_or_default())
    }
}

impl Limits {
    /// Each limit is there with a chance of `percent`.
    fn draw(random: &mut Random, percent: u32) -> Self {
        Self {
            per_second: random.maybe(percent, |random| random.pick(&[5, 10, 20])),
            concurrency: random.maybe(percent, |random| random.pick(&[1, 2, 3, 4, 5])),
            paid_per_second: random.maybe(percent, |random| random.pick(&[5, 10, 20])),
        }
    }
}
