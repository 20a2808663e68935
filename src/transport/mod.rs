//! All code that depends on reqwest's internals: errors, the connector, request and response
//! bodies.

mod cause;
mod client;
mod connect;
mod errors;
mod factory;
#[cfg(feature = "testing")]
pub(crate) mod fake;
mod foreign_body;
mod known_error;
mod nesting;
mod progress;
mod read_ahead;
mod reader;
mod redaction;
mod redirect_watch;
mod redirects;
mod replay;
mod reply;
mod resolver;
mod send;
mod template;
mod timeouts;
mod tracked_body;

pub(crate) use client::with_safe_defaults;
pub(crate) use connect::ConnectLayer;
pub(crate) use errors::{lost_connection_error, refusal_error};
pub(crate) use factory::BodyFactory;
pub use factory::Upload;
pub(crate) use foreign_body::convert_body;
pub(crate) use known_error::KnownError;
pub(crate) use nesting::OuterAttempt;
pub(crate) use progress::AttemptProgress;
pub(crate) use read_ahead::ReadAhead;
pub(crate) use redaction::hide_url;
pub(crate) use redirect_watch::{Redirection, is_redirected};
pub(crate) use redirects::{Redirects, carries_credential};
pub(crate) use reply::Reply;
pub(crate) use resolver::system_resolver;
pub(crate) use send::{AttemptTimer, in_memory, send};
pub(crate) use template::Template;
pub(crate) use timeouts::{Deadline, MIN_ATTEMPT_TIME, Timeouts};
