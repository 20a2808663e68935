//! Writes without a key, through a real HAProxy and a real nginx.
//!
//! The tests are ignored unless asked for, since they need both programs on the `PATH`:
//!
//! ```text
//! cargo test --workspace --all-features --test proxies -- --ignored
//! ```

#![cfg(unix)]
#![expect(unreachable_pub, reason = "nothing in a test binary is reachable")]

mod authority;
mod backend;
mod caller;
mod client_certificates;
mod faults;
mod goaway;
mod load;
#[cfg(feature = "outbox-sqlite")]
mod outbox;
mod proxy;
mod refused_streams;
mod rejections;
#[allow(dead_code, unused_imports, reason = "these tests need only a part of it")]
#[path = "../it/support/mod.rs"]
mod support;

use std::time::Instant;

use support::{ms, secs};

/// Waits for `condition`, and fails the test if that takes 30 s.
async fn until(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < secs(30), "waited in vain until {what}");
        tokio::time::sleep(ms(25)).await;
    }
}
