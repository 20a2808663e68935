//! Making the request that an admitted attempt sends: its URL, body, token, headers and signature.

use reqwest::Request;

use super::admission::Admission;
use super::gates::Gates;
use crate::auth::isolation;
use crate::report::Refusal;
use crate::scope::peer;
use crate::transport::in_memory;
use crate::util::secrets;

impl Gates<'_> {
    #[inline]
    pub(super) fn stamp(&self, admission: &mut Admission<'_>) -> Request {
        let mut request = self.plan.template.instantiate(admission.upload.take());
        if admission.endpoint.is_some() {
            *request.url_mut() = self.url_at(admission.endpoint()).into_owned();
        }
        if admission.host.drops_own_credentials {
            secrets::remove(request.headers_mut(), &self.plan.settings().idempotency_header);
            if let Some(of_api) = &self.plan.options.target.tokens {
                request.headers_mut().remove(of_api.header());
            }
        }
        if let Some(credential) = &admission.credential {
            request.headers_mut().insert(&credential.header, credential.value.clone());
            if let Some(checkpoint) = self.plan.options.checkpoint() {
                checkpoint.sends_token(&credential.value);
            }
        }
        if self.isolates_request() {
            isolation::mark_request(request.headers_mut());
        }
        if self.plan.settings().api.is_peer {
            let length = in_memory(request.body()).map(<[u8]>::len);
            let limit = self.plan.timeouts.attempt_limit(admission.at, length);
            peer::write(request.headers_mut(), limit, admission.index + 1);
        }
        request
    }

    /// Stamps and signs the request, and keeps it in `admission`.
    pub(super) async fn sign(&self, admission: &mut Admission<'_>) -> Result<(), Refusal> {
        if let Some(signer) = &admission.host.signer {
            let signed = signer.sign(self.stamp(admission), self.plan.options.partition()).await?;
            admission.signed = Some(Box::new(signed));
        }
        Ok(())
    }
}
