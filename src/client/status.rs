//! What an admin page can show about an API.

use std::collections::HashSet;
use std::time::Duration;

use tokio::time::Instant;

use crate::balance::Endpoint;
use crate::limit::Limiter;
use crate::report::CircuitState;
use crate::target::{ApiTargets, Target};
use crate::util::origin;

/// The state of one [`Api`](crate::Api) at one moment, from
/// [`Resilience::status`](crate::Resilience::status).
///
/// It counts partitions but never names them, since a name may be a secret. With the feature
/// `serde` it serializes under the names of its methods, with the pause as `paused_for_ms`.
///
/// ```
/// use reqwest_resilience::{Api, Resilience};
///
/// let resilience = Resilience::builder().api(Api::new("crm", "https://crm.example.com")).build()?;
/// for api in resilience.status() {
///     println!("{}: {:?}, {} queued", api.name(), api.circuit_state(), api.queued());
/// }
/// # Ok::<(), reqwest_resilience::ConfigError>(())
/// ```
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub struct ApiStatus {
    name: String,
    kill_switch: bool,
    circuit_state: CircuitState,
    open_circuits: usize,
    spent_budgets: usize,
    requests_per_second: Option<f64>,
    concurrency: Option<u32>,
    queued: usize,
    #[cfg_attr(feature = "serde", serde(rename = "paused_for_ms", serialize_with = "as_millis"))]
    paused_for: Option<Duration>,
    #[cfg_attr(feature = "serde", serde(skip_serializing_if = "Vec::is_empty"))]
    endpoints: Vec<EndpointStatus>,
}

impl ApiStatus {
    pub(crate) fn new(api: &ApiTargets, now: Instant) -> Self {
        let Target { settings, cells, limits, endpoints, .. } = &*api.default;
        let (all_cells, unnamed) = (cells.values(), cells.unnamed.get(None));
        let endpoints = endpoints.as_ref().map_or(&[][..], |endpoints| &endpoints.list);

        let at_endpoints = endpoints.iter().flat_map(|endpoint| endpoint.state.circuits.values());
        let states = match endpoints {
            _ if settings.circuit_breaker.is_none() => Vec::new(),
            [] => all_cells.iter().map(|cell| cell.circuit.state(now)).collect(),
            _ => at_endpoints.map(|circuit| circuit.state(now)).collect(),
        };
        let budgets = all_cells.iter().map(|cell| &cell.budget);

        let mut limiters =
            Vec::from_iter(limits.iter().flat_map(|limit| api.default.limiters_of(limit)));
        for route in &api.routes {
            let own = route.limits.iter().filter(|limit| limit.is_of_route);
            limiters.extend(own.flat_map(|limit| route.limiters_of(limit)));
        }
        // The limiters for calls that name no partition. One that was never used is shown as new.
        let own = Vec::from_iter(limits.iter().map(|limit| {
            let in_use =
                unnamed.as_ref().and_then(|cell| cell.limiter(limit.kind()).get().cloned());
            (limit, in_use.unwrap_or_else(|| Limiter::new(limit.kind(), now).into()))
        }));

        Self {
            name: api.name.to_string(),
            kill_switch: settings.kill_switch,
            circuit_state: api.default.circuit_state(None, now),
            open_circuits: states.iter().filter(|state| **state != CircuitState::Closed).count(),
            spent_budgets: budgets
                .filter(|budget| budget.is_spent(&settings.retry_budget, now))
                .count(),
            requests_per_second: own.iter().find_map(|(limit, limiter)| limiter.rate(limit, now)),
            concurrency: own.iter().find_map(|(limit, limiter)| limiter.concurrency(limit)),
            // A call can be in several queues.
            queued: HashSet::<_>::from_iter(limiters.iter().flat_map(|limiter| limiter.waiters()))
                .len(),
            paused_for: limiters.iter().filter_map(|limiter| limiter.paused_for(now)).max(),
            endpoints: endpoints
                .iter()
                .map(|endpoint| EndpointStatus::new(endpoint, &api.default, now))
                .collect(),
        }
    }

    /// The API's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether the API's [kill switch](crate::Api::kill_switch) is on. A route may differ.
    pub fn kill_switch(&self) -> bool {
        self.kill_switch
    }

    /// The state of the circuit for calls that name no partition. The kill switch holds it open.
    /// With endpoints, it is the best of theirs.
    pub fn circuit_state(&self) -> CircuitState {
        self.circuit_state
    }

    /// How many circuits are open or half open after failures, in all partitions and endpoints.
    pub fn open_circuits(&self) -> usize {
        self.open_circuits
    }

    /// How many partitions have no retry budget left.
    pub fn spent_budgets(&self) -> usize {
        self.spent_budgets
    }

    /// The requests a second that the API's rate limit allows to calls that name no partition. For
    /// an adaptive limit, it is the rate that has been learned.
    pub fn requests_per_second(&self) -> Option<f64> {
        self.requests_per_second
    }

    /// The calls in flight that the API's [`Concurrency`](crate::Concurrency) allows to calls that
    /// name no partition. For an adaptive limit, it is the number that has been learned.
    pub fn concurrency(&self) -> Option<u32> {
        self.concurrency
    }

    /// How many calls are waiting for a limit, in all partitions and routes.
    pub fn queued(&self) -> usize {
        self.queued
    }

    /// What is left of the longest pause that the server has caused, in any partition or route.
    pub fn paused_for(&self) -> Option<Duration> {
        self.paused_for
    }

    /// Its [endpoints](crate::Api::endpoints), in the order of their list.
    pub fn endpoints(&self) -> &[EndpointStatus] {
        &self.endpoints
    }
}

/// The state of one endpoint, from [`ApiStatus::endpoints`].
///
/// With the feature `serde` it serializes under the names of its methods, with the latency as
/// `latency_ms`.
///
/// ```
/// fn show(api: &reqwest_resilience::ApiStatus) {
///     for endpoint in api.endpoints().iter().filter(|endpoint| endpoint.is_left_out()) {
///         println!("{} is down", endpoint.origin());
///     }
/// }
/// ```
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub struct EndpointStatus {
    origin: String,
    is_left_out: bool,
    circuit_state: CircuitState,
    attempts: u64,
    in_flight: u32,
    #[cfg_attr(feature = "serde", serde(rename = "latency_ms", serialize_with = "as_millis"))]
    latency: Option<Duration>,
}

impl EndpointStatus {
    fn new(endpoint: &Endpoint, api: &Target, now: Instant) -> Self {
        let circuit_state = api.circuit_state_at(endpoint, now);
        let health = endpoint.state.health.lock();
        Self {
            origin: origin::of(&endpoint.name.url).into(),
            is_left_out: health.is_left_out(),
            circuit_state,
            attempts: health.attempts(),
            in_flight: health.in_flight(),
            latency: health.latency(),
        }
    }

    /// Such as `https://eu.example.com`. The path is left out, since it may hold a secret.
    pub fn origin(&self) -> &str {
        &self.origin
    }

    /// Whether it has failed so often that it gets only probes.
    pub fn is_left_out(&self) -> bool {
        self.is_left_out
    }

    /// The state of its circuit for calls that name no partition.
    pub fn circuit_state(&self) -> CircuitState {
        self.circuit_state
    }

    /// How many attempts have gone to it and ended.
    pub fn attempts(&self) -> u64 {
        self.attempts
    }

    /// How many attempts are under way there.
    pub fn in_flight(&self) -> u32 {
        self.in_flight
    }

    /// What its recent attempts took, with most weight on the slowest.
    pub fn latency(&self) -> Option<Duration> {
        self.latency
    }
}

#[cfg(feature = "serde")]
fn as_millis<S: serde::Serializer>(
    time: &Option<Duration>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    serde::Serialize::serialize(&time.map(crate::util::time::millis), serializer)
}
