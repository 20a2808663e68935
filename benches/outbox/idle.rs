//! The processor time that a worker with nothing to do costs its own process.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs;
use std::time::Duration;

use tokio::time::sleep;

use crate::Result;
use crate::database::Server;
use crate::queue::Side;

/// Keeps the worker's start out of the figure.
const SETTLE: Duration = Duration::from_secs(1);
const IDLE: Duration = Duration::from_secs(5);

pub(crate) async fn run(server: &Server) -> Result<()> {
    let database = server.create().await?;
    let watch = async {
        sleep(SETTLE).await;
        let before = cpu_times();
        sleep(IDLE).await;
        match before.and_then(|before| used_since(&before)) {
            Some(used) => {
                println!("  idle worker: {:.2}% of a core", used.div_duration_f64(IDLE) * 100.0)
            }
            None => println!("  idle worker: not measured, for want of Linux's /proc"),
        }
        Ok(())
    };
    Side::Ours.connect(&database.url).await?.work_until(watch).await?;
    database.discard().await
}

/// Thread by thread, since those left over from earlier sections may end meanwhile.
fn used_since(before: &HashMap<OsString, Duration>) -> Option<Duration> {
    let used = |(thread, now): (OsString, Duration)| {
        now.saturating_sub(before.get(&thread).copied().unwrap_or_default())
    };
    Some(cpu_times()?.into_iter().map(used).sum())
}

/// Of each of this process's threads, in nanoseconds where `/proc/self/stat` has only ticks.
fn cpu_times() -> Option<HashMap<OsString, Duration>> {
    let of_thread = |thread: fs::DirEntry| {
        let stats = fs::read_to_string(thread.path().join("schedstat")).ok()?;
        Some((thread.file_name(), Duration::from_nanos(stats.split(' ').next()?.parse().ok()?)))
    };
    let threads = fs::read_dir("/proc/self/task").ok()?.flatten();
    Some(HashMap::from_iter(threads.filter_map(of_thread))).filter(|times| !times.is_empty())
}
