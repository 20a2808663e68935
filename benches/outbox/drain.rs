//! Delivering a backlog to one origin, from the worker's start to the commit of the last result.

use crate::api::Api;
use crate::bare::Bare;
use crate::database::Server;
use crate::figures::{Pairs, per_second, timed};
use crate::queue::Side;
use crate::{ROUNDS, Result};

const MESSAGES: usize = 20_000;
const BARE_INSERTS: usize = 1000;

pub(crate) async fn run(server: &Server) -> Result<()> {
    let api = Api::start().await?;
    let mut rates = Pairs::default();
    for _ in 0..ROUNDS {
        let ours = drain(server, Side::Ours, &api).await?;
        let baseline = match server {
            Server::Sqlite => bare_inserts(server).await?,
            Server::Postgres(_) => drain(server, Side::Peer, &api).await?,
        };
        rates.push(ours, baseline);
    }
    let baseline = if server.has_peer() { "the peer" } else { "a bare INSERT" };
    rates.print(&format!("drain of 20,000, against {baseline}"), "/s");
    Ok(())
}

async fn drain(server: &Server, side: Side, api: &Api) -> Result<f64> {
    let database = server.create().await?;
    let queue = side.connect(&database.url).await?;
    // In one batch, since the peer runs `ANALYZE` after a large one and its plans depend on that.
    queue.enqueue_all(&api.url, 0..MESSAGES).await?;
    let time = timed(queue.work_until(api.receive(MESSAGES))).await?;
    assert!(queue.has_delivered(MESSAGES).await?, "{}: results are missing", side.name());
    drop(queue);
    database.discard().await?;
    Ok(per_second(MESSAGES, time))
}

async fn bare_inserts(server: &Server) -> Result<f64> {
    let database = server.create().await?;
    let bare = Bare::create(&database).await?;
    let inserts = async {
        for _ in 0..BARE_INSERTS {
            bare.insert(1).await?;
        }
        Ok(())
    };
    let time = timed(inserts).await?;
    database.discard().await?;
    Ok(per_second(BARE_INSERTS, time))
}
