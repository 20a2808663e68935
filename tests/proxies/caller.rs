//! The ways to send a POST without a key, and the check of what became of each.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use http::{HeaderMap, StatusCode, Version};
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware};
use reqwest_resilience::{ErrorKind, History, HistoryHandle, ResilienceBuilder};

use crate::backend::Backend;
use crate::proxy::Proxy;

/// How the reqwest client is built.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Build {
    Plain,
    ClientBuilder,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Style {
    pub build: Build,
    pub has_body: bool,
}

impl Build {
    pub fn client(
        self,
        proxy: &Proxy,
        settings: ResilienceBuilder,
        adjust: impl FnOnce(reqwest::ClientBuilder) -> reqwest::ClientBuilder,
    ) -> ClientWithMiddleware {
        let resilience = settings.build().unwrap();
        let http = match self {
            Self::Plain => reqwest::Client::builder(),
            Self::ClientBuilder => resilience.client_builder(),
        };
        ClientBuilder::new(adjust(proxy.trusted_by(http)).build().unwrap()).with(resilience).build()
    }
}

impl Style {
    /// The middleware sees nothing of such a write on its way, and reqwest itself resends it after a
    /// refused stream.
    pub const UNWRAPPED: Self = Self { build: Build::Plain, has_body: true };

    pub const ALL: [Self; 4] = [
        Self { build: Build::Plain, has_body: false },
        Self { build: Build::Plain, has_body: true },
        Self { build: Build::ClientBuilder, has_body: false },
        Self { build: Build::ClientBuilder, has_body: true },
    ];

    /// The last digit of a write's id is the place of its style in [`Self::ALL`].
    pub fn of(id: u64) -> Self {
        Self::ALL[(id % 10) as usize]
    }

    fn id(self, serial: u64) -> u64 {
        serial * 10 + Self::ALL.iter().position(|&it| it == self).unwrap() as u64
    }
}

/// Turns reqwest's own resends off, as `client_builder` does.
pub fn never_resending(http: reqwest::ClientBuilder) -> reqwest::ClientBuilder {
    http.retry(reqwest::retry::never())
}

/// Clones share their connections.
#[derive(Clone)]
pub struct Caller {
    style: Style,
    client: ClientWithMiddleware,
    url: String,
    version: Version,
    writes: Arc<AtomicU64>,
}

impl Caller {
    pub fn new(proxy: &Proxy, style: Style, settings: ResilienceBuilder) -> Self {
        Self::with_http(proxy, style, settings, |http| http)
    }

    pub fn with_http(
        proxy: &Proxy,
        style: Style,
        settings: ResilienceBuilder,
        adjust: impl FnOnce(reqwest::ClientBuilder) -> reqwest::ClientBuilder,
    ) -> Self {
        let client = style.build.client(proxy, settings, adjust);
        let (version, writes) = (proxy.setup.version, Arc::clone(&proxy.writes));
        Self { style, client, url: proxy.url(), version, writes }
    }

    /// Sends its writes to `url`, which leads to the proxy.
    pub fn through(self, url: String) -> Self {
        Self { url, ..self }
    }

    /// Sends a write with a new id.
    pub async fn post(&self) -> Call {
        let id = self.style.id(self.writes.fetch_add(1, Relaxed));
        let handle = HistoryHandle::new();
        let mut request = self.client.post(format!("{}/writes/{id}", self.url));
        if self.style.has_body {
            request = request.body(r#"{"amount": 100}"#);
        }
        let result = request.with_extension(handle.clone()).send().await.map(|response| {
            assert_eq!(response.version(), self.version);
            (response.status(), response.headers().clone())
        });
        Call { id, style: self.style, result, history: handle.get().unwrap() }
    }
}

#[derive(Debug)]
pub struct Call {
    pub id: u64,
    pub style: Style,
    pub result: reqwest_middleware::Result<(StatusCode, HeaderMap)>,
    pub history: History,
}

impl Call {
    pub fn status(&self) -> Option<u16> {
        Some(self.result.as_ref().ok()?.0.as_u16())
    }

    pub fn error_kind(&self) -> Option<ErrorKind> {
        Some(ErrorKind::of(self.result.as_ref().err()?))
    }

    pub fn attempts(&self) -> usize {
        self.history.attempts().len()
    }

    pub fn began_with(&self, status: u16) -> bool {
        self.history.attempts()[0].status().is_some_and(|it| it == status)
    }

    pub fn succeeded(&self) -> bool {
        self.status() == Some(200)
    }

    pub fn number_in(&self, header: &str) -> Option<u32> {
        self.result.as_ref().ok()?.1.get(header)?.to_str().ok()?.parse().ok()
    }
}

/// Compares what the caller was told with the backend's journal.
pub fn assert_truthful(calls: &[Call], backend: &Backend) {
    let applied = backend.applied();
    for call in calls {
        let times = applied.get(&call.id).copied().unwrap_or(0);
        assert!(times <= 1, "applied {times} times: {call:?}");
        if times == 1 {
            assert!(call.history.may_have_acted(), "applied, but reported as not: {call:?}");
        } else {
            assert!(!call.succeeded(), "a success, but not applied: {call:?}");
        }
    }
}
