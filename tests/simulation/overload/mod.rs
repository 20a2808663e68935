//! Overload that lasts, under random combinations of limits.
//!
//! The server is healthy, and calls keep arriving faster than the limits allow. The client must
//! keep its tightest limit fully used, and send nothing that cannot finish. Some callers stop
//! polling for a while, which must cost the others nothing.

mod oracle;
mod run;
mod scenario;

use self::scenario::Scenario;

const RUNS: u64 = 40;

#[test]
fn goodput_holds_and_no_wake_up_is_lost() {
    for seed in super::seeds(RUNS) {
        let scenario = Scenario::draw(seed);
        if let Err(rule) = oracle::judge(&scenario, &run::run(&scenario, seed)) {
            panic!("{scenario:#?}\nSIMULATION_SEEDS={seed} breaks: {rule}");
        }
    }
}
