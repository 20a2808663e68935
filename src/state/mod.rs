//! State that calls share.

mod partition;
mod table;

pub(crate) use partition::{Partition, PartitionName};
pub(crate) use table::{Fork, Retain, Table};
