//! A quota of 200 calls in each second, and a limit of 190.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;

use crate::fleet::{Fleet, REPLICAS, signal};
use crate::replica::{Call, Load, Role, Tokens};
use crate::store::Store;
use crate::support::report::Target::{AtLeast, AtMost, Exactly, Under};
use crate::support::report::{self, Measure};
use crate::vendor::Vendor;

const QUOTA: u32 = 200;
const LIMIT: u32 = 190;
const BUSY: Load = Load::Callers(4);

/// A new store grants no lock for 5 s. Measuring starts after that.
const START: u64 = 8;
const END: u64 = 38;
/// When something happens in a run, and when it is undone.
const EVENTS: [u64; 2] = [14, 24];

const USED: Measure<Run> = Measure::new(|it| it.used(START..END) * 100.0, 1, "% used");
const THROTTLED: Measure<Run> = Measure::new(Run::percent_throttled, 2, "% 429s");

pub(crate) async fn all() {
    let steady = [USED.must_be(AtLeast(90.0)), THROTTLED.must_be(Under(1.0))];
    compare("All eight are busy", &steady, async |world| world.fleet.add(REPLICAS, &world.role))
        .await;
    compare("One is busy", &steady, async |world| {
        world.fleet.add(REPLICAS - 1, &Role { load: Load::Callers(0), ..world.role.clone() });
        world.fleet.add(1, &world.role);
    })
    .await;

    let settled = Measure::new(Run::seconds_to_settle, 0, " s to settle").must_be(AtMost(10.0));
    let [used, throttled] = steady;
    compare(
        "Four more join, and then eight are killed",
        &[used, throttled, settled],
        async |world| {
            world.fleet.add(REPLICAS, &world.role);
            world.fleet.until_second(EVENTS[0]).await;
            world.fleet.add(4, &world.role);
            world.fleet.until_second(EVENTS[1]).await;
            world.fleet.replicas.truncate(4);
        },
    )
    .await;

    outage("is killed for 10 s, and restarts empty", Store::kill, Store::restart).await;
    let send = |name, store: &mut Store| signal(name, store.process.id());
    outage("hangs for 10 s", |store| send("STOP", store), async |store| send("CONT", store)).await;
    outage("restarts empty at once", |_| {}, Store::restart).await;
    round_trips().await;
}

async fn outage(what: &str, begin: impl Fn(&mut Store), end: impl AsyncFn(&mut Store)) {
    let measures = [
        USED,
        THROTTLED.must_be(Under(2.0)),
        Measure::new(Run::failures, 0, " fail").must_be(Exactly(0.0)),
        Measure::new(Run::added_wait, 2, " s more at worst").must_be(AtMost(1.0)),
    ];
    compare(&format!("The store {what}"), &measures, async |world| {
        world.fleet.add(REPLICAS, &Role { tokens: Tokens::Plain, ..world.role.clone() });
        world.fleet.until_second(EVENTS[0]).await;
        begin(&mut world.store);
        world.fleet.until_second(EVENTS[1]).await;
        end(&mut world.store).await;
    })
    .await;
}

async fn round_trips() {
    let measures = [
        Measure::new(|it: &Run| it.used(START..END) * f64::from(LIMIT), 0, " calls a second"),
        Measure::new(|it: &Run| it.calls_for_a_round_trip, 0, " for each round trip")
            .must_be(AtLeast(5.0)),
    ];
    for (name, limit, load) in [
        ("The limit is 10,000 a second, and 5,000 calls arrive", 10_000, Load::Arrivals(625.0)),
        ("The limit is 5,000 a second, and all are busy", 5000, Load::Callers(32)),
    ] {
        let story = async |world: &mut World| {
            world.fleet.add(REPLICAS, &Role { limit: Some(limit), load, ..world.role.clone() });
        };
        report::compare_or("", name, &measures, &World::run(true, u32::MAX, &story).await, [None]);
    }
}

async fn compare(scenario: &str, measures: &[Measure<Run>], story: impl AsyncFn(&mut World)) {
    let mut runs =
        join_all([true, false].map(|is_shared| World::run(is_shared, QUOTA, &story))).await;
    let local = runs.pop();
    report::compare(scenario, measures, &runs[0], [local]);
}

struct World {
    store: Store,
    fleet: Fleet,
    vendor: Arc<Vendor>,
    role: Role,
}

struct Run {
    seconds: Vec<[u32; 2]>,
    calls: Vec<(Duration, Call)>,
    calls_for_a_round_trip: f64,
}

impl World {
    async fn run(is_shared: bool, quota: u32, story: &impl AsyncFn(&mut Self)) -> Run {
        let (store, fleet) = (Store::start().await, Fleet::new());
        let (vendor, api) = Vendor::start(quota, fleet.start);
        let shared = is_shared.then(|| store.url());
        let role =
            Role { api, store: shared, limit: Some(LIMIT), tokens: Tokens::None, load: BUSY };
        let mut world = Self { store, fleet, vendor, role };
        story(&mut world).await;
        world.fleet.until_second(END + 1).await;
        let (calls, seconds) = (world.fleet.calls(), world.vendor.books().seconds.clone());
        let calls_for_a_round_trip = calls.len() as f64 / world.store.round_trips().await;
        Run { seconds, calls, calls_for_a_round_trip }
    }
}

impl Run {
    fn totals(&self, seconds: Range<u64>) -> [f64; 2] {
        let seconds = &self.seconds[seconds.start as usize..seconds.end as usize];
        [0, 1].map(|column| seconds.iter().map(|it| f64::from(it[column])).sum())
    }

    /// The part of the limit that was served.
    fn used(&self, seconds: Range<u64>) -> f64 {
        self.totals(seconds.clone())[0] / f64::from(LIMIT) / seconds.count() as f64
    }

    fn percent_throttled(&self) -> f64 {
        let [served, throttled] = self.totals(START..END);
        throttled * 100.0 / (served + throttled)
    }

    /// The longest time from an event until every second uses 90% of the limit, with no 429.
    fn seconds_to_settle(&self) -> f64 {
        let is_bad = |at: &u64| self.used(*at..at + 1) < 0.9 || self.totals(*at..at + 1)[1] > 0.0;
        let times =
            [EVENTS[0]..EVENTS[1], EVENTS[1]..END].map(|span| match span.clone().rfind(is_bad) {
                Some(last) if last + 1 == span.end => f64::INFINITY,
                last => last.map_or(0.0, |last| (last + 1 - span.start) as f64),
            });
        times[0].max(times[1])
    }

    fn failures(&self) -> f64 {
        self.calls.iter().filter(|(_, call)| !call.succeeded).count() as f64
    }

    /// The slowest call after the first event, less the mean call before it.
    fn added_wait(&self) -> f64 {
        let times = |seconds: Range<u64>| {
            let calls = self.calls.iter().filter(move |(at, _)| seconds.contains(&at.as_secs()));
            calls.map(|(_, call)| call.took.as_secs_f64())
        };
        let before = times(START..EVENTS[0]);
        times(EVENTS[0]..END).fold(0.0, f64::max)
            - before.clone().sum::<f64>() / before.count() as f64
    }
}
