//! The circuit breaker: its settings, and what users see of it.
//!
//! [`circuit`] is the state machine, and [`shared`] lets calls share one.

mod circuit;
mod shared;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

pub(crate) use self::circuit::Report;
use self::circuit::WINDOW;
pub(crate) use self::shared::{CircuitBody, CircuitPermit, SharedCircuit};
use crate::report::{CircuitState, ConfigError, Validate, require, require_above_zero};
use crate::util::hook::Hook;

/// Refuses calls to a partition that keeps failing, so that they fail fast. Off by default.
///
/// The circuit opens when at least half of the last 64 attempts failed, given 20 attempts and
/// failures for 1 s. After 5 s one call goes through as a probe. Its success closes the circuit,
/// and its failure opens it for twice as long, up to 12 times the first period.
///
/// Transient transport errors, transient 5xx and broken bodies are failures. 4xx, throttling and
/// local refusals are not. A stream that is still open counts as a success. An attempt that its
/// caller drops, or cuts with a timeout of its own, is a failure only if it had lasted over a
/// second and at least twice as long as successes take. After 5 min without a failure, the count
/// restarts.
///
/// ```
/// use std::time::Duration;
/// use reqwest_resilience::{CircuitBreaker, Resilience};
///
/// let breaker = CircuitBreaker::default()
///     .open_for(Duration::from_secs(10))
///     .on_change(|change| println!("{} is now {:?}", change.origin(), change.state()));
/// let resilience = Resilience::builder().circuit_breaker(breaker).build()?;
/// # Ok::<(), reqwest_resilience::ConfigError>(())
/// ```
///
/// # Errors
///
/// While the circuit is open, a call fails unsent as
/// [`CircuitOpen`](crate::ErrorKind::CircuitOpen), and
/// [`History::retry_after`](crate::History::retry_after) says when the next probe may go. `build`
/// fails if a setting is out of its range.
#[derive(Clone, Debug)]
pub struct CircuitBreaker {
    pub(crate) failure_rate: f64,
    pub(crate) min_attempts: u32,
    pub(crate) min_duration: Duration,
    pub(crate) open_for: Duration,
    pub(crate) across_partitions: Option<bool>,
    pub(crate) on_change: Option<Hook<OnChange>>,
}

pub(crate) type OnChange = dyn Fn(&CircuitChange<'_>) + Send + Sync;

impl CircuitBreaker {
    /// The share of failures that opens the circuit, above 0 and up to 1. The default is 0.5.
    #[must_use]
    pub fn failure_rate(mut self, rate: f64) -> Self {
        self.failure_rate = rate;
        self
    }

    /// How many attempts must be seen before the circuit can open, from 1 to 64. The default is 20.
    #[must_use]
    pub fn min_attempts(mut self, attempts: u32) -> Self {
        self.min_attempts = attempts;
        self
    }

    /// How long failures must have kept coming. The default is 1 s; with zero, a short burst of
    /// failures opens the circuit.
    #[must_use]
    pub fn min_duration(mut self, duration: Duration) -> Self {
        self.min_duration = duration;
        self
    }

    /// How long the circuit stays open before the first probe. The default is 5 s.
    ///
    /// It is also the longest that a slow probe keeps the next one from being sent.
    #[must_use]
    pub fn open_for(mut self, duration: Duration) -> Self {
        self.open_for = duration;
        self
    }

    /// Keeps one circuit for all partitions of an [`Api`](crate::Api) or an origin. By
    /// default each partition has its own.
    #[must_use]
    pub fn across_partitions(mut self, across: bool) -> Self {
        self.across_partitions = Some(across);
        self
    }

    /// Calls `hook` whenever a circuit changes state. It runs inside a call, so keep it short.
    ///
    /// A breaker without a hook, such as one from a file, keeps the hook of the breaker that it
    /// replaces.
    #[must_use]
    pub fn on_change(mut self, hook: impl Fn(&CircuitChange<'_>) + Send + Sync + 'static) -> Self {
        self.on_change = Some(Hook(Arc::new(hook)));
        self
    }

    pub(crate) fn spans_partitions(&self) -> bool {
        self.across_partitions.unwrap_or(false)
    }
}

impl Validate for CircuitBreaker {
    fn validate(&self) -> Result<(), ConfigError> {
        let Self { failure_rate: rate, min_attempts: attempts, open_for, .. } = *self;
        let is_valid = rate > 0.0 && rate <= 1.0;
        require(is_valid, "circuit_breaker.failure_rate", rate, "must be above 0 and at most 1")?;
        let is_valid = (1..=WINDOW).contains(&attempts);
        require(is_valid, "circuit_breaker.min_attempts", attempts, "must be from 1 to 64")?;
        require_above_zero("circuit_breaker.open_for", open_for)
    }
}

impl Default for CircuitBreaker {
    fn default() -> Self {
        Self {
            failure_rate: 0.5,
            min_attempts: 20,
            min_duration: Duration::from_secs(1),
            open_for: Duration::from_secs(5),
            across_partitions: None,
            on_change: None,
        }
    }
}

/// A circuit has changed state; see [`CircuitBreaker::on_change`].
pub struct CircuitChange<'a> {
    pub(crate) origin: &'a str,
    pub(crate) api: Option<&'a str>,
    pub(crate) partition: Option<&'a str>,
    pub(crate) state: CircuitState,
}

impl CircuitChange<'_> {
    /// The origin of the call that caused the change, such as `https://api.example.com`. If the API
    /// has endpoints, each has a circuit, and this is the origin of that endpoint.
    pub fn origin(&self) -> &str {
        self.origin
    }

    /// The name of the [`Api`](crate::Api) that the circuit belongs to, if it belongs to one.
    pub fn api(&self) -> Option<&str> {
        self.api
    }

    /// The partition that the circuit belongs to. `None` if the call named none, or if the circuit
    /// [spans all partitions](CircuitBreaker::across_partitions).
    pub fn partition(&self) -> Option<&str> {
        self.partition
    }

    /// The new state.
    pub fn state(&self) -> CircuitState {
        self.state
    }
}

/// # For tests
///
/// These need the feature `testing`.
#[cfg(feature = "testing")]
impl<'a> CircuitChange<'a> {
    /// A change in which the circuit of `origin` enters `state`.
    pub fn fake(origin: &'a str, state: CircuitState) -> Self {
        Self { origin, api: None, partition: None, state }
    }

    /// Sets what [`api`](Self::api) gives.
    #[must_use]
    pub fn with_api(self, name: &'a str) -> Self {
        Self { api: Some(name), ..self }
    }

    /// Sets what [`partition`](Self::partition) gives.
    #[must_use]
    pub fn with_partition(self, name: &'a str) -> Self {
        Self { partition: Some(name), ..self }
    }
}

impl fmt::Debug for CircuitChange<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CircuitChange")
            .field("origin", &self.origin)
            .field("api", &self.api)
            .field("state", &self.state)
            .finish_non_exhaustive()
    }
}
