//! The value of each setting that nobody has set.

use std::time::Duration;

pub(crate) const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
pub(crate) const READ_TIMEOUT: Duration = Duration::from_secs(10);
pub(crate) const DEADLINE: Duration = Duration::from_secs(30);

pub(crate) const MAX_ATTEMPTS: u32 = 3;
pub(crate) const MAX_RETRIES_ON_500: u32 = 1;
pub(crate) const BACKOFF_BASE: Duration = Duration::from_millis(200);
pub(crate) const BACKOFF_CAP: Duration = Duration::from_secs(10);
pub(crate) const MAX_RETRY_AFTER: Duration = Duration::from_secs(60);

pub(crate) const BUDGET_CAPACITY: u32 = 30;
pub(crate) const BUDGET_EARNED_PER_ANSWER: f64 = 0.1;
pub(crate) const HEDGE_BUDGET: f64 = 0.1;

pub(crate) const BREAKER_FAILURE_RATE: f64 = 0.5;
pub(crate) const BREAKER_MIN_ATTEMPTS: u32 = 20;
pub(crate) const BREAKER_MIN_DURATION: Duration = Duration::from_secs(1);
pub(crate) const BREAKER_OPEN_FOR: Duration = Duration::from_secs(5);

pub(crate) const MAX_CONCURRENCY: u32 = 10_000;
pub(crate) const MAX_PARTITIONS: usize = 10_000;
pub(crate) const REPLAY_LIMIT: usize = 1024 * 1024;
pub(crate) const READ_AHEAD_LIMIT: usize = 256 * 1024;
