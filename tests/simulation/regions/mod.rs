//! Reads and writes to an API whose endpoints lose replies, hang, die and come back.
//!
//! Each endpoint keeps its own idempotency keys, unless the world says that they share them. No
//! write may be applied at two endpoints, and a read must get through if any endpoint is well.

mod oracle;
mod run;
mod scenario;

use std::sync::Arc;

use self::scenario::Scenario;

const RUNS: u64 = 1000;

#[test]
fn no_write_is_applied_at_two_endpoints() {
    let (seeds, mut moved, mut stayed) = (super::seeds(RUNS), 0, 0);
    for seed in seeds.clone() {
        let scenario = Arc::new(Scenario::draw(seed));
        let calls = run::run(&scenario, seed);
        for call in &calls {
            if let Err(rule) = oracle::judge(&scenario, call) {
                panic!("{scenario:#?}\n{call:#?}\nSIMULATION_SEEDS={seed} breaks: {rule}");
            }
        }
        let resent = calls.iter().filter(|call| call.kind.is_post() && call.visits.len() > 1);
        moved += resent.clone().filter(|call| call.has_moved()).count();
        stayed += resent.filter(|call| call.visits[0].acted && !call.has_moved()).count();
    }
    let is_covered = seeds.count() < RUNS as usize || moved.min(stayed) > 500;
    assert!(is_covered, "only {moved} writes moved on, and {stayed} stayed after a lost reply");
}
