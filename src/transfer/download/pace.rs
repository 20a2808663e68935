//! Finding a response that is slower than `min_speed`.
//!
//! Only the time spent waiting for a chunk counts. A wait is measured in short ticks, and a tick
//! that ends late is left out: the process was frozen, or nobody polled the download.

use std::pin::pin;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::{Instant, timeout};

use super::error::{DownloadCause, Interruption};
use super::source::Body;
use crate::report::{ErrorKind, History};

const TICK: Duration = Duration::from_millis(100);

/// The least speed, and what one response has brought in the current window.
#[derive(Default)]
pub(crate) struct Pace {
    bytes_per_second: u64,
    pub(crate) window: Duration,
    waited: Duration,
    bytes: u64,
    has_passed_window: bool,
}

impl Pace {
    pub(crate) fn new(bytes_per_second: u64, window: Duration) -> Self {
        Self { bytes_per_second, window, ..Self::default() }
    }

    /// The next chunk of `body`. A slow response is a break, and counts against the endpoint.
    pub(crate) async fn chunk(&mut self, body: &mut Body) -> Result<Option<Bytes>, Interruption> {
        if let Some(chunk) = self.wait(body).await {
            return chunk;
        }
        History::of(&body.response).inspect(|history| history.note_break(ErrorKind::ReadTimeout));
        Err(Interruption::Transient(DownloadCause::TooSlow(self.bytes_per_second), Duration::ZERO))
    }

    /// `None` if a window ends with too few bytes.
    async fn wait(&mut self, body: &mut Body) -> Option<Result<Option<Bytes>, Interruption>> {
        let mut next = pin!(body.chunk());
        loop {
            if self.waited >= self.window {
                if !self.is_fast_enough() {
                    return None;
                }
                (self.waited, self.bytes, self.has_passed_window) = (Duration::ZERO, 0, true);
            }
            let start = Instant::now();
            let result = timeout(TICK, &mut next).await;
            let tick = start.elapsed();
            self.waited += if tick < 2 * TICK { tick } else { Duration::ZERO };
            if let Ok(chunk) = result {
                self.bytes += if let Ok(Some(bytes)) = &chunk { bytes.len() as u64 } else { 0 };
                return Some(chunk);
            }
        }
    }

    /// Whether the response was ever fast enough. The next one starts with a new window.
    pub(crate) fn end_response(&mut self) -> bool {
        let has_kept_up = self.has_passed_window || self.is_fast_enough();
        *self = Self::new(self.bytes_per_second, self.window);
        has_kept_up
    }

    fn is_fast_enough(&self) -> bool {
        self.bytes as f64 >= self.bytes_per_second as f64 * self.waited.as_secs_f64()
    }
}
