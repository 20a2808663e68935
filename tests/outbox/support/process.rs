//! Processes for tests to kill. Each is this binary, run again as one test.

use std::process::Stdio;
use std::time::Duration;

use reqwest_middleware::ClientBuilder;
use reqwest_resilience::outbox::Outbox;
use reqwest_resilience::{Concurrency, RateLimit, Resilience};
use serde::{Deserialize, Serialize};
use tokio::io::AsyncReadExt;
use tokio::process::{Child, Command};

use super::{Db, PATIENCE, sql, worker_with};

const ORDERS: &str = "OUTBOX_TEST_ORDERS";
const LEASE: Duration = Duration::from_secs(3);

/// What a process does once it has opened the outbox.
#[derive(Serialize, Deserialize)]
pub(crate) enum Role {
    Exit,
    /// Delivers until its input closes, with its name as the `User-Agent`.
    Deliver {
        name: String,
        per_second: u32,
        max_in_flight: Option<u32>,
    },
}

pub(crate) fn spawn(db: &Db, role: Role) -> Child {
    Command::new(std::env::current_exe().unwrap())
        .args(["--exact", "support::process::a_process_plays_its_role", "--nocapture"])
        .env(ORDERS, serde_json::to_string(&(&db.url, role)).unwrap())
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .kill_on_drop(true)
        .spawn()
        .unwrap()
}

/// Fails if the process has already ended.
pub(crate) async fn kill(mut child: Child) {
    assert_eq!(child.try_wait().unwrap(), None, "the process ended before it could be killed");
    child.kill().await.unwrap();
}

#[cfg(feature = "outbox-postgres")]
pub(crate) fn freeze(child: &Child) {
    let stop = format!("kill -STOP {}", child.id().unwrap());
    assert!(std::process::Command::new("sh").args(["-c", &stop]).status().unwrap().success());
}

#[tokio::test]
async fn a_process_plays_its_role() {
    if let Ok(orders) = std::env::var(ORDERS) {
        let (url, role): (String, Role) = serde_json::from_str(&orders).unwrap();
        return play(Outbox::connect(&url).await.unwrap(), role).await;
    }
    let db = Db::sqlite();
    assert!(spawn(&db, Role::Exit).wait().await.unwrap().success());
    assert!(sql::has_table(&db, "resilience_outbox").await);
}

async fn play(outbox: Outbox, role: Role) {
    match role {
        Role::Exit => {}
        Role::Deliver { name, per_second, max_in_flight } => {
            let rate = RateLimit::per_second(per_second);
            let resilience = Resilience::builder().read_timeout(PATIENCE).deadline(PATIENCE);
            let resilience = match max_in_flight {
                Some(calls) => resilience.concurrency(Concurrency::fixed(calls)),
                None => resilience,
            };
            let http = super::http().user_agent(name);
            let client = ClientBuilder::new(http.build().unwrap())
                .with(resilience.rate_limit(rate).build().unwrap());
            let worker = worker_with(&outbox, client.build()).lease(LEASE).max_tries(100);
            worker.run(tokio::io::stdin().read_u8()).await.unwrap();
        }
    }
}
