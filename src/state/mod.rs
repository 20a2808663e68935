//! State that the calls of one process share.

mod latency;
mod partition;
mod table;

pub(crate) use latency::{Latency, Sample, Successes};
pub(crate) use partition::{Partition, PartitionName};
pub(crate) use table::{Past, Retain, Table};
