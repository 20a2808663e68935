//! What applies to one call: its own options, then its scope's, then its target's settings.

use std::sync::Arc;
use std::time::Duration;

use http::Extensions;
use reqwest::Request;
use tokio::time::Instant;

use crate::config::{Affinity, CallOptions, Checkpoint, Layer, Settings};
use crate::idempotency::Repeat;
use crate::report::{Effect, Timeout};
use crate::scope::{self, Round, Scope};
use crate::state::PartitionName;
use crate::target::{Shared, Target};
use crate::telemetry::{SharedLabels, UserLabels};
use crate::transport::{Deadline, DefaultDeadline, Timeouts};
use crate::util::hook;

pub(crate) struct ResolvedOptions {
    pub(crate) target: Arc<Target>,
    pub(crate) scope: Option<Arc<Scope>>,
    /// The scope's round. The call of a signer or a body factory is no part of it.
    pub(crate) round: Option<Arc<Round>>,
    /// The call's options combined with the scope's, if the call has any.
    own: Option<Box<CallOptions>>,
    /// The target's settings under those options, if they give any.
    settings: Option<Box<Settings>>,
}

impl ResolvedOptions {
    /// `carried` is what the request has kept through `build()`, if the call's extensions lack it.
    #[inline]
    pub(crate) fn new(
        shared: &Shared,
        request: &Request,
        extensions: &Extensions,
        carried: Option<&Extensions>,
    ) -> Self {
        let (target, scope) = (shared.target(request), scope::current());
        let mut options = Self { target, scope, round: None, own: None, settings: None };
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
        let round = self.scope.as_ref().and_then(|scope| scope.round.clone());
        self.round = round.filter(|_| !hook::is_running());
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

    /// Only the settings among [`Self::overrides`], without the key, the partition and the like.
    pub(crate) fn given(&self) -> Option<&Layer> {
        self.overrides()?.given()
    }

    /// The timeouts of a call that starts `now`. reqwest's own `request_timeout` replaces the
    /// client's limits, as it does in reqwest.
    #[inline]
    pub(crate) fn timeouts(&self, request_timeout: Option<Duration>, now: Instant) -> Timeouts {
        let settings = self.settings();
        let Settings { given, connect_timeout, read_timeout, idle_timeout, .. } = *settings;
        let (deadline, total, read) = match request_timeout {
            None => (settings.deadline, settings.total_timeout, read_timeout),
            Some(limit) => self.limits_under_request_timeout(limit),
        };
        let (own, default) = if given.deadline { (deadline, None) } else { (None, deadline) };
        let total = total.map(|limit| Deadline::new(now, limit, Timeout::Total));
        let total = Deadline::earlier(total, self.round.as_ref().and_then(|round| round.deadline));
        let own = own.map(|limit| Deadline::new(now, limit, Timeout::Deadline));
        let of_scope = self.scope.as_ref().and_then(|scope| scope.deadline);
        let is_idle_fixed = given.idle_timeout || given.read_timeout || request_timeout.is_some();
        let idle = if given.idle_timeout { idle_timeout } else { read };
        Timeouts {
            connect: connect_timeout,
            is_connect_default: !given.connect_timeout,
            read: read.unwrap_or(Duration::MAX),
            idle: is_idle_fixed.then(|| idle.unwrap_or(Duration::MAX)),
            hard_deadline: Deadline::earlier(Deadline::earlier(total, own), of_scope),
            default_deadline: default.map(|limit| DefaultDeadline::new(now, limit)),
            total,
        }
    }

    /// The deadline, the total timeout and the read timeout of a request with a timeout of its own.
    #[inline(never)]
    fn limits_under_request_timeout(
        &self,
        timeout: Duration,
    ) -> (Option<Duration>, Option<Duration>, Option<Duration>) {
        let deadline = self.given().and_then(|layer| layer.deadline?);
        let total = self.given().and_then(|layer| layer.total_timeout?).unwrap_or(timeout);
        let read = self.settings().read_timeout.filter(|_| self.settings().given.read_timeout);
        (deadline, Some(total.min(timeout)), read)
    }

    pub(crate) fn repeat(&self) -> Repeat {
        self.settings().repeat.capped(self.scope.as_ref().and_then(|scope| scope.max_repeat))
    }

    pub(crate) fn forbids_retries(&self) -> bool {
        self.scope.as_ref().is_some_and(|scope| scope.no_retries)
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
    fn service(&self) -> Option<&Arc<str>> {
        let own = self.overrides().and_then(|options| options.service.as_ref());
        own.or(self.settings().service.as_ref())
    }

    fn operation(&self) -> Option<&Arc<str>> {
        let own = self.overrides().and_then(|options| options.operation.as_ref());
        own.or_else(|| self.target.route.as_ref()?.name.as_ref())
    }

    fn entity_id(&self) -> Option<&Arc<str>> {
        self.overrides()?.entity_id.as_ref()
    }

    fn shared(&self) -> Option<&SharedLabels> {
        let has_own = |own: &CallOptions| own.service.is_some() || own.operation.is_some();
        self.target.labels.as_ref().filter(|_| !self.overrides().is_some_and(has_own))
    }
}
