//! OAuth 2 against a real server, `oidc-provider`, whose tokens live for one second. It rotates
//! refresh tokens, and revokes a grant if an old one comes again.
//!
//! The tests need Node.js, and one needs `redis-server`. So they are ignored unless asked for:
//!
//! ```text
//! npm ci --prefix tests/issuer/server
//! cargo test --workspace --all-features --test issuer -- --ignored
//! ```

#![cfg(unix)]
#![expect(unreachable_pub, reason = "nothing in a test binary is reachable")]

mod issuer;
mod process;
#[allow(dead_code, unused_imports, reason = "these tests need only a part of it")]
#[path = "../it/support/mod.rs"]
mod support;

use issuer::{Counts, ID, Issuer, SECRET};
use process::{Exit, Process};
use reqwest_resilience::{Auth, OAuth2, Resilience};
use support::ms;

const EXPIRIES: u64 = 50;

/// Restarts the processes in turn, each in the middle of a refresh, until the tokens have expired
/// [`EXPIRIES`] times. No call may fail, and no grant be revoked.
async fn restart_under_load(issuer: &Issuer, count: usize, start: impl Fn() -> Process) {
    let (mut processes, mut calls, mut restarts) =
        (Vec::from_iter((0..count).map(|_| start())), 0, 0);
    // Each process may fetch one token as it starts, and that is no expiry.
    while issuer.counts().await.issued < EXPIRIES + count as u64 + restarts {
        for _ in 0..4 {
            issuer.mid_refresh().await;
        }
        calls += processes.remove(0).stop(Exit::Orderly).await.unwrap();
        processes.push(start());
        restarts += 1;
    }
    for process in processes {
        calls += process.stop(Exit::Orderly).await.unwrap();
    }
    let Counts { issued, failed, revoked } = issuer.counts().await;
    println!("{issued} refreshes, {restarts} restarts, {calls} calls");
    assert_eq!((failed, revoked), (0, 0));
    assert!(calls > 10 * issued, "{calls}");
}

#[tokio::test]
#[ignore = "needs Node.js, and `npm ci` in tests/issuer/server"]
async fn a_grant_survives_fifty_expiries_and_orderly_restarts() {
    let issuer = Issuer::start().await;
    let builder = Resilience::builder().auth(issuer.sign_in().await);
    restart_under_load(&issuer, 1, || Process::start(builder.clone(), &issuer)).await;
}

#[cfg(feature = "valkey")]
#[tokio::test]
#[ignore = "needs Node.js, `npm ci` in tests/issuer/server, and redis-server on the PATH"]
async fn a_grant_that_three_replicas_share_survives_them_too() {
    let (issuer, mut store) = (Issuer::start().await, support::daemon::Daemon::reserve());
    let mut redis = std::process::Command::new("redis-server");
    redis.args(["--save", "", "--bind", "127.0.0.1", "--port", &store.address.port().to_string()]);
    store.run(redis.stdout(std::process::Stdio::null())).await;

    let valkey = reqwest_resilience::Valkey::new(format!("redis://{}", store.address)).unwrap();
    let auth = issuer.sign_in().await.shared([7; 32]);
    let builder = Resilience::builder().shared_state(valkey).auth(auth);
    restart_under_load(&issuer, 3, || Process::start(builder.clone(), &issuer)).await;
}

/// This shows that the server does detect reuse, and so that the other tests can fail.
#[tokio::test]
#[ignore = "needs Node.js, and `npm ci` in tests/issuer/server"]
async fn an_exit_without_a_shutdown_costs_the_grant() {
    let issuer = Issuer::start().await;
    let builder = Resilience::builder().auth(issuer.sign_in().await);
    // On a busy machine the reply can win against the exit.
    for _ in 0..20 {
        let process = Process::start(builder.clone(), &issuer);
        tokio::select! {
            () = issuer.mid_refresh() => {}
            () = async { while !process.has_failed() { tokio::time::sleep(ms(10)).await } } => {}
        }
        if let Err(error) = process.stop(Exit::Abrupt).await {
            assert!(error.contains("400 with `invalid_grant`"), "{error}");
            assert_eq!(issuer.counts().await.revoked, 1);
            return;
        }
    }
    panic!("the grant was never revoked");
}

#[tokio::test]
#[ignore = "needs Node.js, and `npm ci` in tests/issuer/server"]
async fn client_credentials_are_renewed_under_load() {
    let issuer = Issuer::start().await;
    let oauth = OAuth2::client_credentials(issuer.at("/token"), ID, SECRET).unwrap();
    for oauth in [oauth.clone(), oauth.secret_in_body()] {
        let builder = Resilience::builder().auth(Auth::bearer(issuer.at(""), oauth));
        let process = Process::start(builder, &issuer);
        for _ in 0..4 {
            issuer.mid_refresh().await;
        }
        assert!(process.stop(Exit::Orderly).await.unwrap() > 0);
    }
    assert_eq!(issuer.counts().await.failed, 0);
}

#[tokio::test]
#[ignore = "needs Node.js, and `npm ci` in tests/issuer/server"]
async fn a_wrong_secret_is_named_and_not_tried_again() {
    let issuer = Issuer::start().await;
    let oauth = OAuth2::client_credentials(issuer.at("/token"), ID, "wrong").unwrap();
    let client = support::ours(Resilience::builder().auth(Auth::bearer(issuer.at(""), oauth)));
    for _ in 0..2 {
        let error = client.get(issuer.at("/api")).send().await.unwrap_err();
        assert!(error.to_string().contains("401 with `invalid_client`"), "{error}");
        tokio::time::sleep(ms(700)).await;
    }
    assert_eq!(issuer.counts().await.failed, 1);
}
