//! APIs, routes, call options, files and reloads.

mod apis;
#[cfg(feature = "serde")]
mod files;
mod loosening;
mod reloads;
mod settings;
mod sharing;
