//! All code that depends on reqwest's internals: errors, the connector, request and response
//! bodies.

mod cause;
mod connect;
mod errors;
mod factory;
mod nesting;
mod progress;
mod read_ahead;
mod reader;
mod replay;
mod reply;
mod send;
mod template;
mod timeouts;
mod tracked_body;

pub(crate) use connect::ConnectLayer;
pub(crate) use errors::{hide_url, refusal_error};
pub(crate) use factory::BodyFactory;
pub use factory::Upload;
pub(crate) use nesting::OuterAttempt;
pub(crate) use progress::AttemptProgress;
pub(crate) use read_ahead::ReadAhead;
pub(crate) use reply::{Reply, is_redirected};
pub(crate) use send::{AttemptTimer, send};
pub(crate) use template::Template;
pub(crate) use timeouts::{Deadline, MIN_ATTEMPT_TIME, Timeouts};
