//! How late a message leaves after its delay, among many destinations with messages due tomorrow.

use std::future::pending;
use std::time::{Duration, Instant};

use crate::backlog::{self, Origins, State};
use crate::database::Server;
use crate::figures::Pairs;
use crate::queue::messages;
use crate::stub::{self, Call, DEAD, LIVE};
use crate::{ROUNDS, Result};

pub(crate) async fn run(server: &Server) -> Result<()> {
    let (many, few) = (late_millis(server, 100_000).await?, late_millis(server, 100).await?);
    let mut pairs = Pairs::default();
    many.into_iter().zip(few).for_each(|(many, few)| pairs.push(many, few));
    pairs.print("lateness, 100,000 idle destinations against 100", "ms");
    Ok(())
}

/// Each figure is the worst of five messages, which come due at different times within a poll.
async fn late_millis(server: &Server, destinations: usize) -> Result<Vec<f64>> {
    let database = server.create_with_sqlite_connections(5).await?;
    let outbox = database.outbox().await?;
    let origins = Origins::Many(destinations, DEAD);
    backlog::fill(&database, destinations, origins, State::DELAYED).await?;
    let (client, mut calls) = stub::client()?;
    let running = tokio::spawn(outbox.worker(client).run(pending::<()>()));
    let mut worst = vec![0.0_f64; ROUNDS];
    for n in 0..5 * ROUNDS {
        let delay = Duration::from_millis(100 + 100 * (n % 5) as u64);
        let message = messages(&format!("http://{LIVE}"), n..n + 1)?.remove(0);
        let due_at = Instant::now() + delay;
        outbox.enqueue(message.delay(delay)).await?;
        let Some(Call::Answered(at)) = calls.recv().await else { panic!("another was sent") };
        worst[n / 5] = worst[n / 5].max((at - due_at).as_secs_f64() * 1e3);
    }
    running.abort();
    let _ = running.await;
    database.discard().await?;
    Ok(worst)
}
