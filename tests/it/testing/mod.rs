//! The feature `testing`, which users' tests rely on.

mod fake_server;
mod repeatable;
