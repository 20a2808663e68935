//! Enqueueing and draining, beside a bare single-row `INSERT` that is just as durable.

use std::sync::Arc;
use std::time::{Duration, Instant};

use reqwest_middleware::ClientBuilder;
use reqwest_resilience::Resilience;
use reqwest_resilience::outbox::{Status, Worker};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::time::sleep;

use crate::database::{Commits, Server};
use crate::{Pairs, ROUNDS, Result, message};

const MESSAGES: usize = 1000;
const IDLE: Duration = Duration::from_secs(5);

pub(crate) async fn run(server: &Server) -> Result<()> {
    let (outbox, plain) = server.create(Commits::Synced).await?;
    plain.create_bare_table().await?;
    let arrivals = Arc::new(Semaphore::new(0));
    let url = serve(arrivals.clone()).await?;
    let http = reqwest::Client::builder().no_proxy().build()?;
    let worker = outbox.worker(ClientBuilder::new(http).with(Resilience::default()).build());

    let (mut enqueue, mut drain) = (Pairs::default(), Pairs::default());
    let rate = |time: Duration| MESSAGES as f64 / time.as_secs_f64();
    for round in 0..ROUNDS {
        let (mut bare, mut ours) = (Duration::ZERO, Duration::ZERO);
        for block in 0..MESSAGES / 50 {
            bare += timed(50, async |_| plain.bare_insert().await).await?;
            let first = round * MESSAGES + block * 50;
            let one = async |n| Ok(outbox.enqueue(message(&url, first + n)?).await.map(drop)?);
            ours += timed(50, one).await?;
        }
        enqueue.0.push((rate(ours), rate(bare)));

        // A graceful shutdown returns once the last result is committed.
        let all_arrived =
            async { arrivals.acquire_many(MESSAGES as u32).await.map(|it| it.forget()) };
        let started = Instant::now();
        worker.clone().run(all_arrived).await?;
        drain.0.push((rate(started.elapsed()), rate(bare)));
    }
    assert_eq!(outbox.counts().await?.get(Status::Success), (ROUNDS * MESSAGES) as u64);
    enqueue.print("enqueue, against a bare INSERT", "/s");
    drain.print("drain, against a bare INSERT", "/s");
    idle(worker).await
}

async fn timed(count: usize, step: impl AsyncFn(usize) -> Result<()>) -> Result<Duration> {
    let started = Instant::now();
    for n in 0..count {
        step(n).await?;
    }
    Ok(started.elapsed())
}

async fn idle(worker: Worker) -> Result<()> {
    let before = cpu_time();
    worker.run(sleep(IDLE)).await?;
    match cpu_time().zip(before).and_then(|(after, before)| after.checked_sub(before)) {
        Some(used) => {
            println!("  idle worker: {:.2}% of a core", used.div_duration_f64(IDLE) * 100.0)
        }
        None => println!("  idle worker: not measured, for want of Linux's /proc"),
    }
    Ok(())
}

/// Of all this process's threads, in nanoseconds where `/proc/self/stat` has only ticks.
fn cpu_time() -> Option<Duration> {
    let of_thread = |thread: std::io::Result<std::fs::DirEntry>| {
        let stats = std::fs::read_to_string(thread.ok()?.path().join("schedstat")).ok()?;
        stats.split(' ').next()?.parse().ok().map(Duration::from_nanos)
    };
    std::fs::read_dir("/proc/self/task").ok()?.map(of_thread).sum()
}

async fn serve(arrivals: Arc<Semaphore>) -> Result<String> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}/leads", listener.local_addr()?);
    let accept = async move |_body: bytes::Bytes| {
        arrivals.add_permits(1);
        r#"{"id":1}"#
    };
    tokio::spawn(axum::serve(listener, axum::Router::new().fallback(accept)).into_future());
    Ok(url)
}
