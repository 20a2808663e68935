//! The settings that `client_builder` gives reqwest, which no middleware could apply.

use std::time::Duration;

use reqwest::ClientBuilder;

use super::redirects;
use super::system_resolver;

/// Below the 60 s after which AWS's load balancer, among others, drops an idle connection. A write
/// that is sent just as that happens has an unknown outcome.
const POOL_IDLE_TIMEOUT: Duration = Duration::from_secs(50);

/// Lets the middleware's connect timeout fire before reqwest's, since its error names the setting.
const CONNECT_MARGIN: Duration = Duration::from_millis(50);

/// Together they are below the default read timeout, so that a retry gets a new connection.
#[cfg(feature = "http2")]
const PING_INTERVAL: Duration = Duration::from_secs(5);
#[cfg(feature = "http2")]
const PING_TIMEOUT: Duration = Duration::from_secs(4);

/// `connect_timeout` is the longest that the middleware's settings allow.
pub(crate) fn with_safe_defaults(
    builder: ClientBuilder,
    connect_timeout: Duration,
) -> ClientBuilder {
    #[cfg(feature = "http2")]
    let builder =
        builder.http2_keep_alive_interval(PING_INTERVAL).http2_keep_alive_timeout(PING_TIMEOUT);
    builder
        // hyper divides this time among a name's addresses. Without it, one that hangs takes it
        // all.
        .connect_timeout(connect_timeout.saturating_add(CONNECT_MARGIN))
        .dns_resolver(system_resolver())
        .pool_idle_timeout(POOL_IDLE_TIMEOUT)
        .redirect(redirects::policy())
        // `Referer` would give the last URL, with any key in its query, to the next origin.
        .referer(false)
        // reqwest would resend after any `REFUSED_STREAM`, even one that follows an applied write.
        // With a limit of 0 it also makes no copy of each request.
        .retry(reqwest::retry::never().max_retries_per_request(0))
}
