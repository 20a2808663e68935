//! Holding an attempt's permits while its body factory or its signer runs.
//!
//! The caller may stop polling the call meanwhile. Its slot must then go to another call. Its other
//! permits must expire too, or calls that resume together would be sent faster than the limit allows.
//! So the permits are held for a short term, which a timer renews as long as the call is polled.

use std::pin::pin;
use std::time::Duration;

use futures_util::future::poll_immediate;
use tokio::time::{Instant, timeout};

use crate::limit::Permits;
use crate::util::time::after;

const FIRST_TERM: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(crate) struct PermitKeeper {
    /// Each lapse doubles the term, so that a call gets through on a runtime that is always late.
    pub(crate) lapses: u8,
}

impl PermitKeeper {
    /// Runs `hook`, and drops the `permits` if their term runs out.
    pub(crate) async fn hold<F: Future>(
        &mut self,
        permits: &mut Option<Permits>,
        hook: F,
    ) -> F::Output {
        let mut hook = pin!(hook);
        let mut output = poll_immediate(&mut hook).await;
        while let (None, Some(held)) = (&output, &mut *permits) {
            let term = FIRST_TERM.saturating_mul(2_u32.saturating_pow(self.lapses.into()));
            let ends = after(Instant::now(), term);
            held.set_expiry(Some(ends));
            output = timeout(term / 2, &mut hook).await.ok();
            if Instant::now() >= ends || !held.set_expiry(None) {
                *permits = None;
                self.lapses = self.lapses.saturating_add(1);
            }
        }
        match output {
            Some(output) => output,
            None => hook.await,
        }
    }
}
