//! The clients that meet lasting load.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::{FutureExt, stream};
use http::Extensions;
use http_body_util::BodyExt;
use reqwest::{Body, Request, Response, Url};
use reqwest_middleware::{ClientBuilder, Middleware, Next};
use reqwest_resilience::{CallOptions, RequestBuilderExt, ResilienceBuilder};
use tower::util::BoxCloneSyncService;
use tower::{BoxError, ServiceBuilder, ServiceExt, service_fn};

use crate::support::api::{self, Api, InProcess};
use crate::support::clients;
use crate::support::report::{self, Measure};
use crate::support::server::Link;

const READ_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) enum Setup {
    Ours(Box<ResilienceBuilder>),
    Retry,
    Tower(Tuning),
}

/// The limit of a tower stack, chosen by someone who knows the server.
#[derive(Clone, Copy)]
pub(super) enum Tuning {
    PerSecond(u32),
    InFlight { calls: u32, per_second: u32 },
}

impl Setup {
    pub(super) fn ours(builder: ResilienceBuilder) -> Self {
        Self::Ours(Box::new(builder))
    }

    pub(super) fn connect(self, server: &Arc<impl Api>, link: Link) -> Client {
        let url = match link {
            Link::Loopback => api::listen(Arc::clone(server)),
            Link::InProcess => api::nowhere(),
        };
        let finish = |stack: ClientBuilder| match link {
            Link::Loopback => stack.build(),
            Link::InProcess => stack.with(InProcess(Arc::clone(server))).build(),
        };
        let (client, tuning) = match self {
            Self::Ours(builder) => (finish(clients::from_client_builder(*builder)), None),
            Self::Retry => (finish(clients::reqwest_retry().with(ReadTimeout)), None),
            Self::Tower(tuning) => (finish(clients::bare()), Some(tuning)),
        };
        let post = service_fn(move |(url, options)| {
            client.post::<Url>(url).options(options).send().map(|it| it.map_err(BoxError::from))
        });
        // Shed what a queue of one second cannot hold, then keep to the limit.
        let queue = |per_second| ServiceBuilder::new().load_shed().buffer(per_second as usize);
        let service = match tuning {
            None => Service::new(post),
            Some(Tuning::PerSecond(rate)) => {
                let paced = queue(rate).rate_limit(1, Duration::from_secs(1) / rate);
                Service::new(paced.timeout(READ_TIMEOUT).service(post))
            }
            Some(Tuning::InFlight { calls, per_second }) => {
                let capped = queue(per_second).concurrency_limit(calls as usize);
                Service::new(capped.timeout(READ_TIMEOUT).service(post))
            }
        };
        Client { service, url }
    }
}

type Service = BoxCloneSyncService<(Url, CallOptions), Response, BoxError>;

pub(super) struct Client {
    service: Service,
    url: Url,
}

impl Client {
    /// A POST without a key, whose path is its `number`.
    pub(super) fn post(
        &self,
        number: usize,
        options: CallOptions,
    ) -> BoxFuture<'static, Option<Response>> {
        let url = self.url.join(&number.to_string()).unwrap();
        self.service.clone().oneshot((url, options)).map(Result::ok).boxed()
    }
}

/// Stands in for reqwest's read timeout, which cannot see a server in the same process.
struct ReadTimeout;

#[async_trait::async_trait]
impl Middleware for ReadTimeout {
    async fn handle(
        &self,
        request: Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> reqwest_middleware::Result<Response> {
        if let Ok(result) = tokio::time::timeout(READ_TIMEOUT, next.run(request, extensions)).await
        {
            return result;
        }
        // The only way to make a `reqwest::Error` without a socket.
        let failing = stream::iter([Err::<Vec<u8>, _>(io::Error::from(io::ErrorKind::TimedOut))]);
        Err(Body::wrap_stream(failing).collect().await.unwrap_err().into())
    }
}

/// Prints one scenario's row. Without a `tuning`, tower has no layer for the scenario.
pub(super) async fn compare<T>(
    scenario: &str,
    measures: &[Measure<T>],
    (ours, tuning): (ResilienceBuilder, Option<Tuning>),
    run: impl AsyncFn(Setup) -> T,
) {
    let (ours, retry) = (run(Setup::ours(ours)).await, run(Setup::Retry).await);
    let tower = match tuning {
        Some(tuning) => Some(run(Setup::Tower(tuning)).await),
        None => None,
    };
    report::compare_or("", scenario, measures, &ours, [Some(retry), tower]);
}
