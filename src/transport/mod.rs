//! Everything that knows reqwest's insides: its errors, its connector, and bodies both ways.

mod cause;
mod connect;
mod errors;
mod factory;
mod nesting;
mod progress;
pub(crate) mod read_ahead;
mod reader;
mod replay;
mod reply;
mod send;
mod template;
pub(crate) mod timeouts;
mod tracked_body;

pub(crate) use connect::ConnectLayer;
pub(crate) use errors::{hide_url, timeout_error};
pub(crate) use factory::BodyFactory;
pub use factory::Upload;
pub(crate) use nesting::OuterAttempt;
pub(crate) use progress::AttemptProgress;
pub(crate) use reply::{Reply, is_redirected};
pub(crate) use send::{AttemptTimer, send};
pub(crate) use template::{NoBody, Template};
