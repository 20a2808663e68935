//! The two kinds of client: one from `client_builder`, which has settings that no middleware could
//! apply, and the user's own.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use reqwest::ClientBuilder;

use super::connect::ConnectLayer;
use super::{redirects, system_resolver};
use crate::util::origin::Origin;

/// Below the 60 s after which AWS's load balancer, among others, drops an idle connection. A write
/// that is sent just as that happens has an unknown outcome.
const POOL_IDLE_TIMEOUT: Duration = Duration::from_secs(50);

/// Lets the middleware's connect timeout fire before reqwest's, since its error names the setting.
const CONNECT_MARGIN: Duration = Duration::from_millis(50);

/// reqwest's connect timeout, unless the user has set ours. hyper divides it among a name's
/// addresses, and this leaves each of eight, as S3 has, time for a handshake with one lost packet.
pub(crate) const TIME_FOR_ADDRESSES: Duration = Duration::from_secs(10);

/// The least value of reqwest's connect timeout. If hyper cuts a handshake, a call with more time
/// starts another, but that helps only if one round trip fits within this.
pub(crate) const TIME_FOR_HANDSHAKE: Duration = Duration::from_secs(1);

/// What a `Resilience` knows of its clients. A middleware cannot see its client, but must choose
/// whether to wrap a body before the request shows which kind it is on.
#[derive(Debug, Default)]
pub(crate) struct KnownClients {
    pub(crate) has_built_one: AtomicBool,
    /// A request has gone out through a client that is not from `client_builder`.
    pub(crate) has_met_another: AtomicBool,
    /// A later middleware fails on a request that it cannot clone.
    pub(crate) needs_clones: AtomicBool,
}

impl KnownClients {
    /// Whether the next request is expected to go through a client from `client_builder`.
    pub(crate) fn are_ours(&self) -> bool {
        self.has_built_one.load(Relaxed) && !self.has_met_another.load(Relaxed)
    }
}

/// `guarded` lists the origins whose requests may carry a credential that reqwest would forward.
pub(crate) fn client_builder(
    connect_timeout: Duration,
    #[cfg_attr(not(feature = "http2"), expect(unused))] read_timeout: Option<Duration>,
    guarded: Vec<Origin>,
) -> ClientBuilder {
    let policy_is_alive = Arc::new(());
    let layer =
        ConnectLayer { policy: Arc::downgrade(&policy_is_alive), fixed_timeout: connect_timeout };
    let builder = reqwest::Client::builder().connector_layer(layer);
    #[cfg(feature = "http2")]
    let builder = super::pings::enable(builder, read_timeout.unwrap_or(Duration::MAX));
    builder
        // hyper divides this time among a name's addresses, so one that hangs cannot take it all.
        .connect_timeout(connect_timeout.saturating_add(CONNECT_MARGIN))
        .dns_resolver(system_resolver())
        .pool_idle_timeout(POOL_IDLE_TIMEOUT)
        .redirect(redirects::policy(policy_is_alive, guarded))
        // `Referer` would give the last URL, with any key in its query, to the next origin.
        .referer(false)
        // reqwest would resend after any `REFUSED_STREAM`, even one that follows an applied write.
        // With a limit of 0 it also makes no copy of each request.
        .retry(reqwest::retry::never().max_retries_per_request(0))
}
