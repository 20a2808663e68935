//! A `redis-server` of the test's own.

use std::process::{Command, Stdio};
use std::time::Duration;

use reqwest_resilience::Valkey;

use crate::support::daemon::Daemon;
use crate::until;

pub const LOCK_LIFE: Duration = Duration::from_secs(1);

pub struct Server {
    pub daemon: Daemon,
    arguments: Vec<String>,
}

impl Server {
    pub async fn start() -> Self {
        Self::with(Daemon::reserve(), "").await
    }

    /// `{port}` in the `arguments` stands for the server's.
    pub async fn with(daemon: Daemon, arguments: &str) -> Self {
        let arguments = format!("--bind 127.0.0.1 --port {{port}} {arguments}");
        let arguments = arguments.replace("{port}", &daemon.address.port().to_string());
        let mut server =
            Self { daemon, arguments: arguments.split_whitespace().map(Into::into).collect() };
        server.restart().await;
        server
    }

    /// Three nodes that have the slots between them.
    pub async fn cluster() -> Vec<Self> {
        let mut nodes = Vec::new();
        for _ in 0..3 {
            // The default port of the cluster's bus can be above 65535.
            let bus = Daemon::reserve();
            let arguments = format!("--cluster-enabled yes --cluster-port {}", bus.address.port());
            nodes.push(Self::with(Daemon::reserve(), &arguments).await);
        }
        let addresses = Vec::from_iter(nodes.iter().map(|node| node.daemon.address.to_string()));
        nodes[0].ask(&format!("--cluster create {} --cluster-yes", addresses.join(" "))).await;
        for node in &nodes {
            until("the cluster is up", async || node.ask("cluster info").await.contains(":ok"))
                .await;
        }
        nodes
    }

    /// Starts it with no data.
    pub async fn restart(&mut self) {
        self.kill();
        let mut command = Command::new("redis-server");
        self.daemon
            .run(command.args(["--save", ""]).args(&self.arguments).stdout(Stdio::null()))
            .await;
    }

    pub fn kill(&mut self) {
        self.daemon.stop("KILL");
    }

    pub fn url(&self) -> String {
        format!("redis://{}", self.daemon.address)
    }

    pub fn valkey(&self) -> Valkey {
        Valkey::new(self.url()).unwrap().lock_life(LOCK_LIFE)
    }

    /// What `redis-cli` prints for a command.
    pub async fn ask(&self, command: &str) -> String {
        let mut cli = tokio::process::Command::new("redis-cli");
        cli.args(["-p", &self.daemon.address.port().to_string()]).args(command.split(' '));
        String::from_utf8_lossy(&cli.output().await.unwrap().stdout).trim().to_owned()
    }

    /// The keys whose names hold `part`.
    pub async fn keys(&self, part: &str) -> Vec<String> {
        self.ask(&format!("keys *{part}*")).await.lines().map(Into::into).collect()
    }

    pub async fn counts(&self, replicas: usize) {
        let count = async || self.ask("zcard resilience:{0}:replicas").await;
        until("the replicas are counted", async || count().await == replicas.to_string()).await;
    }

    pub async fn round_trips(&self) -> u32 {
        let stats = self.ask("info commandstats").await;
        stats
            .split("cmdstat_eval:calls=")
            .nth(1)
            .unwrap()
            .split(',')
            .next()
            .unwrap()
            .parse()
            .unwrap()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // A stopped process takes no other signal.
        self.kill();
    }
}
