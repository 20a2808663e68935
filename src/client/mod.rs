//! The middleware, its builder, the methods that it adds to a request, and the tower service.

#[cfg(feature = "astral")]
pub mod astral;
mod builder;
mod request_ext;
mod service;
mod status;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::future::BoxFuture;
use http::Extensions;
use reqwest::{Request, Response, Url};
use reqwest_middleware::{Middleware, Next};
use tokio::time::Instant;

pub use self::builder::ResilienceBuilder;
pub use self::request_ext::RequestBuilderExt;
pub use self::service::ClientService;
pub use self::status::{ApiStatus, EndpointStatus};
use crate::config::Config;
use crate::report::{CircuitState, ConfigError};
use crate::state::PartitionName;
use crate::target::Shared;
use crate::util::origin::{self, Origin};
use crate::{call, transport};

/// The middleware. Clones share their budgets, circuits, rate limits and tokens.
///
/// Middleware added before it runs once a call, and middleware added after it once an attempt. A
/// second `Resilience` later in the stack makes no retries, hedges or keys, but its tokens, signers,
/// timeouts and limits apply.
///
/// ```
/// use reqwest_middleware::ClientBuilder;
/// use reqwest_resilience::Resilience;
///
/// let resilience = Resilience::default();
/// let http = resilience.client_builder().build()?;
/// let client = ClientBuilder::new(http).with(resilience).build();
/// # Ok::<(), reqwest::Error>(())
/// ```
///
/// # Errors
///
/// As in reqwest, a call that gets any final status is `Ok`, even after its retries are used up. It
/// is an `Err` only if no response came, or if the call was refused unsent.
/// [`ErrorKind::of`](crate::ErrorKind::of) tells which, and its [`History`](crate::History) says
/// whether the server may have acted.
#[derive(Clone, Debug)]
pub struct Resilience(pub(crate) Arc<Shared>);

impl Resilience {
    /// Starts from the defaults.
    pub fn builder() -> ResilienceBuilder {
        ResilienceBuilder::default()
    }

    /// A builder for the reqwest client under this middleware. It lets the middleware see each
    /// connect and each redirect, and has these settings, each of which you can override:
    ///
    /// | What it does | Method of `reqwest::ClientBuilder` |
    /// | --- | --- |
    /// | Tries a name's next address after about half of the connect timeout | `connect_timeout` |
    /// | Starts each retry at another address, using the system's resolver even with reqwest's `hickory-dns` | `dns_resolver` |
    /// | Closes a connection after 50 s without use, before gateways drop it | `pool_idle_timeout` |
    /// | With the feature `http2`, pings a connection after 5 s of silence, and closes it after 4 s more | `http2_keep_alive_interval` |
    /// | Follows a redirect only if that is safe, and sends no `Referer` | `redirect`, `referer` |
    /// | Leaves it to the middleware to resend what an HTTP/2 server refused | `retry` |
    ///
    /// A read follows redirects, but leaves its origin only where no credential goes with it. A
    /// write follows only a 307 or a 308 within its origin, and a 303 is its response. Any other
    /// redirect is an error of the kind [`Redirect`](crate::ErrorKind::Redirect), and so are more
    /// than 10 in a row. No middleware can see the client's `default_headers`, so a key in one of
    /// those follows a redirect as it does in reqwest.
    ///
    /// The times of the pings grow in proportion to a read timeout above 10 s, and
    /// `no_read_timeout` turns the pings off. A later reload does not change them.
    pub fn client_builder(&self) -> reqwest::ClientBuilder {
        self.0.clients.has_built_one.store(true, Relaxed);
        let guarded = self.0.provided.credentials.exposed_origins();
        let snapshot = self.0.snapshot();
        let read_timeout = snapshot.default.settings.read_timeout;
        transport::client_builder(snapshot.longest_connect_timeout(), read_timeout, guarded)
    }

    /// Drops the token for `url`'s origin, as when another user signs in. The next call fetches
    /// one.
    ///
    /// It also ends a pause between refreshes. A refresh that is running goes on to its end before
    /// the next one starts, and its token is discarded. A call under way uses the new token for its
    /// next attempt. For a tenant, use [`forget_partition_tokens`](Self::forget_partition_tokens).
    ///
    /// A shared token is removed from the store too, and other replicas end their pauses within a
    /// second. They keep a live token that they hold.
    pub fn forget_token(&self, url: &Url) {
        let origin = Origin::from(&*origin::of(url));
        if let Some(store) = self.0.provided.credentials.tokens.get(&origin) {
            store.forget(None, self.max_partitions());
        }
    }

    /// Does what [`forget_token`](Self::forget_token) does for a
    /// [named partition](crate::CallOptions::partition), at every origin.
    pub fn forget_partition_tokens(&self, partition: &str) {
        let name = PartitionName::new(partition);
        let capacity = self.max_partitions();
        for store in self.0.provided.credentials.tokens.values() {
            store.forget(Some(&name), capacity);
        }
    }

    /// Prepares for the end of the process. It starts no more token refreshes, and waits until each
    /// one under way has ended and its [refresh token](crate::Auth::refresh_token_storage) is
    /// stored.
    ///
    /// A call waits for the renewal that it has started. This also waits for those whose calls were
    /// dropped or reached their deadline, as when a server stops.
    ///
    /// Call it last, since it holds for all clones and cannot be undone. Calls go on with the
    /// tokens in hand, and after that they fail as [`NoToken`](crate::ErrorKind::NoToken). It waits
    /// for as long as your storage fails, so give it a timeout, and let that be longer than a
    /// refresh may take.
    ///
    /// ```
    /// use std::time::Duration;
    /// use reqwest_resilience::Resilience;
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() {
    /// # let resilience = Resilience::default();
    /// # let (server, worker) = (async {}, async {});
    /// // First let the server and the outbox's workers finish, since they still make calls.
    /// tokio::join!(server, worker);
    /// if tokio::time::timeout(Duration::from_secs(90), resilience.shutdown()).await.is_err() {
    ///     eprintln!("a refresh token may be lost");
    /// }
    /// # }
    /// ```
    pub async fn shutdown(&self) {
        self.0.provided.credentials.shut_down().await;
    }

    fn max_partitions(&self) -> usize {
        self.0.snapshot().default.settings.max_partitions
    }

    /// Replaces the [`Config`], for this middleware and all its clones.
    ///
    /// The whole of the earlier config goes, so a setting that `config` leaves out returns to the
    /// builder's value. Circuits, budgets, tokens, pauses, learned rates, the health of endpoints
    /// and places in a queue stay. Calls under way keep their settings, except that limits and the
    /// kill switch apply at once to every request that has not been sent.
    ///
    /// An API keeps its state if it keeps its URL, or its name and origin. A route keeps its state if
    /// it keeps its name, or its pattern and methods.
    ///
    /// An empty file is a valid `Config`, which removes every API that the builder does not have.
    ///
    /// ```
    /// use reqwest_resilience::{Api, CircuitState, Config, Resilience};
    ///
    /// let crm = Api::new("crm", "https://crm.example.com");
    /// let resilience = Resilience::builder().api(crm.clone()).build()?;
    ///
    /// resilience.reload(Config::new().api(crm.kill_switch(true)))?;
    /// assert_eq!(resilience.status()[0].circuit_state(), CircuitState::Open);
    /// # Ok::<(), reqwest_resilience::ConfigError>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If a setting cannot work, or if `config` would allow more resends by leaving one out:
    /// `repeat`, `strict_rejections`, `idempotency_keys`, `idempotency_header`, `read_only` or an
    /// entry of `idempotency_keys_for`. To loosen one of these, give its new value. The error names
    /// the setting, and nothing has changed.
    pub fn reload(&self, config: Config) -> Result<(), ConfigError> {
        self.0.reload(&config)
    }

    /// The settings in force: the builder's, with the [`Config`] laid over them.
    ///
    /// With the feature `serde` they can be written out. A setting that nobody has set is left out,
    /// and so are hooks and tokens.
    pub fn config(&self) -> Config {
        self.0.snapshot().config.clone()
    }

    /// The state of each [`Api`](crate::Api), in the order of their names, as for an admin page.
    ///
    /// Its cost grows with the number of partitions.
    pub fn status(&self) -> Vec<ApiStatus> {
        let (snapshot, now) = (self.0.snapshot(), Instant::now());
        let mut all = Vec::from_iter(snapshot.apis.iter().map(|api| ApiStatus::new(api, now)));
        all.sort_by(|a, b| a.name().cmp(b.name()));
        all
    }

    /// The state of the circuit for `url`, as for a health check. That is the circuit of its
    /// [`Api`](crate::Api) if it has one, and otherwise of its origin. Without a
    /// [`CircuitBreaker`](crate::CircuitBreaker) only the kill switch opens it.
    pub fn circuit_state(&self, url: &Url) -> CircuitState {
        let target = Arc::clone(self.0.snapshot().find(url, None));
        target.circuit_state(target.origin_key(url).as_deref(), Instant::now())
    }
}

impl Default for Resilience {
    fn default() -> Self {
        Self::builder().build().expect("the defaults are valid")
    }
}

/// Written by hand, since `#[async_trait]` would put a second copy of the request in each future.
impl Middleware for Resilience {
    fn handle<'this: 'call, 'extensions: 'call, 'next: 'call, 'call>(
        &'this self,
        request: Request,
        extensions: &'extensions mut Extensions,
        next: Next<'next>,
    ) -> BoxFuture<'call, reqwest_middleware::Result<Response>> {
        call::run(&self.0, request, extensions, next)
    }
}
