//! The feature `webhooks`.

mod guard;
mod signing;
