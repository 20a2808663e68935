//! The requests of one attempt. Nearly always there is one. There is another in three cases, where
//! reqwest alone would have gone on by itself:
//!
//! - A redirect came back as the response, because reqwest cannot clone the body. We follow it
//!   within its origin.
//! - A later middleware failed on an empty body that we had wrapped. We send it unwrapped.
//! - We stopped a read's redirect unseen, to protect a credential. We send the read again with a
//!   sealed body, which brings the redirect back to us.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use http::Extensions;
use reqwest::{Request, Response};
use reqwest_middleware::{Error, Result};
use tokio::time::{Instant, sleep_until};
use url::Url;

use super::admission::{Admission, within};
use super::attempt::Sender;
use crate::auth::Signed;
use crate::report::{ErrorKind, Refusal};
use crate::retry::{Idempotency, Repeat};
use crate::transport::{
    AttemptProgress, AttemptTimer, Exposure, Outgoing, Redirects, Sign, Wrapping, in_memory,
    refusal_error, send,
};
use crate::util::secrets;

/// What an attempt keeps from one of its requests to the next.
pub(super) struct Exchange<'e, 'a> {
    pub(super) sender: &'e Sender<'a>,
    pub(super) admission: &'e mut Admission<'a>,
    pub(super) progress: &'e Arc<AttemptProgress>,
    /// The URL of the first request.
    pub(super) url: &'e Url,
}

impl Exchange<'_, '_> {
    #[inline(always)]
    pub(super) async fn run(mut self, extensions: &mut Extensions) -> Result<Response> {
        let (plan, progress) = (self.sender.plan, self.progress);
        let wrapping;
        let result = {
            let alarm = pin!(sleep_until(plan.timeouts.first_alarm(self.admission.at)));
            let timer = AttemptTimer { timeouts: &plan.timeouts, progress, alarm, url: self.url };
            let sending = {
                let signed = match self.admission.signed.take() {
                    Some(signed) => *signed,
                    None => Signed::not(self.sender.gates.stamp(self.admission)),
                };
                wrapping = self.wrapping(&signed.request);
                send(self.sender.next.clone(), self.outgoing(signed, wrapping), extensions, timer)
            };
            sending.await
        };
        if progress.expects_our_client
            && !progress.signs.has(Sign::OurClient)
            && result.as_ref().map_or_else(Error::is_request, |it| it.remote_addr().is_some())
        {
            plan.shared.clients.has_met_another.store(true, Relaxed);
        }
        if result.as_ref().map_or_else(Error::is_middleware, |it| it.status().is_redirection()) {
            return Box::pin(self.go_on(result, wrapping, extensions)).await;
        }
        result
    }

    /// On our client no body in memory is wrapped: its connector shows the connect, and it resends
    /// nothing by itself.
    #[inline]
    fn wrapping(&self, request: &Request) -> Wrapping {
        let plan = self.sender.plan;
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

    #[inline]
    fn needs_clones(&self) -> bool {
        self.sender.plan.shared.clients.needs_clones.load(Relaxed)
    }

    /// Whether the user has asked for more than reqwest gives, which resends a refused stream.
    fn must_leave_once(&self) -> bool {
        let plan = self.sender.plan;
        match plan.repeat {
            Repeat::Never => plan.idempotency != Idempotency::KeyedWrite,
            repeat => plan.settings().strict_rejections && !repeat.allows(plan.idempotency, true),
        }
    }

    #[inline]
    fn outgoing(&self, Signed { request, exposure }: Signed, wrapping: Wrapping) -> Outgoing {
        let plan = self.sender.plan;
        let exposure = match &self.admission.credential {
            Some(token) if secrets::is_forwarded(&token.header) => Exposure::Forwarded,
            _ => exposure,
        };
        let is_write = plan.idempotency != Idempotency::Read;
        let key = &plan.settings().idempotency_header;
        let redirects = Redirects::of(&request, is_write, exposure, key);
        Outgoing { request, wrapping, redirects, exposure }
    }

    #[cold]
    async fn go_on(
        &mut self,
        mut result: Result<Response>,
        first_wrapping: Wrapping,
        extensions: &mut Extensions,
    ) -> Result<Response> {
        let (plan, progress) = (self.sender.plan, self.progress);
        let (mut wrapping, mut hops) = (first_wrapping, Vec::new());
        loop {
            match result {
                Ok(response) => match self.next_hop(&response, wrapping, hops.len())? {
                    Some(target) => {
                        progress.signs.note(Sign::Hop);
                        hops.push(target);
                    }
                    None => return Ok(response),
                },
                Err(error) => wrapping = self.other_wrapping(&error, wrapping).ok_or(error)?,
            }
            let limit = plan.timeouts.wait_limit(Instant::now());
            let signed = within(limit, self.make_request(hops.last())).await;
            let signed = signed.map_err(|refusal| refusal_error(refusal, self.url))?;
            let alarm = pin!(sleep_until(plan.timeouts.first_alarm(Instant::now())));
            let timer = AttemptTimer { timeouts: &plan.timeouts, progress, alarm, url: self.url };
            let outgoing = self.outgoing(signed, wrapping);
            result = send(self.sender.next.clone(), outgoing, extensions, timer).await;
            if (first_wrapping, wrapping) == (Wrapping::Tracked, Wrapping::None) && result.is_ok() {
                plan.shared.clients.needs_clones.store(true, Relaxed);
            }
        }
    }

    /// A redirect is ours to deal with if our policy is in force, or if our wrapping has kept it
    /// from the user's policy.
    fn next_hop(
        &self,
        response: &Response,
        wrapping: Wrapping,
        hops: usize,
    ) -> Result<Option<Url>> {
        let (signs, redirects) = (&self.progress.signs, self.progress.redirects());
        // If reqwest has followed a redirect with a sealed write, this is the answer to a GET.
        let has_become_get = self.progress.is_write
            && (signs.has(Sign::SelfWake)
                || (hops == 0 && response.url().path() != self.url.path()));
        let is_held_by_us = wrapping == Wrapping::Sealed
            && redirects.keeps_body(response.status())
            && !has_become_get;
        if signs.has(Sign::KeepsRedirects) || !(signs.has(Sign::OurPolicy) || is_held_by_us) {
            return Ok(None);
        }
        let is_replayable = self.sender.plan.template.is_replayable();
        redirects.next_hop(response, self.url, hops, is_replayable, signs)
    }

    /// The wrapping with which to send the request once more, if `error` may be due to the last.
    fn other_wrapping(&self, error: &Error, wrapping: Wrapping) -> Option<Wrapping> {
        let (plan, progress) = (self.sender.plan, self.progress);
        match (error.is_middleware().then(|| ErrorKind::of(error))?, wrapping) {
            (ErrorKind::Redirect, Wrapping::None | Wrapping::Tracked) => {
                let was_stopped = progress.signs.has(Sign::SelfWake);
                (was_stopped && !progress.is_write && !self.needs_clones())
                    .then_some(Wrapping::Sealed)
            }
            (ErrorKind::Other, Wrapping::Tracked)
                if !progress.has_connected() && !self.must_leave_once() =>
            {
                // The middleware may have sent a request without our body, unless it failed at once.
                let is_safe = plan.repeat.allows(plan.idempotency, true);
                (is_safe || progress.is_in_first_poll()).then_some(Wrapping::None)
            }
            _ => None,
        }
    }

    async fn make_request(&mut self, url: Option<&Url>) -> std::result::Result<Signed, Refusal> {
        let Sender { plan, gates, .. } = self.sender;
        self.admission.upload = plan.template.upload().await?.map(Box::new);
        let mut request = gates.stamp(self.admission);
        if let Some(url) = url {
            url.clone_into(request.url_mut());
        }
        match &self.admission.host.signer {
            Some(signer) => signer.sign(request, plan.options.partition()).await,
            None => Ok(Signed::not(request)),
        }
    }
}
