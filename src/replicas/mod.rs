//! Limits and tokens that all replicas of a service share, in Valkey or Redis.
//!
//! | Module | Job |
//! | --- | --- |
//! | [`valkey`] | The store: its settings, its connection and its Lua scripts |
//! | [`quota`] | One replica's part in a shared limit. It implements the traits of [`crate::limit::shared`] |
//! | [`token`] | One replica's part in a shared token. It implements [`crate::auth::source::SharedToken`] |
//!
//! The rest of the crate knows this folder only through those traits.

mod quota;
mod token;
mod valkey;

use std::sync::Arc;

use self::valkey::Store;
pub use self::valkey::Valkey;
use crate::client::{Resilience, ResilienceBuilder};
use crate::limit::Quotas;
use crate::util::hook::Hook;

impl ResilienceBuilder {
    /// Gives the store for the [limits](crate::RateLimit::shared) and the
    /// [tokens](crate::Auth::shared) that all replicas of your service share. Circuits and retry
    /// budgets stay in each replica.
    ///
    /// [`build`](Self::build) then starts one thread for the store, which ends when the middleware
    /// and all its clones are gone. Each `Resilience` that is built counts as one replica.
    ///
    /// Needs the feature `valkey`.
    pub fn shared_state(mut self, valkey: Valkey) -> Self {
        self.start_store = Some(Hook(Arc::new(move || {
            let store = Store::start(&valkey)?;
            let join_token = token::joiner(Arc::clone(&store));
            Ok((Quotas::new(store), join_token))
        })));
        self
    }
}

impl Resilience {
    /// Whether the last heartbeat to the [shared store](ResilienceBuilder::shared_state) failed at
    /// any node that is in use, as for an admin page. One is sent every second. It is `false` if
    /// there is no store.
    ///
    /// Needs the feature `valkey`.
    pub fn is_store_down(&self) -> bool {
        self.0.provided.quotas.as_ref().is_some_and(|quotas| quotas.store.is_down())
    }
}
