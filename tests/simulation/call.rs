//! One call of a scenario as plain data, and the rules that follow for it.

use std::time::Duration;

use http::Method;
use reqwest_resilience::Repeat;

use super::apis::Version;
use super::fault::Step;
use super::random::Random;
use super::settings::{REPEATS, REPLAY_LIMIT, Settings};
use super::signer::SignerStep;
use super::{SECRET, ms};

#[derive(Clone, Debug, Default)]
pub(super) struct Call {
    /// The wait before it is made.
    pub(super) delay: Duration,
    pub(super) partition: Partition,
    pub(super) is_on_route: bool,
    pub(super) method: Method,
    pub(super) key: Option<Key>,
    pub(super) payload: Option<Payload>,
    pub(super) overrides: Overrides,
    pub(super) scope: Option<Ambient>,
    pub(super) cancel_after: Option<Duration>,
    /// The wait between getting a response and reading its body.
    pub(super) read_after: Duration,
    /// A step for each request. After them, the server is healthy.
    pub(super) script: Vec<Step>,
    /// A step for each signing. After them, the signer signs at once.
    pub(super) signer: Vec<SignerStep>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Partition {
    /// The origin that tokens are for.
    #[default]
    Api,
    /// The same origin, under a name.
    Tenant,
    /// Another API at the same origin.
    Billing,
    Elsewhere,
}

/// A key of the caller's own.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Key {
    InHeader,
    InOptions,
    Blank,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Payload {
    Memory,
    Stream,
    /// Over the replay limit, as a factory's streams are too.
    LongStream,
    Factory,
    FactoryThatFailsLater,
    FactoryThatHangsLater,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Overrides {
    pub(super) repeat: Option<Repeat>,
    pub(super) deadline: Option<Option<Duration>>,
    pub(super) read_timeout: Option<Duration>,
    pub(super) max_attempts: Option<u32>,
}

/// The scope around a call.
#[derive(Clone, Copy, Debug)]
pub(super) struct Ambient {
    pub(super) deadline: Option<Duration>,
    pub(super) repeat: Option<Repeat>,
    pub(super) no_retries: bool,
}

/// What holds for a call, once its options, its scope and the client's settings are layered.
#[derive(Clone, Copy, Debug)]
pub(super) struct Rules {
    pub(super) repeat: Repeat,
    /// The shorter of the next two.
    pub(super) deadline: Option<Duration>,
    pub(super) hard_deadline: Option<Duration>,
    pub(super) default_deadline: Option<Duration>,
    pub(super) read_timeout: Duration,
    pub(super) idle_timeout: Duration,
    pub(super) max_attempts: u32,
}

impl Call {
    pub(super) fn draw(random: &mut Random, percent_faulty: u32) -> Self {
        use Payload::*;
        let method = match random.pick(&[0, 0, 1, 1, 2]) {
            0 => Method::GET,
            1 => Method::POST,
            _ => random.pick(&[Method::PUT, Method::PATCH, Method::DELETE, Method::OPTIONS]),
        };
        let payload = random.maybe(if method.is_safe() { 10 } else { 80 }, |random| {
            let factory = random.pick(&[Factory, FactoryThatFailsLater, FactoryThatHangsLater]);
            random.pick(&[Memory, Memory, Stream, LongStream, factory])
        });
        let mut script = random.several(5, |random| Step::draw(random, percent_faulty));
        // These matter most after some other fault, which chance alone seldom brings about.
        if random.chance(20) {
            script[1] = Step::answer(random.pick(&[401, 409]), ms(10));
            if random.chance(50) {
                script[0] = Step::draw_unavailable(random);
            }
        } else if random.chance(8) {
            script[1] = Step::postponed(random.millis(&[0, 300]));
        }
        if method.is_safe() && random.chance(3) {
            script[..2].copy_from_slice(&[Step::answer(502, ms(100)), Step::declined()]);
        }
        let aside =
            random.maybe(15, |random| random.pick(&[Partition::Tenant, Partition::Elsewhere]));
        Self {
            delay: random.millis(&[0, 0, 0, 10, 100, 400, 1500, 6000]),
            partition: aside.unwrap_or_default(),
            is_on_route: false,
            method,
            key: random
                .maybe(25, |random| random.pick(&[Key::InHeader, Key::InOptions, Key::Blank])),
            payload,
            overrides: Overrides::draw(random, 1, &[0, 100, 5000]),
            scope: random.maybe(20, |random| Ambient {
                deadline: random.maybe(50, |random| random.millis(&[100, 1000, 60_000])),
                repeat: random.maybe(40, |random| random.pick(&REPEATS)),
                no_retries: random.chance(25),
            }),
            cancel_after: random.maybe(20, |random| random.millis(&[0, 10, 50, 100, 400, 1500])),
            read_after: random.millis(&[0, 0, 0, 300, 5000]),
            script,
            signer: Vec::new(),
        }
    }

    /// Sometimes makes it a write that only a rejection lets through again, and that meets a proxy.
    pub(super) fn put_behind_a_proxy(&mut self, random: &mut Random) {
        if !self.method.is_safe() && random.chance(25) {
            (self.method, self.overrides.repeat) = (Method::POST, Some(Repeat::IfRejected));
            // Time enough for a slow answer.
            self.overrides.read_timeout = random.maybe(60, |_| ms(5000));
            self.script[0] = if random.chance(55) {
                Step::draw_unavailable(random)
            } else {
                Step::draw(random, 100)
            };
        }
    }

    /// Moves the call to the route or to the other API, or leaves it where it is.
    pub(super) fn place_among_apis(&mut self, random: &mut Random) {
        if self.partition == Partition::Api && random.chance(20) {
            self.partition = random.pick(&[Partition::Billing, Partition::Tenant]);
        }
        self.is_on_route =
            matches!(self.partition, Partition::Api | Partition::Tenant) && random.chance(40);
    }

    pub(super) fn url(&self) -> String {
        let folder = match self.partition {
            Partition::Billing => "/billing",
            _ if self.is_on_route => "/reports",
            _ => "",
        };
        format!("{}{folder}/{SECRET}?q={SECRET}", self.partition.origin())
    }

    pub(super) fn step(&self, request: usize) -> Step {
        self.script.get(request).copied().unwrap_or(Step::answer(200, ms(0)))
    }

    /// `version` is the config that was in force when the call began.
    pub(super) fn rules(&self, settings: &Settings, version: Option<&Version>) -> Rules {
        let levels = version.into_iter().flat_map(|version| version.overrides(self));
        let (own, scope) = (levels.fold(self.overrides.clone(), Overrides::or), &self.scope);
        let repeat = own.repeat.unwrap_or(settings.repeat);
        let read_timeout = own.read_timeout.unwrap_or(settings.read_timeout);
        let max_attempts = own.max_attempts.unwrap_or(settings.max_attempts);
        let given = own.deadline.or(settings.deadline);
        let default =
            given.is_none().then(|| settings.default_deadline(read_timeout, max_attempts));
        let hard = given.flatten().into_iter().chain(scope.and_then(|it| it.deadline)).min();
        Rules {
            repeat: scope.and_then(|it| it.repeat).map_or(repeat, |ceiling| lower(repeat, ceiling)),
            deadline: hard.into_iter().chain(default).min(),
            hard_deadline: hard,
            default_deadline: default,
            read_timeout,
            idle_timeout: settings.idle_timeout.unwrap_or(read_timeout),
            max_attempts: match scope {
                Some(Ambient { no_retries: true, .. }) => 1,
                _ => max_attempts,
            },
        }
    }
}

impl Overrides {
    /// A `weight` of 1 sets each with the chance that a call has.
    pub(super) fn draw(random: &mut Random, weight: u32, deadlines: &[u64]) -> Self {
        Self {
            repeat: random.maybe(15 * weight, |random| random.pick(&REPEATS)),
            deadline: random
                .maybe(15 * weight, |random| random.maybe(60, |it| it.millis(deadlines))),
            read_timeout: random.maybe(5 * weight, |random| random.millis(&[100, 5000])),
            max_attempts: random.maybe(10 * weight, |random| random.pick(&[1, 4])),
        }
    }

    fn or(self, next: &Self) -> Self {
        Self {
            repeat: self.repeat.or(next.repeat),
            deadline: self.deadline.or(next.deadline),
            read_timeout: self.read_timeout.or(next.read_timeout),
            max_attempts: self.max_attempts.or(next.max_attempts),
        }
    }
}

impl Partition {
    pub(super) const ALL: [Self; 4] = [Self::Api, Self::Tenant, Self::Billing, Self::Elsewhere];

    pub(super) fn of(origin: &str, api: Option<&str>, name: Option<&str>) -> Self {
        match name {
            Some(_) => Self::Tenant,
            None if api == Some("billing") => Self::Billing,
            None if origin == Self::Api.origin() => Self::Api,
            None => Self::Elsewhere,
        }
    }

    pub(super) fn origin(self) -> &'static str {
        match self {
            Self::Api | Self::Tenant | Self::Billing => "http://api.invalid",
            Self::Elsewhere => "http://elsewhere.invalid",
        }
    }

    /// The partition whose token it uses. A token belongs to an origin, not to an API.
    pub(super) fn token_owner(self) -> Self {
        if self == Self::Billing { Self::Api } else { self }
    }
}

impl Payload {
    /// Bytes in which any splice or shift shows.
    pub(super) fn bytes(self) -> Vec<u8> {
        let is_short = matches!(self, Self::Memory | Self::Stream);
        let length = if is_short { REPLAY_LIMIT } else { REPLAY_LIMIT + 50 };
        (0..=u8::MAX).take(length).collect()
    }
}

fn lower(a: Repeat, b: Repeat) -> Repeat {
    let by_care = [Repeat::Never, Repeat::IfIdempotent, Repeat::IfRejected, Repeat::Always];
    by_care.into_iter().find(|it| [a, b].contains(it)).unwrap()
}
