//! What a piece of work takes: real time, and the heap that is still in use after it.

use std::alloc::System;
use std::fmt;
use std::time::Instant;

use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};

use crate::support::stats::Sample;

#[global_allocator]
static HEAP: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const RUNS: usize = 3;

#[derive(Clone, Copy)]
pub(crate) struct Cost {
    millis: f64,
    kib: f64,
}

impl Cost {
    pub(crate) async fn of(work: impl Future<Output = ()>) -> Self {
        let (heap, start) = (Region::new(HEAP), Instant::now());
        work.await;
        let (time, change) = (start.elapsed(), heap.change());
        let bytes = change.bytes_allocated as f64 - change.bytes_deallocated as f64;
        Self { millis: time.as_secs_f64() * 1000.0, kib: bytes / 1024.0 }
    }

    pub(crate) async fn median(run: impl AsyncFn() -> Self) -> Self {
        let mut runs = Vec::new();
        for _ in 0..RUNS {
            runs.push(run().await);
        }
        let median = |figure: fn(&Self) -> f64| Sample::from_iter(runs.iter().map(figure)).median();
        Self { millis: median(|cost| cost.millis), kib: median(|cost| cost.kib) }
    }
}

impl fmt::Display for Cost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.2} ms; {:.0} KiB", self.millis, self.kib)
    }
}

pub(crate) struct Growth {
    pub(crate) time: f64,
    pub(crate) memory: f64,
}

impl Growth {
    /// Memory counts as at least 1 KiB, since work may keep none or free some.
    pub(crate) fn between(small: Cost, large: Cost) -> Self {
        Self { time: large.millis / small.millis, memory: large.kib.max(1.0) / small.kib.max(1.0) }
    }
}
