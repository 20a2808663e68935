//! What a fake server remembers of a request.

use std::fmt;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, Method};
use url::Url;

use crate::util::origin;

/// A request that a [`FakeServer`](super::FakeServer) has read.
#[derive(Clone)]
pub struct Received {
    pub(crate) index: usize,
    pub(crate) at: Duration,
    pub(crate) method: Method,
    pub(crate) url: Url,
    pub(crate) headers: HeaderMap,
    pub(crate) body: Bytes,
}

impl Received {
    /// How many requests came before it.
    pub fn index(&self) -> usize {
        self.index
    }

    /// When it came, counted from when the server was made.
    pub fn at(&self) -> Duration {
        self.at
    }

    /// Its method.
    pub fn method(&self) -> &Method {
        &self.method
    }

    /// Its URL.
    pub fn url(&self) -> &Url {
        &self.url
    }

    /// Its headers, without those that reqwest itself would add.
    pub fn headers(&self) -> &HeaderMap {
        &self.headers
    }

    /// Its whole body.
    pub fn body(&self) -> &Bytes {
        &self.body
    }
}

/// Leaves out all that may hold a secret.
impl fmt::Debug for Received {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Received")
            .field("index", &self.index)
            .field("at", &self.at)
            .field("method", &self.method)
            .field("origin", &origin::of(&self.url))
            .finish_non_exhaustive()
    }
}
