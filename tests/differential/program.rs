//! A row of a table: a server, a client and what a program does with them.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::LocalBoxFuture;
use futures_util::{StreamExt, stream};
use http::HeaderMap;
use reqwest::{Body, ClientBuilder};
use reqwest_middleware::{ClientWithMiddleware, Middleware, RequestBuilder, Result};

use crate::exception::Exception;
use crate::outcome::Reading;
use crate::server::{Answer, Prelude, Site, Wire};

type Change<T> = Arc<dyn Fn(T, &Site) -> T + Send + Sync>;
type Own = fn(RequestBuilder) -> LocalBoxFuture<'static, Result<String>>;

#[derive(Clone)]
pub struct Program {
    pub name: String,
    pub wire: Wire,
    pub prelude: Option<Prelude>,
    pub script: Vec<Answer>,
    pub client: Change<ClientBuilder>,
    pub before: Vec<Arc<dyn Middleware>>,
    pub after: Vec<Arc<dyn Middleware>>,
    pub method: &'static str,
    /// `{home}` stands for that origin, and `{address}` for its address.
    pub url: String,
    pub request: Arc<dyn Fn(RequestBuilder) -> RequestBuilder + Send + Sync>,
    pub calls: usize,
    pub reading: Reading,
    pub own: Option<Own>,
    /// It ends in an error with bare reqwest. This keeps a broken row from passing.
    pub fails: bool,
    pub on_own_client: Option<Exception>,
    pub on_our_client: Option<Exception>,
}

pub fn program(
    name: impl ToString,
    method: &'static str,
    script: impl IntoIterator<Item = Answer>,
) -> Program {
    Program {
        name: name.to_string(),
        wire: Wire::Http1,
        prelude: None,
        script: Vec::from_iter(script),
        client: Arc::new(|builder, _| builder),
        before: Vec::new(),
        after: Vec::new(),
        method,
        url: "{home}/first?q=1".to_owned(),
        request: Arc::new(|request| request),
        calls: 1,
        reading: Reading::Bytes,
        own: None,
        fails: false,
        on_own_client: None,
        on_our_client: None,
    }
}

pub fn get(name: impl ToString, script: impl IntoIterator<Item = Answer>) -> Program {
    program(name, "GET", script)
}

/// With a body in memory.
pub fn post(name: impl ToString, script: impl IntoIterator<Item = Answer>) -> Program {
    program(name, "POST", script).request(|request| request.body("pay"))
}

impl Program {
    pub fn over(self, wire: Wire) -> Self {
        Self { wire, ..self }
    }

    pub fn over_each(self, wires: &[Wire]) -> Vec<Self> {
        wires.iter().map(|&wire| self.clone().over(wire)).collect()
    }

    pub fn prelude(self, prelude: Prelude) -> Self {
        Self { prelude: Some(prelude), ..self }
    }

    pub fn client(
        self,
        change: impl Fn(ClientBuilder, &Site) -> ClientBuilder + Send + Sync + 'static,
    ) -> Self {
        Self { client: Arc::new(change), ..self }
    }

    pub fn before(mut self, middleware: Arc<dyn Middleware>) -> Self {
        self.before.push(middleware);
        self
    }

    pub fn after(mut self, middleware: Arc<dyn Middleware>) -> Self {
        self.after.push(middleware);
        self
    }

    pub fn url(self, url: &str) -> Self {
        Self { url: url.to_owned(), ..self }
    }

    /// Adds to what earlier calls of this have done to the request.
    pub fn request(
        self,
        change: impl Fn(RequestBuilder) -> RequestBuilder + Send + Sync + 'static,
    ) -> Self {
        let earlier = Arc::clone(&self.request);
        Self { request: Arc::new(move |request| change(earlier(request))), ..self }
    }

    pub fn header(self, name: &'static str, value: &'static str) -> Self {
        self.request(move |request| request.header(name, value.as_bytes()))
    }

    /// Makes the call again, on the connection that it has left.
    pub fn twice(self) -> Self {
        Self { calls: 2, ..self }
    }

    pub fn reading(self, reading: Reading) -> Self {
        Self { reading, ..self }
    }

    /// Sends the request and reads the response in its own way.
    pub fn by(self, own: Own) -> Self {
        Self { own: Some(own), ..self }
    }

    pub fn fails(self) -> Self {
        Self { fails: true, ..self }
    }

    pub fn except(self, exception: Exception) -> Self {
        self.except_on_own(exception).except_on_ours(exception)
    }

    pub fn except_on_own(self, exception: Exception) -> Self {
        Self { on_own_client: Some(exception), ..self }
    }

    pub fn except_on_ours(self, exception: impl Into<Option<Exception>>) -> Self {
        Self { on_our_client: exception.into(), ..self }
    }

    pub fn make_request(&self, client: &ClientWithMiddleware, url: &str) -> RequestBuilder {
        (self.request)(client.request(self.method.parse().unwrap(), url))
    }
}

pub const NOW: Duration = Duration::ZERO;

pub const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

/// Bytes in which any splice or shift shows.
pub fn pattern(length: usize) -> Bytes {
    let mut bytes = Vec::from_iter(0..251).repeat(length / 251 + 1);
    bytes.truncate(length);
    bytes.into()
}

/// A stream of `count` chunks of `size` bytes, with a `wait` before each.
pub fn chunks(count: usize, size: usize, wait: Duration) -> Body {
    Body::wrap_stream(stream::iter(0..count).then(move |_| async move {
        tokio::time::sleep(wait).await;
        std::io::Result::Ok(pattern(size))
    }))
}

pub fn checksum() -> HeaderMap {
    HeaderMap::from_iter([("x-sum".parse().unwrap(), 42.into())])
}
