//! Refreshes, and a replica that dies or freezes in the middle of one.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use crate::fleet::{Fleet, REPLICAS, signal};
use crate::replica::{Load, Role, Tokens};
use crate::store::Store;
use crate::support::report::Target::{AtMost, Exactly};
use crate::support::report::{self, Measure};
use crate::vendor::{Books, Vendor};

/// The default.
const LOCK_LIFE: Duration = Duration::from_secs(5);
const SLOW: Duration = Duration::from_millis(300);

pub(crate) async fn all() {
    let measures = [
        Measure::new(|it: &Run| f64::from(it.refreshes), 0, " refreshes").must_be(Exactly(100.0)),
        Measure::new(|it: &Run| f64::from(it.spent_twice), 0, " spent twice").must_be(Exactly(0.0)),
        Measure::new(|it: &Run| it.failures as f64, 0, " calls fail").must_be(Exactly(0.0)),
    ];
    let (shared, local) = tokio::join!(expiries(true), expiries(false));
    let scenario =
        "Single-use refresh tokens; 100 expiries; the issuer takes 300 ms, and once 12 s";
    report::compare(scenario, &measures, &shared, [Some(local)]);

    let measures = [
        Measure::new(|it: &Loss| it.delay.as_secs_f64(), 2, " s until another refreshes")
            .must_be(AtMost(LOCK_LIFE.as_secs_f64())),
        Measure::new(|it: &Loss| it.late_uses as f64, 0, " uses of the late token")
            .must_be(Exactly(0.0)),
        Measure::new(|it: &Loss| it.failures as f64, 0, " calls fail").must_be(Exactly(0.0)),
    ];
    for (what, name) in [("killed", "KILL"), ("frozen, and wakes later", "STOP")] {
        let scenario = format!("The holder of the lock is {what}");
        report::compare_or("", &scenario, &measures, &lose_the_holder(name).await, [None]);
    }
}

struct Run {
    refreshes: u32,
    spent_twice: u32,
    failures: usize,
}

async fn expiries(is_shared: bool) -> Run {
    let world = World::start(is_shared, Tokens::Rotating).await;
    let before = world.vendor.books().clone();
    for round in 0..100 {
        let takes = if round == 50 { Duration::from_secs(12) } else { SLOW };
        let expired = world.expire(takes);
        world.until(|books| books.tokens_used.last() > Some(&expired)).await;
        // Time for every replica to get the token, and for the calls that waited to use it.
        sleep(SLOW + takes).await;
    }
    let books = world.vendor.books();
    let (refreshes, spent_twice) = (books.newest - before.newest, books.spent_twice);
    Run { refreshes, spent_twice, failures: world.failures() }
}

struct Loss {
    delay: Duration,
    late_uses: usize,
    failures: usize,
}

async fn lose_the_holder(by_signal: &str) -> Loss {
    let mut world = World::start(true, Tokens::Plain).await;
    let late = world.expire(Duration::from_secs(3)) + 1;
    world.until(|books| books.newest == late).await;
    sleep(Duration::from_millis(1500)).await;
    let holder = world.vendor.books().last_asker;
    signal(by_signal, holder);
    let lost = Instant::now();
    world.vendor.books().issuer_takes = SLOW;
    world.until(|books| books.newest > late).await;
    let delay = lost.elapsed();

    sleep(Duration::from_secs(2)).await;
    signal("CONT", holder);
    sleep(Duration::from_secs(2)).await;
    // New replicas take whatever the store holds.
    world.fleet.add(2, &world.role);
    sleep(Duration::from_secs(2)).await;
    let late_uses = world.vendor.books().tokens_used.iter().filter(|it| **it == late).count();
    Loss { delay, late_uses, failures: world.failures() }
}

struct World {
    fleet: Fleet,
    vendor: Arc<Vendor>,
    role: Role,
    _store: Store,
}

impl World {
    /// Returns when all have a token.
    async fn start(is_shared: bool, tokens: Tokens) -> Self {
        let (store, mut fleet) = (Store::start().await, Fleet::new());
        let (vendor, api) = Vendor::start(u32::MAX, fleet.start);
        let shared = is_shared.then(|| store.url());
        let role = Role { api, store: shared, limit: None, tokens, load: Load::Arrivals(50.0) };
        fleet.add(REPLICAS, &role);
        sleep(LOCK_LIFE + Duration::from_secs(2)).await;
        Self { fleet, vendor, role, _store: store }
    }

    /// Ends every access token, and gives the newest of them.
    fn expire(&self, issuer_takes: Duration) -> u32 {
        let books = &mut *self.vendor.books();
        (books.expired, books.issuer_takes) = (books.newest, issuer_takes);
        books.newest
    }

    async fn until(&self, holds: impl Fn(&Books) -> bool) {
        let waiting = async {
            while !holds(&self.vendor.books()) {
                sleep(Duration::from_millis(2)).await;
            }
        };
        timeout(Duration::from_secs(60), waiting).await.expect("the replicas get a new token");
    }

    fn failures(&self) -> usize {
        self.fleet.calls().iter().filter(|(_, call)| !call.succeeded).count()
    }
}
