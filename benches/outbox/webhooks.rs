//! One webhook to each of thousands of origins, by default settings, with 1,024 file descriptors.
//!
//! The receivers are this program again, started with the word [`RECEIVERS`], so that their
//! connections do not count. One loopback server stands for all the hosts.

use std::env;
use std::future::{pending, ready};
use std::net::SocketAddr;
use std::process::Stdio;
use std::time::{Duration, Instant};

use reqwest_resilience::Resilience;
use reqwest_resilience::outbox::{Message, Status};
use reqwest_resilience::webhooks::{AddressGuard, Secret};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::TcpListener;
use tokio::process::Command;
use tokio::sync::mpsc;

use crate::database::Server;
use crate::figures::Pairs;
use crate::queue::PAYLOAD;
use crate::{ROUNDS, Result, heap_in_use};

pub(crate) const RECEIVERS: &str = "receivers";

const ORIGINS: usize = 10_000;

#[derive(Clone, Copy, PartialEq)]
enum OneInFifty {
    Hangs,
    IsLeftOut,
}

pub(crate) async fn run(server: &Server) -> Result<()> {
    let mut receivers = Command::new(env::current_exe()?);
    let receivers = receivers.arg(RECEIVERS).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut receivers = receivers.spawn()?;
    let mut output = BufReader::new(receivers.stdout.take().ok_or("it has no output")?).lines();
    let address = output.next_line().await?.ok_or("the receivers did not start")?.parse()?;
    let own = std::process::id().to_string();
    assert!(
        Command::new("prlimit").args(["--nofile=1024:", "--pid", &own]).status().await?.success()
    );

    let (mut hanging, mut time, mut memory) = <(Pairs, Pairs, Pairs)>::default();
    for _ in 0..ROUNDS {
        let with_hanging = send(server, address, ORIGINS, OneInFifty::Hangs).await?;
        let alone = send(server, address, ORIGINS, OneInFifty::IsLeftOut).await?;
        let tenth = send(server, address, ORIGINS / 10, OneInFifty::IsLeftOut).await?;
        hanging.push(with_hanging.millis, alone.millis);
        time.push(alone.millis, tenth.millis);
        memory.push(alone.peak_kib, tenth.peak_kib);
    }
    println!("  webhooks to 10,000 origins:");
    hanging.print("  one in fifty hangs, against the others alone", "ms");
    time.print("  against 1,000 origins: time", "ms");
    memory.print("  against 1,000 origins: heap", "KiB");
    Ok(())
}

struct Measured {
    millis: f64,
    peak_kib: f64,
}

/// Measures until each healthy origin's webhook has succeeded, at its first try.
async fn send(
    server: &Server,
    address: SocketAddr,
    origins: usize,
    one_in_fifty: OneInFifty,
) -> Result<Measured> {
    let secret = Secret::generate();
    let client = Resilience::builder()
        .webhook_client(move |_| ready(Ok(vec![secret.clone()])))?
        .guard(AddressGuard::new().allow("127.0.0.1")?)
        .configure(|http| (0..origins).fold(http, |http, n| http.resolve(&host(n), address)))
        .build()?;
    let chosen = (0..origins).filter(|n| n % 50 != 0 || one_in_fifty == OneInFifty::Hangs);
    let messages = chosen.map(|n| {
        let path = if n % 50 == 0 { "hang" } else { "" };
        let request = client.post(format!("http://{}/{path}", host(n))).body(PAYLOAD).build()?;
        Ok(Message::new(request).webhook().partition(n.to_string()))
    });
    let database = server.create().await?;
    let outbox = reqwest_resilience::outbox::Outbox::connect(&database.url).await?;
    outbox.enqueue_all(messages.collect::<Result<Vec<_>>>()?).await?;

    let (finish, mut finished) = mpsc::unbounded_channel();
    let worker = outbox.worker(client).on_finish(move |record| {
        let _ = finish.send((record.status(), record.tries()));
        ready(())
    });
    let (before, mut peak, started) = (heap_in_use(), 0, Instant::now());
    let running = tokio::spawn(worker.run(pending::<()>()));
    for _ in 0..origins - origins / 50 {
        let record = tokio::time::timeout(Duration::from_secs(120), finished.recv()).await?;
        assert_eq!(record, Some((Status::Success, 1)));
        peak = peak.max(heap_in_use());
    }
    let millis = started.elapsed().as_secs_f64() * 1e3;
    running.abort();
    let _ = running.await;
    drop(outbox);
    database.discard().await?;
    Ok(Measured { millis, peak_kib: (peak - before) as f64 / 1024.0 })
}

fn host(n: usize) -> String {
    format!("customer-{n}.test")
}

/// Serves until the parent ends.
pub(crate) async fn receivers() -> Result<()> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    println!("{}", listener.local_addr()?);
    let receive = async |uri: http::Uri, _body: bytes::Bytes| {
        if uri.path() == "/hang" {
            pending::<()>().await;
        }
    };
    tokio::spawn(axum::serve(listener, axum::Router::new().fallback(receive)).into_future());
    Ok(tokio::io::stdin().read_to_end(&mut Vec::new()).await.map(drop)?)
}
