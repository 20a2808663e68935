//! What a second copy of a request would do, and whether one may be sent.

pub(crate) mod key;
pub(crate) mod method;
mod repeat;

pub(crate) use self::repeat::Idempotency;
pub use self::repeat::Repeat;
