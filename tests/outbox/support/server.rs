//! Crashing and copying PostgreSQL, for tests that have it to themselves.

use std::process::Command;

use tokio::task::spawn_blocking;

/// The directory of the server that all tests share.
const PRIMARY: &str = "data";

/// The shared server is down for as long as this lives, so a test that fails does not leave it down.
pub(crate) struct Outage(());

impl Outage {
    pub(crate) async fn begin() -> Self {
        let stopped = spawn_blocking(|| control(PRIMARY, "stop --mode immediate")).await.unwrap();
        assert!(stopped, "PostgreSQL did not stop");
        Self(())
    }

    pub(crate) async fn end(self) {
        spawn_blocking(|| drop(self)).await.unwrap();
    }
}

impl Drop for Outage {
    fn drop(&mut self) {
        let started = control(PRIMARY, "start");
        assert!(started || std::thread::panicking(), "PostgreSQL did not start");
    }
}

/// A server of one test's own, which is stopped when this is dropped.
pub(crate) struct Node {
    name: String,
    pub(crate) port: u16,
}

impl Node {
    pub(crate) fn primary() -> Self {
        let node = Self::unstarted();
        let init = "initdb --username outbox --auth trust --encoding UTF8 --locale C --no-sync";
        assert!(run(&format!("{init} --pgdata {}", node.name)));
        node.start()
    }

    /// A standby that streams from this server.
    pub(crate) fn standby(&self) -> Self {
        let node = Self::unstarted();
        let copy = "pg_basebackup --write-recovery-conf --checkpoint fast --no-sync";
        assert!(run(&format!("{copy} --dbname {} --pgdata {}", url(self.port), node.name)));
        node.start()
    }

    fn unstarted() -> Self {
        Self { name: format!("node{}", rand::random::<u64>()), port: 0 }
    }

    /// The ports are below the range that the kernel hands out, and may be taken.
    fn start(mut self) -> Self {
        let is_started = (0..5).any(|_| {
            self.port = rand::random_range(20_000..30_000);
            control(
                &self.name,
                &format!("start -o -p{} -o -h127.0.0.1 -o --unix_socket_directories=", self.port),
            )
        });
        assert!(is_started, "PostgreSQL did not start");
        self
    }

    pub(crate) fn crash(&self) {
        assert!(control(&self.name, "stop --mode immediate"));
    }

    pub(crate) fn promote(&self) {
        assert!(control(&self.name, "promote"));
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        control(&self.name, "stop --mode immediate");
    }
}

/// The URL of the [`Node`] that `port` leads to.
pub(crate) fn url(port: u16) -> String {
    format!("postgres://outbox@127.0.0.1:{port}/postgres")
}

fn control(cluster: &str, arguments: &str) -> bool {
    run(&format!("pg_ctl --pgdata {cluster} --log {cluster}.log --silent {arguments}"))
}

fn run(command: &str) -> bool {
    let run = std::env::var("OUTBOX_POSTGRES_RUN").expect("run this under .ci/postgres");
    Command::new(run).args(command.split(' ')).output().unwrap().status.success()
}
