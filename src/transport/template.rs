//! The caller's request, from which the request of each attempt is made.

use http::HeaderMap;
use http::header::CONTENT_LENGTH;
use reqwest::{Body, Request};

use super::replay::Recording;
use super::{BodyFactory, Upload};
use crate::report::Refusal;
use crate::util::sync::Lock;

pub(crate) struct Template<'a> {
    /// Holds the body only if that is in memory.
    pub(crate) request: &'a Request,
    source: BodySource,
}

enum BodySource {
    Empty,
    Memory,
    Stream(Recording),
    Factory { first: Lock<Option<Box<Body>>>, factory: BodyFactory },
}

impl BodySource {
    /// Takes any body that is not in memory out of `request`.
    #[inline(never)]
    fn take(request: &mut Request, factory: Option<&BodyFactory>, replay_limit: usize) -> Self {
        match (factory, request.body_mut().take()) {
            (Some(factory), first) => {
                // A request that carries the factory has at least an empty body.
                let first = first.filter(|body| body.as_bytes() != Some(&[])).map(Box::new);
                Self::Factory { first: Lock::new(first), factory: factory.clone() }
            }
            (None, None) => Self::Empty,
            (None, Some(body)) if body.as_bytes().is_some() => {
                *request.body_mut() = Some(body);
                Self::Memory
            }
            (None, Some(stream)) => {
                let declared = request.headers().get(CONTENT_LENGTH);
                let declared = declared.and_then(|value| value.to_str().ok()?.parse().ok());
                Self::Stream(Recording::new(stream, declared, replay_limit))
            }
        }
    }
}

impl<'a> Template<'a> {
    pub(crate) fn new(
        request: &'a mut Request,
        factory: Option<&BodyFactory>,
        replay_limit: usize,
    ) -> Self {
        let source = match (factory, request.body()) {
            (None, None) => BodySource::Empty,
            _ => BodySource::take(request, factory, replay_limit),
        };
        Self { request, source }
    }

    pub(crate) fn is_replayable(&self) -> bool {
        match &self.source {
            BodySource::Stream(recording) => recording.is_whole(),
            _ => true,
        }
    }

    /// Whether attempts need a body from [`Self::upload`]. Such attempts cannot be hedged.
    pub(crate) fn is_streamed(&self) -> bool {
        matches!(self.source, BodySource::Stream(_) | BodySource::Factory { .. })
    }

    /// The body for the next attempt, if it is not in memory.
    pub(crate) async fn upload(&self) -> Result<Option<Upload>, Refusal> {
        match &self.source {
            BodySource::Empty | BodySource::Memory => Ok(None),
            BodySource::Stream(recording) => {
                Ok(Some(recording.replay().ok_or(Refusal::BodyConsumed)?.into()))
            }
            BodySource::Factory { first, factory } => {
                if let Some(body) = first.lock().take() {
                    return Ok(Some((*body).into()));
                }
                let made = factory.make().await;
                made.map(Some).map_err(|error| Refusal::of_hook(error, Refusal::BodyFactoryFailed))
            }
        }
    }

    #[inline(always)]
    pub(crate) fn instantiate(&self, upload: Option<Box<Upload>>) -> Request {
        match self.source {
            BodySource::Empty => self.copy_head(),
            _ => self.copy_with_body(upload),
        }
    }

    #[inline(never)]
    fn copy_with_body(&self, upload: Option<Box<Upload>>) -> Request {
        let mut request =
            self.request.try_clone().expect("`new` takes out any body that cannot be cloned");
        if let Some(upload) = upload {
            upload.put_in(&mut request);
        }
        request
    }

    /// Makes three allocations fewer than `try_clone`, which also copies the private extensions.
    /// Those hold more than the timeout only if the request came from an `http::Request`. Such a
    /// request always has a body, so it is not copied here.
    #[inline(always)]
    fn copy_head(&self) -> Request {
        let original = self.request;
        let mut copy = Request::new(original.method().clone(), original.url().clone());
        *copy.headers_mut() = with_room(original.headers());
        *copy.version_mut() = original.version();
        if let Some(&timeout) = original.timeout() {
            *copy.timeout_mut() = Some(timeout);
        }
        copy
    }
}

/// A copy of `headers` with room for those that are added on the way, such as a token and `Host`. A
/// clone has no room, and would have to grow twice.
fn with_room(headers: &HeaderMap) -> HeaderMap {
    let mut copy = HeaderMap::try_with_capacity(headers.keys_len() + 4).unwrap_or_default();
    for (name, value) in headers {
        copy.append(name, value.clone());
    }
    copy
}
