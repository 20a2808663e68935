//! The time from just before an enqueue in another process to the request's arrival.
//!
//! That process is this program again, started with the word [`ENQUEUER`].

use std::env;
use std::time::Duration;

use tokio::process::Command;
use tokio::time::sleep;

use crate::api::{self, Api};
use crate::database::Server;
use crate::figures::{Pairs, spread};
use crate::queue::Side;
use crate::{ROUNDS, Result};

pub(crate) const ENQUEUER: &str = "enqueuer";
/// Not an argument, since it holds a password.
const DATABASE_URL: &str = "OUTBOX_BENCH_DATABASE_URL";

/// Untimed messages that open connections and prepare statements in both processes.
const WARM_UP: usize = 5;
const TIMED: usize = 31;

pub(crate) async fn run(server: &Server) -> Result<()> {
    let mut api = Api::start().await?;
    let label = "pickup from another process";
    if server.has_peer() {
        let mut delays = Pairs::default();
        for _ in 0..ROUNDS {
            let ours = median_millis(server, Side::Ours, &mut api).await?;
            delays.push(ours, median_millis(server, Side::Peer, &mut api).await?);
        }
        delays.print(&format!("{label}, against the peer"), "ms");
    } else {
        let mut delays = Vec::new();
        for _ in 0..ROUNDS {
            delays.push(median_millis(server, Side::Ours, &mut api).await?);
        }
        let [low, median, high] = spread(delays);
        println!("  {label:<50} {median:>7.2} ms ({low:.2} to {high:.2} ms)");
    }
    Ok(())
}

async fn median_millis(server: &Server, side: Side, api: &mut Api) -> Result<f64> {
    let database = server.create().await?;
    let queue = side.connect(&database.url).await?;
    let mut enqueuer = Command::new(env::current_exe()?);
    enqueuer.args([ENQUEUER, side.name(), &api.url]).env(DATABASE_URL, &database.url);
    let all_arrived = async {
        let status = enqueuer.kill_on_drop(true).status().await?;
        if !status.success() {
            return Err(format!("the enqueuer ended with {status}").into());
        }
        api.receive(WARM_UP + TIMED).await
    };
    queue.work_until(all_arrived).await?;
    drop(queue);
    database.discard().await?;
    let [_, median, _] = spread(api.take_delays().iter().map(|it| it.as_secs_f64() * 1e3));
    Ok(median)
}

pub(crate) async fn enqueuer(side: &str, target: &str) -> Result<()> {
    let side = Side::named(side).ok_or("the enqueuer was given an unknown side")?;
    let queue = side.connect(&env::var(DATABASE_URL)?).await?;
    for n in 0..WARM_UP + TIMED {
        // Irregular, so that the enqueues cannot fall into step with a worker's polls.
        sleep(Duration::from_millis(rand::random_range(20..80))).await;
        let url = if n < WARM_UP { target.into() } else { api::stamped(target) };
        queue.enqueue(&url, n).await?;
    }
    Ok(())
}
