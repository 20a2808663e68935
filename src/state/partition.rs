//! Partitions: the units for which state is kept.

use std::fmt;
use std::sync::Arc;

/// The name of a partition that a call chose. It may be an API key, so it is never printed.
#[derive(Clone)]
pub(crate) struct PartitionName(Arc<str>);

impl PartitionName {
    /// No origin starts with this, so names and origins can share a table.
    const MARK: &str = "#";

    pub(crate) fn new(name: &str) -> Self {
        Self([Self::MARK, name].concat().into())
    }

    pub(crate) fn as_str(&self) -> &str {
        &self.0[Self::MARK.len()..]
    }

    /// What to look it up by in a [`Table`].
    pub(crate) fn key(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for PartitionName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}
