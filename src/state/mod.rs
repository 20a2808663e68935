//! State that calls share.

mod latency;
mod partition;
mod table;

pub(crate) use latency::{Latency, Successes};
pub(crate) use partition::{Partition, PartitionName};
pub(crate) use table::{Fork, Retain, Table};
