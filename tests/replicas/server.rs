//! A Redis or Valkey server of the test's own, with its default settings.

use std::fs;
use std::process::{Command, Stdio};
use std::time::Duration;

use reqwest_resilience::Valkey;

use crate::support::daemon::Daemon;
use crate::until;

pub const LOCK_LIFE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug)]
pub enum Program {
    Redis,
    Valkey,
}

pub const PROGRAMS: [Program; 2] = [Program::Redis, Program::Valkey];

pub struct Server {
    pub daemon: Daemon,
    program: Program,
    arguments: Vec<String>,
}

impl Server {
    pub async fn start() -> Self {
        Self::with(Daemon::reserve(), "").await
    }

    pub async fn with(daemon: Daemon, arguments: &str) -> Self {
        Self::of(Program::Redis, daemon, arguments).await
    }

    /// `{port}` in the `arguments` stands for the server's.
    pub async fn of(program: Program, daemon: Daemon, arguments: &str) -> Self {
        let arguments = format!("--bind 127.0.0.1 --port {{port}} {arguments}");
        let arguments = arguments.replace("{port}", &daemon.address.port().to_string());
        let arguments = arguments.split_whitespace().map(Into::into).collect();
        let mut server = Self { daemon, program, arguments };
        server.crash().await;
        server
    }

    /// A server for [`set_clock`](Self::set_clock).
    pub async fn with_clock(program: Program) -> Self {
        let daemon = Daemon::reserve();
        daemon.write("clock", "+0");
        daemon.write("clock.c", include_str!("clock.c"));
        let mut cc = tokio::process::Command::new("cc");
        cc.args(["-shared", "-fPIC", "-o", "clock.so", "clock.c"]).current_dir(daemon.path("."));
        assert!(cc.status().await.unwrap().success());
        Self::of(program, daemon, "").await
    }

    /// Puts its wall clock so many `seconds` ahead of the true time.
    pub async fn set_clock(&self, seconds: i64) {
        self.daemon.write("next clock", &format!("{seconds:+}"));
        fs::rename(self.daemon.path("next clock"), self.daemon.path("clock")).unwrap();
        let time: i64 = self.ask("time").await.lines().next().unwrap().parse().unwrap();
        let true_time = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() as i64;
        assert!((time - true_time - seconds).abs() < 20, "the clock has not moved");
    }

    pub async fn cluster_node(program: Program, arguments: &str) -> Self {
        // The default port of the cluster's bus can be above 65535.
        let bus = Daemon::reserve();
        let port = bus.address.port();
        let arguments = format!("--cluster-enabled yes --cluster-port {port} {arguments}");
        Self::of(program, Daemon::reserve(), &arguments).await
    }

    /// Three nodes that have the slots between them.
    pub async fn cluster(program: Program, arguments: &str) -> Vec<Self> {
        let mut nodes = Vec::new();
        for _ in 0..3 {
            nodes.push(Self::cluster_node(program, arguments).await);
        }
        let addresses = Vec::from_iter(nodes.iter().map(|node| node.daemon.address.to_string()));
        nodes[0].ask(&format!("--cluster create {} --cluster-yes", addresses.join(" "))).await;
        for node in &nodes {
            node.says("cluster info", "cluster_state:ok").await;
        }
        nodes
    }

    /// Kills it, and starts it again from its last snapshot.
    pub async fn crash(&mut self) {
        self.kill();
        let mut command = Command::new(match self.program {
            Program::Redis => "redis-server",
            Program::Valkey => "valkey-server",
        });
        if self.daemon.path("clock").exists() {
            command.env("LD_PRELOAD", self.daemon.path("clock.so"));
        }
        self.daemon.run(command.args(&self.arguments).stdout(Stdio::null())).await;
    }

    /// Starts it with no data.
    pub async fn restart(&mut self) {
        self.kill();
        let _ = fs::remove_file(self.daemon.path("dump.rdb"));
        self.crash().await;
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

    /// Waits until its answer to `command` holds `text`.
    pub async fn says(&self, command: &str, text: &str) {
        let what = format!("`{command}` gives `{text}`");
        until(&what, async || self.ask(command).await.contains(text)).await;
    }

    /// The number after `name` in its statistics, or 0.
    pub async fn figure(&self, name: &str) -> u64 {
        let all = self.ask("info all").await;
        let digits = all.split_once(name).and_then(|(_, rest)| rest.split([',', '\r']).next());
        digits.map_or(0, |digits| digits.parse().unwrap())
    }

    pub async fn round_trips(&self) -> u64 {
        self.figure("cmdstat_eval:calls=").await + self.figure("cmdstat_evalsha:calls=").await
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // A stopped process takes no other signal.
        self.kill();
    }
}
