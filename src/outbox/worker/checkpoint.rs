//! Holding a request back until the mark that says "it may have left" is committed.
//!
//! The best place to wait is the end of `Resilience`'s admission: a message that is only queued for
//! a limit or a token is then never in doubt. But a client cannot be asked what middleware it has.
//! So until a call has shown that there is a `Resilience`, the mark comes before the call. And our
//! [last middleware](super::departure) catches any request that has gone around it.

use std::future::pending;
use std::panic::RefUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::BoxFuture;
use http::HeaderValue;
use tokio::sync::{Notify, mpsc, oneshot};
use tokio::time::Instant;
use url::Url;

use super::Worker;
use super::departure::Departures;
use super::rules::{DeliveryState, TryOutcome};
use crate::call::{Checkpoint, Placement};
use crate::config::{Settings, defaults};
use crate::outbox::model::message::MAX_LABEL;
use crate::outbox::store::claim::ClaimedRow;
use crate::outbox::store::report::NextStep;
use crate::retry::Effect;
use crate::util::sync::Lock;
use crate::util::{jitter, origin};
use crate::{History, Repeat};

/// Asks the worker's next transaction to mark a message, or to take a mark back.
pub(super) struct MarkRequest {
    pub(super) claimed: Arc<ClaimedRow>,
    /// Answered once the mark is committed, and dropped if there is none. `None` takes it back.
    pub(super) on_marked: Option<oneshot::Sender<()>>,
    /// The endpoint to store with it.
    pub(super) endpoint: Option<String>,
    /// The idempotency key to store with it, if the message has none yet.
    pub(super) key: Option<String>,
}

/// Why a request may not leave.
#[derive(Clone, Copy)]
pub(super) enum Denial {
    /// It may have acted at an endpoint that the client no longer has.
    EndpointRemoved,
    /// A worker of the first release could send it again to another place.
    NeedsUpgrade,
    /// It may have acted during this try, and a middleware would send it again.
    UnsafeToResend,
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
    /// The message when it was claimed, with what the client's settings have added since.
    state: Lock<DeliveryState>,
    /// The request's own URL.
    pub(super) url: Url,
    /// The jitter of the next wait. The call's log and the report must agree on what follows.
    pub(super) sample: f64,
    requests: mpsc::UnboundedSender<MarkRequest>,
    progress: Lock<MarkState>,
    pub(super) departures: Lock<Departures>,
    /// The request may not leave, so the call must be dropped.
    pub(super) denied: Notify,
}

struct MarkState {
    /// When the mark in force was asked for.
    marked_at: Option<Instant>,
    /// The key that the client has given to the message, and whether a mark has stored it.
    new_key: Option<(String, bool)>,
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
            new_key: None,
            unguarded_since: None,
            passed_at: None,
            placement: None,
            denial: None,
            max_retry_after: defaults::MAX_RETRY_AFTER,
        });
        let (sample, denied) = (jitter::sample(), Notify::new());
        let (state, departures) = (Lock::new(state), Lock::default());
        Self { worker, claimed, state, url, sample, requests, progress, departures, denied }
    }

    /// The message now, without the result of this try.
    pub(super) fn state(&self) -> DeliveryState {
        self.state.lock().after(self.claimed.taken_at.elapsed())
    }

    pub(super) fn note_resilience(&self) {
        self.worker.client_facts.has_resilience.store(true, Relaxed);
    }

    /// Takes a `Repeat` that the client has set.
    pub(super) fn note_repeat(&self, repeat: Option<Repeat>) {
        self.state.lock().is_never_at_client |= repeat == Some(Repeat::Never);
    }

    /// As [`Checkpoint::pass`], for the place that the call has chosen already.
    pub(super) async fn pass_again(&self) {
        let placement = self.progress.lock().placement.clone();
        self.pass(placement).await;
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
        placed.or_else(|| self.claimed.endpoint.clone().filter(|_| self.state().may_have_acted()))
    }

    fn check_placement(&self, placement: Option<&Placement>) -> Option<Denial> {
        let state = self.state();
        if placement.map_or(state.has_idempotent_method(), |it| it.moves_freely) {
            return None;
        }
        let is_own = |endpoint: &Url| origin::below(&self.url, endpoint).is_some();
        let goes_to_own_url = placement.is_none_or(|it| is_own(&it.endpoint));
        let stays = match (self.claimed.endpoint.as_deref(), placement) {
            (None, _) => goes_to_own_url,
            (Some(earlier), Some(placement)) => earlier == placement.endpoint.as_str(),
            (Some(earlier), None) => earlier.parse().is_ok_and(|earlier| is_own(&earlier)),
        };
        if state.may_have_acted() && !stays {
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
            if self.worker.rules.reason_not_to_send(&self.state()).is_some() {
                break;
            }
            let key = {
                let progress = self.progress.lock();
                let key = progress.new_key.clone().filter(|(_, is_stored)| !is_stored);
                if key.is_none() && progress.marked_at.is_some_and(is_fresh) {
                    return;
                }
                key.map(|(key, _)| key)
            };
            let asked_at = Instant::now();
            let (on_marked, is_marked) = oneshot::channel();
            self.ask(Some(on_marked), self.endpoint(), key);
            if is_marked.await.is_err() {
                break;
            }
            let mut progress = self.progress.lock();
            progress.marked_at = Some(asked_at);
            progress.new_key.iter_mut().for_each(|(_, is_stored)| *is_stored = true);
        }
        self.deny().await;
    }

    pub(super) async fn deny_for(&self, denial: Denial) {
        self.progress.lock().denial = Some(denial);
        self.deny().await;
    }

    async fn deny(&self) {
        self.denied.notify_one();
        pending().await
    }

    fn ask(
        &self,
        on_marked: Option<oneshot::Sender<()>>,
        endpoint: Option<String>,
        key: Option<String>,
    ) {
        // If the worker is gone, the request is dropped, which denies it.
        let _ = self.requests.send(MarkRequest {
            claimed: self.claimed.clone(),
            on_marked,
            endpoint,
            key,
        });
    }
}

// Only its delivery uses it, and a panic in the call ends that delivery's try.
impl RefUnwindSafe for SendGate {}

impl Checkpoint for SendGate {
    fn keep_key(&self, key: HeaderValue) -> HeaderValue {
        let Some(text) = key.to_str().ok().filter(|text| text.len() <= MAX_LABEL) else {
            return key;
        };
        self.state.lock().has_key = true;
        let mut progress = self.progress.lock();
        let (kept, _) = progress.new_key.get_or_insert_with(|| (text.to_owned(), false));
        kept.parse().unwrap_or(key)
    }

    fn entered(&self, settings: &Settings) {
        self.note_resilience();
        self.note_repeat(Some(settings.repeat));
        self.departures.lock().begin_again();
        let mut progress = self.progress.lock();
        progress.unguarded_since = None;
        progress.max_retry_after = settings.max_retry_after;
    }

    fn seals_request(&self) -> bool {
        self.state.lock().is_write()
    }

    fn sends_token(&self, token: &HeaderValue) {
        self.departures.lock().secrets.add_token(token);
    }

    fn assessed(&self, effect: Effect) {
        self.departures.lock().latest = effect;
    }

    fn must_wait(&self) {
        let mut progress = self.progress.lock();
        if progress.passed_at.is_none() && progress.marked_at.take().is_some() {
            self.ask(None, self.claimed.endpoint.clone(), None);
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
        let outcome = TryOutcome::of(history, self);
        let state = self.state().with(&outcome);
        matches!(self.worker.rules.next_step(&state, &outcome, self.sample), NextStep::Retry(_))
    }
}
