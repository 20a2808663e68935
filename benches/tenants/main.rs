//! Ten times the tenants, the APIs or the queue: whether time and memory grow faster than the work.
//!
//! Calls are answered in process and tokio's clock is paused, so only this crate's own work counts.

mod cost;
mod scenarios;
#[path = "../support/mod.rs"]
mod support;

use self::cost::{Cost, Growth};
use self::support::report;
use self::support::report::Target::{self, AtMost};

/// The work is the same at both sizes. The larger one still misses the processor's caches more.
const FLAT: Target = AtMost(3.0);
/// The work is ten times as much. A quadratic cost would show as about 100.
const IN_PROPORTION: Target = AtMost(20.0);

fn main() {
    if !support::is_cargo_bench() {
        return;
    }
    report::header("Tenants, APIs and reloads", &["Scenario", "1×", "10×", "Time", "Memory"]);
    support::paused(async {
        use scenarios::{ROOM, calls, reload_adding_apis, reload_with_a_queue};

        let title = "1,000 tenants call three times";
        row(title, [IN_PROPORTION; 2], async |times| calls(1000 * times, 1, ROOM).await).await;
        let title = "1,100 tenants do, with room for ten in eleven";
        row(title, [IN_PROPORTION; 2], async |times| calls(1100 * times, 1, 1000 * times).await)
            .await;
        let title = "500 tenants do, with room for 100";
        row(title, [IN_PROPORTION, FLAT], async |times| calls(500 * times, 1, 100).await).await;
        let title = "100 APIs are called by 3 tenants";
        row(title, [IN_PROPORTION; 2], async |times| calls(3, 100 * times, ROOM).await).await;
        let title = "1,000 tenants have called, and a reload adds 50 APIs";
        row(title, [FLAT; 2], async |times| reload_adding_apis(1000 * times, 50).await).await;
        let title = "100 APIs are added, after 10,000 tenants have called";
        row(title, [IN_PROPORTION; 2], async |times| reload_adding_apis(10_000, 100 * times).await)
            .await;
        let title = "1,000 calls are queued, and a reload changes the rate";
        row(title, [FLAT; 2], async |times| reload_with_a_queue(1000 * times).await).await;
    });
}

/// Runs a scenario as its title says, and with ten times the title's first number.
async fn row(title: &str, [time, memory]: [Target; 2], scenario: impl AsyncFn(usize) -> Cost) {
    let small = Cost::median(async || scenario(1).await).await;
    let large = Cost::median(async || scenario(10).await).await;
    let growth = Growth::between(small, large);
    let ratios = [growth.time, growth.memory].map(|ratio| format!("{ratio:.1}×"));
    report::row([title.into(), small.to_string(), large.to_string()].into_iter().chain(ratios));
    report::check(&format!("{title} (time)"), growth.time, time);
    report::check(&format!("{title} (memory)"), growth.memory, memory);
}
