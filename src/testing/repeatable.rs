//! Control over the two inputs of a call that tokio's paused clock does not cover.

use std::marker::PhantomData;
use std::time::SystemTime;

use rand::SeedableRng;
use rand::rngs::StdRng;

use crate::util::jitter::SEEDED;
use crate::util::time::{STOPPED_WALL_CLOCK, wall_clock};

/// Makes a test on paused time take the same course in every run, until it is dropped.
///
/// On the current thread, the jitter of waits and the choice among endpoints come from a seed. The
/// time of day by which a token ages and a webhook is signed stands still, so that a slow machine
/// cannot make a token expire. Idempotency keys and secrets stay random.
///
/// Other threads are not affected, so use a runtime with one thread, as `#[tokio::test]` does. A
/// seed may give other waits after an upgrade of this crate or of `rand`.
///
/// ```
/// use reqwest_resilience::Resilience;
/// use reqwest_resilience::testing::{FakeServer, Repeatable};
///
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> Result<(), reqwest_resilience::BoxError> {
/// let mut waits = Vec::new();
/// for _ in 0..2 {
///     let _repeatable = Repeatable::with_seed(7);
///     let server = FakeServer::script([503, 200]);
///     server.client(Resilience::default()).get("https://api.example.com").send().await?;
///     waits.push(server.received()[1].at());
/// }
/// assert_eq!(waits[0], waits[1]);
/// # Ok(())
/// # }
/// ```
#[derive(Debug)]
#[must_use = "its effect ends when it is dropped"]
pub struct Repeatable {
    earlier_jitter: Option<StdRng>,
    earlier_clock: Option<SystemTime>,
    /// Makes the guard `!Send`, since it must be dropped on the thread that it has changed.
    thread: PhantomData<*const ()>,
}

impl Repeatable {
    /// Draws this thread's jitter from `seed`, and stops its time of day.
    pub fn with_seed(seed: u64) -> Self {
        Self {
            earlier_jitter: SEEDED.replace(Some(StdRng::seed_from_u64(seed))),
            earlier_clock: STOPPED_WALL_CLOCK.replace(Some(wall_clock())),
            thread: PhantomData,
        }
    }
}

impl Drop for Repeatable {
    fn drop(&mut self) {
        SEEDED.set(self.earlier_jitter.take());
        STOPPED_WALL_CLOCK.set(self.earlier_clock);
    }
}
