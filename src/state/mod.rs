//! State that calls share.

mod partition;
mod table;

pub(crate) use partition::PartitionName;
pub(crate) use table::{Retain, Table};
