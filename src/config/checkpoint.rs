//! How the outbox takes part in a call.

use std::time::Duration;

use futures_util::future::BoxFuture;
use http::HeaderValue;
use url::Url;

use crate::config::Settings;
use crate::report::{Effect, History};

/// The last step of admission, for a caller that must record a request before it may leave.
pub(crate) trait Checkpoint: Send + Sync {
    /// Called if the API honours keys, with the key that the call would send. Returns the key to
    /// send, which is the same in every call with this request.
    fn keep_key(&self, key: HeaderValue) -> HeaderValue;

    /// The call has reached a `Resilience`, which has these settings for its URL. `may_take` is the
    /// longest that the call can take with its options.
    fn entered(&self, settings: &Settings, may_take: Option<Duration>);

    /// Whether the caller's own last middleware wraps the body, and deals with redirects.
    fn seals_request(&self) -> bool;

    /// An attempt has this value in the header of its token.
    fn sends_token(&self, token: &HeaderValue);

    /// An attempt has failed. `effect` covers all attempts so far.
    fn assessed(&self, effect: Effect);

    /// The attempt has to wait for something else before it reaches this checkpoint.
    fn must_wait(&self);

    /// Completes when the request may be sent. It goes to `placement`, or else to its own URL. To
    /// forbid that, the caller drops the call.
    fn pass(&self, placement: Option<Placement>) -> BoxFuture<'_, ()>;

    /// Completes when a fake server may answer `request`. Such a server passes nothing on, so the
    /// caller's own last middleware never runs. It finds the checkpoint in the extensions.
    #[cfg(feature = "testing")]
    fn before_fake_send<'a>(&'a self, request: &'a reqwest::Request) -> BoxFuture<'a, ()>;

    /// Completes if the request may go through a webhook client, which sends no token. That client
    /// finds the checkpoint in the extensions.
    #[cfg(feature = "webhooks")]
    fn enter_webhook_client(&self) -> BoxFuture<'_, ()>;

    /// Whether the caller will make the call again, after it has ended in this way.
    fn will_repeat(&self, history: &History) -> bool;
}

/// Where an attempt is about to go, if its API has endpoints.
#[derive(Clone)]
pub(crate) struct Placement {
    pub(crate) endpoint: Url,
    /// The request's URL there.
    pub(crate) url: Url,
    /// A copy of the request at a second endpoint would do no harm.
    pub(crate) moves_freely: bool,
}
