//! Downloads and conflicts.

mod conflicts;
mod download_cases;
mod downloads;
mod operations;
mod polling;
