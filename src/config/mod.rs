//! Settings.

pub(crate) mod options;
pub(crate) mod resolved;
pub(crate) mod settings;
