//! The user's signer, which gets each attempt's request last.

use std::fmt;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use reqwest::Request;

use crate::report::{BoxError, Refusal};
use crate::state::PartitionName;
use crate::transport::{Exposure, in_memory};
use crate::util::hook::{self, Hook};
use crate::util::origin::Origin;
use crate::util::secrets;

type SignFn = dyn Fn(SignContext) -> BoxFuture<'static, Result<Request, BoxError>> + Send + Sync;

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

/// A request that is ready to be sent.
pub(crate) struct Signed {
    pub(crate) request: Request,
    /// Whether a redirect could take the signature to another origin.
    pub(crate) exposure: Exposure,
}

#[derive(Debug)]
pub(crate) struct Signer {
    /// `None` for the signer of a webhook client, which each call brings in its options.
    pub(crate) origin: Option<Origin>,
    sign: Hook<SignFn>,
}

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
        self.origin.as_ref().is_some_and(hook::in_signer_of)
    }

    pub(crate) async fn sign(
        &self,
        request: Request,
        partition: Option<&PartitionName>,
    ) -> Result<Signed, Refusal> {
        // A body's address shows whether the signer replaced it. The call keeps the unsigned body
        // alive, so a new one cannot have the same address.
        let body_address =
            |request: &Request| in_memory(request.body()).map(|body| body.as_ptr().addr());
        let (headers, url) = (request.headers().clone(), request.url().clone());
        let (body, partition) = (body_address(&request), partition.cloned());
        let signing = || (self.sign.0)(SignContext { request, partition });
        let signed = hook::run_signer(self.origin.clone(), signing).await;
        let mut request = signed.map_err(|error| Refusal::of_hook(error, Refusal::SignerFailed))?;

        let mut is_forwarded = body_address(&request) != body;
        for (name, value) in request.headers_mut() {
            if !headers.get_all(name).iter().any(|old| old == value) {
                value.set_sensitive(true);
                is_forwarded |= secrets::is_forwarded(name);
            }
        }
        let exposure = match (is_forwarded, *request.url() != url) {
            (true, _) => Exposure::Forwarded,
            (false, true) => Exposure::Referer,
            (false, false) => Exposure::None,
        };
        Ok(Signed { request, exposure })
    }
}
