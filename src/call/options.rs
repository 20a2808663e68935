//! What applies to one call: its own options, then its scope's, then its target's settings.

use std::sync::Arc;
use std::time::Duration;

use http::Extensions;
use reqwest::Request;
use tokio::time::Instant;

use crate::config::{Affinity, CallOptions, Checkpoint, Layer, Settings};
use crate::idempotency::Repeat;
use crate::report::{Effect, Timeout};
use crate::scope::{self, Scope};
use crate::state::PartitionName;
use crate::target::{Shared, Target};
use crate::telemetry::{SharedLabels, UserLabels};
use crate::transport::{Deadline, Timeouts};

pub(crate) struct ResolvedOptions {
    pub(crate) target: Arc<Target>,
    pub(crate) scope: Option<Arc<Scope>>,
    /// The call's options combined with the scope's, if the call has any.
    own: Option<Box<CallOptions>>,
    /// The target's settings under those options, if they give any.
    settings: Option<Box<Settings>>,
}

impl ResolvedOptions {
    /// `carried` holds the extensions of the `request` itself, if the call's `extensions` lack them.
    #[inline]
    pub(crate) fn new(
        shared: &Shared,
        request: &Request,
        extensions: &Extensions,
        carried: Option<&Extensions>,
    ) -> Self {
        let (target, scope) = (shared.target(request), scope::current());
        let mut options = Self { target, scope, own: None, settings: None };
        let (own, built_with) = (extensions.get(), carried.and_then(Extensions::get));
        if own.is_some() || built_with.is_some() || options.scope.is_some() {
            options.combine(own, built_with);
        }
        options
    }

    #[inline(never)]
    fn combine(&mut self, own: Option<&CallOptions>, built_with: Option<&CallOptions>) {
        let own = built_with.map(|options| options.clone().over(own)).or_else(|| own.cloned());
        let of_scope = self.scope.as_ref().map(|scope| &scope.options);
        self.own = own.map(|own| Box::new(own.over(of_scope)));
        self.settings = self.given().map(|layer| Box::new(self.target.settings.with(layer)));
    }

    pub(crate) fn settings(&self) -> &Settings {
        self.settings.as_deref().unwrap_or(&self.target.settings)
    }

    /// What the call and its scope have set, if either exists.
    pub(crate) fn overrides(&self) -> Option<&CallOptions> {
        self.own.as_deref().or_else(|| Some(&self.scope.as_ref()?.options))
    }

    /// The settings from the table that the call and its scope give.
    pub(crate) fn given(&self) -> Option<&Layer> {
        self.overrides()?.given()
    }

    /// The value of a setting, unless every level has left it at its default.
    fn given_anywhere<T>(&self, setting: fn(&Layer) -> Option<T>) -> Option<T> {
        self.given().and_then(setting).or_else(|| setting(&self.target.given))
    }

    /// The timeouts of a call that starts `now`.
    ///
    /// `request_timeout` is reqwest's own, and replaces the client's limits as it does in reqwest.
    #[inline]
    pub(crate) fn timeouts(&self, request_timeout: Option<Duration>, now: Instant) -> Timeouts {
        let settings = self.settings();
        let (deadline, total, read) = match request_timeout {
            None => (settings.deadline, settings.total_timeout, settings.read_timeout),
            Some(limit) => self.limits_beside(limit),
        };
        let total = total.map(|limit| Deadline::new(now, limit, Timeout::Total));
        let deadline = deadline.map(|limit| Deadline::new(now, limit, Timeout::Deadline));
        let of_scope = self.scope.as_ref().and_then(|scope| scope.deadline);
        let deadline = Deadline::earlier(Deadline::earlier(total, deadline), of_scope);
        Timeouts { connect: settings.connect_timeout, read, deadline, total }
    }

    /// The deadline, the total timeout and the read timeout of a request with a timeout of its own.
    #[inline(never)]
    fn limits_beside(&self, timeout: Duration) -> (Option<Duration>, Option<Duration>, Duration) {
        let deadline = self.given().and_then(|layer| layer.deadline?);
        let total = self.given().and_then(|layer| layer.total_timeout?).unwrap_or(timeout);
        let read = self.given_anywhere(|layer| layer.read_timeout).unwrap_or(Duration::MAX);
        (deadline, Some(total.min(timeout)), read)
    }

    pub(crate) fn repeat(&self) -> Repeat {
        self.settings().repeat.capped(self.scope.as_ref().and_then(|scope| scope.max_repeat))
    }

    /// A schedule of waits implies a number of attempts, which counts unless one is given.
    pub(crate) fn max_attempts(&self) -> u32 {
        let Settings { backoff, max_attempts, .. } = self.settings();
        let given = self.given_anywhere(|layer| layer.max_attempts);
        given.or(backoff.attempts()).unwrap_or(*max_attempts)
    }

    pub(crate) fn sets_backoff(&self) -> bool {
        self.given_anywhere(|layer| layer.backoff.as_ref().map(drop)).is_some()
    }

    pub(crate) fn is_read_only(&self) -> bool {
        self.settings().read_only || self.overrides().is_some_and(|options| options.read_only)
    }

    /// What earlier calls with this request may have done.
    pub(crate) fn earlier_effect(&self) -> Effect {
        self.overrides().map_or(Effect::None, |options| options.earlier)
    }

    pub(crate) fn checkpoint(&self) -> Option<&dyn Checkpoint> {
        Some(&*self.own.as_ref()?.checkpoint.as_ref()?.0)
    }

    pub(crate) fn partition(&self) -> Option<&PartitionName> {
        self.overrides()?.partition.as_ref()
    }

    pub(crate) fn affinity(&self) -> Option<&Affinity> {
        self.overrides()?.affinity.as_ref()
    }
}

impl UserLabels for ResolvedOptions {
    fn service(&self) -> Option<&str> {
        let own = self.overrides().and_then(|options| options.service.as_deref());
        own.or(self.settings().service.as_deref())
    }

    fn operation(&self) -> Option<&str> {
        let own = self.overrides().and_then(|options| options.operation.as_deref());
        own.or_else(|| self.target.route.as_ref()?.name.as_deref())
    }

    fn entity_id(&self) -> Option<&str> {
        self.overrides()?.entity_id.as_deref()
    }

    fn shared(&self) -> Option<&SharedLabels> {
        let has_own = |own: &CallOptions| own.service.is_some() || own.operation.is_some();
        self.target.labels.as_ref().filter(|_| !self.overrides().is_some_and(has_own))
    }
}
