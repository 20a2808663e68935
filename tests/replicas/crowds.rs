//! Many tenants at once.

use reqwest_resilience::{CallOptions, RequestBuilderExt, Valkey};
use tokio::task::JoinSet;
use tokio::time::Instant;

use crate::URL;
use crate::server::{Program, Server};
use crate::support::daemon::Daemon;
use crate::support::issuer::Issuer;
use crate::support::*;
use crate::tokens::sharing;

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs valkey-server on the PATH"]
async fn first_calls_of_24_000_tenants_all_succeed_against_a_new_store() {
    const TENANTS: u32 = 24_000;
    let server = Server::of(Program::Valkey, Daemon::reserve(), "").await;
    let issuer = Issuer::default();
    // The store grants no lock for this long, so even a debug build has all calls waiting at once.
    let valkey = Valkey::new(server.url()).unwrap().lock_life(secs(15));
    let builder = sharing(valkey, issuer.auth());
    let client = issuer.api().client(builder.deadline(secs(300)));
    let calls = (0..TENANTS).map(|tenant| {
        client.get(URL).options(CallOptions::new().partition(tenant.to_string())).send()
    });
    let start = Instant::now();
    let results = JoinSet::from_iter(calls).join_all().await;
    let took = start.elapsed();
    let bytes = server.figure("total_net_input_bytes:").await;
    let failed = results.iter().filter(|result| result.is_err()).count();
    println!("{failed} calls failed in {took:.1?}, and {bytes} bytes went to the store");
    assert_eq!((failed, issuer.grant().newest), (0, TENANTS));
    assert!(bytes < u64::from(TENANTS) * 8000);
}
