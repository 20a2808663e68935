//! One replica's use of the store: its thread, its keys and its heartbeat.
//!
//! All round trips run on a thread of their own. So a lock is renewed and the replica is counted
//! even while the program's runtime is busy, and a client can be used from several runtimes.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, thread};

use aws_lc_rs::digest::{Context, SHA256};
use futures_util::future::try_join_all;
use redis::{FromRedisValue, ToRedisArgs};
use tokio::runtime;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};
use uuid::Uuid;

use super::connection::{Connection, StoreError};
use super::settings::Valkey;
use crate::report::ConfigError;
use crate::util::sync::Lock;
use crate::util::time::millis;

/// The text of the script in `$file`, after the helpers that all scripts use.
macro_rules! script {
    ($file:literal) => {
        concat!(include_str!("prelude.lua"), include_str!($file))
    };
}
pub(crate) use script;

const HEARTBEAT: Duration = Duration::from_secs(1);
/// A replica is counted until it has missed this many heartbeats.
const BEATS_TO_LIVE: u32 = 3;
const WARN_EVERY: Duration = Duration::from_secs(60);

/// Keys are in groups, by the first hex digit of their digest. A cluster keeps each group on one
/// node, together with a key that tells since when that node has had the group's data.
const GROUPS: &str = "0123456789abcdef";

pub(crate) struct Store {
    link: Arc<Link>,
    runtime: runtime::Handle,
    pub(crate) lock_life: Duration,
    /// Dropping it ends the thread.
    _running: oneshot::Sender<()>,
}

/// What the store's thread shares with the [`Store`].
struct Link {
    connection: Connection,
    prefix: String,
    health: Lock<Health>,
}

struct Health {
    replicas: u32,
    /// When the first of the heartbeats that have failed was sent.
    down_since: Option<Instant>,
    warned_at: Option<Instant>,
}

/// The digest of what names a quota or a token, in hex. It shows no name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct StoreKey(pub(crate) Box<str>);

impl StoreKey {
    pub(crate) fn of<'a>(parts: impl IntoIterator<Item = &'a str>) -> Self {
        let mut digest = Context::new(&SHA256);
        for part in parts {
            digest.update(&(part.len() as u64).to_be_bytes());
            digest.update(part.as_bytes());
        }
        Self(hex::encode(digest.finish()).into())
    }
}

impl Store {
    pub(crate) fn start(valkey: &Valkey) -> Result<Arc<Self>, ConfigError> {
        valkey.validate()?;
        let health = Health { replicas: valkey.replicas, down_since: None, warned_at: None };
        let link = Arc::new(Link {
            connection: Connection::new(valkey)?,
            prefix: valkey.prefix.clone(),
            health: Lock::new(health),
        });
        let no_thread = |error| {
            let rule = format!("cannot start its thread: {error}");
            ConfigError::new("shared_state", format_args!("the client"), rule)
        };
        let own = runtime::Builder::new_current_thread().enable_all().build().map_err(no_thread)?;
        let runtime = own.handle().clone();
        let (running, stopped) = oneshot::channel();
        runtime.spawn(Arc::clone(&link).keep_beating());
        let thread = thread::Builder::new().name("resilience-store".into());
        thread.spawn(move || own.block_on(stopped)).map_err(no_thread)?;
        Ok(Arc::new(Self { link, runtime, lock_life: valkey.lock_life, _running: running }))
    }

    /// Runs `work` on the store's thread. Every request must be made there.
    pub(crate) fn spawn<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> JoinHandle<T> {
        self.runtime.spawn(work)
    }

    /// How many replicas there were when the store last answered.
    pub(crate) fn replicas(&self) -> u32 {
        self.link.health.lock().replicas
    }

    pub(crate) fn down_since(&self) -> Option<Instant> {
        self.link.health.lock().down_since
    }

    /// Runs a script. Its first key is the group's `since`, and then comes `KIND:DIGEST` for each
    /// of the `kinds`.
    pub(crate) async fn run<T: FromRedisValue>(
        &self,
        script: &str,
        kinds: &[&str],
        key: &StoreKey,
        arguments: impl ToRedisArgs,
    ) -> Result<T, StoreError> {
        let StoreKey(digest) = key;
        let names = kinds.iter().map(|kind| format!("{kind}:{digest}"));
        self.link.run(script, &digest[..1], names, arguments).await
    }
}

impl Link {
    async fn run<T: FromRedisValue>(
        &self,
        script: &str,
        group: &str,
        names: impl IntoIterator<Item = String>,
        arguments: impl ToRedisArgs,
    ) -> Result<T, StoreError> {
        let names = ["since".to_owned()].into_iter().chain(names);
        let keys = Vec::from_iter(names.map(|name| format!("{}:{{{group}}}:{name}", self.prefix)));
        let mut command = redis::cmd("EVAL");
        command.arg(script).arg(keys.len()).arg(keys).arg(arguments);
        self.connection.send(&command).await.inspect_err(|error| self.warn(error))
    }

    fn warn(&self, error: &StoreError) {
        let mut health = self.health.lock();
        if health.warned_at.is_none_or(|at| at.elapsed() >= WARN_EVERY) {
            health.warned_at = Some(Instant::now());
            drop(health);
            tracing::warn!(target: "reqwest_resilience", %error, "shared store failed (`shared_state`)");
        }
    }

    async fn keep_beating(self: Arc<Self>) {
        let id = Uuid::new_v4().simple().to_string();
        let mut counts = VecDeque::new();
        let mut must_mark_groups = true;
        loop {
            let sent = Instant::now();
            let count = self.beat(&id).await.ok();
            if let Some(count) = count {
                // After an outage, the others need a moment to be counted again.
                counts.truncate(BEATS_TO_LIVE as usize);
                counts.push_front(count);
            }
            if self.record_beat(count.and(counts.iter().copied().max()), sent) {
                tracing::info!(target: "reqwest_resilience", "shared store answers again");
            }
            must_mark_groups =
                count.is_none() || (must_mark_groups && self.mark_groups().await.is_err());
            #[cfg(feature = "metrics")]
            set_gauge(count.is_some());
            sleep(HEARTBEAT).await;
        }
    }

    async fn beat(&self, id: &str) -> Result<u32, StoreError> {
        let arguments = (id, millis(HEARTBEAT * BEATS_TO_LIVE));
        self.run(script!("beat.lua"), &GROUPS[..1], ["replicas".to_owned()], arguments).await
    }

    /// Records a heartbeat, which has failed if `replicas` is `None`. Tells whether it ends an outage.
    fn record_beat(&self, replicas: Option<u32>, sent: Instant) -> bool {
        let mut health = self.health.lock();
        let Some(replicas) = replicas else {
            health.down_since.get_or_insert(sent);
            return false;
        };
        health.replicas = replicas.max(1);
        let is_back = health.down_since.take().is_some();
        health.warned_at = health.warned_at.filter(|_| !is_back);
        is_back
    }

    /// Sets the key `since` in every group that lacks it. A group grants no lock while that key is
    /// new, so setting it early spares the first call a wait.
    async fn mark_groups(&self) -> Result<Vec<()>, StoreError> {
        let mark = |at| self.run(include_str!("prelude.lua"), &GROUPS[at..=at], [], None::<u8>);
        try_join_all((0..GROUPS.len()).map(mark)).await
    }
}

/// The gauge is set only once a second, so it can be described each time.
#[cfg(feature = "metrics")]
fn set_gauge(is_up: bool) {
    const STORE_UP: &str = "resilience.store.up";
    let description = "1 while the store of `shared_state` answers, and otherwise 0.";
    metrics::describe_gauge!(STORE_UP, description);
    metrics::gauge!(STORE_UP).set(u8::from(is_up));
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Store").finish_non_exhaustive()
    }
}
