//! A client's settings, worked out ahead for every origin, API and route.
//!
//! A snapshot never changes. A reload builds a new one, which takes over the state tables of the
//! old one. A call that is under way keeps the [`Target`] that it started with.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use http::Method;
use smallvec::SmallVec;
use tokio::time::Instant;
use url::Url;

use super::merge::{IsSame, pair_up};
use super::path_tree::PathTree;
use super::pattern::Segment;
use super::settings::ApiSettings;
#[cfg(feature = "valkey")]
use super::target::QuotaNames;
use super::target::Tables;
use super::{Api, Config, Layer, Route, Settings, Target, defaults, endpoints, sharing};
use crate::auth::Credentials;
#[cfg(feature = "valkey")]
use crate::limit::Quotas;
use crate::report::ConfigError;
use crate::util::origin;

/// An API keeps its state if it keeps its URL, or both its name and its origin.
pub(super) const IS_SAME_API: [IsSame<Api>; 2] =
    [|a, b| a.url == b.url, |a, b| a.has_same_name(b) && a.origin() == b.origin()];

/// What only the builder can give. No reload changes it.
pub(crate) struct Provided {
    pub(crate) credentials: Credentials,
    #[cfg(feature = "valkey")]
    pub(crate) quotas: Option<Quotas>,
}

impl Provided {
    fn has_store(&self) -> bool {
        #[cfg(feature = "valkey")]
        return self.quotas.is_some();
        #[cfg(not(feature = "valkey"))]
        false
    }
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
        if !provided.has_store() {
            sharing::refuse(&config)?;
        }
        let max_partitions = config.max_partitions.unwrap_or(defaults::MAX_PARTITIONS);
        let default = Arc::new(Target {
            generation: old.map_or(0, |old| old.default.generation + 1),
            settings: Settings::new(config.layer.clone(), None, false, max_partitions),
            tables: old.map(|old| old.default.tables.clone()).unwrap_or_default(),
            tokens: None,
            signer: None,
            endpoints: None,
            #[cfg(feature = "valkey")]
            quotas: provided.quotas.clone().map(QuotaNames::all),
        });
        let mut snapshot = Self { config, default, apis: Vec::new(), origins: BTreeMap::new() };
        snapshot.add_origins(&provided.credentials, old);
        snapshot.add_apis(&provided.credentials, old)?;
        Ok(snapshot)
    }

    /// The target of a request. Without a `method`, routes are left out.
    #[inline]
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
            api.by_path.find(path, &|it| it.methods.as_ref().is_none_or(|it| it.contains(method)))
        });
        route.map_or(&api.default, |(route, _)| &route.target)
    }

    /// The longest connect timeout of any level.
    pub(crate) fn longest_connect_timeout(&self) -> Duration {
        let of_apis = self.apis.iter().flat_map(|api| api.routes.iter().chain([&api.default]));
        of_apis
            .map(|it| it.settings.connect_timeout)
            .fold(self.default.settings.connect_timeout, Duration::max)
    }

    /// An origin shares the client's tables, except for the limiters of a `rate_limit_for`.
    fn add_origins(&mut self, credentials: &Credentials, old: Option<&Self>) {
        let config = &self.config;
        let origins = (config.idempotency_keys_for.iter().map(|it| it.0.clone()))
            .chain(config.rate_limit_for.iter().map(|it| it.0.clone()))
            .chain(config.propagate_to.iter().flatten().cloned())
            .chain(config.apis.iter().map(Api::origin))
            .chain(credentials.tokens.iter().map(|store| store.origin().clone()))
            .chain(credentials.signers.iter().filter_map(|signer| signer.origin.clone()));
        for origin in origins {
            if self.origins.contains_key(origin.as_str()) {
                continue;
            }
            let mut tables = self.default.tables.clone();
            if config.rate_limit_of(&origin).is_some() {
                let key = Some(origin.as_str());
                tables.limiters.rate =
                    match old.filter(|old| old.config.rate_limit_of(&origin).is_some()) {
                        Some(old) => {
                            Arc::clone(&old.origins[origin.as_str()].default.tables.limiters.rate)
                        }
                        None => Arc::new(tables.limiters.rate.fork(key, key, Instant::now())),
                    };
            }
            let is_peer = config.propagate_to.iter().flatten().any(|peer| *peer == origin);
            let max_partitions = self.default.settings.api.max_partitions;
            let (tokens, signer) = credentials.of(&origin);
            let default = Arc::new(Target {
                generation: self.default.generation,
                settings: Settings::new(config.layer_of(&origin), None, is_peer, max_partitions),
                tables,
                tokens,
                signer,
                endpoints: None,
                #[cfg(feature = "valkey")]
                quotas: self.default.quotas.clone().map(|names| {
                    match config.rate_limit_of(&origin) {
                        Some(_) => QuotaNames { rate: names.rate.within(origin.as_str()), ..names },
                        None => names,
                    }
                }),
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
        let old_apis = old.map_or(&[][..], |old| &old.config.apis);
        let pairs = pair_up(&self.config.apis, old_apis, &IS_SAME_API);
        for (api, pair) in self.config.apis.iter().zip(pairs) {
            let key = api.origin();
            let origin = self.origins.get_mut(key.as_str()).expect("`add_origins` added it");
            let segments = api.base().path().split('/').filter(|it| !it.is_empty());
            let pattern = segments.map(|it| Segment::Literal(it.into())).chain([Segment::Rest]);
            origin.apis.insert(&Vec::from_iter(pattern), self.apis.len());

            let tables = match (old, pair) {
                (Some(old), Some(index)) => old.apis[index].default.tables.clone(),
                (Some(old), None) => {
                    old.find(api.base(), None).fork_tables(api.base(), Instant::now())
                }
                (None, _) => Tables::default(),
            };
            let old = old.zip(pair).map(|(old, index)| (&old_apis[index], &old.apis[index]));
            let outer = self.config.layer_of(&key);
            let old_endpoints = old.and_then(|(_, old)| old.default.endpoints.as_deref());
            let endpoints = endpoints::resolve(api, &origin.default, credentials, old_endpoints)?;
            let base = Target {
                tables,
                endpoints,
                #[cfg(feature = "valkey")]
                quotas: (self.default.quotas.as_ref()).map(|it| {
                    QuotaNames::all(it.rate.within(api.base().as_str().trim_end_matches('/')))
                }),
                ..(*origin.default).clone()
            };
            self.apis.push(ApiTargets::new(api, &outer, base, old));
        }
        Ok(())
    }
}

impl ApiTargets {
    /// `outer` is the layer of the API's origin. `base` has that origin's settings, and all else of
    /// the API.
    fn new(api: &Api, outer: &Layer, base: Target, old: Option<(&Api, &Self)>) -> Self {
        let ApiSettings { is_peer, max_partitions, .. } = *base.settings.api;
        let mut layer = api.layer.or(outer);
        layer.service = Some(Arc::clone(api.layer.service.as_ref().unwrap_or(&api.name)));
        let default = Arc::new(Target {
            settings: Settings::new(
                layer.clone(),
                Some(Arc::clone(&api.name)),
                is_peer,
                max_partitions,
            ),
            ..base
        });

        let pairs = pair_up(&api.routes, old.map_or(&[], |(old, _)| &old.routes), &Route::IS_SAME);
        let routes = Vec::from_iter(api.routes.iter().zip(pairs).map(|(route, pair)| {
            let old =
                old.zip(pair).and_then(|((_, old), index)| old.routes[index].tables.route.clone());
            Arc::new(Target {
                settings: default.settings.for_route(route, &layer),
                tables: Tables { route: Some(old.unwrap_or_default()), ..default.tables.clone() },
                #[cfg(feature = "valkey")]
                quotas: (default.quotas.clone())
                    .map(|it| QuotaNames { route: it.route.within(&route.requests()), ..it }),
                ..(*default).clone()
            })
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
        Self { name: Arc::clone(&api.name), default, routes, by_path }
    }
}
