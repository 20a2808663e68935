//! Playing one scenario.

use std::future::ready;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard};
use std::time::Duration;

use futures_util::future;
use reqwest::dns::{Name, Resolve, Resolving};
use reqwest_middleware::ClientBuilder;
use reqwest_resilience::Auth;
use reqwest_resilience::testing::Repeatable;
use tokio::runtime::{Builder, Handle};
use tokio::time::{Instant, sleep};

use super::call::Partition;
use super::issuer::Issuer;
use super::scenario::{Phase, Scenario};
use super::server::Server;
use super::trace::{Change, Seen, Trace};
use super::{caller, join, logs, pause, signer};

/// Outlasts every pause, open circuit and refresh, and refills any budget.
const REST: Duration = Duration::from_secs(10 * 60);

/// Only a failure to connect gets this far, so that its error is reqwest's own.
pub(super) static HTTP: LazyLock<reqwest::Client> =
    LazyLock::new(|| reqwest::Client::builder().no_proxy().dns_resolver(NoHosts).build().unwrap());

/// What the parties to a run share.
pub(super) struct World {
    pub(super) scenario: Scenario,
    start: Instant,
    seen: Mutex<Seen>,
}

impl World {
    /// All times in a trace are since the start of the run.
    pub(super) fn now(&self) -> Duration {
        self.start.elapsed()
    }

    pub(super) fn seen(&self) -> MutexGuard<'_, Seen> {
        self.seen.lock().unwrap()
    }
}

pub(super) fn run(seed: u64) -> Trace {
    let _repeatable = Repeatable::with_seed(seed);
    let runtime = Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    let (trace, logs) = logs::capture(|| runtime.block_on(play(Scenario::draw(seed))));
    Trace { logs, ..trace }
}

async fn play(scenario: Scenario) -> Trace {
    let world = Arc::new(World { scenario, start: Instant::now(), seen: Mutex::default() });
    let Scenario { settings, apis, calls, .. } = &world.scenario;

    let witness = Arc::clone(&world);
    let mut builder = settings.builder(move |change| {
        let mut seen = witness.seen();
        let after_exchanges = seen.exchanges.len();
        seen.changes.push(Change {
            partition: Partition::of(change.origin(), change.api(), change.partition()),
            state: change.state(),
            at: witness.now(),
            after_exchanges,
        });
    });
    if settings.auth {
        let auth = Auth::bearer(Partition::Api.origin(), Issuer(Arc::clone(&world)));
        builder =
            builder.auth(settings.refresh_timeout.into_iter().fold(auth, Auth::refresh_timeout));
    }
    if settings.signer {
        let world = Arc::clone(&world);
        builder =
            builder.signer(Partition::Api.origin(), move |it| signer::sign(Arc::clone(&world), it));
    }
    let mut configs = apis.iter().flat_map(|it| &it.versions).map(|it| it.config(settings));
    let resilience = builder.config(configs.next().unwrap_or_default()).build().unwrap();
    let client = ClientBuilder::new(HTTP.clone())
        .with(resilience.clone())
        .with(Server(Arc::clone(&world)))
        .build();

    let mut reload = || {
        if let Some(config) = configs.next() {
            resilience.reload(config).unwrap();
            world.seen().reloads.push(world.now());
        }
    };
    let mut endings = Vec::new();
    for phase in Phase::ALL {
        world.seen().phase = phase;
        let ids = (0..calls.len()).filter(|&id| calls[id].0 == phase);
        let calls = join::in_order(ids.map(|id| caller::make(&client, &world, id)));
        let reloads = async {
            for &wait in apis.iter().flat_map(|it| &it.waits).filter(|_| phase == Phase::Storm) {
                pause(wait).await;
                reload();
            }
        };
        endings.extend(future::join(calls, reloads).await.0);
        reload();
        sleep(REST).await;
    }
    Trace {
        scenario: world.scenario.clone(),
        seen: std::mem::take(&mut world.seen()),
        endings,
        logs: String::new(),
        debug_output: format!("{resilience:?}"),
        tasks_left: Handle::current().metrics().num_alive_tasks(),
    }
}

struct NoHosts;

impl Resolve for NoHosts {
    fn resolve(&self, _: Name) -> Resolving {
        Box::pin(ready(Err("no such host".into())))
    }
}
