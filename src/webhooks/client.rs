//! Putting a webhook client together.
//!
//! The guard is safe only with certain settings of reqwest. So this module builds the client
//! itself, and applies those settings after the user's.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use http::Extensions;
use reqwest::redirect::Policy;
use reqwest::{Proxy, Request, Response};
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware, Error, Middleware, Next};
use tower_layer::layer_fn;
use url::Url;

use super::enforce::{Guarded, check_url};
use super::guard::AddressGuard;
use super::secret::{Secret, SecretContext};
use super::{keep_alive, sign};
use crate::auth::Signer;
use crate::client::{Resilience, ResilienceBuilder};
use crate::config::{CallOptions, Checkpoint};
use crate::idempotency::Repeat;
use crate::report::{BoxError, CallError, ConfigError, ErrorKind};
use crate::transport::system_resolver;
use crate::util::origin;

/// The specification advises 15 to 30 s.
const READ_TIMEOUT: Duration = Duration::from_secs(20);
/// reqwest sends none, and many receivers' firewalls refuse a request without one.
const USER_AGENT: &str = concat!(env!("CARGO_PKG_NAME"), "/", env!("CARGO_PKG_VERSION"));

impl ResilienceBuilder {
    /// A builder for a client that sends [webhooks](crate::webhooks) with these settings.
    ///
    /// That client gets a [`Resilience`] of its own. So a customer's endpoint can neither open the
    /// circuits of your other calls nor use up their limits. Its default
    /// [`read_timeout`](Self::read_timeout) is 20 s.
    ///
    /// The client calls `secrets` before each attempt, and does not keep the result. Each of up to
    /// 10 secrets signs the request. So to rotate a key, return the new one and the old one for a
    /// while. If the function fails, nothing is sent, and an outbox message waits without spending
    /// a try. If it returns no secret, as for a customer who has left, the message fails as
    /// `permanent`.
    ///
    /// Needs the feature `webhooks`.
    ///
    /// # Errors
    ///
    /// As for [`build`](Self::build).
    pub fn webhook_client<F, Fut>(self, secrets: F) -> Result<WebhookClientBuilder, ConfigError>
    where
        F: Fn(SecretContext) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<Vec<Secret>, BoxError>> + Send + 'static,
    {
        let resilience = self.default_read_timeout(READ_TIMEOUT).build()?;
        let secrets = Arc::new(secrets);
        let signer = Signer::new(None, move |context| sign::sign(context, Arc::clone(&secrets)));
        // A customer could name the URL of an API for which these settings have a token.
        let options = CallOptions::new().skip_auth().repeat(Repeat::Always);
        let http = resilience.client_builder().user_agent(USER_AGENT);
        Ok(WebhookClientBuilder {
            http: http.http1_only().pool_idle_timeout(keep_alive::IDLE_TIMEOUT),
            resilience,
            options: CallOptions { signer: Some(Arc::new(signer)), ..options },
            guard: AddressGuard::new(),
            proxy: None,
        })
    }
}

/// Configures a client from [`ResilienceBuilder::webhook_client`].
///
/// That client treats every request as a webhook. It adds a `webhook-id` if there is none, and JSON
/// as the default `Content-Type`. It signs each attempt (`v1`, HMAC-SHA256), and retries any
/// method, since a receiver knows a repeat by its id. It follows no redirect, sends no token of an
/// [`Auth`](crate::Auth), and ignores the system's proxy. It keeps at most 256 idle connections,
/// for 20 s.
///
/// ```
/// use reqwest_resilience::Resilience;
/// use reqwest_resilience::webhooks::AddressGuard;
///
/// # let secrets = |_| async { Ok(Vec::new()) };
/// let client = Resilience::builder()
///     .webhook_client(secrets)?
///     .guard(AddressGuard::new().deny("2600:1f18:abcd::/48")?)
///     .configure(|http| http.user_agent("shop-webhooks/1.4").https_only(true))
///     .build()?;
/// # Ok::<(), reqwest_resilience::BoxError>(())
/// ```
///
/// # Errors
///
/// A call of that client fails unsent, as one of these kinds:
///
/// | [`ErrorKind`] | If |
/// | --- | --- |
/// | `ForbiddenAddress` | Its URL leads to no address that the guard permits |
/// | `InvalidRequest` | Its body is a stream or is not UTF-8, or its `webhook-id` is not ASCII without dots or spaces |
/// | `NotSent` | It names no [partition](CallOptions::partition), or the lookup fails, or gives no secret or more than 10 |
#[must_use]
pub struct WebhookClientBuilder {
    resilience: Resilience,
    http: reqwest::ClientBuilder,
    options: CallOptions,
    guard: AddressGuard,
    proxy: Option<Proxy>,
}

impl WebhookClientBuilder {
    /// The addresses that it may connect to. The default is only public ones.
    pub fn guard(self, guard: AddressGuard) -> Self {
        Self { guard, ..self }
    }

    /// Changes reqwest's settings, which start as those of [`Resilience::client_builder`], with
    /// HTTP/1.1 only and this crate's name as the `User-Agent`.
    ///
    /// A proxy, a resolver or a redirect policy that you set here is replaced, since it would get
    /// around the guard.
    pub fn configure(
        self,
        change: impl FnOnce(reqwest::ClientBuilder) -> reqwest::ClientBuilder,
    ) -> Self {
        Self { http: change(self.http), ..self }
    }

    /// Sends every request through the proxy at `url`, **which must itself refuse internal
    /// addresses**. It resolves the names, so the guard sees only an address that is written in a
    /// URL.
    ///
    /// # Errors
    ///
    /// If `url` is not an HTTP or HTTPS URL.
    pub fn filtering_proxy(self, url: impl AsRef<str>) -> Result<Self, ConfigError> {
        // reqwest ignores a proxy whose scheme it does not know, and connects by itself.
        let parsed = Url::parse(url.as_ref()).ok().filter(origin::is_http);
        let proxy = parsed.and_then(|url| Proxy::all(url).ok()).ok_or_else(|| {
            let rule = "must be a URL such as http://proxy.internal:4750";
            ConfigError::new("filtering_proxy", origin::without_secrets(url.as_ref()), rule)
        })?;
        Ok(Self { proxy: Some(proxy), ..self })
    }

    /// Makes the client. To add middleware, use `ClientBuilder::from_client`.
    ///
    /// # Errors
    ///
    /// If reqwest cannot build its client.
    pub fn build(self) -> reqwest::Result<ClientWithMiddleware> {
        let guard = Arc::new(self.guard);
        let http = self.http.redirect(Policy::none()).no_proxy();
        let http = match self.proxy {
            Some(proxy) => http.proxy(proxy),
            None => {
                let guard = Arc::clone(&guard);
                http.dns_resolver(Guarded { guard: guard.clone(), inner: system_resolver() })
                    .connector_layer(layer_fn(move |inner| Guarded { guard: guard.clone(), inner }))
            }
        };
        // This runs on each attempt, when its URL is final.
        let guarded = middleware(move |request, _| check_url(&guard, request.url()));
        let client = ClientBuilder::new(http.build()?).with(ask_checkpoint);
        let client = client.with(as_webhook(self.options)).with(self.resilience);
        Ok(client.with(guarded).with(keep_alive::limit()).build())
    }
}

/// Lets an outbox worker hold back a message that is not a webhook.
fn ask_checkpoint<'a>(
    request: Request,
    extensions: &'a mut Extensions,
    next: Next<'a>,
) -> BoxFuture<'a, Result<Response, Error>> {
    Box::pin(async move {
        if let Some(checkpoint) = extensions.get::<Arc<dyn Checkpoint>>() {
            checkpoint.enter_webhook_client().await;
        }
        next.run(request, extensions).await
    })
}

/// This runs once for each call, so that all its attempts have the same id.
fn as_webhook(defaults: CallOptions) -> impl Middleware {
    middleware(move |request, extensions| {
        sign::prepare(request).map_err(|problem| {
            Error::middleware(CallError::worded(ErrorKind::InvalidRequest, problem))
        })?;
        let options = extensions.remove::<CallOptions>().unwrap_or_default();
        extensions.insert(options.or(&defaults));
        Ok(())
    })
}

/// A middleware that passes a request on, unless `step` fails.
fn middleware(
    step: impl Fn(&mut Request, &mut Extensions) -> Result<(), Error>,
) -> impl for<'a> Fn(Request, &'a mut Extensions, Next<'a>) -> BoxFuture<'a, Result<Response, Error>>
{
    move |mut request, extensions, next| match step(&mut request, extensions) {
        Ok(()) => next.run(request, extensions),
        Err(error) => Box::pin(std::future::ready(Err(error))),
    }
}

impl fmt::Debug for WebhookClientBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WebhookClientBuilder").field("guard", &self.guard).finish_non_exhaustive()
    }
}
