//! A client's settings as plain data, which the oracle can read and the builder cannot show.

use std::time::Duration;

use reqwest_resilience::{
    Backoff, CircuitBreaker, CircuitChange, Concurrency, Hedge, Outcome, RateLimit, Repeat,
    Resilience, ResilienceBuilder, RetryBudget, Verdict,
};

use super::call::Partition;
use super::fault::Code;
use super::random::Random;

pub(super) const REPEATS: [Repeat; 4] =
    [Repeat::Never, Repeat::IfIdempotent, Repeat::IfRejected, Repeat::Always];
pub(super) const REPLAY_LIMIT: usize = 200;

#[derive(Clone, Debug)]
pub(super) struct Settings {
    pub(super) repeat: Repeat,
    pub(super) strict_rejections: bool,
    pub(super) keys: bool,
    /// `None` leaves the default, which doubles.
    pub(super) connect_timeout: Option<Duration>,
    pub(super) read_timeout: Duration,
    pub(super) idle_timeout: Option<Duration>,
    /// `None` leaves the default, and an inner `None` turns it off.
    pub(super) deadline: Option<Option<Duration>>,
    pub(super) max_attempts: u32,
    pub(super) waits: Waits,
    pub(super) max_retry_after: Duration,
    pub(super) budget: Option<Budget>,
    pub(super) breaker: Option<Breaker>,
    pub(super) limit: Option<Limit>,
    pub(super) concurrency: Option<u32>,
    pub(super) hedging: Option<Hedging>,
    pub(super) auth: bool,
    pub(super) refresh_timeout: Option<Duration>,
    pub(super) signer: bool,
    pub(super) limit_spans_partitions: bool,
    pub(super) breaker_spans_partitions: bool,
}

#[derive(Clone, Debug)]
pub(super) enum Waits {
    Exponential { base: Duration, cap: Duration },
    Schedule(Vec<Duration>),
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Budget {
    pub(super) capacity: u32,
    pub(super) earned: f64,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Breaker {
    pub(super) min_attempts: u32,
    pub(super) min_duration: Duration,
    pub(super) open_for: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Limit {
    /// `None` is adaptive.
    pub(super) per_second: Option<u32>,
    pub(super) burst: u32,
    pub(super) max_in_flight: Option<u32>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Hedging {
    pub(super) delay: Duration,
    pub(super) share: f64,
}

impl Settings {
    /// Budgets and breakers are small, so that a handful of calls can exhaust them.
    pub(super) fn draw(random: &mut Random) -> Self {
        Self {
            repeat: if random.chance(40) { Repeat::IfIdempotent } else { random.pick(&REPEATS) },
            strict_rejections: random.chance(25),
            keys: random.chance(30),
            connect_timeout: Some(random.millis(&[50, 500, 3000])),
            idle_timeout: None,
            read_timeout: random.millis(&[100, 1000, 10_000]),
            deadline: Some(random.maybe(75, |random| random.millis(&[300, 2000, 10_000, 30_000]))),
            max_attempts: random.pick(&[1, 2, 3, 3, 5]),
            waits: if random.chance(75) {
                let base = random.millis(&[0, 10, 200]);
                Waits::Exponential { base, cap: base * random.pick(&[1, 4, 50]) }
            } else {
                Waits::Schedule(random.several(2, |random| random.millis(&[10, 100, 1000])))
            },
            max_retry_after: random.millis(&[1000, 60_000]),
            budget: random.maybe(50, |random| Budget {
                capacity: random.pick(&[1, 2, 3]),
                earned: random.pick(&[0.0, 0.1, 1.0]),
            }),
            breaker: random.maybe(35, |random| Breaker {
                min_attempts: random.pick(&[1, 2, 4]),
                min_duration: random.millis(&[0, 0, 90]),
                open_for: random.millis(&[100, 1000, 5000]),
            }),
            limit: random.maybe(40, Limit::draw),
            concurrency: random.maybe(25, |random| random.pick(&[1, 2, 3])),
            hedging: random.maybe(50, |random| Hedging {
                delay: random.millis(&[0, 10, 50]),
                share: random.pick(&[0.1, 1.0]),
            }),
            auth: random.chance(40),
            refresh_timeout: random.maybe(40, |random| random.millis(&[100, 1000])),
            signer: random.chance(25),
            limit_spans_partitions: false,
            breaker_spans_partitions: false,
        }
    }

    /// Sometimes leaves the times that have a default to it, or gives the body a timeout of its own.
    pub(super) fn vary_times(&mut self, random: &mut Random) {
        self.connect_timeout.take_if(|_| random.chance(20));
        self.deadline.take_if(|_| random.chance(20));
        self.idle_timeout = random.maybe(20, |random| random.millis(&[100, 20_000]));
    }

    /// The connect timeout of a call's request that follows this many `earlier` ones.
    pub(super) fn connect_timeout(&self, earlier: usize) -> Duration {
        self.connect_timeout.unwrap_or(Duration::from_secs((3 << earlier).min(60)))
    }

    /// 30 s, or the time in which the timeouts and waits of all `attempts` can run out.
    pub(super) fn default_deadline(&self, read_timeout: Duration, attempts: u32) -> Duration {
        let connects = self.connect_timeout.map_or(Duration::from_secs(3), |time| time * attempts);
        let asked = self.max_retry_after;
        let waits = (0..attempts - 1).map(|n| self.waits.at_most(n).max(asked) + asked / 10);
        let refreshes = self.refresh_timeout.filter(|_| self.auth).unwrap_or_default() * 2;
        (refreshes + connects + read_timeout * attempts + waits.sum::<Duration>())
            .max(Duration::from_secs(30))
    }

    /// All but the issuer and the signer, which need the run's world.
    pub(super) fn builder(
        &self,
        on_change: impl Fn(&CircuitChange<'_>) + Send + Sync + 'static,
    ) -> ResilienceBuilder {
        let budget = self.budget.map(|it| RetryBudget::new(it.capacity, it.earned));
        let mut builder = Resilience::builder()
            .repeat(self.repeat)
            .strict_rejections(self.strict_rejections)
            .classifier(classify)
            .idempotency_keys(self.keys)
            .read_timeout(self.read_timeout)
            .max_attempts(self.max_attempts)
            .backoff(self.waits.backoff())
            .max_retry_after(self.max_retry_after)
            .retry_budget(budget.unwrap_or_else(RetryBudget::unlimited))
            .replay_limit(REPLAY_LIMIT);
        builder =
            self.connect_timeout.into_iter().fold(builder, ResilienceBuilder::connect_timeout);
        builder = self.idle_timeout.into_iter().fold(builder, ResilienceBuilder::idle_timeout);
        builder = match self.deadline {
            Some(Some(deadline)) => builder.deadline(deadline),
            Some(None) => builder.no_deadline(),
            None => builder,
        };
        if let Some(Breaker { min_attempts, min_duration, open_for }) = self.breaker {
            let breaker = CircuitBreaker::default()
                .min_attempts(min_attempts)
                .min_duration(min_duration)
                .open_for(open_for);
            let breaker = breaker.across_partitions(self.breaker_spans_partitions);
            builder = builder.circuit_breaker(breaker.on_change(on_change));
        }
        if let Some(limit) = self.limit {
            builder = builder.rate_limit(self.rate_limit(limit));
        }
        if let Some(limit) = self.concurrency(self.limit) {
            builder = builder.concurrency(limit);
        }
        if let Some(Hedging { delay, share }) = self.hedging {
            builder = builder.hedge(Hedge::after(delay).budget(share));
        }
        builder
    }

    pub(super) fn rate_limit(&self, Limit { per_second, burst, .. }: Limit) -> RateLimit {
        let limit = per_second.map_or_else(RateLimit::adaptive, RateLimit::per_second).burst(burst);
        limit.across_partitions(self.limit_spans_partitions)
    }

    /// The lower of the cap that no reload changes and the cap of `limit`.
    pub(super) fn concurrency(&self, limit: Option<Limit>) -> Option<Concurrency> {
        let calls = limit.and_then(|limit| limit.max_in_flight).into_iter().chain(self.concurrency);
        Some(Concurrency::fixed(calls.min()?).across_partitions(self.limit_spans_partitions))
    }

    /// The partition whose limiter the calls of `partition` use.
    pub(super) fn limiter_of(&self, partition: Partition) -> Partition {
        shared_by(partition, self.limit_spans_partitions)
    }

    pub(super) fn circuit_of(&self, partition: Partition) -> Partition {
        shared_by(partition, self.breaker_spans_partitions)
    }

    pub(super) fn max_in_flight(&self) -> Option<u32> {
        self.limit.and_then(|limit| limit.max_in_flight).into_iter().chain(self.concurrency).min()
    }
}

fn classify(outcome: &Outcome<'_>) -> Option<Verdict> {
    let is_busy = outcome.headers()?.get(Code::HEADER)? == Code::Busy.as_str();
    Some(if is_busy { Verdict::Rejected } else { Verdict::RefreshToken })
}

fn shared_by(partition: Partition, spans_partitions: bool) -> Partition {
    if spans_partitions && partition == Partition::Tenant { Partition::Api } else { partition }
}

impl Limit {
    /// Draws a later version. It has a cap if this one has, since a new cap cannot count the calls
    /// that went without one.
    pub(super) fn followed(self, random: &mut Random) -> Self {
        let max_in_flight = self.max_in_flight.map(|_| random.pick(&[1, 2, 3]));
        Self { max_in_flight, ..Self::draw(random) }
    }

    pub(super) fn draw(random: &mut Random) -> Self {
        Self {
            per_second: random.maybe(70, |random| random.pick(&[1, 10, 100])),
            burst: random.pick(&[1, 1, 3]),
            max_in_flight: random.maybe(50, |random| random.pick(&[1, 2, 3])),
        }
    }
}

impl Waits {
    pub(super) fn longest(&self) -> Duration {
        match self {
            Self::Exponential { cap, .. } => *cap,
            Self::Schedule(waits) => waits.iter().copied().max().unwrap_or_default(),
        }
    }

    /// The longest that wait `n`, from 0, can be with its jitter.
    fn at_most(&self, n: u32) -> Duration {
        match self {
            Self::Exponential { base, cap } => (*base * (2 << n)).min(*cap),
            Self::Schedule(waits) => waits[(n as usize).min(waits.len() - 1)] * 5 / 4,
        }
    }

    fn backoff(&self) -> Backoff {
        match self {
            Self::Exponential { base, cap } => Backoff::exponential(*base, *cap),
            Self::Schedule(waits) => Backoff::schedule(waits.clone()),
        }
    }
}
