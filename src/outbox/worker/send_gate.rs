//! Holding a request back until the mark that says "it may have left" is committed.
//!
//! The best place to wait is the end of `Resilience`'s admission: a message that is only queued for
//! a limit or a token is then never in doubt. But a client cannot be asked what middleware it has.
//! So until a call has shown that there is a `Resilience`, the mark comes before the call. And a
//! last middleware of our own catches any request that has gone around it.

use std::future::pending;
use std::panic::RefUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::BoxFuture;
use http::Extensions;
use reqwest::{Request, Response};
use reqwest_middleware::{Next, Result};
use tokio::sync::{Notify, mpsc, oneshot};
use tokio::time::Instant;
use url::Url;

use super::rules::{DeliveryState, TryOutcome};
use super::{Worker, webhook};
use crate::History;
use crate::call::{Checkpoint, Placement};
use crate::config::{Settings, defaults};
use crate::outbox::store::claim::ClaimedRow;
use crate::outbox::store::report::NextStep;
use crate::util::sync::Lock;
use crate::util::{jitter, origin};

/// Asks the worker's next transaction to mark a message, or to take a mark back.
pub(super) struct MarkRequest {
    pub(super) claimed: Arc<ClaimedRow>,
    /// Answered once the mark is committed, and dropped if there is none. `None` takes it back.
    pub(super) on_marked: Option<oneshot::Sender<()>>,
    /// The endpoint to store with it.
    pub(super) endpoint: Option<String>,
}

/// Why a request may not go where the client would send it.
#[derive(Clone, Copy)]
pub(super) enum Denial {
    /// It may have acted at an endpoint that the client no longer has.
    EndpointRemoved,
    /// A worker of the first release could send it again to another place.
    NeedsUpgrade,
    /// It is a webhook, and the client has not signed it.
    Unsigned,
    /// The client is for webhooks, and would send this message without its token.
    #[cfg_attr(not(feature = "webhooks"), expect(dead_code))]
    NotAWebhook,
}

/// Decides when the request of one delivery may leave. The delivery shares it with its call.
pub(super) struct SendGate {
    worker: Arc<Worker>,
    pub(super) claimed: Arc<ClaimedRow>,
    /// The message before this try.
    pub(super) state: DeliveryState,
    /// The request's own URL.
    url: Url,
    /// The jitter of the next wait. The call's log and the report must agree on what follows.
    pub(super) sample: f64,
    requests: mpsc::UnboundedSender<MarkRequest>,
    progress: Lock<MarkState>,
    /// The request may not leave, so the call must be dropped.
    pub(super) denied: Notify,
}

struct MarkState {
    /// When the mark in force was asked for.
    marked_at: Option<Instant>,
    /// When the client was called, as long as it is not known to hold the request back.
    unguarded_since: Option<Instant>,
    passed_at: Option<Instant>,
    /// Where the last attempt that asked for a mark was to go.
    placement: Option<Placement>,
    denial: Option<Denial>,
    max_retry_after: Duration,
}

impl SendGate {
    pub(super) fn new(
        worker: Arc<Worker>,
        claimed: Arc<ClaimedRow>,
        state: DeliveryState,
        url: Url,
        requests: mpsc::UnboundedSender<MarkRequest>,
    ) -> Self {
        let progress = Lock::new(MarkState {
            marked_at: None,
            unguarded_since: None,
            passed_at: None,
            placement: None,
            denial: None,
            max_retry_after: defaults::MAX_RETRY_AFTER,
        });
        let (sample, denied) = (jitter::sample(), Notify::new());
        Self { worker, claimed, state, url, sample, requests, progress, denied }
    }

    /// Completes when the client may be called.
    pub(super) async fn before_call(&self) {
        if !self.worker.client_facts.has_resilience.load(Relaxed) {
            self.mark().await;
            self.progress.lock().unguarded_since = Some(Instant::now());
        }
    }

    /// The time from which the request may have left, if it may have.
    pub(super) fn left_at(&self) -> Option<Instant> {
        let progress = self.progress.lock();
        progress.passed_at.or(progress.unguarded_since)
    }

    pub(super) fn max_retry_after(&self) -> Duration {
        self.progress.lock().max_retry_after
    }

    pub(super) fn denial(&self) -> Option<Denial> {
        self.progress.lock().denial
    }

    /// The URL that the request went to.
    pub(super) fn sent_to(&self) -> Url {
        self.progress.lock().placement.as_ref().map_or(&self.url, |it| &it.url).clone()
    }

    /// The endpoint that the request goes to. If none is chosen, the one that it was tied to
    /// before.
    pub(super) fn endpoint(&self) -> Option<String> {
        let placed = self.progress.lock().placement.as_ref().map(|it| it.endpoint.to_string());
        placed.or_else(|| self.claimed.endpoint.clone().filter(|_| self.state.may_have_acted()))
    }

    fn check_placement(&self, placement: Option<&Placement>) -> Option<Denial> {
        if placement.map_or(self.state.has_idempotent_method(), |it| it.moves_freely) {
            return None;
        }
        let is_own = |endpoint: &Url| origin::below(&self.url, endpoint).is_some();
        let goes_to_own_url = placement.is_none_or(|it| is_own(&it.endpoint));
        let stays = match (self.claimed.endpoint.as_deref(), placement) {
            (None, _) => goes_to_own_url,
            (Some(earlier), Some(placement)) => earlier == placement.endpoint.as_str(),
            (Some(earlier), None) => earlier.parse().is_ok_and(|earlier| is_own(&earlier)),
        };
        if self.state.may_have_acted() && !stays {
            Some(Denial::EndpointRemoved)
        } else {
            (!goes_to_own_url && !self.claimed.is_upgraded).then_some(Denial::NeedsUpgrade)
        }
    }

    /// Completes when the message has a mark whose lease is sure to last a while yet.
    async fn mark(&self) {
        let is_fresh = |at: Instant| at.elapsed() < self.claimed.lease.length / 2;
        loop {
            // The message or its key may have expired while the call waited.
            let state = self.state.after(self.claimed.taken_at.elapsed());
            if self.worker.rules.reason_not_to_send(&state).is_some() {
                break;
            }
            if self.progress.lock().marked_at.is_some_and(is_fresh) {
                return;
            }
            let asked_at = Instant::now();
            let (on_marked, is_marked) = oneshot::channel();
            self.ask(Some(on_marked), self.endpoint());
            if is_marked.await.is_err() {
                break;
            }
            self.progress.lock().marked_at = Some(asked_at);
        }
        self.deny().await;
    }

    async fn deny_for(&self, denial: Denial) {
        self.progress.lock().denial = Some(denial);
        self.deny().await;
    }

    async fn deny(&self) {
        self.denied.notify_one();
        pending().await
    }

    fn ask(&self, on_marked: Option<oneshot::Sender<()>>, endpoint: Option<String>) {
        // If the worker is gone, the request is dropped, which denies it.
        let _ =
            self.requests.send(MarkRequest { claimed: self.claimed.clone(), on_marked, endpoint });
    }
}

// Only its delivery uses it, and a panic in the call ends that delivery's try.
impl RefUnwindSafe for SendGate {}

impl Checkpoint for SendGate {
    fn entered(&self, settings: &Settings) {
        if settings.idempotency_keys && self.state.lacks_key() {
            self.worker.warn_of_missing_key(self.claimed.id);
        }
        self.worker.client_facts.has_resilience.store(true, Relaxed);
        let mut progress = self.progress.lock();
        progress.unguarded_since = None;
        progress.max_retry_after = settings.max_retry_after;
    }

    fn must_wait(&self) {
        let mut progress = self.progress.lock();
        if progress.passed_at.is_none() && progress.marked_at.take().is_some() {
            self.ask(None, self.claimed.endpoint.clone());
        }
    }

    fn pass(&self, placement: Option<Placement>) -> BoxFuture<'_, ()> {
        Box::pin(async move {
            if let Some(denial) = self.check_placement(placement.as_ref()) {
                self.deny_for(denial).await;
            }
            {
                let progress = &mut *self.progress.lock();
                let endpoint = |it: &Option<Placement>| it.as_ref().map(|it| it.endpoint.clone());
                if endpoint(&placement) != endpoint(&progress.placement) {
                    // The mark in force names another place.
                    progress.marked_at = None;
                    progress.placement = placement;
                }
            }
            self.mark().await;
            self.progress.lock().passed_at.get_or_insert_with(Instant::now);
        })
    }

    fn will_repeat(&self, history: &History) -> bool {
        let outcome = TryOutcome::of(history, &self.state);
        let state = self.state.after(self.claimed.taken_at.elapsed()).with(&outcome);
        matches!(self.worker.rules.next_step(&state, &outcome, self.sample), NextStep::Retry(_))
    }
}

/// The first middleware of a webhook client.
#[cfg(feature = "webhooks")]
pub(crate) fn deny_other_messages<'a>(
    request: Request,
    extensions: &'a mut Extensions,
    next: Next<'a>,
) -> BoxFuture<'a, Result<Response>> {
    Box::pin(async move {
        if let Some(gate) = extensions.get::<Arc<SendGate>>().filter(|it| !it.state.is_webhook) {
            // This client has a `Resilience`, so later claims need no mark before the call.
            gate.worker.client_facts.has_resilience.store(true, Relaxed);
            gate.deny_for(Denial::NotAWebhook).await;
        }
        next.run(request, extensions).await
    })
}

/// The last middleware of a worker's client.
pub(super) fn wait_for_mark<'a>(
    request: Request,
    extensions: &'a mut Extensions,
    next: Next<'a>,
) -> BoxFuture<'a, Result<Response>> {
    Box::pin(async move {
        may_leave(&request, extensions).await;
        next.run(request, extensions).await
    })
}

/// Completes when `request` may leave. A fake server, which passes nothing on, calls it itself.
pub(crate) async fn may_leave(request: &Request, extensions: &Extensions) {
    if let Some(gate) = extensions.get::<Arc<SendGate>>() {
        if gate.state.is_webhook && !webhook::is_signed(request) {
            gate.deny_for(Denial::Unsigned).await;
        }
        let placement = gate.progress.lock().placement.clone();
        gate.pass(placement).await;
    }
}
