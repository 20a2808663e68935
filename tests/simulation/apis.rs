//! Named APIs, a route, and the reloads that change their settings in the middle of calls.
//!
//! The API `main` covers the tokens' origin, and has the route. The API `billing` lies below it.
//! A reload never changes a budget or a breaker, so the rules about those show that their state
//! survives it.

use std::time::Duration;

use reqwest_resilience::{Api, Config, RateLimit, Route};

use super::call::{Call, Overrides, Partition};
use super::random::Random;
use super::settings::{Limit, REPEATS, Settings};

/// What one `Config` says.
#[derive(Clone, Debug)]
pub(super) struct Version {
    main: Level,
    billing: Level,
    route: Level,
    /// Replaces the limit in the client's code.
    pub(super) limit: Option<Limit>,
    /// In requests a second.
    pub(super) route_rate: Option<u32>,
}

#[derive(Clone, Debug)]
struct Level {
    overrides: Overrides,
    kill_switch: Option<bool>,
}

#[derive(Clone, Debug)]
pub(super) struct Apis {
    /// The first is given to the builder, and each reload loads the next. The last is the first
    /// again, and is loaded before the check-up.
    pub(super) versions: Vec<Version>,
    /// The wait before each reload of the storm.
    pub(super) waits: Vec<Duration>,
}

impl Apis {
    pub(super) fn draw(random: &mut Random, settings: &Settings) -> Self {
        let mut first = Version { limit: settings.limit, ..Version::draw(random, settings) };
        first.main.kill_switch = None;
        let count = random.pick(&[0, 1, 3, 6]);
        let reloads = random.several(count, |random| first.followed(random, settings));
        let waits = random.several(count, |random| random.millis(&[0, 10, 50, 100, 400, 1500]));
        Self { versions: [vec![first.clone()], reloads, vec![first]].concat(), waits }
    }
}

/// Applies a [`Level`] to an `Api` or a `Route`, which have the same methods but no common trait.
macro_rules! apply {
    ($level:expr, $target:expr) => {{
        let Level { overrides, kill_switch } = &$level;
        let target = match overrides.deadline {
            Some(Some(deadline)) => $target.deadline(deadline),
            Some(None) => $target.no_deadline(),
            None => $target,
        };
        let target = overrides.repeat.into_iter().fold(target, |it, value| it.repeat(value));
        let target =
            overrides.read_timeout.into_iter().fold(target, |it, value| it.read_timeout(value));
        let target =
            overrides.max_attempts.into_iter().fold(target, |it, value| it.max_attempts(value));
        kill_switch.iter().fold(target, |it, &value| it.kill_switch(value))
    }};
}

impl Version {
    fn draw(random: &mut Random, settings: &Settings) -> Self {
        let mut level = || Level {
            overrides: Overrides::draw(random, 3, &[100, 5000]),
            kill_switch: random.maybe(15, |random| random.chance(70)),
        };
        Self {
            main: level(),
            billing: level(),
            route: level(),
            limit: settings
                .limit
                .map(|limit| if random.chance(50) { limit.followed(random) } else { limit }),
            route_rate: random.maybe(50, |random| random.pick(&[1, 10])),
        }
    }

    /// Draws a later version. A reload is refused if it loosens `repeat` by leaving it out, so all
    /// versions set that at the same levels.
    fn followed(&self, random: &mut Random, settings: &Settings) -> Self {
        let mut next = Self::draw(random, settings);
        for (old, new) in [
            (&self.main, &mut next.main),
            (&self.billing, &mut next.billing),
            (&self.route, &mut next.route),
        ] {
            new.overrides.repeat = old.overrides.repeat.map(|_| random.pick(&REPEATS));
        }
        next
    }

    pub(super) fn config(&self, settings: &Settings) -> Config {
        let route = apply!(self.route, Route::new("/reports/{id}"));
        let route =
            self.route_rate.map(RateLimit::per_second).into_iter().fold(route, Route::rate_limit);
        let origin = Partition::Api.origin();
        let config = Config::new()
            .api(apply!(self.main, Api::new("main", origin)).route(route))
            .api(apply!(self.billing, Api::new("billing", format!("{origin}/billing/"))));
        let config = settings.concurrency(self.limit).into_iter().fold(config, Config::concurrency);
        self.limit
            .map(|limit| settings.rate_limit(limit))
            .into_iter()
            .fold(config, Config::rate_limit)
    }

    /// What this version sets for `call`, the most specific level first.
    pub(super) fn overrides(&self, call: &Call) -> impl Iterator<Item = &Overrides> {
        self.levels(call).map(|level| &level.overrides)
    }

    pub(super) fn kills(&self, call: &Call) -> bool {
        self.levels(call).find_map(|level| level.kill_switch).unwrap_or(false)
    }

    fn levels(&self, call: &Call) -> impl Iterator<Item = &Level> + use<'_> {
        let api = match call.partition {
            Partition::Api | Partition::Tenant => Some(&self.main),
            Partition::Billing => Some(&self.billing),
            Partition::Elsewhere => None,
        };
        call.is_on_route.then_some(&self.route).into_iter().chain(api)
    }
}
