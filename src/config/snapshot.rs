//! A client's settings, worked out ahead for every origin that has settings of its own.

use std::collections::BTreeMap;
use std::sync::Arc;

use url::Url;

use super::{Config, Settings, defaults};
use crate::auth::TokenStore;
use crate::breaker::SharedCircuit;
use crate::limit::Limiter;
use crate::retry::SharedBudget;
use crate::state::Table;
use crate::util::origin::{self, Origin};

pub(crate) struct Snapshot {
    pub(crate) default: Arc<Target>,
    origins: BTreeMap<Box<str>, Arc<Target>>,
}

/// The settings for a request, and the tables that hold its state.
pub(crate) struct Target {
    pub(crate) settings: Settings,
    pub(crate) tables: Tables,
    pub(crate) tokens: Option<Arc<TokenStore>>,
}

#[derive(Clone, Default)]
pub(crate) struct Tables {
    pub(crate) budgets: Arc<Table<SharedBudget>>,
    pub(crate) circuits: Arc<Table<SharedCircuit>>,
    pub(crate) limiters: Arc<Table<Limiter>>,
}

impl Snapshot {
    pub(crate) fn new(config: &Config, tokens: &[Arc<TokenStore>]) -> Self {
        let max_partitions = config.max_partitions.unwrap_or(defaults::MAX_PARTITIONS);
        let settings = Settings::new(config.layer.clone(), false, max_partitions);
        let default = Arc::new(Target { settings, tables: Tables::default(), tokens: None });

        let target = |origin: &Origin| {
            let (mut layer, mut tables) = (config.layer.clone(), default.tables.clone());
            if let Some((_, header)) = config.idempotency_keys_for.iter().find(|it| it.0 == *origin)
            {
                (layer.idempotency_keys, layer.idempotency_header) =
                    (Some(true), Some(header.clone()));
            }
            if let Some((_, limit)) = config.rate_limit_for.iter().find(|it| it.0 == *origin) {
                layer.rate_limit = Some(Some(limit.clone()));
                layer.throttled_when = limit.throttled_when.clone();
                tables.limiters = Arc::default();
            }
            let is_peer = config.propagate_to.iter().flatten().any(|peer| peer == origin);
            let tokens = tokens.iter().find(|store| store.origin() == origin).cloned();
            let settings = Settings::new(layer, is_peer, max_partitions);
            (origin.as_str().into(), Arc::new(Target { settings, tables, tokens }))
        };
        let origins = (config.idempotency_keys_for.iter().map(|it| &it.0))
            .chain(config.rate_limit_for.iter().map(|it| &it.0))
            .chain(config.propagate_to.iter().flatten())
            .chain(tokens.iter().map(|store| store.origin()));
        Self { origins: origins.map(target).collect(), default }
    }

    pub(crate) fn find(&self, url: &Url) -> &Arc<Target> {
        self.origins.get(&*origin::of(url)).unwrap_or(&self.default)
    }
}
