//! Four replicas of a service share one quota and one token. Here they are four clients in one
//! process, and the example starts a `redis-server` of its own, which must be on the `PATH`.
//!
//! ```text
//! cargo run --example replicas --features valkey
//! ```

mod support;

use std::net::TcpListener;
use std::process::Stdio;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use axum::Router;
use futures_util::future::try_join_all;
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware};
use reqwest_resilience::{Api, Auth, BoxError, RateLimit, Resilience, Token, Valkey};
use tokio::process::Command;

static LOGINS: AtomicU32 = AtomicU32::new(0);

/// What each replica does at its start. The `key` is a secret that they all have.
fn client(origin: &str, store: &str, key: [u8; 32]) -> Result<ClientWithMiddleware, BoxError> {
    let auth = Auth::bearer(origin, |_| async {
        let number = LOGINS.fetch_add(1, Relaxed);
        Ok(Token::new(format!("token-{number}")).expires_in(Duration::from_secs(3600)))
    });
    let resilience = Resilience::builder()
        .api(Api::new("crm", origin).rate_limit(RateLimit::per_second(50).shared(true)))
        .auth(auth.shared(key))
        .shared_state(Valkey::new(store)?.prefix("shop").replicas(4))
        .build()?;
    let http = resilience.client_builder().no_proxy().build()?;
    Ok(ClientBuilder::new(http).with(resilience).build())
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port().to_string();
    let mut server = Command::new("redis-server");
    server.args(["--bind", "127.0.0.1", "--port", &port, "--save", ""]).stdout(Stdio::null());
    let _server = server.kill_on_drop(true).spawn().map_err(|it| format!("redis-server: {it}"))?;
    let origin = support::serve(Router::new().fallback(async || "ok")).await?;

    let (store, key) = (format!("redis://127.0.0.1:{port}"), rand::random());
    let replicas = (0..4).map(|_| client(&origin, &store, key)).collect::<Result<Vec<_>, _>>()?;
    println!("a new store grants its first lock after 5 s");
    try_join_all(replicas.iter().map(|replica| replica.get(&origin).send())).await?;
    println!("4 replicas have a token, after {} login", LOGINS.load(Relaxed));

    let start = Instant::now();
    try_join_all(replicas.iter().cycle().take(100).map(|it| it.get(&origin).send())).await?;
    println!("100 calls took {:.1?}, at 50 a second for all replicas together", start.elapsed());
    assert!(LOGINS.load(Relaxed) == 1 && start.elapsed() > Duration::from_millis(1500));
    Ok(())
}
