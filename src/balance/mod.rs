//! Several endpoints for one API, and which of them an attempt goes to.
//!
//! | Module | Job |
//! | --- | --- |
//! | [`health`] | What attempts have shown about one endpoint: a state machine with no I/O |
//! | [`cool_down`] | How long a partition avoids an endpoint that has throttled it |
//! | [`choice`] | Chooses among the endpoints that a call may use |
//! | [`permit`] | Counts an attempt at its endpoint, and reports how it ended |
//!
//! Which endpoints a call may use is decided in `call::failover`.

mod choice;
mod cool_down;
mod health;
mod permit;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use tokio::time::Instant;
use url::Url;

pub(crate) use self::choice::{EndpointSet, MAX_ENDPOINTS, Probing};
pub(crate) use self::cool_down::CoolDown;
use self::cool_down::CoolDowns;
pub(crate) use self::health::EndpointHealth;
pub(crate) use self::permit::{EndpointBody, EndpointPermit};
use crate::auth::{Signer, TokenStore};
use crate::breaker::SharedCircuit;
use crate::report::EndpointName;
use crate::state::Table;
use crate::util::origin;
use crate::util::sync::Lock;

/// How an [`Api`](crate::Api) spreads its calls over its [endpoints](crate::Api::endpoints).
///
/// Either way, an endpoint that fails five attempts in a row is left out until a probe succeeds.
/// Ordinary calls probe it, at gaps that grow from 1 s to 10 s. A call that could not fail over
/// probes only after 30 s. If all endpoints are left out, calls still go.
///
/// An endpoint that throttles a partition gets none of its calls for a while, if another can take
/// them. That lasts as long as it asks, up to `max_retry_after`. It lasts at least 1, 3, 9 and then
/// 30 s while the 429s go on.
///
/// ```
/// use reqwest_resilience::{Api, Balance};
///
/// let search = Api::new("search", "https://search.example.com")
///     .endpoints(["https://a.search.example.com", "https://b.search.example.com"])
///     .balance(Balance::Latency);
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Balance {
    /// The first endpoint that is not left out gets every call. The others are for failover.
    #[default]
    Ordered,
    /// Each attempt goes to the better of two random endpoints, by recent latency and calls in
    /// flight. After a failure, an endpoint counts as having 10 more calls in flight.
    Latency,
}

/// The endpoints of one API, in one snapshot of the settings.
pub(crate) struct Endpoints {
    /// The URL that calls address.
    pub(crate) base: Url,
    pub(crate) list: Box<[Endpoint]>,
    pub(crate) balance: Balance,
    pub(crate) share_keys: bool,
    /// Set after the one warning that requests with their own credentials skip an endpoint.
    pub(crate) has_warned: AtomicBool,
}

pub(crate) struct Endpoint {
    pub(crate) name: Arc<EndpointName>,
    pub(crate) state: Arc<EndpointState>,
    pub(crate) tokens: Option<Arc<TokenStore>>,
    pub(crate) signer: Option<Arc<Signer>>,
    /// The endpoint may get the credentials that were meant for the API's own origin.
    pub(crate) is_trusted: bool,
    /// The endpoint is at another origin, for which the builder has an `Auth`.
    pub(crate) has_own_auth: bool,
}

/// What is known of an endpoint. It lasts as long as reloads keep the endpoint.
pub(crate) struct EndpointState {
    pub(crate) health: Lock<EndpointHealth>,
    pub(crate) circuits: Table<SharedCircuit>,
    pub(crate) cool_downs: CoolDowns,
}

impl Endpoint {
    /// Whether a request must lose its own credentials before it goes to this endpoint. A request
    /// from the endpoint's token refresher keeps them.
    pub(crate) fn drops_own_credentials(&self) -> bool {
        self.has_own_auth && self.tokens.as_ref().is_some_and(|store| !store.is_refreshing())
    }

    pub(crate) fn shares_token_with(&self, other: &Self) -> bool {
        self.tokens.as_ref().map(Arc::as_ptr) == other.tokens.as_ref().map(Arc::as_ptr)
    }
}

impl EndpointState {
    pub(crate) fn new(now: Instant) -> Self {
        Self {
            health: Lock::new(EndpointHealth::new(now)),
            circuits: Table::default(),
            cool_downs: CoolDowns::default(),
        }
    }
}

impl Endpoints {
    pub(crate) fn find(&self, url: &Url) -> Option<&Endpoint> {
        self.list.iter().find(|endpoint| endpoint.name.url == *url)
    }

    /// The URL at `endpoint` of a request to `url`, which is below the API's URL.
    pub(crate) fn rebase(&self, url: &Url, endpoint: &EndpointName) -> Url {
        let rest = origin::below(url, &self.base).unwrap_or_default();
        let mut moved = endpoint.url.clone();
        moved.set_path(&[endpoint.url.path().trim_end_matches('/'), rest].concat());
        moved.set_query(url.query());
        moved.set_fragment(url.fragment());
        moved
    }
}
