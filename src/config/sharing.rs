//! Refusing a shared limit if there is no store, since each replica would then use the whole quota.

use super::{Config, Layer, route};
use crate::report::{ConfigError, require};

const NEEDS_STORE: &str =
    "needs a store: call `shared_state` on the builder, with the feature `valkey`";

/// Refuses a `config` that asks for sharing, for a client that has no store.
pub(crate) fn refuse(config: &Config) -> Result<(), ConfigError> {
    refuse_in(&config.layer)?;
    for (origin, limit) in &config.rate_limit_for {
        require(limit.shared != Some(true), "rate_limit.shared", true, NEEDS_STORE)
            .map_err(|error| error.note(format_args!("in `rate_limit_for` {origin:?}")))?;
    }
    config.apis.iter().try_for_each(|api| {
        let of_routes = route::for_each(&api.routes, |route, _| refuse_in(&route.layer));
        refuse_in(&api.layer).and(of_routes).map_err(|error| api.locate(error))
    })
}

fn refuse_in(layer: &Layer) -> Result<(), ConfigError> {
    let rate = layer.rate_limit.iter().flatten().any(|limit| limit.shared == Some(true));
    let cost = layer.cost_limit.iter().flatten().any(|limit| limit.shared == Some(true));
    require(!rate, "rate_limit.shared", true, NEEDS_STORE)?;
    require(!cost, "cost_limit.shared", true, NEEDS_STORE)
}
