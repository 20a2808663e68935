//! Applying an [`AddressGuard`] to the address that is dialled.
//!
//! There are three checks:
//!
//! 1. An address in the URL is checked before the request goes to reqwest, which does not ask its
//!    resolver about it.
//! 2. A name is checked inside reqwest's resolver. If we resolved it first and reqwest resolved it
//!    again, a customer's DNS server could give two different answers.
//! 3. Each new connection's address is checked. This catches what passes both other checks, such as
//!    a name that `ClientBuilder::resolve` overrides.

use std::net::IpAddr;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::Extensions;
use hyper_util::client::legacy::connect::{Connection, HttpInfo};
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest_middleware::Error;
use tower_service::Service;
use url::{Host, Url};

use super::guard::AddressGuard;
use crate::report::{BoxError, CallError, ErrorKind};

/// The URL's parser has already turned forms such as `0x7f.1` and `2130706433` into addresses.
pub(crate) fn check_url(guard: &AddressGuard, url: &Url) -> Result<(), Error> {
    let address: IpAddr = match url.host() {
        Some(Host::Ipv4(address)) => address.into(),
        Some(Host::Ipv6(address)) => address.into(),
        Some(Host::Domain(_)) | None => return Ok(()),
    };
    guard.permits(address).then_some(()).ok_or_else(|| Error::middleware(forbidden()))
}

/// A resolver or a connector that the guard watches.
#[derive(Clone)]
pub(crate) struct Guarded<T> {
    pub(crate) guard: Arc<AddressGuard>,
    pub(crate) inner: T,
}

impl<R: Resolve> Resolve for Guarded<R> {
    fn resolve(&self, name: Name) -> Resolving {
        let guard = Arc::clone(&self.guard);
        let resolving = self.inner.resolve(name);
        Box::pin(async move {
            let permitted =
                Vec::from_iter(resolving.await?.filter(|address| guard.permits(address.ip())));
            if permitted.is_empty() {
                return Err(forbidden().into());
            }
            Ok(Box::new(permitted.into_iter()) as Addrs)
        })
    }
}

impl<S, Target> Service<Target> for Guarded<S>
where
    S: Service<Target, Response: Connection, Error = BoxError, Future: Send + 'static>,
{
    type Response = S::Response;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<S::Response, BoxError>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, target: Target) -> Self::Future {
        let guard = Arc::clone(&self.guard);
        Box::pin(self.inner.call(target).map(move |connection| {
            let (connection, mut extras) = (connection?, Extensions::new());
            connection.connected().get_extras(&mut extras);
            // A connection whose address is unknown, such as a Unix socket, is refused too.
            match extras.get::<HttpInfo>() {
                Some(info) if guard.permits(info.remote_addr().ip()) => Ok(connection),
                _ => Err(forbidden().into()),
            }
        }))
    }
}

/// The error does not name the address, since a customer who sees it must not learn that.
fn forbidden() -> CallError {
    let reason = "the URL leads to an address that is not permitted (`AddressGuard::allow`)";
    CallError::worded(ErrorKind::ForbiddenAddress, reason)
}
