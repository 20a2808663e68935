//! The feature `webhooks`.

mod connections;
mod guard;
mod signing;
