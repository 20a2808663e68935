//! Retries.

pub(crate) mod backoff;
pub(crate) mod budget;
pub(crate) mod budgets;
pub(crate) mod classify;
pub(crate) mod hedge;
pub(crate) mod key;
pub(crate) mod repeat;
pub(crate) mod retry_after;
pub(crate) mod rules;
