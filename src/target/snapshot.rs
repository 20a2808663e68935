//! A client's settings, worked out ahead for every origin, API and route.
//!
//! A snapshot never changes. A reload builds a new one, which takes over the cells of the old
//! one. A call that is under way keeps the [`Target`] that it started with.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use http::Method;
use smallvec::SmallVec;
use tokio::time::Instant;
use url::Url;

use super::endpoints;
use super::fork::{self, OriginLimiters};
use super::level::{RouteState, RouteTarget, Target};
use super::path_tree::PathTree;
use crate::auth::Credentials;
use crate::config::merge::{IsSame, pair_up};
use crate::config::pattern::Segment;
use crate::config::{Api, Config, Layer, Route, Settings, sharing};
use crate::limit::{Concurrency, Limit, Quotas};
use crate::report::ConfigError;
use crate::retry::Outcome;
use crate::telemetry::SharedLabels;
use crate::transport::{TIME_FOR_ADDRESSES, TIME_FOR_HANDSHAKE};
use crate::util::hook::Hook;
use crate::util::origin;

/// An API keeps its state if it keeps its URL, or both its name and its origin.
pub(crate) const IS_SAME_API: [IsSame<Api>; 2] =
    [|a, b| a.url == b.url, |a, b| a.has_same_name(b) && a.origin() == b.origin()];

/// What only the builder can give. No reload changes it.
pub(crate) struct Provided {
    pub(crate) credentials: Credentials,
    pub(crate) quotas: Option<Quotas>,
}

pub(crate) struct Snapshot {
    pub(crate) config: Config,
    /// For origins that have no settings of their own.
    pub(crate) default: Arc<Target>,
    /// In the order of `config.apis`.
    pub(crate) apis: Vec<ApiTargets>,
    origins: BTreeMap<Box<str>, OriginTargets>,
}

struct OriginTargets {
    /// For requests outside every API of this origin.
    default: Arc<Target>,
    /// Indexes into [`Snapshot::apis`].
    apis: PathTree<usize>,
}

pub(crate) struct ApiTargets {
    pub(crate) name: Arc<str>,
    /// For requests that match no route.
    pub(crate) default: Arc<Target>,
    /// In the order of the API's routes.
    pub(crate) routes: Vec<Arc<Target>>,
    by_path: PathTree<RouteEntry>,
}

struct RouteEntry {
    methods: Option<SmallVec<[Method; 2]>>,
    target: Arc<Target>,
}

impl Snapshot {
    /// `config` is the result of [`Config::over`].
    pub(crate) fn new(
        config: Config,
        provided: &Provided,
        old: Option<&Self>,
    ) -> Result<Self, ConfigError> {
        if provided.quotas.is_none() {
            sharing::refuse(&config)?;
        }
        let settings = Settings::default().with(&config.layer);
        let default = Arc::new(Target {
            generation: old.map_or(0, |old| old.default.generation + 1),
            limits: limits_of(&config.layer, &settings).into(),
            settings,
            given: Arc::new(config.layer.clone()),
            api_name: None,
            route: None,
            is_peer: false,
            cells: old.map(|old| Arc::clone(&old.default.cells)).unwrap_or_default(),
            origin_limiters: None,
            labels: None,
            tokens: None,
            signer: None,
            endpoints: None,
            quotas: provided.quotas.clone(),
        });
        let mut snapshot = Self { config, default, apis: Vec::new(), origins: BTreeMap::new() };
        snapshot.add_origins(&provided.credentials, old);
        snapshot.add_apis(&provided.credentials, old)?;
        Ok(snapshot)
    }

    /// The target of a request. Without a `method`, routes are left out.
    pub(crate) fn find(&self, url: &Url, method: Option<&Method>) -> &Arc<Target> {
        if self.origins.is_empty() {
            return &self.default;
        }
        let Some(origin) = self.origins.get(&*origin::of(url)) else {
            return &self.default;
        };
        let Some((&index, path)) = origin.apis.find(url.path(), &|_| true) else {
            return &origin.default;
        };
        let api = &self.apis[index];
        let route = method.and_then(|method| {
            api.by_path.find(path, &|route| {
                route.methods.as_ref().is_none_or(|methods| methods.contains(method))
            })
        });
        route.map_or(&api.default, |(route, _)| &route.target)
    }

    /// The target of the requests to `origin` that belong to no API.
    pub(super) fn of_origin(&self, origin: &str) -> &Target {
        self.origins.get(origin).map_or(&self.default, |origin| &origin.default)
    }

    /// The index of the API that `url` belongs to.
    pub(crate) fn api_at(&self, url: &Url) -> Option<usize> {
        Some(*self.origins.get(&*origin::of(url))?.apis.find(url.path(), &|_| true)?.0)
    }

    /// The longest connect timeout of any level. The default doubles with each retry, so it counts
    /// as [`TIME_FOR_ADDRESSES`].
    pub(crate) fn longest_connect_timeout(&self) -> Duration {
        (self.apis.iter().flat_map(ApiTargets::all).chain([&self.default]))
            .map(|target| target.given.connect_timeout.unwrap_or(TIME_FOR_ADDRESSES))
            .fold(TIME_FOR_HANDSHAKE, Duration::max)
    }

    /// Adds a target for each origin that a setting, an API or a credential names. It shares the
    /// client's cells, except for the limiters of a `rate_limit_for`.
    fn add_origins(&mut self, credentials: &Credentials, old: Option<&Self>) {
        let (config, cells, now) = (&self.config, &self.default.cells, Instant::now());
        let origins = (config.idempotency_keys_for.iter().map(|(origin, _)| origin.clone()))
            .chain(config.rate_limit_for.iter().map(|(origin, _)| origin.clone()))
            .chain(config.propagate_to.iter().flatten().cloned())
            .chain(config.apis.iter().map(Api::origin))
            .chain(credentials.tokens.keys().chain(credentials.signers.keys()).cloned());
        for origin in origins {
            if self.origins.contains_key(origin.as_str()) {
                continue;
            }
            let has_own_limit = config.rate_limit_of(&origin).is_some();
            let origin_limiters = has_own_limit.then(|| {
                let old = old.and_then(|old| old.origins.get(origin.as_str()));
                let kept = old.and_then(|old| old.default.origin_limiters.clone());
                kept.unwrap_or_else(|| OriginLimiters::new(cells, origin.as_str(), now).into())
            });
            let quotas = self.default.quotas.clone().map(|quotas| match has_own_limit {
                true => quotas.for_origin(origin.as_str()),
                false => quotas,
            });
            let (tokens, signer) = credentials.of(&origin);
            let default = Arc::new(Target {
                is_peer: config.propagates_to(&origin),
                origin_limiters,
                labels: Some(SharedLabels::default()),
                tokens,
                signer,
                quotas,
                ..with_layer(&self.default, config.layer_of(&origin))
            });
            let targets = OriginTargets { default, apis: PathTree::default() };
            self.origins.insert(origin.as_str().into(), targets);
        }
    }

    fn add_apis(
        &mut self,
        credentials: &Credentials,
        old: Option<&Self>,
    ) -> Result<(), ConfigError> {
        let (old_apis, now) = (old.map_or(&[][..], |old| &old.config.apis), Instant::now());
        let pairs = pair_up(&self.config.apis, old_apis, &IS_SAME_API);
        for (api, pair) in self.config.apis.iter().zip(pairs) {
            let key = api.origin();
            let origin = self.origins.get_mut(key.as_str()).expect("`add_origins` added it");
            let segments = api.base().path().split('/').filter(|segment| !segment.is_empty());
            let pattern =
                segments.map(|segment| Segment::Literal(segment.into())).chain([Segment::Rest]);
            origin.apis.insert(&Vec::from_iter(pattern), self.apis.len());

            let url = api.base();
            let cells = match (old, pair) {
                (Some(old), Some(index)) => Arc::clone(&old.apis[index].default.cells),
                (Some(old), None) => fork::cells_for_api(old.find(url, None), url, now).into(),
                (None, _) => Arc::default(),
            };
            let old = old.zip(pair).map(|(old, index)| (&old_apis[index], &old.apis[index]));
            let old_endpoints = old.and_then(|(_, old)| old.default.endpoints.as_deref());
            let mut layer = api.layer.or(&origin.default.given);
            layer.service = api.layer.service.clone().or(Some(Some(Arc::clone(&api.name))));
            let quotas = self.default.quotas.clone();
            let default = Target {
                api_name: Some(Arc::clone(&api.name)),
                cells,
                origin_limiters: None,
                endpoints: endpoints::resolve(api, &origin.default, credentials, old_endpoints)?,
                quotas: quotas.map(|quotas| quotas.for_api(url.as_str())),
                ..with_layer(&origin.default, layer)
            };
            self.apis.push(ApiTargets::new(api, default, old));
        }
        Ok(())
    }
}

impl ApiTargets {
    pub(super) fn all(&self) -> impl Iterator<Item = &Arc<Target>> {
        self.routes.iter().chain([&self.default])
    }

    fn new(api: &Api, default: Target, old: Option<(&Api, &Self)>) -> Self {
        let pairs = pair_up(&api.routes, old.map_or(&[], |(old, _)| &old.routes), &Route::IS_SAME);
        let routes = Vec::from_iter(api.routes.iter().zip(pairs).map(|(route, pair)| {
            let old = old.zip(pair).and_then(|((_, old), index)| old.routes[index].route.as_ref());
            let state = old.map(|old| Arc::clone(&old.state)).unwrap_or_default();
            Arc::new(with_route(&default, route, state))
        }));

        let mut in_order = Vec::from_iter(api.routes.iter().zip(&routes));
        // For one pattern, a route with methods must be tried before a route without.
        in_order.sort_by_key(|(route, _)| route.methods.is_none());
        let mut by_path = PathTree::default();
        for (route, target) in in_order {
            let methods = route.methods.as_deref().map(SmallVec::from);
            let entry = RouteEntry { methods, target: Arc::clone(target) };
            by_path.insert(route.segments().expect("the route was validated"), entry);
        }
        Self { name: Arc::clone(&api.name), default: default.into(), routes, by_path }
    }
}

/// `outer` with the settings of `layer`, which holds all levels combined.
fn with_layer(outer: &Target, layer: Layer) -> Target {
    let settings = Settings::default().with(&layer);
    let limits = limits_of(&layer, &settings).into();
    Target { settings, limits, given: layer.into(), ..outer.clone() }
}

/// A route's limits and its `throttled_when` add to those of its API. Its other settings replace
/// the API's.
fn with_route(api: &Target, route: &Route, state: Arc<RouteState>) -> Target {
    let mut settings = api.settings.with(&route.layer);
    if let (Some(Hook(of_route)), Some(Hook(of_api))) =
        (route.layer.throttled_when.clone(), api.settings.throttled_when.clone())
    {
        let either = move |outcome: &Outcome<'_>| of_route(outcome) || of_api(outcome);
        settings.throttled_when = Some(Hook(Arc::new(either)));
    }
    let own = limits_of(&route.layer, &settings);
    // Routes share what they can, since with thousands of them a call costs mostly cache misses.
    let limits = if own.is_empty() {
        Arc::clone(&api.limits)
    } else {
        let own = own.into_iter().map(|limit| Limit { is_of_route: true, ..limit });
        own.chain(api.limits.iter().copied()).collect()
    };
    let pattern = route.path.as_ref().map_or("", |path| &path.text).into();
    Target {
        settings,
        given: route.layer.or(&api.given).into(),
        limits,
        route: Some(RouteTarget { name: route.name.clone(), pattern, state }),
        quotas: api.quotas.clone().map(|quotas| quotas.for_route(&route.requests())),
        ..api.clone()
    }
}

/// The limits that `layer` sets, in the order in which a call passes them.
fn limits_of(layer: &Layer, settings: &Settings) -> Vec<Limit> {
    let max_pause = settings.max_retry_after;
    let rate = layer.rate_limit.iter().flatten().map(|limit| limit.resolve(max_pause));
    let cost = layer.cost_limit.iter().flatten().map(|limit| limit.resolve(max_pause));
    let concurrency = layer.concurrency.iter().flatten().map(Concurrency::resolve);
    let mut limits = Vec::from_iter(rate.chain(cost).chain(concurrency));
    limits.sort_by_key(|limit| (limit.across_partitions, limit.kind()));
    limits
}
