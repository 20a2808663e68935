//! The store that replicas share: Valkey or Redis.
//!
//! | Module | Job |
//! | --- | --- |
//! | [`settings`] | Says where the store is, and checks that |
//! | [`connection`] | Connects, runs a script, and connects again after a failure |
//! | [`tls`] | Connects to one node, without changing the process's settings for TLS |
//! | [`store`] | Owns the thread that all round trips run on, names the keys, and counts the replicas |
//! | [`quota`], [`token`] | Each has one script, and the types of its requests and answers |
//!
//! Every operation is one Lua script, so it is atomic and uses the store's clock alone.
//!
//! A script is sent whole each time, with `EVAL`. `redis::Script` would send less, but it needs the
//! permissions `EVALSHA` and `SCRIPT LOAD`, which the manual does not ask for. In a cluster it also
//! loads a script on all nodes, and fails if any of them is down.

mod connection;
pub(crate) mod quota;
mod settings;
mod store;
mod tls;
pub(crate) mod token;

pub(crate) use self::connection::StoreError;
pub use self::settings::Valkey;
pub(crate) use self::store::{Store, StoreKey};
