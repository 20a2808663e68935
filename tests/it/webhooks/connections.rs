//! What a webhook client keeps open, and how it names itself.

use std::convert::Infallible;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use reqwest_middleware::ClientWithMiddleware;
use reqwest_resilience::Resilience;
use reqwest_resilience::webhooks::{AddressGuard, Secret};
use tokio::net::TcpListener;
use tokio::time::{sleep, timeout};

use super::signing::{post, signing_with};

/// One server that stands for the hosts `0.test`, `1.test` and so on.
#[derive(Default)]
struct Receivers {
    accepted: AtomicUsize,
    open: AtomicUsize,
    user_agent: Mutex<String>,
}

async fn start(
    hosts: usize,
    configure: impl FnOnce(reqwest::ClientBuilder) -> reqwest::ClientBuilder,
) -> (Arc<Receivers>, ClientWithMiddleware) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (address, receivers) = (listener.local_addr().unwrap(), Arc::<Receivers>::default());
    let shared = receivers.clone();
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let shared = shared.clone();
            shared.accepted.fetch_add(1, SeqCst);
            shared.open.fetch_add(1, SeqCst);
            tokio::spawn(async move {
                let service = service_fn(|request: http::Request<_>| {
                    let name = request.headers()["user-agent"].to_str().unwrap();
                    name.clone_into(&mut shared.user_agent.lock().unwrap());
                    async { Ok::<_, Infallible>(http::Response::new(String::new())) }
                });
                let _ = http1::Builder::new().serve_connection(TokioIo::new(stream), service).await;
                shared.open.fetch_sub(1, SeqCst);
            });
        }
    });
    let builder = signing_with(&[Secret::generate()], Resilience::builder());
    let builder =
        builder.guard(AddressGuard::new().allow("127.0.0.1").unwrap()).configure(|http| {
            let http = configure(http).tls_certs_only([]);
            (0..hosts).fold(http, |http, n| http.resolve(&format!("{n}.test"), address))
        });
    (receivers, builder.build().unwrap())
}

#[tokio::test]
async fn a_thousand_receivers_leave_few_connections_open_and_a_busy_one_keeps_its_own() {
    let (receivers, client) = start(1001, |http| http).await;
    for host in (1..=1000).flat_map(|n| [0, n]) {
        post(&client, &format!("http://{host}.test")).send().await.unwrap().bytes().await.unwrap();
    }
    // A request can start a connection just before the one that it then uses comes free.
    assert!(receivers.accepted.load(SeqCst) < 1100);
    let closing = async {
        while receivers.open.load(SeqCst) > 300 {
            sleep(Duration::from_millis(10)).await;
        }
    };
    timeout(Duration::from_secs(10), closing).await.expect("too many stay open");
}

#[tokio::test]
async fn it_has_a_user_agent_that_the_user_can_replace() {
    let (receivers, client) = start(1, |http| http).await;
    post(&client, "http://0.test").send().await.unwrap();
    assert!(receivers.user_agent.lock().unwrap().starts_with("reqwest-resilience/"));

    let (receivers, client) = start(1, |http| http.user_agent("shop/1")).await;
    post(&client, "http://0.test").send().await.unwrap();
    assert_eq!(*receivers.user_agent.lock().unwrap(), "shop/1");
}
