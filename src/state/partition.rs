//! Partitions: the units for which budgets, circuits, limits and tokens are kept.

use std::fmt;
use std::sync::Arc;

/// The name of a partition that a call chose. It may be an API key, so it is never printed.
#[derive(Clone)]
pub(crate) struct PartitionName(Arc<str>);

impl PartitionName {
    /// No origin starts with this, so names and origins can be keys of the same table.
    const PREFIX: &str = "#";

    pub(crate) fn new(name: &str) -> Self {
        Self([Self::PREFIX, name].concat().into())
    }

    pub(crate) fn as_str(&self) -> &str {
        &self.0[Self::PREFIX.len()..]
    }

    /// Its key in a [`Table`](super::Table).
    pub(crate) fn key(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for PartitionName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}

/// Chooses a call's entry in each table: by the name that the call gave, and without one by its
/// origin.
#[derive(Clone, Copy)]
pub(crate) struct Partition<'a> {
    /// `None` in the tables of an API, which has only one origin.
    pub(crate) origin: Option<&'a str>,
    pub(crate) name: Option<&'a PartitionName>,
}

impl<'a> Partition<'a> {
    /// Drops the name if the state spans all partitions. Such state is kept with the unnamed calls.
    pub(crate) fn spanning(self, across_partitions: bool) -> Self {
        Self { name: self.name.filter(|_| !across_partitions), ..self }
    }

    pub(crate) fn key(self) -> Option<&'a str> {
        self.name.map(PartitionName::key).or(self.origin)
    }
}
