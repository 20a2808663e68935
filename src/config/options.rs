//! Settings for one call. A scope keeps its defaults in the same form.

use std::sync::Arc;
use std::time::Duration;

use http::HeaderValue;

use super::Affinity;
use crate::auth::Signer;
use crate::call::Checkpoint;
use crate::report::{ConfigError, require, require_above_zero};
use crate::retry::{Backoff, Effect, Hedge, Repeat};
use crate::state::PartitionName;
use crate::util::hook::Hook;

/// Settings for one call. What it leaves unset comes from the [`Scope`](crate::Scope), then from
/// the request's [`Route`](crate::Route) and [`Api`](crate::Api), and then from the
/// [builder](crate::ResilienceBuilder), whose methods of the same names give the defaults.
///
/// Pass it with [`RequestBuilderExt::options`](crate::RequestBuilderExt::options). `with_extension`
/// works too, but it replaces any options already there, and `build()` drops what it adds.
///
/// ```
/// use std::time::Duration;
/// use reqwest_resilience::{CallOptions, RequestBuilderExt};
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> Result<(), reqwest_resilience::BoxError> {
/// # let server = reqwest_resilience::testing::FakeServer::script([201]);
/// # let client = server.client(reqwest_resilience::Resilience::default());
/// let options = CallOptions::new()
///     .idempotency_key("order-1042")
///     .deadline(Duration::from_secs(5))
///     .operation("charge");
/// client.post("https://api.example.com/charges").options(options).send().await?;
/// # assert_eq!(server.received()[0].headers()["idempotency-key"], "order-1042");
/// # Ok(())
/// # }
/// ```
///
/// # Errors
///
/// A bad value, such as a timeout of zero, fails the call as
/// [`InvalidRequest`](crate::ErrorKind::InvalidRequest) before anything is sent.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct CallOptions {
    pub(crate) connect_timeout: Option<Duration>,
    pub(crate) read_timeout: Option<Duration>,
    pub(crate) deadline: Option<Option<Duration>>,
    pub(crate) total_timeout: Option<Duration>,
    pub(crate) max_attempts: Option<u32>,
    pub(crate) backoff: Option<Backoff>,
    pub(crate) hedge: Option<Option<Hedge>>,
    pub(crate) cost: Option<u64>,
    pub(crate) background: Option<bool>,
    pub(crate) max_queue_wait: Option<Duration>,
    pub(crate) repeat: Option<Repeat>,
    pub(crate) generate_key: Option<bool>,
    /// The inner `None` is text that is not a valid header value.
    pub(crate) key: Option<Option<HeaderValue>>,
    pub(crate) read_only: bool,
    /// What earlier calls with this request may have done.
    pub(crate) earlier: Effect,
    pub(crate) checkpoint: Option<Hook<dyn Checkpoint>>,
    pub(crate) affinity: Option<Affinity>,
    pub(crate) skip_auth: bool,
    /// It takes the place of the origin's.
    pub(crate) signer: Option<Arc<Signer>>,
    pub(crate) partition: Option<PartitionName>,
    pub(crate) service: Option<Arc<str>>,
    pub(crate) operation: Option<Arc<str>>,
    pub(crate) entity_id: Option<Arc<str>>,
}

impl CallOptions {
    /// Options that change nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// The limit on DNS, TCP and TLS together, for each attempt.
    pub fn connect_timeout(self, timeout: Duration) -> Self {
        Self { connect_timeout: Some(timeout), ..self }
    }

    /// The limit on the wait for the response's head, and on each silence in its body.
    pub fn read_timeout(self, timeout: Duration) -> Self {
        Self { read_timeout: Some(timeout), ..self }
    }

    /// The limit on everything until `send()` returns.
    pub fn deadline(self, deadline: Duration) -> Self {
        Self { deadline: Some(Some(deadline)), ..self }
    }

    /// Lifts the deadline, as for a long upload. A scope's deadline still holds.
    pub fn no_deadline(self) -> Self {
        Self { deadline: Some(None), ..self }
    }

    /// A limit on the call and the reading of its body together.
    pub fn total_timeout(self, timeout: Duration) -> Self {
        Self { total_timeout: Some(timeout), ..self }
    }

    /// The most attempts, the first included.
    pub fn max_attempts(self, attempts: u32) -> Self {
        Self { max_attempts: Some(attempts), ..self }
    }

    /// The waits between attempts.
    pub fn backoff(self, backoff: Backoff) -> Self {
        Self { backoff: Some(backoff), ..self }
    }

    /// Hedges this call, if it is a read.
    pub fn hedge(self, hedge: Hedge) -> Self {
        Self { hedge: Some(Some(hedge)), ..self }
    }

    /// Does not hedge this call.
    pub fn no_hedge(self) -> Self {
        Self { hedge: Some(None), ..self }
    }

    /// The units that each attempt reserves of the [`CostLimit`](crate::CostLimit). It can be an
    /// estimate, which you [settle](crate::Cost::settle) afterwards.
    pub fn cost(self, units: u64) -> Self {
        Self { cost: Some(units), ..self }
    }

    /// Whether the call yields to others in every queue, as bulk work should.
    ///
    /// While both kinds wait, background calls get one turn in ten.
    pub fn background(self, is_background: bool) -> Self {
        Self { background: Some(is_background), ..self }
    }

    /// The longest that an attempt may queue for its limits.
    pub fn max_queue_wait(self, wait: Duration) -> Self {
        Self { max_queue_wait: Some(wait), ..self }
    }

    /// Whether this request may be sent more than once. A scope can still lower it.
    pub fn repeat(self, repeat: Repeat) -> Self {
        Self { repeat: Some(repeat), ..self }
    }

    /// Whether a POST or PATCH without an idempotency key gets a new one.
    pub fn idempotency_keys(self, generate: bool) -> Self {
        Self { generate_key: Some(generate), ..self }
    }

    /// Sends this idempotency key, unless the request has one in its headers. A blank key is none.
    ///
    /// A generated key protects one `send()`. If you may call again, as after a restart, give a
    /// key that names the operation. A scope's options cannot give one.
    pub fn idempotency_key(self, key: impl AsRef<str>) -> Self {
        let mut key = HeaderValue::from_bytes(key.as_ref().as_bytes()).ok();
        key.iter_mut().for_each(|key| key.set_sensitive(true));
        Self { key: Some(key), ..self }
    }

    /// Says that an earlier call with this request may have been applied, or may still be running.
    ///
    /// A 409 on a keyed write is then retried, and the history starts as "may have acted". If the
    /// API has several endpoints, a POST or PATCH must also name the [one](Self::endpoint) it went
    /// to.
    pub fn after_unknown_outcome(self) -> Self {
        Self { earlier: Effect::Possible, ..self }
    }

    /// Sends the call only to this one of its API's [endpoints](crate::Api::endpoints), as
    /// [`Attempt::endpoint`](crate::Attempt::endpoint) gives it. The call fails unsent if the API
    /// has no such endpoint.
    pub fn endpoint(self, url: impl AsRef<str>) -> Self {
        Self { affinity: Some(Affinity::Only(url.as_ref().into())), ..self }
    }

    /// Says that the request changes nothing whatever its method, as with a search over POST.
    /// It is then retried, read ahead and hedged as a GET is. A scope's options cannot say this.
    pub fn read_only(self) -> Self {
        Self { read_only: true, ..self }
    }

    /// Sends no token of an [`Auth`](crate::Auth).
    pub fn skip_auth(self) -> Self {
        Self { skip_auth: true, ..self }
    }

    /// Keeps the budget, circuit, limits and token under this name, such as a tenant's, instead
    /// of the origin's. The name is never logged.
    ///
    /// Each name is one *partition*. Calls that give no name share one for each API or origin.
    pub fn partition(self, name: impl AsRef<str>) -> Self {
        Self { partition: Some(PartitionName::new(name.as_ref())), ..self }
    }

    /// Names the API, in logs and metrics.
    pub fn service(self, service: impl AsRef<str>) -> Self {
        Self { service: Some(service.as_ref().into()), ..self }
    }

    /// Names what the call does, in logs and metrics, which never show its path.
    pub fn operation(self, operation: impl AsRef<str>) -> Self {
        Self { operation: Some(operation.as_ref().into()), ..self }
    }

    /// Names the thing that the call is about, in logs.
    pub fn entity_id(self, id: impl AsRef<str>) -> Self {
        Self { entity_id: Some(id.as_ref().into()), ..self }
    }

    /// As [`or`](Self::or), if there is a `base`.
    pub(crate) fn over(self, base: Option<&Self>) -> Self {
        match base {
            Some(base) => self.or(base),
            None => self,
        }
    }

    /// These options, with what they leave unset taken from `base`.
    pub(crate) fn or(self, base: &Self) -> Self {
        Self {
            connect_timeout: self.connect_timeout.or(base.connect_timeout),
            read_timeout: self.read_timeout.or(base.read_timeout),
            deadline: self.deadline.or(base.deadline),
            total_timeout: self.total_timeout.or(base.total_timeout),
            max_attempts: self.max_attempts.or(base.max_attempts),
            backoff: self.backoff.or_else(|| base.backoff.clone()),
            hedge: self.hedge.or_else(|| base.hedge.clone()),
            cost: self.cost.or(base.cost),
            background: self.background.or(base.background),
            max_queue_wait: self.max_queue_wait.or(base.max_queue_wait),
            repeat: self.repeat.or(base.repeat),
            key: self.key.or_else(|| base.key.clone()),
            generate_key: self.generate_key.or(base.generate_key),
            read_only: self.read_only || base.read_only,
            earlier: self.earlier.max(base.earlier),
            checkpoint: self.checkpoint.or_else(|| base.checkpoint.clone()),
            affinity: self.affinity.or_else(|| base.affinity.clone()),
            skip_auth: self.skip_auth || base.skip_auth,
            signer: self.signer.or_else(|| base.signer.clone()),
            partition: self.partition.or_else(|| base.partition.clone()),
            service: self.service.or_else(|| base.service.clone()),
            operation: self.operation.or_else(|| base.operation.clone()),
            entity_id: self.entity_id.or_else(|| base.entity_id.clone()),
        }
    }

    /// A zero deadline passes: for a call, it is what is left when time has run out.
    pub(crate) fn validate(&self) -> Result<(), ConfigError> {
        require_above_zero("connect_timeout", self.connect_timeout)?;
        require_above_zero("read_timeout", self.read_timeout)?;
        require(self.max_attempts != Some(0), "max_attempts", 0, "must be at least 1")?;
        require(
            self.key != Some(None),
            "idempotency_key",
            format_args!("the key"),
            "holds a control character",
        )?;
        if let Some(Affinity::Only(url)) = &self.affinity {
            url.validate("endpoint")?;
        }
        self.backoff.iter().try_for_each(Backoff::validate)?;
        self.hedge.iter().flatten().try_for_each(Hedge::validate)
    }
}
