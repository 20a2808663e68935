//! What all clones of a `Resilience` share.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use crate::auth::{Auth, TokenStore};
use crate::config::{Config, Snapshot};
use crate::telemetry::Telemetry;

pub(crate) struct Shared {
    pub(crate) snapshot: Snapshot,
    pub(crate) telemetry: Telemetry,
    /// Whether `prepare` has been called. Nothing else is known about the reqwest client.
    pub(crate) is_prepared: AtomicBool,
    waiters: AtomicU64,
    code: Config,
}

impl Shared {
    pub(super) fn new(code: Config, auths: Vec<Auth>) -> Self {
        let telemetry = Telemetry::default();
        let store = |auth| Arc::new(TokenStore::new(auth, telemetry.clone()));
        let tokens = Vec::from_iter(auths.into_iter().map(store));
        Self {
            snapshot: Snapshot::new(&code, &tokens),
            telemetry,
            is_prepared: AtomicBool::new(false),
            waiters: AtomicU64::new(0),
            code,
        }
    }

    /// The number of a call that starts to wait for a rate limit.
    pub(crate) fn next_waiter(&self) -> u64 {
        self.waiters.fetch_add(1, Relaxed)
    }
}

impl fmt::Debug for Shared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.code.fmt(f)
    }
}
