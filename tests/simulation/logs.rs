//! Captures what this thread logs.

use std::cell::RefCell;
use std::fmt::{Debug, Write};
use std::sync::Once;

use tracing::field::Field;
use tracing::{Event, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

thread_local! {
    static TEXT: RefCell<Option<String>> = const { RefCell::new(None) };
}

/// Gives the output of `work`, and every value that it logged.
///
/// The subscriber is global, since tracing caches each call site's interest for all threads, and a
/// scoped one can lose events to a test that runs beside it.
pub(super) fn capture<T>(work: impl FnOnce() -> T) -> (T, String) {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| {
        tracing::subscriber::set_global_default(tracing_subscriber::registry().with(Capture))
            .unwrap();
    });
    TEXT.set(Some(String::new()));
    (work(), TEXT.take().unwrap())
}

struct Capture;

impl<S: Subscriber> Layer<S> for Capture {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        TEXT.with_borrow_mut(|text| {
            let Some(text) = text else { return };
            event.record(&mut |_: &Field, value: &dyn Debug| write!(text, "{value:?} ").unwrap());
            text.push('\n');
        });
    }
}
