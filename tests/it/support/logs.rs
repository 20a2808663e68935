//! Captures what one test's thread logs.

use std::cell::RefCell;
use std::io;
use std::sync::Once;

use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

thread_local! {
    static TEXT: RefCell<Option<Vec<u8>>> = const { RefCell::new(None) };
}

/// Starts to capture. The subscriber is global, since tracing caches each call site's interest for
/// all threads, and a scoped one can lose events to a test that runs beside it.
pub fn capture() {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| {
        let format = tracing_subscriber::fmt::layer()
            .without_time()
            .with_target(false)
            .with_writer(|| Writer);
        let ours = Targets::new().with_target("reqwest_resilience", LevelFilter::TRACE);
        tracing::subscriber::set_global_default(
            tracing_subscriber::registry().with(format).with(ours),
        )
        .unwrap();
    });
    TEXT.set(Some(Vec::new()));
}

/// The lines since the last call.
pub fn take() -> Vec<String> {
    let text = TEXT.replace(Some(Vec::new())).expect("`capture` comes first");
    String::from_utf8(text).unwrap().lines().map(|line| line.trim().to_owned()).collect()
}

struct Writer;

impl io::Write for Writer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        TEXT.with_borrow_mut(|text| text.iter_mut().for_each(|text| text.extend(bytes)));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
