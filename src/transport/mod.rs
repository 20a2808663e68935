//! All code that depends on how reqwest works inside.
//!
//! Start at [`send`], which sends one request, and at [`progress`], which follows it. [`template`]
//! makes each attempt's request, and [`reply`] holds its response. [`client`] configures reqwest.

mod carried;
mod cause;
mod client;
mod connect;
mod deadline;
mod errors;
mod factory;
#[cfg(feature = "testing")]
pub(crate) mod fake;
mod foreign_body;
mod grace;
mod guarded_body;
mod known_error;
mod media_type;
mod nesting;
mod pending_body;
#[cfg(feature = "http2")]
mod pings;
mod progress;
mod read_ahead;
mod reader;
mod redaction;
mod redirect_watch;
mod redirects;
mod replay;
mod reply;
mod resolver;
mod sealed;
mod send;
mod signs;
mod template;
mod timeouts;
mod timer;
mod tracked_body;

pub(crate) use carried::{BuildsRequest, carried_by, carry, carrying, missing_from};
pub(crate) use cause::is_local_fault;
pub(crate) use client::{KnownClients, TIME_FOR_ADDRESSES, TIME_FOR_HANDSHAKE, client_builder};
pub(crate) use deadline::{Deadline, DefaultDeadline};
pub(crate) use errors::{
    as_reqwest_error, lost_connection_error, refusal_error, refused_stream_error,
};
pub(crate) use factory::BodyFactory;
pub use factory::Upload;
pub(crate) use foreign_body::convert_body;
pub(crate) use known_error::KnownError;
pub(crate) use media_type::{Framing, PartCounter};
pub(crate) use nesting::OuterAttempt;
pub(crate) use progress::{AttemptProgress, Observed};
pub(crate) use read_ahead::ReadAhead;
pub(crate) use reader::HeldByBody;
pub(crate) use redaction::hide_url;
pub(crate) use redirects::{Exposure, Redirects, has_changed};
pub(crate) use reply::Reply;
pub(crate) use resolver::system_resolver;
pub(crate) use sealed::SealedWrite;
pub(crate) use send::{Downstream, Sending, in_memory};
pub(crate) use signs::{Sign, Signs};
pub(crate) use template::Template;
pub(crate) use timeouts::{
    CONNECT_TIMEOUT, MAX_LOCAL_WAIT, MIN_ATTEMPT_TIME, READ_TIMEOUT, Timeouts,
};
pub(crate) use timer::AttemptTimer;
pub(crate) use tracked_body::Wrapping;
