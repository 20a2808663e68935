//! Crashing PostgreSQL, for tests that have it to themselves.

use std::process::Command;

use tokio::task::spawn_blocking;

/// The server is down for as long as this lives, so a test that fails does not leave it down.
pub(crate) struct Outage(());

impl Outage {
    pub(crate) async fn begin() -> Self {
        let stopped = spawn_blocking(|| control(&["stop", "--mode", "immediate"])).await.unwrap();
        assert!(stopped, "PostgreSQL did not stop");
        Self(())
    }

    pub(crate) async fn end(self) {
        spawn_blocking(|| drop(self)).await.unwrap();
    }
}

impl Drop for Outage {
    fn drop(&mut self) {
        let started = control(&["start"]);
        assert!(started || std::thread::panicking(), "PostgreSQL did not start");
    }
}

fn control(arguments: &[&str]) -> bool {
    let ctl = std::env::var("OUTBOX_POSTGRES_CTL").expect("run this under .ci/postgres");
    Command::new(ctl).args(arguments).status().unwrap().success()
}
