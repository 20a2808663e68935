//! Whole jobs: a batch of calls meets a restart, an outage, a quota, or a URL that always fails.
//!
//! No limit is set. The batch must finish if the trouble passes, and spare the server if it does not.

mod oracle;
mod run;
mod scenario;

use self::scenario::Scenario;

const RUNS: u64 = 60;

#[test]
fn jobs_finish_and_no_call_gives_up_early() {
    for seed in super::seeds(RUNS) {
        let scenario = Scenario::draw(seed);
        if let Err(rule) = oracle::judge(&scenario, &run::run(&scenario, seed)) {
            panic!("{scenario:#?}\nSIMULATION_SEEDS={seed} breaks: {rule}");
        }
    }
}
