use tokio::time::advance;

use super::*;

const MS: fn(u64) -> Duration = Duration::from_millis;
const ONE: Cap = Cap::Fixed(1);

impl Slots {
    fn take_queued(&mut self, cap: Cap) -> Slot {
        self.take(cap, true, Instant::now())
    }

    /// Gives back one slot that was held for each of these times.
    fn hold(&mut self, millis: &[u64]) {
        for &millis in millis {
            let mut slot = self.take_queued(ONE);
            slot.taken_at -= MS(millis);
            self.give_back(&slot, true);
        }
    }

    /// The forecast in milliseconds, with every slot taken.
    fn wait_when_full(&self, cap: Cap, ahead: u64) -> [u128; 2] {
        let mut full = Self { held_in_this_queue: self.held_in_this_queue.clone(), ..self.fork() };
        full.in_use = self.limit(cap);
        let Forecast { least, most } = full.forecast(cap, ahead, Instant::now());
        [least, most].map(|wait| (wait + MS(1) / 2).as_millis())
    }
}

async fn slots() -> Slots {
    advance(MS(100_000)).await;
    Slots::new(Instant::now())
}

#[tokio::test(start_paused = true)]
async fn a_body_holds_its_slot_until_it_expires_and_frees_it_only_once() {
    let mut slots = slots().await;
    let now = Instant::now();
    let mut slot = slots.take_queued(ONE);
    assert_eq!(slots.due(ONE, now), None);

    assert!(slots.set_expiry(&mut slot, Some(now + MS(10))));
    assert!(slots.set_expiry(&mut slot, Some(now + MS(20))));
    assert_eq!(slots.due(ONE, now + MS(19)), Some(now + MS(20)));
    assert_eq!(slots.due(ONE, now + MS(20)), Some(now + MS(20)));

    slots.take_queued(ONE);
    assert!(!slots.set_expiry(&mut slot, Some(now + MS(30))));
    slots.give_back(&slot, false);
    assert_eq!(slots.due(ONE, now + MS(20)), None);
}

#[tokio::test(start_paused = true)]
async fn slots_that_expire_at_the_same_time_are_told_apart() {
    let mut slots = slots().await;
    let until = Instant::now() + MS(10);
    let mut both = [(); 2].map(|()| slots.take_queued(ONE));
    both.iter_mut().for_each(|slot| assert!(slots.set_expiry(slot, Some(until))));
    both.iter().for_each(|slot| slots.give_back(slot, false));
    assert_eq!(slots.due(ONE, Instant::now()), Some(Instant::now()));
}

#[tokio::test(start_paused = true)]
async fn a_refused_attempt_keeps_its_slot_for_a_usual_hold_but_a_second_at_most() {
    let served = Sample::Served { latency: MS(1), allowed: MS(1000) };
    for (usual, sample, took, cool_down) in [
        (200, Sample::Overload, 199, 200),
        (200, Sample::Overload, 200, 0),
        (5000, Sample::Overload, 1, 1000),
        (200, served, 1, 0),
    ] {
        let mut slots = slots().await;
        let start = Instant::now();
        slots.hold(&[usual]);
        let mut slot = slots.take_queued(Cap::UpTo(1));
        slots.record(&mut slot, Some(sample), start + MS(took));
        slots.give_back(&slot, false);
        assert_eq!(slots.due(ONE, start), Some(start + MS(cool_down)));
    }
}

#[tokio::test(start_paused = true)]
async fn what_an_adaptive_limit_has_learned_survives_a_fork() {
    let mut slots = slots().await;
    let cap = Cap::UpTo(100);
    assert!(!slots.adaptive.has_learned());
    for mut slot in [(); 20].map(|()| slots.take_queued(cap)) {
        slots.record(&mut slot, Some(Sample::Overload), Instant::now());
    }
    assert!(slots.fork().adaptive.has_learned());
    assert_eq!([cap, Cap::Fixed(7)].map(|cap| slots.fork().limit(cap)), [14, 7]);
}

#[tokio::test(start_paused = true)]
async fn a_call_waits_one_hold_for_each_full_round_of_calls_before_it() {
    let mut slots = slots().await;
    let cap = Cap::Fixed(4);
    slots.hold(&[100; 400]);
    assert_eq!(slots.forecast(cap, 3, Instant::now()), Forecast::default());
    // 400 samples are 100 rounds, so the least wait is trusted to nine tenths.
    let waits = [0, 3, 4, 8].map(|ahead| slots.wait_when_full(cap, ahead));
    assert_eq!(waits, [[0, 100], [0, 100], [90, 200], [180, 300]]);
    // An adaptive limit may rise, and one that has never been cut doubles in each round.
    assert_eq!(slots.wait_when_full(Cap::UpTo(4), 8), [90, 300]);
    assert_eq!(slots.wait_when_full(Cap::UpTo(1000), 120), [0, 300]);
}

#[tokio::test(start_paused = true)]
async fn uneven_holds_widen_the_forecast_by_three_standard_deviations() {
    let mut slots = slots().await;
    slots.hold(&[100, 300].repeat(200));
    // Each deviates by 100 ms. So 400 calls, judged by 400 others, deviate by 100 ms * √800.
    assert_eq!(slots.wait_when_full(Cap::Fixed(4), 400), [18_000 - 2121, 20_200 + 2121]);
}

#[tokio::test(start_paused = true)]
async fn only_the_holds_of_this_queue_prove_a_long_wait() {
    let mut slots = slots().await;
    slots.hold(&[100; 400]);
    slots.take(Cap::Fixed(1), false, Instant::now());
    assert_eq!(slots.wait_when_full(Cap::Fixed(4), 8), [0, 300]);
}

#[test]
fn a_hold_fades_to_a_third_in_20_seconds_or_in_20_holds() {
    for (hold, memory) in [(0.5, 20), (3.0, 60)] {
        let start = Instant::now();
        let later = start + Duration::from_secs(memory);
        let mut times = HoldTimes::new(start);
        times.add(hold, start);
        assert!((times.count(later) - 0.368).abs() < 0.001);

        times.add(0.0, later);
        assert!((times.mean() / hold - 0.269).abs() < 0.001);
        assert!((times.sum_of_squares / hold.powi(2) - 0.368).abs() < 0.001);
    }
}
