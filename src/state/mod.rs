//! State that calls share.

mod partition;
mod table;

pub(crate) use partition::Name;
pub(crate) use table::{Retain, Table};
