//! The outbox beside a bare `INSERT`, and with a million rows beside ten thousand.
//!
//! ```text
//! cargo bench --bench outbox --features outbox-sqlite
//! .ci/postgres cargo bench --bench outbox --all-features
//! ```
//!
//! The two sides of each ratio take turns, so that a busy machine slows both alike.

mod database;
mod rates;
mod scale;

use std::alloc::System;

use reqwest_resilience::BoxError;
use reqwest_resilience::outbox::Message;
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};

use self::database::Server;

#[global_allocator]
static HEAP: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const ROUNDS: usize = 7;
const PAYLOAD: &[u8] = &[b'x'; 256];

type Result<T> = std::result::Result<T, BoxError>;

#[tokio::main]
async fn main() -> Result<()> {
    let mut servers = vec![Server::Sqlite];
    match std::env::var("OUTBOX_POSTGRES_URL") {
        #[cfg(feature = "outbox-postgres")]
        Ok(url) => servers.push(Server::Postgres(url)),
        _ => println!("PostgreSQL is left out: it needs .ci/postgres and `outbox-postgres`.\n"),
    }
    for server in servers {
        println!("{server}: medians of {ROUNDS} rounds, with the range of the ratio");
        rates::run(&server).await?;
        scale::run(&server).await?;
        println!();
    }
    Ok(())
}

fn message(url: &str, n: usize) -> Result<Message> {
    let mut request = reqwest::Request::new(http::Method::POST, url.parse()?);
    *request.body_mut() = Some(PAYLOAD.into());
    Ok(Message::new(request).entity(format!("lead-{n}")).keyed())
}

/// Figures and their baselines, a pair from each round.
#[derive(Default)]
struct Pairs(Vec<(f64, f64)>);

impl Pairs {
    fn print(&self, label: &str, unit: &str) {
        let sorted = |pick: fn(&(f64, f64)) -> f64| {
            let mut values = Vec::from_iter(self.0.iter().map(pick));
            values.sort_by(f64::total_cmp);
            [values[0], values[values.len() / 2], values[values.len() - 1]]
        };
        let ([_, figure, _], [_, baseline, _]) = (sorted(|it| it.0), sorted(|it| it.1));
        let [low, ratio, high] = sorted(|it| it.0 / it.1);
        println!(
            "  {label:<34} {figure:>7.0} against {baseline:>5.0} {unit:<4} \
             {ratio:>5.2} ({low:.2} to {high:.2})"
        );
    }
}
