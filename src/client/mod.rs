//! The middleware, its builder, and the methods that it adds to a request.

mod builder;
mod request_ext;
mod shared;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::future::BoxFuture;
use http::Extensions;
use reqwest::{Request, Response, Url};
use reqwest_middleware::{Middleware, Next, Result};
use tokio::time::Instant;

pub use self::builder::ResilienceBuilder;
pub use self::request_ext::RequestBuilderExt;
pub(crate) use self::shared::Shared;
use crate::auth::Auth;
use crate::breaker::CircuitState;
use crate::call;
use crate::config::Config;
use crate::state::PartitionName;
use crate::transport::ConnectLayer;
use crate::util::origin;

/// The middleware. Clones share their budgets, circuits, rate limits and tokens.
///
/// Middleware added before it runs once a call, and middleware added after it once an attempt.
///
/// ```
/// use reqwest_middleware::ClientBuilder;
/// use reqwest_resilience::Resilience;
///
/// let resilience = Resilience::default();
/// let http = resilience.prepare(reqwest::Client::builder()).build()?;
/// let client = ClientBuilder::new(http).with(resilience).build();
/// # Ok::<(), reqwest::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Resilience(Arc<Shared>);

impl Resilience {
    /// Starts from the defaults.
    pub fn builder() -> ResilienceBuilder {
        ResilienceBuilder::default()
    }

    fn new(code: Config, auths: Vec<Auth>) -> Self {
        Self(Arc::new(Shared::new(code, auths)))
    }

    /// Lets this middleware see when the client is connecting. It changes nothing else.
    ///
    /// Without it, a request with a body in memory has no connect timeout of its own, and later
    /// middleware cannot clone a request that has no body. Once you prepare one client, prepare all
    /// that share this `Resilience`: on the others, a connect counts against the read timeout.
    pub fn prepare(&self, builder: reqwest::ClientBuilder) -> reqwest::ClientBuilder {
        self.0.is_prepared.store(true, Relaxed);
        builder.connector_layer(ConnectLayer)
    }

    /// The state of the circuit of `url`'s origin, as for a health check. Without a
    /// [`CircuitBreaker`](crate::CircuitBreaker) it is always closed.
    pub fn circuit_state(&self, url: &Url) -> CircuitState {
        self.circuit_state_by_key(&origin::of(url))
    }

    /// The state of the circuit of a [named partition](crate::CallOptions::partition).
    pub fn partition_circuit_state(&self, partition: &str) -> CircuitState {
        self.circuit_state_by_key(PartitionName::new(partition).key())
    }

    fn circuit_state_by_key(&self, key: &str) -> CircuitState {
        let circuit = self.0.snapshot.default.tables.circuits.get(key);
        circuit.map_or(CircuitState::Closed, |circuit| circuit.state(Instant::now()))
    }
}

impl Default for Resilience {
    fn default() -> Self {
        Self::new(Config::default(), Vec::new())
    }
}

/// This is what `#[async_trait]` would write, less a second copy of the request in every call's future.
impl Middleware for Resilience {
    fn handle<'this, 'extensions, 'next, 'call>(
        &'this self,
        request: Request,
        extensions: &'extensions mut Extensions,
        next: Next<'next>,
    ) -> BoxFuture<'call, Result<Response>>
    where
        'this: 'call,
        'extensions: 'call,
        'next: 'call,
    {
        call::run(&self.0, request, extensions, next)
    }
}
