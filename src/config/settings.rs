//! The settings that apply to a request, with all levels combined and the defaults filled in.

use std::sync::Arc;
use std::time::Duration;

use http::HeaderName;

use super::{Layer, Route, defaults};
use crate::breaker::{CircuitBreaker, OnChange};
use crate::limit::{Concurrency, Limit, ThrottledWhen};
use crate::retry::key::IDEMPOTENCY_KEY;
use crate::retry::{Backoff, Classifier, Hedge, Repeat, RetryBudget};
use crate::util::hook::Hook;

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub(crate) connect_timeout: Duration,
    /// `None` if it is not set, since a request's own timeout lifts only the default.
    pub(crate) read_timeout: Option<Duration>,
    pub(crate) deadline: Option<Duration>,
    pub(crate) total_timeout: Option<Duration>,
    /// `None` if it is not set, since a call's backoff may then decide it.
    pub(crate) max_attempts: Option<u32>,
    pub(crate) max_retries_on_500: u32,
    pub(crate) backoff: Backoff,
    pub(crate) max_retry_after: Duration,
    pub(crate) repeat: Repeat,
    pub(crate) strict_rejections: bool,
    pub(crate) idempotency_keys: bool,
    pub(crate) idempotency_header: HeaderName,
    pub(crate) read_only: bool,
    pub(crate) classifier: Option<Hook<Classifier>>,
    pub(crate) classifier_peek: usize,
    pub(crate) route_limits: Box<[Limit]>,
    pub(crate) route_pattern: Option<Arc<str>>,
    pub(crate) cost: u64,
    pub(crate) background: bool,
    pub(crate) max_queue_wait: Option<Duration>,
    pub(crate) throttled_when: Option<Hook<ThrottledWhen>>,
    pub(crate) hedge: Option<Hedge>,
    pub(crate) kill_switch: bool,
    pub(crate) replay_limit: usize,
    pub(crate) read_ahead_limit: usize,
    pub(crate) operation: Option<Arc<str>>,
    pub(crate) full_urls_in_errors: bool,
    pub(crate) cache_isolation: bool,
    pub(crate) api: Arc<ApiSettings>,
}

/// What all routes of an API share. Outside every API, these belong to the origin or the client.
#[derive(Debug)]
pub(crate) struct ApiSettings {
    pub(crate) name: Option<Arc<str>>,
    pub(crate) service: Option<Arc<str>>,
    pub(crate) retry_budget: RetryBudget,
    pub(crate) circuit_breaker: Option<CircuitBreaker>,
    pub(crate) on_circuit_change: Option<Hook<OnChange>>,
    pub(crate) limits: Box<[Limit]>,
    /// Whether the origin is one of `propagate_to`.
    pub(crate) is_peer: bool,
    pub(crate) max_partitions: usize,
}

impl Settings {
    /// `layer` holds all levels combined, and is valid. `name` is the API's, if there is one.
    pub(super) fn new(
        layer: Layer,
        name: Option<Arc<str>>,
        is_peer: bool,
        max_partitions: usize,
    ) -> Self {
        let api = ApiSettings {
            name,
            service: layer.service.clone(),
            retry_budget: layer.retry_budget.clone().unwrap_or_default(),
            circuit_breaker: layer.circuit_breaker.clone().flatten(),
            on_circuit_change: layer.on_circuit_change.clone(),
            limits: limits_of(&layer, &layer),
            is_peer,
            max_partitions,
        };
        Self::under(Arc::new(api), layer)
    }

    /// The settings of a route of this API, whose combined layer is `api_layer`.
    pub(super) fn for_route(&self, route: &Route, api_layer: &Layer) -> Self {
        let layer = route.layer.or(api_layer);
        Self {
            // The route's limits do not replace the API's, as its other settings do. Both apply.
            route_limits: limits_of(&route.layer, &layer),
            route_pattern: route.path.as_ref().map(|path| path.text.as_ref().into()),
            operation: route.name.clone(),
            throttled_when: match (route.layer.throttled_when.clone(), self.throttled_when.clone())
            {
                (Some(Hook(of_route)), Some(Hook(of_api))) => {
                    Some(Hook(Arc::new(move |outcome| of_route(outcome) || of_api(outcome))))
                }
                (of_route, of_api) => of_route.or(of_api),
            },
            ..Self::under(Arc::clone(&self.api), layer)
        }
    }

    fn under(api: Arc<ApiSettings>, layer: Layer) -> Self {
        Self {
            connect_timeout: layer.connect_timeout.unwrap_or(defaults::CONNECT_TIMEOUT),
            read_timeout: layer.read_timeout,
            deadline: layer.deadline.unwrap_or(Some(defaults::DEADLINE)),
            total_timeout: layer.total_timeout.flatten(),
            max_attempts: layer.max_attempts,
            max_retries_on_500: layer.max_retries_on_500.unwrap_or(defaults::MAX_RETRIES_ON_500),
            backoff: layer.backoff.unwrap_or_default(),
            max_retry_after: layer.max_retry_after.unwrap_or(defaults::MAX_RETRY_AFTER),
            repeat: layer.repeat.unwrap_or_default(),
            strict_rejections: layer.strict_rejections.unwrap_or(false),
            idempotency_keys: layer.idempotency_keys.unwrap_or(false),
            idempotency_header: layer.idempotency_header.unwrap_or(IDEMPOTENCY_KEY),
            read_only: layer.read_only.unwrap_or(false),
            classifier: layer.classifier,
            classifier_peek: layer.classifier_peek.unwrap_or(0),
            route_limits: Box::default(),
            route_pattern: None,
            cost: layer.cost.unwrap_or(0),
            background: layer.background.unwrap_or(false),
            max_queue_wait: layer.max_queue_wait.flatten(),
            throttled_when: layer.throttled_when,
            hedge: layer.hedge.flatten(),
            kill_switch: layer.kill_switch.unwrap_or(false),
            replay_limit: layer.replay_limit.unwrap_or(defaults::REPLAY_LIMIT),
            read_ahead_limit: layer.read_ahead_limit.unwrap_or(defaults::READ_AHEAD_LIMIT),
            operation: None,
            full_urls_in_errors: layer.full_urls_in_errors.unwrap_or(false),
            cache_isolation: layer.cache_isolation.unwrap_or(true),
            api,
        }
    }
}

/// The limits that `own` sets, in the order in which a call passes them. `all` holds all levels.
fn limits_of(own: &Layer, all: &Layer) -> Box<[Limit]> {
    let max_pause = all.max_retry_after.unwrap_or(defaults::MAX_RETRY_AFTER);
    let rate = own.rate_limit.iter().flatten().map(|it| it.resolve(max_pause));
    let cost = own.cost_limit.iter().flatten().map(|it| it.resolve(max_pause));
    let concurrency = own.concurrency.iter().flatten().map(Concurrency::resolve);
    let mut limits = Box::from_iter(rate.chain(cost).chain(concurrency));
    limits.sort_by_key(|limit| (limit.across_partitions, limit.kind()));
    limits
}
