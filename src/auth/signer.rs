//! The user's signer, which gets each attempt's request last.

use std::fmt;
use std::panic::RefUnwindSafe;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use reqwest::Request;

use crate::report::{BoxError, Refusal};
use crate::state::PartitionName;
use crate::util::hook::{self, Hook};
use crate::util::origin::Origin;

type SignFn = dyn Fn(SignContext) -> BoxFuture<'static, Result<Request, BoxError>> + Send + Sync;

tokio::task_local! {
    /// The origin whose signer is running.
    static SIGNING: Option<Origin>;
}

/// A request that a [signer](crate::ResilienceBuilder::signer) is to sign.
pub struct SignContext {
    request: Request,
    partition: Option<PartitionName>,
}

impl SignContext {
    /// The partition that the call named with
    /// [`CallOptions::partition`](crate::CallOptions::partition), so that each tenant can have a
    /// key.
    pub fn partition(&self) -> Option<&str> {
        self.partition.as_ref().map(PartitionName::as_str)
    }

    /// The request, with its token and its idempotency key. Sign it and return it.
    ///
    /// Only a body in memory can be read, with `as_bytes`. The client's default headers are added
    /// later.
    pub fn into_request(self) -> Request {
        self.request
    }
}

/// # For tests
///
/// These need the feature `testing`.
#[cfg(feature = "testing")]
impl SignContext {
    /// The context of a `request` that names no partition.
    pub fn fake(request: Request) -> Self {
        Self { request, partition: None }
    }

    /// Sets what [`partition`](Self::partition) gives.
    #[must_use]
    pub fn with_partition(self, name: impl AsRef<str>) -> Self {
        Self { partition: Some(PartitionName::new(name.as_ref())), ..self }
    }
}

impl fmt::Debug for SignContext {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SignContext").finish_non_exhaustive()
    }
}

#[derive(Debug)]
pub(crate) struct Signer {
    /// `None` for the signer of a webhook client, which comes with each of its calls.
    pub(crate) origin: Option<Origin>,
    sign: Hook<SignFn>,
}

// `CallOptions` holds one, and its auto traits are public. A signer has no state of its own.
impl RefUnwindSafe for Signer {}

impl Signer {
    pub(crate) fn new<Fut>(
        origin: Option<Origin>,
        sign: impl Fn(SignContext) -> Fut + Send + Sync + 'static,
    ) -> Self
    where
        Fut: Future<Output = Result<Request, BoxError>> + Send + 'static,
    {
        Self { origin, sign: Hook(Arc::new(move |context| Box::pin(sign(context)))) }
    }

    /// Whether the signer itself is making this call. To sign it would cause endless recursion.
    pub(crate) fn is_running(&self) -> bool {
        SIGNING.try_with(|origin| *origin == self.origin).unwrap_or(false)
    }

    pub(crate) async fn sign(
        &self,
        request: Request,
        partition: Option<&PartitionName>,
    ) -> Result<Request, Refusal> {
        let unsigned = request.headers().clone();
        let partition = partition.cloned();
        let signing = hook::run(|| (self.sign.0)(SignContext { request, partition }));
        let signed = SIGNING.scope(self.origin.clone(), signing).await;
        let mut signed = signed.map_err(|error| Refusal::of_hook(error, Refusal::SignerFailed))?;
        // What the signer added must not be logged, or follow a redirect to another origin.
        for (name, value) in signed.headers_mut() {
            if !unsigned.get_all(name).iter().any(|old| old == value) {
                value.set_sensitive(true);
            }
        }
        Ok(signed)
    }
}
