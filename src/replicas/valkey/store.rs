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

use super::connection::Connection;
use super::{StoreError, Valkey};
use crate::report::ConfigError;
use crate::telemetry;
use crate::util::sync::Lock;
use crate::util::time::millis;

/// Joins the helpers that all scripts have to the one in this file.
macro_rules! script {
    ($file:literal) => {
        concat!(include_str!("prelude.lua"), include_str!($file))
    };
}
pub(super) use script;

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
    state: Lock<LinkState>,
}

struct LinkState {
    replicas: u32,
    /// When the first of the heartbeats that have failed was sent.
    down_since: Option<Instant>,
    warned_at: Option<Instant>,
}

/// The digest of what names a quota or a token, in hex. It shows no name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct StoreKey(pub(super) Box<str>);

impl StoreKey {
    pub(crate) fn of<'a>(parts: impl IntoIterator<Item = &'a str>) -> Self {
        let mut digest = Context::new(&SHA256);
        for part in parts {
            digest.update(&(part.len() as u64).to_be_bytes());
            digest.update(part.as_bytes());
        }
        Self(hex::encode(digest.finish()).into())
    }

    pub(crate) fn as_bytes(&self) -> &[u8] {
        self.0.as_bytes()
    }
}

impl Store {
    pub(crate) fn start(valkey: &Valkey) -> Result<Arc<Self>, ConfigError> {
        valkey.validate()?;
        let state = LinkState { replicas: valkey.replicas, down_since: None, warned_at: None };
        let link = Arc::new(Link {
            connection: Connection::new(valkey)?,
            prefix: valkey.prefix.clone(),
            state: Lock::new(state),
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
        self.link.state.lock().replicas
    }

    pub(crate) fn down_since(&self) -> Option<Instant> {
        self.link.state.lock().down_since
    }

    /// Runs a script. Its keys are that of the group, and then one of each of these `kinds`.
    pub(super) async fn run<T: FromRedisValue>(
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
        let mut state = self.state.lock();
        if state.warned_at.is_none_or(|at| at.elapsed() >= WARN_EVERY) {
            state.warned_at = Some(Instant::now());
            drop(state);
            telemetry::store_failed(error);
        }
    }

    async fn keep_beating(self: Arc<Self>) {
        let id = Uuid::new_v4().simple().to_string();
        let mut counts = VecDeque::new();
        let mut is_new = true;
        loop {
            let sent = Instant::now();
            let count = self.beat(&id).await.ok();
            if let Some(count) = count {
                // After an outage, the others need a moment to be counted again.
                counts.truncate(BEATS_TO_LIVE as usize);
                counts.push_front(count);
            }
            if self.record_beat(count.and(counts.iter().copied().max()), sent) {
                telemetry::store_is_back();
            }
            is_new = count.is_none() || (is_new && self.mark_groups().await.is_err());
            telemetry::store_checked(count.is_some());
            sleep(HEARTBEAT).await;
        }
    }

    async fn beat(&self, id: &str) -> Result<u32, StoreError> {
        let arguments = (id, millis(HEARTBEAT * BEATS_TO_LIVE));
        self.run(script!("beat.lua"), &GROUPS[..1], ["replicas".to_owned()], arguments).await
    }

    /// Tells whether the store has come back.
    fn record_beat(&self, replicas: Option<u32>, sent: Instant) -> bool {
        let mut state = self.state.lock();
        let Some(replicas) = replicas else {
            state.down_since.get_or_insert(sent);
            return false;
        };
        state.replicas = replicas.max(1);
        let is_back = state.down_since.take().is_some();
        state.warned_at = state.warned_at.filter(|_| !is_back);
        is_back
    }

    /// Starts the clock of every group that has none, so that the first call need not wait for it.
    async fn mark_groups(&self) -> Result<Vec<()>, StoreError> {
        let mark = |at| self.run(include_str!("prelude.lua"), &GROUPS[at..=at], [], None::<u8>);
        try_join_all((0..GROUPS.len()).map(mark)).await
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Store").finish_non_exhaustive()
    }
}
