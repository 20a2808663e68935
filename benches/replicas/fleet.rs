//! The replicas' processes, as their parent sees them.

use std::process::Command;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Child;
use tokio::time::{Instant, sleep_until};

use crate::replica::{Call, Role};
use crate::support::child;

pub(crate) const REPLICAS: usize = 8;

/// Dropping it kills them.
pub(crate) struct Fleet {
    pub(crate) start: Instant,
    pub(crate) replicas: Vec<Child>,
    /// With the time at which each ended.
    calls: Arc<Mutex<Vec<(Duration, Call)>>>,
}

impl Fleet {
    pub(crate) fn new() -> Self {
        Self { start: Instant::now(), replicas: Vec::new(), calls: Arc::default() }
    }

    pub(crate) fn add(&mut self, count: usize, role: &Role) {
        for _ in 0..count {
            let mut command = tokio::process::Command::from(child::command(role));
            let mut replica = command.kill_on_drop(true).spawn().unwrap();
            let mut lines = BufReader::new(replica.stdout.take().unwrap()).lines();
            let (start, calls) = (self.start, Arc::clone(&self.calls));
            tokio::spawn(async move {
                while let Ok(Some(line)) = lines.next_line().await {
                    calls
                        .lock()
                        .unwrap()
                        .push((start.elapsed(), serde_json::from_str(&line).unwrap()));
                }
            });
            self.replicas.push(replica);
        }
    }

    pub(crate) async fn until_second(&self, second: u64) {
        sleep_until(self.start + Duration::from_secs(second)).await;
    }

    pub(crate) fn calls(&self) -> Vec<(Duration, Call)> {
        self.calls.lock().unwrap().clone()
    }
}

/// Sends a signal, such as `STOP`, by the shell's own `kill`: a small Debian has no other.
pub(crate) fn signal(name: &str, process: u32) {
    Command::new("sh").args(["-c", &format!("kill -s {name} {process}")]).status().unwrap();
}
