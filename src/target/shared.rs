//! What all clones of a `Resilience` share, and how a reload replaces its settings.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard};
use std::{fmt, mem};

use reqwest::Request;
use tokio::sync::futures::OwnedNotified;
use tokio::time::Instant;
use url::Url;

use super::level::Target;
use super::loosening;
use super::snapshot::{Provided, Snapshot};
use super::wake::{self, Listeners};
use crate::config::Config;
use crate::report::ConfigError;
use crate::telemetry::{self, Telemetry};
use crate::transport::KnownClients;
use crate::util::sync::Lock;

pub(crate) struct Shared {
    snapshot: RwLock<Arc<Snapshot>>,
    /// The snapshot's generation, so that a call can see a reload without taking the lock.
    generation: AtomicU64,
    waiters: AtomicU64,
    pub(crate) clients: KnownClients,
    pub(crate) telemetry: Telemetry,
    /// The builder's settings. The lock is held during a reload, so that each snapshot takes its
    /// state from the one just before it.
    code: Lock<Config>,
    pub(crate) provided: Provided,
}

impl Shared {
    pub(crate) fn new(
        code: Config,
        provided: Provided,
        telemetry: Telemetry,
        config: &Config,
    ) -> Result<Self, ConfigError> {
        Ok(Self {
            snapshot: RwLock::new(Arc::new(Snapshot::new(config.over(&code)?, &provided, None)?)),
            generation: AtomicU64::new(0),
            waiters: AtomicU64::new(0),
            clients: KnownClients::default(),
            telemetry,
            code: Lock::new(code),
            provided,
        })
    }

    pub(crate) fn reload(&self, config: &Config) -> Result<(), ConfigError> {
        let code = self.code.lock();
        // All that can fail or take time comes before the swap, and the old snapshot is dropped
        // after it. So calls wait only for the swap of one pointer.
        let new = {
            let old = self.snapshot();
            let new = Snapshot::new(config.over(&code)?, &self.provided, Some(&old))?;
            loosening::check(&old, config, &new).map(|()| Arc::new(new))?
        };
        let old = {
            let mut current = self.snapshot.write().unwrap_or_else(PoisonError::into_inner);
            self.generation.store(new.default.generation, Release);
            mem::replace(&mut *current, Arc::clone(&new))
        };
        drop(code);
        wake::queued_calls(&old, &new);
        telemetry::reloaded(new.apis.len(), old.apis.len());
        Ok(())
    }

    pub(crate) fn snapshot(&self) -> Arc<Snapshot> {
        Arc::clone(&self.read())
    }

    pub(crate) fn target(&self, request: &Request) -> Arc<Target> {
        Arc::clone(self.read().find(request.url(), Some(request.method())))
    }

    pub(crate) fn is_current(&self, target: &Target) -> bool {
        target.generation == self.generation.load(Acquire)
    }

    /// The listeners that a queued call to `url` belongs to, and a future that completes when a
    /// reload wakes them all. Both are made under the lock, so no reload can fall between them.
    pub(crate) fn listen(&self, url: &Url, now: Instant) -> (Arc<Listeners>, OwnedNotified) {
        let snapshot = self.read();
        let cells = snapshot.find(url, None).cells_of(url, None, now);
        let listeners = cells.own.listeners.get_or_init(Arc::default);
        (Arc::clone(listeners), Arc::clone(&listeners.all).notified_owned())
    }

    /// A unique number for a call that joins a queue. Later calls get higher ones.
    pub(crate) fn next_waiter(&self) -> u64 {
        self.waiters.fetch_add(1, Relaxed)
    }

    fn read(&self) -> RwLockReadGuard<'_, Arc<Snapshot>> {
        self.snapshot.read().unwrap_or_else(PoisonError::into_inner)
    }
}

impl fmt::Debug for Shared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.snapshot().config.fmt(f)
    }
}
