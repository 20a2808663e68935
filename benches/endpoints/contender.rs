//! The clients under comparison, and steady load from either.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::{Extensions, Method};
use reqwest::{Request, Response, Url};
use reqwest_middleware::{ClientWithMiddleware, Middleware, Next, RequestBuilder};
use reqwest_resilience::{Api, Balance, Resilience};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};
use tower::balance::p2c;
use tower::buffer::Buffer;
use tower::discover::ServiceList;
use tower::load::{CompleteOnResponse, PeakEwmaDiscover};
use tower::util::BoxCloneService;
use tower::{ServiceExt, service_fn};

use crate::region::Region;
use crate::support::{api, clients, load};

const TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub(crate) enum Contender {
    Ours(Balance),
    /// With Linkerd's settings. A failed attempt is sent again at once, wherever the balancer says.
    Tower,
}

/// All times are since the start of the run.
pub(crate) struct Run {
    /// When each call began, and whether it succeeded.
    pub(crate) calls: Vec<(Duration, bool)>,
    /// When each attempt began, and its endpoint's port.
    pub(crate) attempts: Vec<(Duration, u16)>,
}

#[derive(Clone)]
pub(crate) struct Load {
    pub(crate) method: Method,
    pub(crate) per_second: u32,
    pub(crate) seconds: u32,
    pub(crate) attempts: u32,
}

/// Makes the call with this number.
type Caller = Box<dyn Fn(u32) -> BoxFuture<'static, bool>>;

impl Contender {
    pub(crate) fn run(self, regions: &[Region], load: Load) -> impl Future<Output = Run> + use<> {
        let urls = Vec::from_iter(regions.iter().map(|region| region.url.clone()));
        let log = AttemptLog { start: Instant::now(), attempts: Arc::default() };
        let call = match self {
            Self::Ours(balance) => ours(urls, balance, load.clone(), log.clone()),
            Self::Tower => tower(urls, load.clone(), log.clone()),
        };
        async move {
            let mut calls = JoinSet::new();
            for number in 0..load.per_second * load.seconds {
                let at = Duration::from_secs(number.into()) / load.per_second;
                sleep_until(log.start + at).await;
                calls.spawn(call(number).map(move |succeeded| (at, succeeded)));
            }
            let calls = calls.join_all().await;
            Run { calls, attempts: log.attempts.lock().unwrap().clone() }
        }
    }
}

fn request(
    client: &ClientWithMiddleware,
    method: &Method,
    url: &Url,
    number: u32,
) -> RequestBuilder {
    let request = client.request(method.clone(), url.clone());
    if method == Method::POST {
        request.header("idempotency-key", number).body("order")
    } else {
        request
    }
}

fn ours(urls: Vec<Url>, balance: Balance, load: Load, log: AttemptLog) -> Caller {
    let named = Api::new("api", api::nowhere()).endpoints(urls).balance(balance);
    let settings = Resilience::builder().read_timeout(TIMEOUT).max_attempts(load.attempts);
    let client = clients::from_client_builder(settings.api(named)).with(log).build();
    Box::new(move |number| {
        load::succeeds(request(&client, &load.method, &api::nowhere(), number)).boxed()
    })
}

fn tower(urls: Vec<Url>, load: Load, log: AttemptLog) -> Caller {
    let client = clients::stack_on(clients::http().timeout(TIMEOUT)).with(log).build();
    let services = urls.into_iter().map(|url| {
        let (client, method) = (client.clone(), load.method.clone());
        service_fn(move |number| {
            load::succeeds(request(&client, &method, &url, number)).map(Ok::<_, Infallible>).boxed()
        })
    });
    let (first_guess, decay) = (Duration::from_millis(30), Duration::from_secs(10));
    let services = ServiceList::new::<u32>(Vec::from_iter(services));
    let measured =
        PeakEwmaDiscover::new::<u32>(services, first_guess, decay, CompleteOnResponse::default());
    let balancer =
        BoxCloneService::new(Buffer::new(p2c::Balance::new(measured), 10_000).map_err(drop));
    Box::new(move |number| {
        let balancer = balancer.clone();
        Box::pin(async move {
            for _ in 0..load.attempts {
                if balancer.clone().oneshot(number).await.unwrap() {
                    return true;
                }
            }
            false
        })
    })
}

#[derive(Clone)]
struct AttemptLog {
    start: Instant,
    attempts: Arc<Mutex<Vec<(Duration, u16)>>>,
}

#[async_trait::async_trait]
impl Middleware for AttemptLog {
    async fn handle(
        &self,
        request: Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> reqwest_middleware::Result<Response> {
        self.attempts.lock().unwrap().push((self.start.elapsed(), request.url().port().unwrap()));
        next.run(request, extensions).await
    }
}
