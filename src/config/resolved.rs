//! What applies to one call: its own options, then its scope's, then its target's settings.
//!
//! Most calls set nothing, so nothing is copied or combined until a value is asked for.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::{Affinity, CallOptions, Settings, Target, defaults};
use crate::call::Checkpoint;
use crate::report::{ConfigError, Timeout};
use crate::retry::{Backoff, Hedge, Repeat};
use crate::scope::Scope;
use crate::state::PartitionName;
use crate::transport::{Deadline, Timeouts};

pub(crate) struct ResolvedOptions {
    pub(crate) target: Arc<Target>,
    pub(crate) scope: Option<Arc<Scope>>,
    /// The call's options combined with the scope's, if the call has any.
    own: Option<Box<CallOptions>>,
}

impl ResolvedOptions {
    #[inline]
    pub(crate) fn new(
        target: Arc<Target>,
        scope: Option<Arc<Scope>>,
        own: Option<&CallOptions>,
    ) -> Self {
        let own = own.map(|own| combine(own, scope.as_deref()));
        Self { target, scope, own }
    }

    #[inline]
    pub(crate) fn settings(&self) -> &Settings {
        &self.target.settings
    }

    /// What the call and its scope have set, if either exists.
    #[inline]
    pub(crate) fn overrides(&self) -> Option<&CallOptions> {
        self.own.as_deref().or_else(|| Some(&self.scope.as_ref()?.options))
    }

    #[inline]
    pub(crate) fn checkpoint(&self) -> Option<&dyn Checkpoint> {
        Some(&*self.own.as_ref()?.checkpoint.as_ref()?.0)
    }

    #[inline]
    fn get<'a, T>(&'a self, field: impl FnOnce(&'a CallOptions) -> Option<T>) -> Option<T> {
        self.overrides().and_then(field)
    }

    /// Checks the overrides. The target's settings were checked when they were loaded.
    #[inline]
    pub(crate) fn validate(&self) -> Result<(), ConfigError> {
        self.overrides().map_or(Ok(()), CallOptions::validate)
    }

    /// The timeouts of a call that starts `now`.
    ///
    /// `request_timeout` is reqwest's own, and replaces the client's limits as it does in reqwest.
    #[inline]
    pub(crate) fn timeouts(&self, request_timeout: Option<Duration>, now: Instant) -> Timeouts {
        let settings = self.settings();
        let (deadline, total, read) = match request_timeout {
            Some(_) => (None, None, Duration::MAX),
            None => (settings.deadline, settings.total_timeout, defaults::READ_TIMEOUT),
        };
        let total = self.get(|it| it.total_timeout).or(total).into_iter().chain(request_timeout);
        let total = total.min().map(|limit| Deadline::new(now, limit, Timeout::Total));
        let deadline = self.get(|it| it.deadline).unwrap_or(deadline);
        let deadline = deadline.map(|limit| Deadline::new(now, limit, Timeout::Deadline));
        let of_scope = self.scope.as_ref().and_then(|scope| scope.deadline);
        Timeouts {
            connect: self.get(|it| it.connect_timeout).unwrap_or(settings.connect_timeout),
            read: self.get(|it| it.read_timeout).or(settings.read_timeout).unwrap_or(read),
            deadline: Deadline::earlier(Deadline::earlier(total, deadline), of_scope),
            total,
        }
    }

    #[inline]
    pub(crate) fn repeat(&self) -> Repeat {
        let repeat = self.get(|it| it.repeat).unwrap_or(self.settings().repeat);
        repeat.capped(self.scope.as_ref().and_then(|scope| scope.max_repeat))
    }

    pub(crate) fn backoff(&self) -> &Backoff {
        self.get(|it| it.backoff.as_ref()).unwrap_or(&self.settings().backoff)
    }

    pub(crate) fn max_attempts(&self) -> u32 {
        let set = self.get(|it| it.max_attempts).or(self.settings().max_attempts);
        set.or(self.backoff().attempts()).unwrap_or(defaults::MAX_ATTEMPTS)
    }

    #[inline]
    pub(crate) fn hedge(&self) -> Option<&Hedge> {
        self.get(|it| it.hedge.as_ref()).unwrap_or(&self.settings().hedge).as_ref()
    }

    #[inline]
    pub(crate) fn cost(&self) -> u64 {
        self.get(|it| it.cost).unwrap_or(self.settings().cost)
    }

    #[inline]
    pub(crate) fn is_background(&self) -> bool {
        self.get(|it| it.background).unwrap_or(self.settings().background)
    }

    pub(crate) fn max_queue_wait(&self) -> Option<Duration> {
        self.get(|it| it.max_queue_wait).or(self.settings().max_queue_wait)
    }

    #[inline]
    pub(crate) fn is_read_only(&self) -> bool {
        self.settings().read_only || self.overrides().is_some_and(|it| it.read_only)
    }

    #[inline]
    pub(crate) fn partition(&self) -> Option<&PartitionName> {
        self.get(|it| it.partition.as_ref())
    }

    #[inline]
    pub(crate) fn affinity(&self) -> Option<&Affinity> {
        self.get(|it| it.affinity.as_ref())
    }

    pub(crate) fn service(&self) -> Option<&str> {
        self.get(|it| it.service.as_deref()).or(self.settings().api.service.as_deref())
    }

    pub(crate) fn operation(&self) -> Option<&str> {
        self.get(|it| it.operation.as_deref()).or(self.settings().operation.as_deref())
    }

    pub(crate) fn entity_id(&self) -> Option<&str> {
        self.get(|it| it.entity_id.as_deref())
    }
}

#[inline(never)]
fn combine(own: &CallOptions, scope: Option<&Scope>) -> Box<CallOptions> {
    Box::new(match scope {
        Some(scope) => own.clone().or(&scope.options),
        None => own.clone(),
    })
}
