//! One replica's use of the store: its thread and its keys.
//!
//! All round trips run on a thread of their own. So a lock is renewed and the replica is counted
//! even while the program's runtime is busy, and a client can be used from several runtimes.

use std::sync::Arc;
use std::time::Duration;
use std::{fmt, thread};

use aws_lc_rs::digest::{Context, SHA256};
use redis::{FromRedisValue, ToRedisArgs};
use tokio::runtime;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::Instant;

use super::group::{GROUPS, Group};
use super::router::Router;
use super::script::{Invocation, Script};
use super::settings::Valkey;
use crate::report::ConfigError;
use crate::util::sync::Lock;

const WARN_EVERY: Duration = Duration::from_secs(60);

pub(crate) struct Store {
    pub(super) link: Arc<Link>,
    runtime: runtime::Handle,
    pub(crate) lock_life: Duration,
    /// Dropping it ends the thread.
    _running: oneshot::Sender<()>,
}

/// What the store's thread shares with the [`Store`].
pub(super) struct Link {
    pub(super) router: Router,
    prefix: String,
    pub(super) groups: [Group; GROUPS],
    pub(super) replicas: Lock<u32>,
    pub(super) warned_at: Lock<Option<Instant>>,
}

/// Why a request to the store failed. Its text holds no password.
#[derive(Clone, Debug)]
pub(crate) struct StoreError(pub(crate) String);

/// The digest of what names a quota or a token, in hex. It shows no name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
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

    pub(super) fn group(&self) -> usize {
        usize::from_str_radix(&self.0[..1], 16).expect("the digest is in hex")
    }
}

impl Store {
    pub(crate) fn start(valkey: &Valkey) -> Result<Arc<Self>, ConfigError> {
        valkey.validate()?;
        let unusable = |error: &dyn fmt::Display| {
            let rule = format!("cannot be used: {error}");
            ConfigError::new("shared_state", format_args!("the store"), rule)
        };
        let link = Arc::new(Link {
            router: Router::new(valkey).map_err(|error| unusable(&error))?,
            prefix: valkey.prefix.clone(),
            groups: [(); GROUPS].map(|()| Group::new()),
            replicas: Lock::new(valkey.replicas),
            warned_at: Lock::new(None),
        });
        let no_thread = |error| unusable(&format_args!("its thread does not start: {error}"));
        let own = runtime::Builder::new_current_thread().enable_all().build().map_err(no_thread)?;
        let runtime = own.handle().clone();
        let (running, stopped) = oneshot::channel();
        runtime.spawn(Arc::clone(&link).keep_beating());
        runtime.spawn(Arc::clone(&link).keep_discovering());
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
        *self.link.replicas.lock()
    }

    /// Since when the node that has `key` has answered no heartbeat.
    pub(crate) fn down_since(&self, key: &StoreKey) -> Option<Instant> {
        self.link.group_of(key).health.lock().down_since
    }

    pub(crate) fn is_any_node_down(&self) -> bool {
        self.link.is_down()
    }
}

impl Link {
    pub(super) fn group_of(&self, key: &StoreKey) -> &Group {
        &self.groups[key.group()]
    }

    pub(super) fn is_down(&self) -> bool {
        self.groups.iter().any(|group| group.health.lock().down_since.is_some())
    }

    /// Runs a script. Its keys are the group's `since`, for `prelude.lua`, and then `names`. After
    /// its own `arguments` it gets one more, for `era.lua`.
    pub(super) async fn run<T: FromRedisValue>(
        &self,
        script: &'static Script,
        group: usize,
        names: &[&str],
        arguments: impl ToRedisArgs,
    ) -> Result<T, StoreError> {
        let names = ["since"].iter().chain(names);
        let keys =
            Vec::from_iter(names.map(|name| format!("{}:{{{group:x}}}:{name}", self.prefix)));
        let has_seen_an_era = self.groups[group].health.lock().era.is_some();
        let arguments = (keys.len(), keys, arguments, has_seen_an_era).to_redis_args();
        let invocation = Invocation { script, arguments };
        self.router.run(group, &invocation).await.inspect_err(|error| self.warn(error))
    }

    pub(super) fn warn(&self, error: &StoreError) {
        let mut warned_at = self.warned_at.lock();
        if warned_at.is_none_or(|at| at.elapsed() >= WARN_EVERY) {
            *warned_at = Some(Instant::now());
            drop(warned_at);
            tracing::warn!(target: "reqwest_resilience", %error, "shared store failed (`shared_state`)");
        }
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Store").finish_non_exhaustive()
    }
}

impl fmt::Display for StoreError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
