use super::*;

const MS: fn(u64) -> Duration = Duration::from_millis;

struct Bench {
    circuit: Circuit,
    settings: CircuitBreaker,
    now: Instant,
}

impl Bench {
    fn new() -> Self {
        Self { circuit: Circuit::new(), settings: CircuitBreaker::default(), now: Instant::now() }
    }

    /// Makes attempts `gap` ms apart until one changes the state, and says which one did.
    fn run(&mut self, gap: u64, failures: impl IntoIterator<Item = bool>) -> Option<usize> {
        let changed = failures.into_iter().position(|failed| {
            self.now += MS(gap);
            let (mut ticket, _) = self.circuit.admit(&self.settings, self.now).unwrap();
            let report = if failed { Report::Failed } else { Report::Succeeded };
            self.circuit.record(&self.settings, &mut ticket, report, self.now).is_some()
        });
        changed.map(|index| index + 1)
    }

    fn open() -> Self {
        let mut bench = Self::new();
        bench.run(100, [true; 20]).unwrap();
        bench
    }
}

#[test]
fn it_needs_enough_attempts_and_failures_that_last() {
    assert_eq!(Bench::new().run(1000, [true; 200]), Some(20));
    assert_eq!(Bench::new().run(10, [true; 200]), Some(101));
    assert_eq!(Bench::new().run(100, (0..200).map(|n| n % 2 == 0)), Some(21));
}

#[test]
fn its_thresholds_and_its_period_are_settings() {
    let settings = CircuitBreaker::default()
        .failure_rate(0.25)
        .min_attempts(8)
        .min_duration(Duration::ZERO)
        .open_for(MS(700));
    let mut bench = Bench { settings, ..Bench::new() };
    assert_eq!(bench.run(0, (1..100).map(|n| n % 4 == 0)), Some(8));
    let states = [699, 700].map(|later| bench.circuit.state(bench.now + MS(later)));
    assert_eq!(states, [CircuitState::Open, CircuitState::HalfOpen]);
}

#[test]
fn old_successes_slide_out_of_the_window() {
    let mut bench = Bench::new();
    assert_eq!(bench.run(10, [false; 1000]), None);
    assert_eq!(bench.run(10, [true; 200]), Some(131));
}

#[test]
fn neither_a_blip_nor_a_flaky_server_trips_it() {
    let mut bench = Bench::new();
    assert_eq!(bench.run(0, [true; 500]), None);
    assert_eq!(bench.run(10_000, [true, false, false]), None);
    assert_eq!(Bench::new().run(100, (0..1000).map(|n| n % 3 == 0)), None);
}

#[test]
fn old_failures_are_forgotten() {
    let mut bench = Bench::new();
    assert_eq!(bench.run(1000, [true; 19]), None);
    assert_eq!(bench.run(301_000, [true]), None);
    assert_eq!(bench.run(299_000, [true; 19]), Some(19));
}

#[test]
fn each_relapse_keeps_it_open_for_longer() {
    let mut bench = Bench::open();
    for seconds in [5, 10, 20, 40, 60, 60] {
        assert_eq!(bench.circuit.check(bench.now + MS(1000)), Err(MS((seconds - 1) * 1000)));
        assert_eq!(bench.run(seconds * 1000, [true]), Some(1));
    }
    assert!(bench.circuit.is_guarding(bench.now + MS(359_000)));
    assert!(!bench.circuit.is_guarding(bench.now + MS(360_000)));
    assert_eq!(bench.run(60_000, [false]), Some(1));
    assert_eq!(bench.circuit.state(bench.now), CircuitState::Closed);
}

#[test]
fn one_probe_is_out_at_a_time_and_earlier_attempts_do_not_count() {
    let Bench { mut circuit, settings, now } = Bench::open();
    let now = now + MS(5000);
    assert_eq!(circuit.state(now), CircuitState::HalfOpen);
    let (probe, change) = circuit.admit(&settings, now).unwrap();
    assert_eq!(change, Some(CircuitState::HalfOpen));

    let mut early = Ticket { epoch: 0, holds_until: None };
    assert_eq!(circuit.record(&settings, &mut early, Report::Succeeded, now), None);
    circuit.abandon(early);
    assert!(circuit.admit(&settings, now).is_err());

    circuit.abandon(probe);
    assert_eq!(circuit.admit(&settings, now), Ok((probe, None)));
    assert!(circuit.admit(&settings, now).is_err());
}

#[test]
fn a_slow_probe_holds_others_back_for_one_period_and_cannot_free_its_successor() {
    let Bench { mut circuit, settings, now } = Bench::open();
    let (slow, _) = circuit.admit(&settings, now + MS(5000)).unwrap();
    assert_eq!(circuit.check(now + MS(9900)), Err(MS(100)));
    circuit.admit(&settings, now + MS(10_000)).unwrap();
    circuit.abandon(slow);
    assert_eq!(circuit.check(now + MS(10_000)), Err(WHILE_PROBING));
}
