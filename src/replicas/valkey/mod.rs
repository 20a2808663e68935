//! The store that replicas share: Valkey or Redis.
//!
//! | Module | Job |
//! | --- | --- |
//! | [`settings`] | Says where the store is, and checks that |
//! | [`store`] | Owns the thread that all round trips run on, and names the keys |
//! | [`group`] | Holds the queues, the health and the remembered marks of one group of keys |
//! | [`heartbeat`] | Counts the replicas, and notices when a group is down or has lost data |
//! | [`router`] | Finds the node that has a group |
//! | [`node`], [`tls`] | Connect to one node, and connect again after a failure |
//! | [`script`] | Holds the Lua scripts. Every operation is one script, so it is atomic |
//! | [`quota`], [`token`] | Each has the requests and answers of one script |

mod group;
mod heartbeat;
mod node;
pub(crate) mod quota;
mod router;
mod script;
mod settings;
mod store;
mod tls;
pub(crate) mod token;

pub use self::settings::Valkey;
pub(crate) use self::store::{Store, StoreError, StoreKey};
