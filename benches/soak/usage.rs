//! What a run takes from its process.

use std::pin::pin;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;
use tokio::time::timeout;

use crate::support::process;
use crate::support::report::Measure;

/// Memory, tasks and sockets are peaks.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Usage {
    success_rate: f64,
    seconds: f64,
    mib: f64,
    tasks: f64,
    sockets: f64,
}

impl Usage {
    pub(crate) const SUCCESS_RATE: Measure<Self> =
        Measure::new(|it| it.success_rate, 2, "% succeed");
    pub(crate) const SECONDS: Measure<Self> = Measure::new(|it| it.seconds, 1, " s");
    pub(crate) const MEMORY: Measure<Self> = Measure::new(|it| it.mib, 1, " MiB");
    pub(crate) const TASKS: Measure<Self> = Measure::new(|it| it.tasks, 0, " tasks");
    pub(crate) const SOCKETS: Measure<Self> = Measure::new(|it| it.sockets, 0, " sockets");

    /// Watches `run`, which makes `calls` calls and counts those that succeed.
    pub(crate) async fn of(calls: u32, run: impl Future<Output = u32>) -> Self {
        let (mut run, start) = (pin!(run), Instant::now());
        let (mut tasks, mut sockets) = (0, 0);
        let successes = loop {
            if let Ok(successes) = timeout(Duration::from_millis(250), &mut run).await {
                break successes;
            }
            tasks = Handle::current().metrics().num_alive_tasks().max(tasks);
            sockets = process::open_sockets().max(sockets);
        };
        Self {
            success_rate: 100.0 * f64::from(successes) / f64::from(calls),
            seconds: start.elapsed().as_secs_f64(),
            mib: process::peak_memory(),
            tasks: tasks as f64,
            sockets: sockets as f64,
        }
    }
}

/// A short run, and one ten times as long.
pub(crate) struct Growth(pub(crate) Usage, pub(crate) Usage);

impl Growth {
    pub(crate) const TIME: Measure<Self> =
        Measure::new(|it| it.of(|run| run.seconds), 1, " × the time");
    pub(crate) const MEMORY: Measure<Self> =
        Measure::new(|it| it.of(|run| run.mib), 2, " × the memory");
    pub(crate) const TASKS: Measure<Self> =
        Measure::new(|it| it.of(|run| run.tasks), 2, " × the tasks");
    pub(crate) const SOCKETS: Measure<Self> =
        Measure::new(|it| it.of(|run| run.sockets), 2, " × the sockets");

    fn of(&self, figure: fn(&Usage) -> f64) -> f64 {
        figure(&self.1) / figure(&self.0)
    }
}
