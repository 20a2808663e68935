//! What the builder collects, and the state that all clones of a `Resilience` share.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use http::HeaderName;
use tokio::time::Instant;

use crate::auth::{Auth, TokenStore};
use crate::breaker::settings::CircuitBreaker;
use crate::config::options::{CallOptions, require_above_zero};
use crate::config::resolved::ResolvedOptions;
use crate::limit::limiter::Limiter;
use crate::limit::settings::RateLimit;
use crate::report::{ConfigError, require};
use crate::retry::budget::RetryBudget;
use crate::retry::budgets::Health;
use crate::retry::classify::{Outcome, Verdict};
use crate::retry::retry_after;
use crate::state::Table;
use crate::telemetry::Telemetry;
use crate::util::hook::Hook;
use crate::util::origin::Origin;

type Classifier = dyn Fn(&Outcome<'_>) -> Option<Verdict> + Send + Sync;

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    /// Those that a call can override. [`ResolvedOptions`] applies their defaults.
    pub(crate) options: CallOptions,
    pub(crate) idempotency_keys: bool,
    pub(crate) max_retries_on_500: u32,
    pub(crate) max_retry_after: Duration,
    pub(crate) classifier: Option<Hook<Classifier>>,
    pub(crate) classifier_peek: usize,
    pub(crate) key_headers: Vec<(Origin, HeaderName)>,
    pub(crate) auths: Vec<Auth>,
    pub(crate) budget: RetryBudget,
    pub(crate) breaker: Option<CircuitBreaker>,
    pub(crate) rate_limit: Option<RateLimit>,
    pub(crate) origin_rate_limits: Vec<(Origin, RateLimit)>,
    pub(crate) peers: Vec<Origin>,
    pub(crate) max_partitions: usize,
    pub(crate) replay_limit: usize,
    pub(crate) read_ahead_limit: usize,
    pub(crate) full_urls_in_errors: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            options: CallOptions::new(),
            idempotency_keys: false,
            max_retries_on_500: 1,
            max_retry_after: retry_after::DEFAULT_MAX,
            classifier: None,
            classifier_peek: 0,
            key_headers: Vec::new(),
            auths: Vec::new(),
            budget: RetryBudget::default(),
            breaker: None,
            rate_limit: None,
            origin_rate_limits: Vec::new(),
            peers: Vec::new(),
            max_partitions: 10_000,
            replay_limit: 1024 * 1024,
            read_ahead_limit: 256 * 1024,
            full_urls_in_errors: false,
        }
    }
}

impl Settings {
    pub(crate) fn validate(&self) -> Result<(), ConfigError> {
        self.options.validate()?;
        require_above_zero("deadline", self.options.deadline.flatten())?;
        require_above_zero("total_timeout", self.options.total_timeout)?;
        require(self.max_partitions > 0, "max_partitions", 0, "must be at least 1")?;
        Origin::validate(
            "idempotency_keys_for",
            self.key_headers.iter().map(|(origin, _)| origin),
        )?;
        Origin::validate("auth", self.auths.iter().map(|auth| &auth.origin))?;
        Origin::validate(
            "rate_limit_for",
            self.origin_rate_limits.iter().map(|(origin, _)| origin),
        )?;
        Origin::validate("propagate_to", &self.peers)?;
        self.auths.iter().try_for_each(Auth::validate)?;
        self.rate_limits().try_for_each(|(_, limit)| limit.validate())?;
        self.breaker.iter().try_for_each(CircuitBreaker::validate)?;
        self.budget.validate()
    }

    /// Those for one origin, then the one for all others.
    fn rate_limits(&self) -> impl Iterator<Item = (Option<&Origin>, &RateLimit)> {
        let specific = self.origin_rate_limits.iter().map(|(origin, limit)| (Some(origin), limit));
        specific.chain(self.rate_limit.iter().map(|limit| (None, limit)))
    }
}

#[derive(Debug)]
pub(crate) struct Shared {
    pub(crate) settings: Settings,
    /// Those of a call that sets nothing.
    pub(crate) terms: Box<ResolvedOptions>,
    pub(crate) telemetry: Telemetry,
    /// Whether `prepare` has been called, which is all that can be known of the client beneath.
    pub(crate) prepared: AtomicBool,
    pub(crate) health: Table<Health>,
    pub(crate) keyrings: Vec<TokenStore>,
    /// In the order of `Settings::rate_limits`.
    limiters: Vec<Limiters>,
}

/// One rate limit, and its limiter for each partition.
#[derive(Debug)]
struct Limiters {
    only: Option<Origin>,
    limit: RateLimit,
    table: Table<Limiter>,
}

impl Shared {
    pub(crate) fn new(settings: Settings) -> Self {
        let (capacity, telemetry) = (settings.max_partitions, Telemetry::default());
        let keyring = |auth: &Auth| TokenStore::new(auth.clone(), capacity, telemetry.clone());
        let limiters = |(only, limit): (Option<&Origin>, &RateLimit)| Limiters {
            only: only.cloned(),
            limit: limit.clone(),
            table: Table::new(capacity),
        };
        Self {
            terms: ResolvedOptions::new(&settings.options, None, None, None),
            prepared: AtomicBool::new(false),
            health: Table::new(capacity),
            keyrings: settings.auths.iter().map(keyring).collect(),
            limiters: settings.rate_limits().map(limiters).collect(),
            settings,
            telemetry,
        }
    }

    pub(crate) fn health(&self, partition: &str, now: Instant) -> Arc<Health> {
        let Settings { budget, breaker, .. } = &self.settings;
        self.health.get_or_insert(partition, now, || Health::new(budget, breaker.as_ref(), now))
    }

    #[inline]
    pub(crate) fn limiter(
        &self,
        origin: &str,
        partition: &str,
        now: Instant,
    ) -> Option<Arc<Limiter>> {
        let applies = |it: &&Limiters| it.only.as_ref().is_none_or(|only| only.is(origin));
        let Limiters { limit, table, .. } = self.limiters.iter().find(applies)?;
        let make = || Limiter::new(limit.clone(), self.settings.max_retry_after, now);
        Some(table.get_or_insert(partition, now, make))
    }
}
