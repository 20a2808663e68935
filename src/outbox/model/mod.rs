//! What the outbox stores, as Rust types. Nothing here does I/O or knows the tables.

mod call_options;
mod destination;
mod filter;
mod health;
mod message;
mod overview;
mod record;
mod request;
mod status;
mod try_log;

pub(crate) use self::destination::{
    Backlog, DEFAULT_QUEUE, Destination, QUEUE_RULE, is_queue_name,
};
pub use self::filter::Filter;
pub(crate) use self::health::{DestinationHealth, HealthSignal, Observation, Reason, Rest, Streak};
pub(crate) use self::message::{Accepted, MAX_LABEL, OrderingKey};
pub use self::message::{Enqueued, Message};
pub use self::overview::{Overview, Pause, RestingDestination, Tally};
pub(crate) use self::record::Labels;
pub use self::record::{MessageId, Record};
pub(crate) use self::request::{StoredRequest, decode_headers};
pub use self::status::{Counts, Failure, Settlement, Status};
pub use self::try_log::Try;
pub(crate) use self::try_log::TryLog;
