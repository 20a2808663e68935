//! The settings in force, and the state that they govern.
//!
//! ```text
//! Shared          all that the clones of a `Resilience` share; a reload replaces its snapshot
//!   Snapshot      finds the target of a request
//!     Target      the settings of the client, an origin, an API or a route
//!       Cell      the state of one partition
//! ```

mod cell;
mod endpoints;
mod fork;
mod level;
mod loosening;
mod path_tree;
mod shared;
mod snapshot;
mod wake;

pub(crate) use self::cell::{Cell, Cells};
pub(crate) use self::level::Target;
pub(crate) use self::shared::Shared;
pub(crate) use self::snapshot::{ApiTargets, Provided};
