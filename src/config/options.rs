//! Settings for one call. A scope keeps its defaults in the same form.

use std::sync::Arc;

use http::HeaderValue;

use super::{Affinity, Checkpoint, Layer, table};
use crate::auth::Signer;
use crate::report::{ConfigError, Effect, require};
use crate::state::PartitionName;
use crate::util::hook::Hook;

/// Settings for one call. What it leaves unset comes from the [`Scope`](crate::Scope), then from
/// the request's [`Route`](crate::Route) and [`Api`](crate::Api), and then from the
/// [builder](crate::ResilienceBuilder).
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
    /// The settings from the table. Most calls give none, so they are behind a pointer.
    pub(crate) layer: Option<Arc<Layer>>,
    /// The inner `None` is text that is not a valid header value.
    pub(crate) key: Option<Option<HeaderValue>>,
    pub(crate) read_only: bool,
    /// What earlier calls with this request may have done.
    pub(crate) earlier: Effect,
    pub(crate) checkpoint: Option<Hook<dyn Checkpoint>>,
    pub(crate) affinity: Option<Affinity>,
    pub(crate) skip_auth: bool,
    /// Replaces the signer of the origin.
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
    /// Each name is one *partition*, even across origins, but each [`Api`](crate::Api) has its own.
    /// Calls that give no name share one for each API or origin.
    pub fn partition(self, name: impl AsRef<str>) -> Self {
        Self { partition: Some(PartitionName::new(name.as_ref())), ..self }
    }

    /// Names the API, in logs and metrics. Metrics show the first 100 names, and then `_OTHER`.
    pub fn service(self, service: impl AsRef<str>) -> Self {
        Self { service: Some(service.as_ref().into()), ..self }
    }

    /// Names what the call does, in logs and metrics, which never show its path. Metrics show the
    /// first 100 names.
    pub fn operation(self, operation: impl AsRef<str>) -> Self {
        Self { operation: Some(operation.as_ref().into()), ..self }
    }

    /// Names the thing that the call is about, in logs.
    pub fn entity_id(self, id: impl AsRef<str>) -> Self {
        Self { entity_id: Some(id.as_ref().into()), ..self }
    }

    /// The settings from the table that these options give.
    pub(crate) fn given(&self) -> Option<&Layer> {
        self.layer.as_deref()
    }

    pub(crate) fn layer(&mut self) -> &mut Layer {
        Arc::make_mut(self.layer.get_or_insert_default())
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
            layer: match (self.layer, &base.layer) {
                (Some(own), Some(base)) => Some(Arc::new(own.or(base))),
                (own, base) => own.or_else(|| base.clone()),
            },
            key: self.key.or_else(|| base.key.clone()),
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

    pub(crate) fn validate(&self) -> Result<(), ConfigError> {
        self.given().map_or(Ok(()), Layer::check_rows)?;
        let rule = "holds a control character";
        require(self.key != Some(None), "idempotency_key", format_args!("the key"), rule)?;
        match &self.affinity {
            Some(Affinity::Only(url)) => url.validate("endpoint"),
            _ => Ok(()),
        }
    }
}

table::call_settings!(CallOptions);
table::hook_settings!(CallOptions);
