//! Holding a request back until the mark that says "it may have left" is committed.
//!
//! The best place to wait is the end of `Resilience`'s admission: a message that only waits for a
//! limit or a token is then never in doubt. But we cannot ask a client what middleware it has. So
//! until some call has shown that it has a `Resilience`, the mark is written before the call. Our
//! [last middleware](super::middleware) holds back any request that has not passed a `Resilience`.

use std::future::pending;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::future::BoxFuture;
use http::HeaderValue;
use reqwest::Request;
use tokio::sync::{Notify, mpsc, oneshot};
use tokio::time::Instant;
use url::Url;

use super::departures::Departures;
use super::outcome::TryOutcome;
use super::rules::{MessageFacts, Rules};
use super::webhook;
use crate::config::{Checkpoint, Placement, Settings};
use crate::idempotency::{Repeat, method};
use crate::outbox::model::MAX_LABEL;
use crate::outbox::store::claim::ClaimedRow;
use crate::outbox::store::report::Disposition;
use crate::report::{Effect, History};
use crate::retry::MAX_RETRY_AFTER;
use crate::util::sync::Lock;
use crate::util::{jitter, origin};

/// What the deliveries so far have shown about a worker's client.
#[derive(Default)]
pub(crate) struct ClientFacts {
    has_resilience: AtomicBool,
    pub(crate) warned_of_no_signer: OnceLock<()>,
    pub(crate) warned_of_webhook_client: OnceLock<()>,
}

/// Asks the worker's next transaction to mark a message, or to take a mark back.
pub(crate) struct MarkRequest {
    pub(crate) claimed: Arc<ClaimedRow>,
    /// The worker answers this once the mark is committed, and drops it to deny the mark. A request
    /// without it asks to take the mark back.
    pub(crate) on_marked: Option<oneshot::Sender<()>>,
    /// The endpoint to store with it.
    pub(crate) endpoint: Option<String>,
    /// The idempotency key to store with it, if the message has none yet.
    pub(crate) key: Option<String>,
}

/// Why a request may not leave.
#[derive(Clone, Copy)]
pub(crate) enum Denial {
    /// It may have acted at an endpoint that the client no longer has.
    EndpointRemoved,
    /// It may have acted during this try, and a middleware would send it again.
    UnsafeToResend,
    /// It is a webhook, and the client has not signed it.
    Unsigned,
    /// The client is for webhooks, and would send this message without its token.
    #[cfg_attr(not(feature = "webhooks"), expect(dead_code))]
    NotAWebhook,
}

/// Decides when the request of one delivery may leave. The delivery shares it with its call.
pub(crate) struct SendCheckpoint {
    rules: Arc<Rules>,
    client: Arc<ClientFacts>,
    pub(crate) claimed: Arc<ClaimedRow>,
    /// The facts about the message at its claim, and what the client's settings have added since.
    facts: Lock<MessageFacts>,
    /// The request's own URL.
    url: Url,
    /// The jitter of the next wait. The call's log and the report must agree on what follows.
    pub(crate) sample: f64,
    requests: mpsc::UnboundedSender<MarkRequest>,
    progress: Lock<MarkProgress>,
    pub(crate) departures: Lock<Departures>,
    /// Tells the delivery that the request may not leave, so that it drops the call.
    pub(crate) denied: Notify,
}

#[derive(Default)]
struct MarkProgress {
    /// When we asked for the mark that is in force.
    marked_at: Option<Instant>,
    /// The idempotency key that the client has given to the message.
    new_key: Option<String>,
    is_key_stored: bool,
    /// When the client was called. It is cleared if the client turns out to have a `Resilience`.
    /// Otherwise the request may have left at any time since then.
    unguarded_since: Option<Instant>,
    /// When the request first passed this checkpoint.
    passed_at: Option<Instant>,
    /// Where the latest attempt goes, if its API has endpoints.
    placement: Option<Placement>,
    denial: Option<Denial>,
    max_retry_after: Duration,
    deadline: Option<Duration>,
}

impl SendCheckpoint {
    pub(crate) fn new(
        rules: Arc<Rules>,
        client: Arc<ClientFacts>,
        claimed: Arc<ClaimedRow>,
        facts: MessageFacts,
        url: Url,
        requests: mpsc::UnboundedSender<MarkRequest>,
    ) -> Self {
        let progress =
            Lock::new(MarkProgress { max_retry_after: MAX_RETRY_AFTER, ..MarkProgress::default() });
        let (sample, denied) = (jitter::sample(), Notify::new());
        let (facts, departures) = (Lock::new(facts), Lock::default());
        Self { rules, client, claimed, facts, url, sample, requests, progress, departures, denied }
    }

    /// The facts about the message now, without the result of this try.
    pub(crate) fn facts(&self) -> MessageFacts {
        self.facts.lock().after(self.claimed.taken_at.elapsed())
    }

    /// Records a `Repeat` that the client has set.
    pub(crate) fn note_repeat(&self, repeat: Option<Repeat>) {
        self.facts.lock().client_forbids_repeat |= repeat == Some(Repeat::Never);
    }

    /// Completes when `request` may leave. This is the last check, after all other middleware.
    pub(crate) async fn may_leave(&self, request: &Request) {
        if self.claimed.is_webhook && !webhook::is_signed(request) {
            self.deny_for(Denial::Unsigned).await;
        }
        let placement = self.progress.lock().placement.clone();
        self.pass(placement).await;
        self.departures.lock().secrets.add(request, &self.url);
    }

    /// What a call with this `history` means for the message.
    pub(crate) fn outcome(&self, history: &History) -> TryOutcome {
        let outcome = TryOutcome::of(history, &self.departures.lock());
        if self.claimed.is_webhook { webhook::judge(outcome, history) } else { outcome }
    }

    /// Completes when the client may be called.
    pub(crate) async fn before_call(&self) {
        if !self.client.has_resilience.load(Relaxed) {
            self.mark().await;
            self.progress.lock().unguarded_since = Some(Instant::now());
        }
    }

    /// The time from which the request may have left, if it may have.
    pub(crate) fn left_at(&self) -> Option<Instant> {
        let progress = self.progress.lock();
        progress.passed_at.or(progress.unguarded_since)
    }

    /// How long the call may take, once it has reached a `Resilience`.
    pub(crate) fn deadline(&self) -> Option<Duration> {
        self.progress.lock().deadline
    }

    pub(crate) fn max_retry_after(&self) -> Duration {
        self.progress.lock().max_retry_after
    }

    pub(crate) fn denial(&self) -> Option<Denial> {
        self.progress.lock().denial
    }

    /// The URL that the request went to.
    pub(crate) fn sent_to(&self) -> Url {
        let progress = self.progress.lock();
        progress.placement.as_ref().map_or(&self.url, |placement| &placement.url).clone()
    }

    /// The endpoint of this attempt, or else the one where an earlier try may have acted.
    pub(crate) fn endpoint(&self) -> Option<String> {
        let placed =
            self.progress.lock().placement.as_ref().map(|placement| placement.endpoint.to_string());
        placed.or_else(|| self.claimed.endpoint.clone().filter(|_| self.facts().may_have_acted()))
    }

    /// A write that may have acted at one endpoint must not go to another.
    fn allows_placement(&self, placement: Option<&Placement>) -> bool {
        let facts = self.facts();
        let is_idempotent = method::is_idempotent(&facts.method);
        if placement.map_or(is_idempotent, |placement| placement.moves_freely) {
            return true;
        }
        let is_own = |endpoint: &Url| origin::below(&self.url, endpoint).is_some();
        let stays = match (self.claimed.endpoint.as_deref(), placement) {
            (None, _) => placement.is_none_or(|placement| is_own(&placement.endpoint)),
            (Some(earlier), Some(placement)) => earlier == placement.endpoint.as_str(),
            (Some(earlier), None) => earlier.parse().is_ok_and(|earlier| is_own(&earlier)),
        };
        stays || !facts.may_have_acted()
    }

    /// Completes when the message has a mark with at least half of its lease left.
    async fn mark(&self) {
        let is_fresh = |at: Instant| at.elapsed() < self.claimed.lease.length / 2;
        // The message or its key may have expired while the call waited.
        while self.rules.reason_not_to_send(&self.facts()).is_none() {
            let key = {
                let progress = self.progress.lock();
                let unstored_key = progress.new_key.clone().filter(|_| !progress.is_key_stored);
                if unstored_key.is_none() && progress.marked_at.is_some_and(is_fresh) {
                    return;
                }
                unstored_key
            };
            let (asked_at, has_key) = (Instant::now(), key.is_some());
            let (on_marked, is_marked) = oneshot::channel();
            self.ask(Some(on_marked), self.endpoint(), key);
            if is_marked.await.is_err() {
                break;
            }
            let mut progress = self.progress.lock();
            progress.marked_at = Some(asked_at);
            progress.is_key_stored |= has_key;
        }
        self.deny().await;
    }

    pub(crate) async fn deny_for(&self, denial: Denial) {
        self.progress.lock().denial = Some(denial);
        self.deny().await;
    }

    /// Never completes. The delivery drops the call instead.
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
        let request = MarkRequest { claimed: self.claimed.clone(), on_marked, endpoint, key };
        // If the worker is gone, this drops the request, which denies the mark.
        let _ = self.requests.send(request);
    }
}

impl Checkpoint for SendCheckpoint {
    fn keep_key(&self, key: HeaderValue) -> HeaderValue {
        let Some(text) = key.to_str().ok().filter(|text| text.len() <= MAX_LABEL) else {
            return key;
        };
        self.facts.lock().has_key = true;
        let mut progress = self.progress.lock();
        progress.new_key.get_or_insert_with(|| text.to_owned()).parse().unwrap_or(key)
    }

    fn entered(&self, settings: &Settings, may_take: Option<Duration>) {
        self.client.has_resilience.store(true, Relaxed);
        self.note_repeat(Some(settings.repeat));
        self.departures.lock().begin_again();
        let mut progress = self.progress.lock();
        progress.unguarded_since = None;
        progress.max_retry_after = settings.max_retry_after;
        progress.deadline = may_take;
    }

    fn seals_request(&self) -> bool {
        self.facts.lock().is_write()
    }

    fn sends_token(&self, token: &HeaderValue) {
        self.departures.lock().secrets.add_token(token);
    }

    fn assessed(&self, effect: Effect) {
        self.departures.lock().latest = effect;
    }

    fn must_wait(&self) {
        // Take an early mark back, so that a crash during the wait leaves no doubt.
        let mut progress = self.progress.lock();
        if progress.passed_at.is_none() && progress.marked_at.take().is_some() {
            self.ask(None, self.claimed.endpoint.clone(), None);
        }
    }

    fn pass(&self, placement: Option<Placement>) -> BoxFuture<'_, ()> {
        Box::pin(async move {
            if !self.allows_placement(placement.as_ref()) {
                self.deny_for(Denial::EndpointRemoved).await;
            }
            {
                let progress = &mut *self.progress.lock();
                let marked_for = progress.placement.as_ref().map(|old| &old.endpoint);
                if placement.as_ref().map(|new| &new.endpoint) != marked_for {
                    // The mark in force names another endpoint, so the request needs a new one.
                    progress.marked_at = None;
                    progress.placement = placement;
                }
            }
            self.mark().await;
            self.progress.lock().passed_at.get_or_insert_with(Instant::now);
        })
    }

    #[cfg(feature = "testing")]
    fn before_fake_send<'a>(&'a self, request: &'a Request) -> BoxFuture<'a, ()> {
        Box::pin(self.may_leave(request))
    }

    #[cfg(feature = "webhooks")]
    fn enter_webhook_client(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {
            if !self.claimed.is_webhook {
                // Later claims then need no mark before the call.
                self.client.has_resilience.store(true, Relaxed);
                self.deny_for(Denial::NotAWebhook).await;
            }
        })
    }

    fn will_repeat(&self, history: &History) -> bool {
        let outcome = self.outcome(history);
        let facts = self.facts().with(&outcome);
        matches!(self.rules.disposition(&facts, &outcome, self.sample), Disposition::Retry(_))
    }
}
