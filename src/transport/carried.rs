//! Keeping a value in a request itself, where it survives `build()`.
//!
//! `build()` drops a builder's extensions. A request has extensions of its own, but reqwest shows
//! them only in an `http::Request`. The trip through that type leaves the request with a body, even
//! if it is empty. So a request without a body carries nothing, and costs nothing to check.

use std::fmt::Debug;
use std::io::Write;
use std::mem;

use http::Extensions;
use reqwest::{Body, Request};
use reqwest_middleware::RequestBuilder;

/// The `RequestBuilder` of reqwest-middleware, or of a fork of it.
///
/// Other crates cannot name this trait, so they cannot implement `RequestBuilderExt` either.
pub trait BuildsRequest: Debug + Sized {
    #[doc(hidden)]
    fn builder_extensions(&mut self) -> &mut Extensions;

    /// Changes the request in the builder. That drops the builder's extensions.
    #[doc(hidden)]
    fn map_request(self, change: impl FnOnce(Request) -> Request) -> reqwest::Result<Self>;
}

impl BuildsRequest for RequestBuilder {
    fn builder_extensions(&mut self) -> &mut Extensions {
        self.extensions()
    }

    fn map_request(self, change: impl FnOnce(Request) -> Request) -> reqwest::Result<Self> {
        let (client, request) = self.build_split();
        Ok(Self::from_parts(client, change(request?)))
    }
}

/// Marks a call's extensions that already have everything that its request carries.
#[derive(Clone)]
struct Unpacked;

/// Makes a value from the builder's extensions, and puts it in those and in the request's own.
pub(crate) fn carry<B, T>(mut builder: B, make: impl FnOnce(&Extensions) -> T) -> B
where
    B: BuildsRequest,
    T: Clone + Send + Sync + 'static,
{
    if !holds_request(&builder) {
        return builder;
    }
    let mut extensions = mem::take(builder.builder_extensions());
    let changed = builder.map_request(|mut request| {
        // A builder from `from_parts` starts with a request that may carry something already.
        if let Some(carried) = missing_from(&extensions, &mut request) {
            let own = mem::replace(&mut extensions, carried);
            extensions.extend(own);
        }
        let value = make(&extensions);
        extensions.insert(value.clone());
        carrying(request, value)
    });
    extensions.insert(Unpacked);
    let mut builder = changed.expect("the builder holds a request");
    *builder.builder_extensions() = extensions;
    builder
}

/// What `request` carries, unless its call's `extensions` are known to have that too.
pub(crate) fn missing_from(extensions: &Extensions, request: &mut Request) -> Option<Extensions> {
    let may_lack = request.body().is_some() && extensions.get::<Unpacked>().is_none();
    may_lack.then(|| carried_by(request))?
}

/// A builder that holds an error cannot be put together again, and only its `Debug` output tells.
fn holds_request(builder: &impl Debug) -> bool {
    const START: &[u8] = b"RequestBuilder { inner: RequestBuilder { method";
    let mut start = [0; START.len()];
    // The write stops with an error when the buffer is full.
    let _ = write!(&mut start[..], "{builder:?}");
    start == START
}

/// `request` with `value` in its own extensions. Its clones have it too.
pub(crate) fn carrying<T: Clone + Send + Sync + 'static>(
    mut request: Request,
    value: T,
) -> Request {
    // The trip would fail for some URLs, and would drop the fragment of others.
    const IS_VALID: &str = "the stand-in URL is valid";
    let url = mem::replace(request.url_mut(), "http://a/".parse().expect(IS_VALID));
    let mut request = http::Request::<Body>::try_from(request).expect(IS_VALID);
    request.extensions_mut().insert(value);
    let mut request = Request::try_from(request).expect(IS_VALID);
    *request.url_mut() = url;
    request
}

/// A copy of the request's own extensions.
#[inline(never)]
pub(crate) fn carried_by(request: &mut Request) -> Option<Extensions> {
    let body = request.body_mut().take()?;
    let headers = mem::take(request.headers_mut());
    let copy = request.try_clone();
    (*request.body_mut(), *request.headers_mut()) = (Some(body), headers);
    Some(http::Request::<Body>::try_from(copy?).ok()?.into_parts().0.extensions)
}
