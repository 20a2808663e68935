//! Keeping a value in a request itself, where it survives `build()`.
//!
//! `build()` drops a builder's extensions. A request has extensions of its own, but reqwest shows
//! them only in an `http::Request`. The trip through that type leaves the request with a body, even
//! if it is empty. So a request without a body carries nothing, and costs nothing to check.

use std::io::Write;
use std::mem;

use http::Extensions;
use reqwest::{Body, Request};
use reqwest_middleware::RequestBuilder;

/// In a call's extensions, it says that they have all that the request carries.
#[derive(Clone)]
struct Unpacked;

/// Makes a value from the builder's extensions, and puts it in those and in the request's own.
pub(crate) fn carry<T>(
    mut builder: RequestBuilder,
    make: impl FnOnce(&Extensions) -> T,
) -> RequestBuilder
where
    T: Clone + Send + Sync + 'static,
{
    if !holds_request(&builder) {
        return builder;
    }
    let own = mem::take(builder.extensions());
    let (client, request) = builder.build_split();
    let mut request = request.expect("the builder holds a request");
    // A builder from `from_parts` starts with a request that may carry something already.
    let mut extensions = missing_from(&own, &mut request).unwrap_or_default();
    extensions.extend(own);
    let value = make(&extensions);
    let mut builder = RequestBuilder::from_parts(client, carrying(request, value.clone()));
    *builder.extensions() = extensions;
    builder.with_extension(value).with_extension(Unpacked)
}

/// What `request` carries, unless its call's `extensions` are known to have that too.
pub(crate) fn missing_from(extensions: &Extensions, request: &mut Request) -> Option<Extensions> {
    let may_lack = request.body().is_some() && extensions.get::<Unpacked>().is_none();
    may_lack.then(|| carried_by(request))?
}

/// A builder that holds an error cannot be put together again, and only its `Debug` output tells.
fn holds_request(builder: &RequestBuilder) -> bool {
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
