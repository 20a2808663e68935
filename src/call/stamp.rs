//! Making the request that an admitted attempt sends: its body, token, headers and signature.

use std::sync::Arc;

use reqwest::{Body, Request};
use tokio::time::Instant;

use super::admission::{Admission, in_time, within};
use super::gates::Gates;
use crate::auth::{Signer, isolation};
use crate::report::Refusal;
use crate::scope::peer;

impl Gates<'_> {
    #[inline]
    pub(super) fn stamp(&self, admission: &mut Admission<'_>) -> Request {
        let mut request = self.plan.template.instantiate(admission.upload.take());
        if let Some(credential) = &admission.credential {
            request.headers_mut().insert(&credential.header, credential.value.clone());
        }
        if self.isolates_request() {
            isolation::mark_request(request.headers_mut());
        }
        if self.plan.settings().api.is_peer {
            let length = request.body().map_or(Some(&[][..]), Body::as_bytes).map(<[u8]>::len);
            let limit = self.plan.timeouts.attempt_limit(admission.at, length);
            peer::write(request.headers_mut(), limit, admission.index + 1);
        }
        request
    }

    /// Stamps and signs the request, and keeps it in `admission`. It keeps none if the token
    /// expired or was replaced while the signer ran.
    pub(super) async fn sign(
        &self,
        signer: &Signer,
        admission: &mut Admission<'_>,
    ) -> Result<(), Refusal> {
        let (request, limit) = (self.stamp(admission), self.plan.timeouts.wait_limit(admission.at));
        let signed = within(limit, signer.sign(request, self.plan.options.partition())).await?;
        admission.at = Instant::now();
        let current = self.tokens.as_ref().and_then(|tokens| tokens.current(admission.at));
        if current.as_ref().map(Arc::as_ptr) == admission.credential.as_ref().map(Arc::as_ptr) {
            admission.signed = Some(Box::new(signed));
        }
        in_time(&limit, admission.at)
    }
}
