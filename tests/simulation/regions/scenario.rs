//! All that a seed decides about one world of endpoints.

use std::time::Duration;

use http::Method;
use reqwest_resilience::{
    Api, Balance, CircuitBreaker, Config, Hedge, Repeat, Resilience, RetryBudget,
};

use crate::ms;
use crate::random::Random;

pub(super) const URL: &str = "http://api.invalid";
/// Endpoint 0 has this port, and the others follow.
pub(super) const FIRST_PORT: u16 = 2;
/// An endpoint's state lasts this long.
const PHASE: Duration = ms(1500);
const PHASES: usize = 8;

#[derive(Debug)]
pub(super) struct Scenario {
    /// For each endpoint, its state in each phase. The last one lasts.
    pub(super) states: Vec<Vec<State>>,
    pub(super) share_keys: bool,
    pub(super) repeat: Repeat,
    pub(super) max_attempts: u32,
    has_breaker: bool,
    balance: Balance,
    hedge: Option<Duration>,
    /// When a reload turns the order of the endpoints around.
    pub(super) reload_at: Option<Duration>,
    /// Each with the pause before it.
    pub(super) calls: Vec<(Duration, Kind)>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum State {
    Well,
    /// It acts, and answers late.
    Slow,
    /// These do not act.
    Refusing,
    Shedding,
    Throttling,
    /// These act, and the caller does not learn of it.
    LosingReplies,
    Hanging,
    BehindBadGateway,
    Garbling,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    Get,
    Put,
    Post,
    KeyedPost,
}

impl Scenario {
    pub(super) fn draw(seed: u64) -> Self {
        use State::*;
        let random = &mut Random::new(seed);
        let faults = [
            Slow,
            Refusing,
            Shedding,
            Throttling,
            LosingReplies,
            Hanging,
            BehindBadGateway,
            Garbling,
        ];
        let endpoints = random.pick(&[2, 3, 3, 5]);
        Self {
            states: random.several(endpoints, |random| {
                let percent_ill = random.pick(&[0, 40, 90]);
                random.several(PHASES, |random| {
                    random.maybe(percent_ill, |it| it.pick(&faults)).unwrap_or(Well)
                })
            }),
            share_keys: random.chance(25),
            repeat: random.pick(&[Repeat::IfIdempotent, Repeat::IfRejected, Repeat::Always]),
            max_attempts: random.pick(&[2, 3, 5]),
            has_breaker: random.chance(25),
            balance: random.pick(&[Balance::Ordered, Balance::Latency]),
            hedge: random.maybe(30, |random| random.millis(&[0, 50])),
            reload_at: random.maybe(30, |random| random.millis(&[500, 3000])),
            calls: random.several(30, |random| {
                let kinds = [Kind::Get, Kind::Put, Kind::Post, Kind::KeyedPost, Kind::KeyedPost];
                (random.millis(&[0, 0, 100, 1000]), random.pick(&kinds))
            }),
        }
    }

    pub(super) fn resilience(&self) -> Resilience {
        let mut api = self.api(0..self.states.len()).endpoints_share_keys(self.share_keys);
        if self.has_breaker {
            api = api.circuit_breaker(CircuitBreaker::default());
        }
        api = self.hedge.map(Hedge::after).into_iter().fold(api, Api::hedge);
        let builder = Resilience::builder().repeat(self.repeat).max_attempts(self.max_attempts);
        let builder = builder.read_timeout(ms(1000)).retry_budget(RetryBudget::unlimited());
        builder.api(api).build().unwrap()
    }

    pub(super) fn reloaded(&self) -> Config {
        Config::new().api(self.api((0..self.states.len()).rev()))
    }

    fn api(&self, order: impl Iterator<Item = usize>) -> Api {
        let urls =
            order.map(|index| format!("http://region.invalid:{}", usize::from(FIRST_PORT) + index));
        Api::new("api", URL).endpoints(urls).balance(self.balance)
    }

    pub(super) fn state(&self, endpoint: usize, time: Duration) -> State {
        self.states[endpoint][(time.div_duration_f64(PHASE) as usize).min(PHASES - 1)]
    }
}

impl Kind {
    pub(super) fn method(self) -> Method {
        match self {
            Self::Get => Method::GET,
            Self::Put => Method::PUT,
            Self::Post | Self::KeyedPost => Method::POST,
        }
    }

    pub(super) fn is_post(self) -> bool {
        self.method() == Method::POST
    }
}
