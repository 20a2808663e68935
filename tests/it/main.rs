//! The crate's behaviour, as a user sees it. Each file is one area.

#![expect(unreachable_pub, reason = "nothing in a test binary is reachable")]

mod duplicates;
mod retries;
mod support;
mod timeouts;
mod tokens;
mod waits;
