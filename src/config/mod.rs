//! Settings: how they are given, how they combine, and what a call finally uses.
//!
//! ```text
//! Config                 what the user set, as one `Layer` of optional values for each level
//!   -> Snapshot          finds a request's `Target`, and never changes
//!        -> Target       the `Settings` that apply, with defaults, and the state that they govern
//!             -> ResolvedOptions    those settings under a call's own options and its scope's
//! ```

pub(crate) mod defaults;
mod layer;
mod options;
mod resolved;
mod setters;
mod settings;
mod snapshot;

use http::HeaderName;

pub(crate) use self::layer::Layer;
pub use self::options::CallOptions;
pub(crate) use self::resolved::ResolvedOptions;
pub(crate) use self::setters::{api_setters, client_setters, route_setters};
pub(crate) use self::settings::Settings;
pub(crate) use self::snapshot::{Snapshot, Target};
use crate::limit::RateLimit;
use crate::report::{ConfigError, require};
use crate::util::origin::Origin;

/// All settings of a client.
#[derive(Clone, Debug, Default)]
pub(crate) struct Config {
    pub(crate) layer: Layer,
    pub(crate) max_partitions: Option<usize>,
    pub(crate) idempotency_keys_for: Vec<(Origin, HeaderName)>,
    pub(crate) rate_limit_for: Vec<(Origin, RateLimit)>,
    pub(crate) propagate_to: Option<Vec<Origin>>,
}

impl Config {
    pub(crate) fn validate(&self) -> Result<(), ConfigError> {
        self.layer.validate()?;
        require(self.max_partitions != Some(0), "max_partitions", 0, "must be at least 1")?;
        Origin::validate("idempotency_keys_for", self.idempotency_keys_for.iter().map(|it| &it.0))?;
        Origin::validate("rate_limit_for", self.rate_limit_for.iter().map(|it| &it.0))?;
        Origin::validate("propagate_to", self.propagate_to.iter().flatten())?;
        self.rate_limit_for.iter().try_for_each(|(_, limit)| limit.validate())
    }
}
