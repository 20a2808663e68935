//! State that calls share, in one process or through a store.

mod latency;
mod partition;
mod table;
#[cfg(feature = "valkey")]
pub(crate) mod valkey;

pub(crate) use latency::{Latency, Successes};
pub(crate) use partition::{Partition, PartitionName};
pub(crate) use table::{Fork, Retain, Table};
