//! The requests of one attempt. Nearly always there is one. There is another in four cases, where
//! reqwest alone would have gone on by itself:
//!
//! - A redirect came back as the response, because reqwest cannot clone the body. We follow it
//!   within its origin.
//! - A later middleware failed on an empty body that we had wrapped. We send it unwrapped.
//! - To protect a credential, we stopped a read's redirect without seeing its target. We send the
//!   read again with a sealed body, so that the redirect comes back as the response.
//! - hyper gave up on the first connect before our connect timeout had run out.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::future::BoxFuture;
use http::Extensions;
use reqwest::Request;
use reqwest_middleware::{Error, Result};
use tokio::time::{Instant, sleep_until};
use url::Url;

use super::admission::Admission;
use super::admit::within;
use crate::auth::Signed;
use crate::idempotency::{Idempotency, Repeat};
use crate::report::{ErrorKind, Refusal};
use crate::transport::{
    AttemptProgress, AttemptTimer, Downstream, Exposure, Redirects, Reply, Sending, Sign, Wrapping,
    in_memory, refusal_error,
};
use crate::util::secrets;

/// What an attempt keeps from one of its requests to the next.
pub(crate) struct Exchange<'e, 'a, D> {
    pub(crate) next: &'e D,
    pub(crate) admission: &'e mut Admission<'a>,
    pub(crate) progress: &'e Arc<AttemptProgress>,
    /// The URL of the first request.
    pub(crate) url: &'e Url,
}

impl<D: Downstream> Exchange<'_, '_, D> {
    pub(crate) async fn run(mut self, extensions: &mut Extensions) -> Result<Box<Reply>> {
        let (plan, progress) = (self.admission.gates.plan, self.progress);
        let wrapping;
        let result = {
            let mut sending = {
                let (mut request, exposure) = match self.admission.signed.take() {
                    Some(signed) => (signed.request, signed.exposure),
                    None => (self.admission.stamp(), Exposure::None),
                };
                wrapping = self.wrapping(&request);
                let exposure = self.prepare(&mut request, exposure, wrapping);
                Sending::start(self.next, request, exposure, progress, extensions)
            };
            let alarm = pin!(sleep_until(plan.timeouts.first_alarm(self.admission.at)));
            let mut timer = AttemptTimer::new(&plan.timeouts, progress, alarm, self.url);
            poll_fn(|cx| sending.poll(&mut timer, cx)).await
        };
        if progress.expects_our_client
            && !progress.signs.has(Sign::OurClient)
            && result.as_ref().map_or_else(Error::is_request, |reply| reply.has_peer())
        {
            plan.shared.clients.has_met_another.store(true, Relaxed);
        }
        if result.as_ref().map_or_else(
            |error| error.is_middleware() || error.is_connect(),
            |reply| reply.head.status.is_redirection(),
        ) {
            return self.send_follow_ups(result, wrapping, extensions).await;
        }
        result
    }

    /// On our client no body in memory is wrapped: its connector shows the connect, and it resends
    /// nothing by itself.
    #[inline]
    fn wrapping(&self, request: &Request) -> Wrapping {
        let plan = self.admission.gates.plan;
        if self.progress.expects_our_client
            || plan.options.checkpoint().is_some_and(|checkpoint| checkpoint.seals_request())
        {
            return Wrapping::None;
        }
        match in_memory(request.body()) {
            Some([]) if self.must_leave_once() || !self.needs_clones() => Wrapping::Tracked,
            Some(_) if self.must_leave_once() => Wrapping::Sealed,
            _ => Wrapping::None,
        }
    }

    fn needs_clones(&self) -> bool {
        self.admission.gates.plan.shared.clients.needs_clones.load(Relaxed)
    }

    /// Whether the user's settings forbid reqwest's own resend of a refused HTTP/2 stream.
    fn must_leave_once(&self) -> bool {
        let plan = self.admission.gates.plan;
        match plan.repeat {
            Repeat::Never => plan.idempotency != Idempotency::KeyedWrite,
            repeat => plan.settings.strict_rejections && !repeat.allows(plan.idempotency, true),
        }
    }

    /// Wraps the body, and tells the attempt which redirects the request may follow. Takes the
    /// exposure of the signature, and returns that of the signature and the token together.
    #[inline]
    fn prepare(&self, request: &mut Request, exposure: Exposure, wrapping: Wrapping) -> Exposure {
        let plan = self.admission.gates.plan;
        let exposure = match &self.admission.credential {
            Some(token) if secrets::is_forwarded(&token.header) => Exposure::Forwarded,
            _ => exposure,
        };
        let is_write = plan.idempotency != Idempotency::Read;
        let redirects =
            Redirects::of(request, is_write, exposure, &plan.settings.idempotency_header);
        self.progress.sending(wrapping.apply(request.body_mut(), self.progress), redirects);
        exposure
    }

    #[cold]
    fn send_follow_ups<'f>(
        &'f mut self,
        mut result: Result<Box<Reply>>,
        first_wrapping: Wrapping,
        extensions: &'f mut Extensions,
    ) -> BoxFuture<'f, Result<Box<Reply>>> {
        Box::pin(async move {
            let (plan, progress) = (self.admission.gates.plan, self.progress);
            let (mut wrapping, mut hops) = (first_wrapping, Vec::new());
            loop {
                match result {
                    Ok(reply) => match self.next_hop(&reply, wrapping, hops.len())? {
                        Some(target) => {
                            progress.signs.note(Sign::Hop);
                            hops.push(target);
                        }
                        None => return Ok(reply),
                    },
                    Err(error) if error.is_connect() && self.connect_again() => {}
                    Err(error) => wrapping = self.other_wrapping(&error, wrapping).ok_or(error)?,
                }
                let limit = plan.timeouts.wait_limit(Instant::now());
                let signed = within(limit, self.make_request(hops.last())).await;
                let Signed { mut request, exposure } =
                    signed.map_err(|refusal| refusal_error(refusal, self.url))?;
                let alarm = pin!(sleep_until(plan.timeouts.first_alarm(Instant::now())));
                let mut timer = AttemptTimer::new(&plan.timeouts, progress, alarm, self.url);
                let exposure = self.prepare(&mut request, exposure, wrapping);
                let mut sending =
                    Sending::start(self.next, request, exposure, progress, extensions);
                result = poll_fn(|cx| sending.poll(&mut timer, cx)).await;
                if (first_wrapping, wrapping) == (Wrapping::Tracked, Wrapping::None)
                    && result.is_ok()
                {
                    plan.shared.clients.needs_clones.store(true, Relaxed);
                }
            }
        })
    }

    /// The URL to which `reply` redirects, if we must follow it. We judge a redirect if our policy is
    /// in force, or if our wrapping has kept it from the user's policy.
    fn next_hop(&self, reply: &Reply, wrapping: Wrapping, hops: usize) -> Result<Option<Url>> {
        let (signs, redirects) = (&self.progress.signs, self.progress.redirects());
        // If reqwest has followed a redirect with a sealed write, this is the answer to a GET.
        let has_become_get = self.progress.is_write
            && (signs.has(Sign::SelfWake) || (hops == 0 && reply.url.path() != self.url.path()));
        let is_held_by_us = wrapping == Wrapping::Sealed
            && redirects.keeps_body(reply.head.status)
            && !has_become_get;
        if signs.has(Sign::KeepsRedirects) || !(signs.has(Sign::OurPolicy) || is_held_by_us) {
            return Ok(None);
        }
        let is_replayable = self.admission.gates.plan.template.is_replayable();
        redirects.next_hop(reply, self.url, hops, is_replayable, signs)
    }

    /// The outbox must record each request before it is sent, so its attempt gets no second one.
    fn connect_again(&self) -> bool {
        self.admission.gates.plan.options.checkpoint().is_none() && self.progress.connect_again()
    }

    /// Another wrapping to send the request with, if the last one may have caused `error`.
    fn other_wrapping(&self, error: &Error, wrapping: Wrapping) -> Option<Wrapping> {
        let (plan, progress) = (self.admission.gates.plan, self.progress);
        match (error.is_middleware().then(|| ErrorKind::of(error))?, wrapping) {
            (ErrorKind::Redirect, Wrapping::None | Wrapping::Tracked) => {
                let was_stopped = progress.signs.has(Sign::SelfWake);
                (was_stopped && !progress.is_write && !self.needs_clones())
                    .then_some(Wrapping::Sealed)
            }
            (ErrorKind::Other, Wrapping::Tracked)
                if !progress.has_connected() && !self.must_leave_once() =>
            {
                // Unless it failed at once, the later middleware may have sent a copy of its own.
                let is_safe = plan.repeat.allows(plan.idempotency, true);
                (is_safe || progress.is_in_first_poll()).then_some(Wrapping::None)
            }
            _ => None,
        }
    }

    async fn make_request(&mut self, url: Option<&Url>) -> std::result::Result<Signed, Refusal> {
        let plan = self.admission.gates.plan;
        self.admission.upload = plan.template.upload().await?.map(Box::new);
        let mut request = self.admission.stamp();
        if let Some(url) = url {
            url.clone_into(request.url_mut());
        }
        match &self.admission.host.signer {
            Some(signer) => signer.sign(request, plan.options.partition()).await,
            None => Ok(Signed { request, exposure: Exposure::None }),
        }
    }
}
