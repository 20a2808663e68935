//! How the outbox takes part in a call.

use std::panic::RefUnwindSafe;

use futures_util::future::BoxFuture;
use http::HeaderValue;
use url::Url;

use crate::config::Settings;
use crate::report::History;
use crate::retry::Effect;

/// The last step of admission, for a caller that must record a request before it may leave.
///
/// `CallOptions` holds one, so its auto traits are part of the public API.
pub(crate) trait Checkpoint: Send + Sync + RefUnwindSafe {
    /// The API honours keys, and the call would send this one. Gives the key to send, which is the
    /// same in every call with this request.
    fn keep_key(&self, key: HeaderValue) -> HeaderValue;

    /// The call has reached a `Resilience`, which has these settings for it.
    fn entered(&self, settings: &Settings);

    /// Whether the caller's own last middleware wraps the body, and deals with redirects.
    fn seals_request(&self) -> bool;

    /// An attempt has this value in the header of its token.
    fn sends_token(&self, token: &HeaderValue);

    /// An attempt has failed, and all attempts so far have had this `effect`.
    fn assessed(&self, effect: Effect);

    /// The attempt has to wait for something else first.
    fn must_wait(&self);

    /// Completes when the request may be sent to the `placement`, or without one, to its own URL.
    /// To forbid that, the caller drops the call.
    fn pass(&self, placement: Option<Placement>) -> BoxFuture<'_, ()>;

    /// Whether the caller will make the call again, after it has ended in this way.
    fn will_repeat(&self, history: &History) -> bool;
}

/// Where an attempt is about to go, if its API has endpoints.
#[derive(Clone)]
#[cfg_attr(not(any(feature = "outbox-sqlite", feature = "outbox-postgres")), expect(dead_code))]
pub(crate) struct Placement {
    pub(crate) endpoint: Url,
    /// The request's URL there.
    pub(crate) url: Url,
    /// A copy of the request at a second endpoint would do no harm.
    pub(crate) moves_freely: bool,
}
