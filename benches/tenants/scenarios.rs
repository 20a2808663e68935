//! The work that is measured. Each tenant has a token, and each API a rate limit.

use std::time::Duration;

use reqwest_middleware::{ClientWithMiddleware, RequestBuilder};
use reqwest_resilience::{
    Api, Auth, CallOptions, Config, RateLimit, RequestBuilderExt, Resilience, Token,
};
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::cost::Cost;
use crate::support::api::{self, Healthy, InProcess};
use crate::support::clients;

/// The default of `max_partitions`.
pub(crate) const ROOM: usize = 10_000;

/// Each tenant calls each API in turn, three times over.
pub(crate) async fn calls(tenants: usize, apis: usize, room: usize) -> Cost {
    let (_, client) = client(with_apis(apis).max_partitions(room));
    Cost::of(async {
        for _ in 0..3 {
            round(&client, tenants, apis).await;
        }
    })
    .await
}

pub(crate) async fn reload_adding_apis(tenants: usize, apis: usize) -> Cost {
    let (resilience, client) = client(Config::new());
    round(&client, tenants, 1).await;
    Cost::of(async { resilience.reload(with_apis(apis)).unwrap() }).await
}

/// The cost includes the work of the calls that the reload wakes.
pub(crate) async fn reload_with_a_queue(calls: usize) -> Cost {
    let limited = |rate| with_apis(1).rate_limit(RateLimit::per_minute(rate));
    let (resilience, client) = client(limited(100));
    let mut tasks = JoinSet::from_iter((0..=calls).map(|_| request(&client, 0, 0).send()));
    let all_are_idle = || sleep(Duration::from_millis(10));
    all_are_idle().await;
    let cost = Cost::of(async {
        resilience.reload(limited(200)).unwrap();
        all_are_idle().await;
    })
    .await;
    assert_eq!(resilience.status()[0].queued(), calls);
    tasks.shutdown().await;
    cost
}

async fn round(client: &ClientWithMiddleware, tenants: usize, apis: usize) {
    for tenant in 0..tenants {
        for api in 0..apis {
            assert_eq!(request(client, tenant, api).send().await.unwrap().status(), 200);
        }
    }
}

fn request(client: &ClientWithMiddleware, tenant: usize, api: usize) -> RequestBuilder {
    client.get(url(api)).options(CallOptions::new().partition(format!("tenant-{tenant}")))
}

fn client(config: Config) -> (Resilience, ClientWithMiddleware) {
    let auth = Auth::bearer(api::nowhere(), |_| async { Ok(Token::new("token")) });
    let builder = Resilience::builder().auth(auth).rate_limit(RateLimit::adaptive());
    let resilience = builder.deadline(Duration::from_secs(86_400)).config(config).build().unwrap();
    let client = clients::bare().with(resilience.clone()).with(InProcess(Healthy.into())).build();
    (resilience, client)
}

fn with_apis(count: usize) -> Config {
    (0..count).map(|api| Api::new(format!("api-{api}"), url(api))).fold(Config::new(), Config::api)
}

fn url(api: usize) -> String {
    format!("{}{api}", api::nowhere())
}
