//! Settings that hold for every call made inside a future.

mod carrier;
#[cfg(feature = "server")]
mod layer;
pub(crate) mod peer;
mod round;
mod rounds;

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::Instant;

pub(crate) use self::carrier::{current, outside};
pub(crate) use self::round::{Choice, LastCall, Round, note_write};
pub(crate) use self::rounds::Rounds;
use crate::config::CallOptions;
use crate::idempotency::Repeat;
use crate::report::{Effect, Timeout};
use crate::transport::Deadline;
#[cfg(feature = "server")]
pub use layer::{ScopeLayer, ScopeService};

/// Settings for every call made inside a future, however deep in other people's code.
///
/// A scope inside another can only tighten its deadline, its [`Repeat`] and its ban on retries.
/// A spawned task is outside every scope, unless you hand it [`Scope::current`].
///
/// A scope travels in `task-local-extensions`, whose contexts do not nest. If you use that crate too,
/// your items are hidden inside a scope, and a scope is hidden inside your `with_extensions`.
///
/// ```
/// use std::time::Duration;
/// use reqwest_resilience::{CallOptions, Scope};
///
/// async fn sync_tenant(client: &reqwest_middleware::ClientWithMiddleware) -> reqwest_middleware::Result<()> {
///     let scope = Scope::new()
///         .deadline(Duration::from_secs(5))
///         .options(CallOptions::new().partition("tenant-7"));
///     scope.run(async {
///         // The two calls share the five seconds.
///         client.get("https://api.example.com/orders").send().await?;
///         client.get("https://api.example.com/invoices").send().await?;
///         Ok(())
///     })
///     .await
/// }
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> Result<(), reqwest_resilience::BoxError> {
/// # use reqwest_resilience::testing::FakeServer;
/// # let client = FakeServer::script([200]).client(reqwest_resilience::Resilience::default());
/// # sync_tenant(&client).await?;
/// # Ok(())
/// # }
/// ```
///
/// # Errors
///
/// `run` itself cannot fail. Once the scope's time is up, each call in it fails as
/// [`Deadline`](crate::ErrorKind::Deadline).
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Scope {
    /// Becomes `deadline` when the scope starts to run.
    time_allowed: Option<Duration>,
    pub(crate) deadline: Option<Deadline>,
    pub(crate) no_retries: bool,
    /// Separate from `options`, because it is an upper limit and they are defaults.
    pub(crate) max_repeat: Option<Repeat>,
    pub(crate) options: CallOptions,
    /// Set when a call inside gives up, for the layer that opened the scope to see.
    gave_up: Option<Arc<AtomicBool>>,
    pub(crate) round: Option<Arc<Round>>,
}

impl Scope {
    /// A scope that changes nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// The scope that this code runs in, to [`run`](Self::run) again in a task that it spawns.
    pub fn current() -> Self {
        current().map(Arc::unwrap_or_clone).unwrap_or_default()
    }

    /// One deadline that all the calls share, counted from when the scope starts to run.
    ///
    /// It ends calls, not the future around them. Each call's own deadline holds as well.
    pub fn deadline(self, deadline: Duration) -> Self {
        Self { time_allowed: Some(deadline), ..self }
    }

    /// Every call makes one attempt and no hedge, as when something further out does the retrying.
    /// A request is still sent again with a new token after a 401.
    pub fn no_retries(self) -> Self {
        Self { no_retries: true, ..self }
    }

    /// Defaults for what a call's own options leave unset.
    ///
    /// Options that describe a single request are ignored, since in a scope they could allow an
    /// unsafe resend: [`idempotency_key`](CallOptions::idempotency_key),
    /// [`read_only`](CallOptions::read_only) and
    /// [`after_unknown_outcome`](CallOptions::after_unknown_outcome). For the same reason,
    /// [`repeat`](CallOptions::repeat) is an upper limit here and not a default, and
    /// [`strict_rejections(false)`](CallOptions::strict_rejections) is ignored.
    pub fn options(self, options: CallOptions) -> Self {
        let mut defaults =
            CallOptions { key: None, read_only: false, earlier: Effect::None, ..options };
        let mut max_repeat = self.max_repeat;
        if let Some(layer) = defaults.layer.as_mut().map(Arc::make_mut) {
            max_repeat = lower(max_repeat, layer.repeat.take());
            layer.strict_rejections.take_if(|is_strict| !*is_strict);
        }
        Self { max_repeat, options: defaults.or(&self.options), ..self }
    }

    /// Runs `future` in this scope.
    pub async fn run<F: Future>(self, future: F) -> F::Output {
        let scope = Arc::new(self.start(current().as_deref()));
        // Pinned here, so that the layers below move a pointer and not the whole future.
        carrier::carry(scope, pin!(future)).await
    }

    fn start(mut self, outer: Option<&Self>) -> Self {
        let from_now = |time| Deadline::new(Instant::now(), time, Timeout::Scope);
        let own = self.time_allowed.take().map(from_now);
        self.deadline = Deadline::earlier(own, self.deadline);
        let Some(outer) = outer else { return self };
        Self {
            time_allowed: None,
            deadline: Deadline::earlier(self.deadline, outer.deadline),
            no_retries: self.no_retries || outer.no_retries,
            max_repeat: lower(self.max_repeat, outer.max_repeat),
            options: self.options.or(&outer.options),
            gave_up: self.gave_up.or_else(|| outer.gave_up.clone()),
            // A scope that was saved earlier must not hide its calls from the operation that runs it.
            round: outer.round.clone().or(self.round),
        }
    }

    /// Whether this is inside a `ScopeLayer`.
    pub(crate) fn is_serving(&self) -> bool {
        self.gave_up.is_some()
    }

    pub(crate) fn note_give_up(&self) {
        if let Some(gave_up) = &self.gave_up {
            gave_up.store(true, Relaxed);
        }
    }
}

/// Whether the current scope, if there is one, still has time left at `instant`.
pub(crate) fn allows_until(instant: Instant) -> bool {
    current().and_then(|scope| scope.deadline).is_none_or(|deadline| instant < deadline.at)
}

fn lower(a: Option<Repeat>, b: Option<Repeat>) -> Option<Repeat> {
    a.map(|a| a.capped(b)).or(b)
}
