//! Sending a write so that reqwest cannot repeat it or hide its result, whatever the client.
//!
//! This is for the last middleware of a stack, since no other can read a sealed body. Nothing comes
//! between it and reqwest, so here a self-wake is sure to be a redirect. With a sealed body, reqwest
//! follows only a redirect that turns the write into a GET.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use http::Extensions;
use reqwest::{Request, Response};
use reqwest_middleware::{Next, Result};

use super::progress::CURRENT_ATTEMPT;
use super::redirect_watch::RedirectWatch;
use super::redirects::{MAX_HOPS, location};
use super::{AttemptProgress, Exposure, Redirects, Sign, Wrapping};
use crate::idempotency::key::IDEMPOTENCY_KEY;

pub(crate) struct SealedWrite {
    /// Shared with the attempt of a `Resilience` in the stack, if there is one.
    pub(crate) progress: Arc<AttemptProgress>,
    has_become_get: AtomicBool,
}

impl SealedWrite {
    pub(crate) fn new() -> Self {
        let progress = AttemptProgress::current().unwrap_or_else(AttemptProgress::of_lone_write);
        progress.signs.note(Sign::InSight);
        progress.signs.note(Sign::KeepsRedirects);
        Self { progress, has_become_get: false.into() }
    }

    /// Whether the result is that of a GET, which a redirect put in the write's place.
    pub(crate) fn has_become_get(&self) -> bool {
        self.has_become_get.load(Relaxed)
    }

    /// Sends the write. If redirects are allowed, it follows each 307 or 308 within its origin.
    pub(crate) async fn send(
        &self,
        mut request: Request,
        follows_redirects: bool,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> Result<Response> {
        let mut hops = 0;
        loop {
            let copy =
                (follows_redirects && hops < MAX_HOPS).then(|| request.try_clone()).flatten();
            let response = self.send_once(request, extensions, next.clone()).await?;
            let status = response.status();
            let keeps_method = matches!(status.as_u16(), 307 | 308) && !self.has_become_get();
            let target = location(status, response.headers(), response.url());
            match copy.zip(target).filter(|_| keeps_method) {
                Some((copy, target)) if copy.url().origin() == target.origin() => {
                    request = copy;
                    *request.url_mut() = target;
                }
                _ => return Ok(response),
            }
            self.progress.signs.note(Sign::Hop);
            hops += 1;
        }
    }

    async fn send_once(
        &self,
        mut request: Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> Result<Response> {
        let progress = &self.progress;
        let redirects = Redirects::of(&request, true, Exposure::None, &IDEMPOTENCY_KEY);
        progress.sending(Wrapping::Sealed.apply(request.body_mut(), progress), redirects);
        let watch = Arc::<RedirectWatch>::default();
        let mut sending = next.run(request, extensions);
        poll_fn(|cx| {
            let mut woke_itself = false;
            let poll = || watch.poll(&mut sending, &mut woke_itself, cx);
            let polled = CURRENT_ATTEMPT.sync_scope(Arc::clone(progress), poll);
            if woke_itself {
                progress.signs.note(Sign::SelfWake);
                self.has_become_get.store(true, Relaxed);
            }
            polled
        })
        .await
    }
}
