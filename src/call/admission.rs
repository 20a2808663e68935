//! What one attempt has been granted, and the request that it sends with that.

use std::sync::Arc;
use std::time::Duration;

use reqwest::Request;
use tokio::time::Instant;
use url::Url;

use super::gates::Gates;
use super::host::Host;
use super::keeper::PermitKeeper;
use crate::auth::{Credential, Signed, isolation};
use crate::balance::{Endpoint, EndpointPermit};
use crate::breaker::CircuitPermit;
use crate::limit::Permits;
use crate::report::{Refusal, ServerState};
use crate::scope::peer;
use crate::telemetry::Event;
use crate::transport::{Upload, in_memory};
use crate::util::poll_watch::PollWatch;
use crate::util::secrets;

/// What one attempt has been granted. Dropping it gives everything back.
pub(crate) struct Admission<'a> {
    pub(crate) gates: &'a Gates<'a>,
    /// The time of the last check. Once admitted, the attempt starts at this time.
    pub(crate) at: Instant,
    /// The attempt's place in the history, from 0.
    pub(crate) index: usize,
    /// `None` if the API has no endpoints.
    pub(crate) endpoint: Option<Box<EndpointPermit<'a>>>,
    pub(crate) host: &'a Host,
    pub(crate) credential: Option<Arc<Credential>>,
    /// The call has already refreshed the token that this attempt sends.
    pub(crate) is_after_refresh: bool,
    pub(crate) permits: Option<Permits>,
    pub(crate) keeper: PermitKeeper,
    pub(crate) has_queued: bool,
    /// The time that the body factory, the signer and the checkpoint took.
    pub(crate) prepared_in: Duration,
    /// Measures how long the call goes unpolled, if a limit, a circuit or an endpoint needs that.
    pub(crate) watch: Option<Arc<PollWatch>>,
    pub(crate) upload: Option<Box<Upload>>,
    pub(crate) circuit: Option<CircuitPermit<'a>>,
    /// The whole request, if the origin has a signer.
    pub(crate) signed: Option<Box<Signed>>,
    pub(crate) has_passed_checkpoint: bool,
    pub(crate) is_settled: bool,
}

impl<'a> Admission<'a> {
    #[inline]
    pub(crate) fn new(gates: &'a Gates<'a>, index: usize, now: Instant) -> Self {
        Self {
            gates,
            at: now,
            index,
            endpoint: None,
            host: &gates.own_host,
            signed: None,
            credential: None,
            is_after_refresh: false,
            permits: None,
            keeper: PermitKeeper::default(),
            has_queued: false,
            prepared_in: Duration::ZERO,
            watch: None,
            upload: None,
            circuit: None,
            has_passed_checkpoint: false,
            is_settled: false,
        }
    }

    pub(crate) fn endpoint(&self) -> Option<&'a Endpoint> {
        self.endpoint.as_ref().map(|permit| permit.endpoint)
    }

    /// Drops the signed request if the token has expired or been replaced while the signer ran.
    pub(crate) fn set_credential(&mut self, credential: Option<Arc<Credential>>) {
        if self.credential.as_ref().map(Arc::as_ptr) != credential.as_ref().map(Arc::as_ptr) {
            self.signed = None;
        }
        self.credential = credential;
    }

    /// Gives the watch under which the admitted attempt must run, if it needs one.
    #[inline]
    pub(crate) fn start_watch(&mut self) -> Option<Arc<PollWatch>> {
        if self.permits.is_none() && self.circuit.is_none() && self.endpoint.is_none() {
            return None;
        }
        let watch = self.watch.insert(Arc::default());
        self.circuit.iter().for_each(|permit| permit.follow(watch));
        Some(Arc::clone(watch))
    }

    /// The attempt's time up to `now`, less the time in which its call was not being polled.
    #[inline]
    pub(crate) fn server_time(&self, now: Instant) -> Duration {
        let time = now - self.at;
        self.watch.as_ref().map_or(time, |watch| time.saturating_sub(watch.unpolled(now)))
    }

    /// Tells the limits and the endpoint that the request is about to leave.
    #[inline]
    pub(crate) fn mark_sent(&mut self) {
        if let Some(permits) = &mut self.permits {
            permits.mark_used();
        }
        if let (Some(failover), Some(permit)) = (&self.gates.failover, &mut self.endpoint) {
            failover.sending_to(permit.endpoint);
            permit.send(self.at);
        }
    }

    #[inline(never)]
    pub(crate) fn record_at_endpoint(
        &mut self,
        state: ServerState,
        has_open_body: bool,
        now: Instant,
    ) {
        let end = self.at + self.server_time(now);
        if let Some(is_left_out) =
            self.endpoint.as_mut().and_then(|permit| permit.record(state, has_open_body, end, now))
        {
            let plan = self.gates.plan;
            let api = plan.options.target.api_name.as_deref();
            plan.emit_at(self.endpoint(), Event::Endpoint { is_left_out, api });
        }
    }

    /// The URL that is sent, which an endpoint or a signer may have changed.
    #[inline(never)]
    pub(crate) fn url(&self) -> Box<Url> {
        Box::new(match &self.signed {
            Some(signed) => signed.request.url().clone(),
            None => self.gates.url_at(self.endpoint()).into_owned(),
        })
    }

    /// Makes this attempt's request from the template, with its URL, body, token and headers.
    #[inline(always)]
    pub(crate) fn stamp(&mut self) -> Request {
        let mut request = self.gates.plan.template.instantiate(self.upload.take());
        self.customize(&mut request);
        request
    }

    #[inline]
    fn customize(&self, request: &mut Request) {
        let plan = self.gates.plan;
        if self.endpoint.is_some() {
            self.send_to_endpoint(request);
        }
        if let Some(credential) = &self.credential {
            self.add_token(request, credential);
        }
        if self.gates.isolates_request() {
            isolation::mark_request(request.headers_mut());
        }
        if plan.options.target.is_peer {
            self.tell_peer(request);
        }
    }

    #[inline(never)]
    fn send_to_endpoint(&self, request: &mut Request) {
        let plan = self.gates.plan;
        *request.url_mut() = self.gates.url_at(self.endpoint()).into_owned();
        if self.host.drops_own_credentials {
            secrets::remove(request.headers_mut(), &plan.settings.idempotency_header);
            if let Some(of_api) = &plan.options.target.tokens {
                request.headers_mut().remove(of_api.header());
            }
        }
    }

    #[inline(never)]
    fn add_token(&self, request: &mut Request, credential: &Credential) {
        request.headers_mut().insert(&credential.header, credential.value.clone());
        if let Some(checkpoint) = self.gates.plan.options.checkpoint() {
            checkpoint.sends_token(&credential.value);
        }
    }

    #[inline(never)]
    fn tell_peer(&self, request: &mut Request) {
        let length = in_memory(request.body()).map(<[u8]>::len);
        let limit = self.gates.plan.timeouts.attempt_limit(self.at, length);
        peer::write(request.headers_mut(), limit, self.index + 1);
    }

    /// Stamps and signs the request, and keeps it.
    pub(crate) async fn sign(&mut self) -> Result<(), Refusal> {
        if let Some(signer) = &self.host.signer {
            let signing = signer.sign(self.stamp(), self.gates.plan.options.partition());
            let signed = self.keeper.hold(&mut self.permits, signing).await?;
            self.signed = Some(Box::new(signed));
        }
        Ok(())
    }
}
