use super::*;

const MS: fn(u64) -> Duration = Duration::from_millis;
const MAX: u32 = 100;

fn served(millis: u64) -> Option<Sample> {
    Some(Sample::Served { latency: MS(millis), allowed: MS(10_000) })
}

/// The first `lost` attempts of a round are lost, and the others take 10 ms.
fn losing(lost: u32) -> impl Fn(u32) -> Option<Sample> {
    move |index| if index < lost { Some(Sample::Overload) } else { served(10) }
}

impl AdaptiveLimit {
    /// A limit that has grown to `MAX`, in rounds whose attempts all gave this sample.
    fn grown(sample: Option<Sample>) -> Self {
        let mut limit = Self::default();
        (0..3).for_each(|_| _ = limit.full_round(|_| sample));
        assert_eq!(limit.limit(MAX), MAX);
        limit
    }

    /// Runs one round, and returns the limit after it. `in_flight` is the number of slots in use.
    fn round(&mut self, in_flight: u32, sample: impl Fn(u32) -> Option<Sample>) -> u32 {
        let size = self.limit(MAX).max(MIN_ROUND);
        let entries = Vec::from_iter((0..size).map(|_| self.start(in_flight, MAX)));
        entries.into_iter().zip(0..).for_each(|(entry, index)| self.end(entry, sample(index)));
        self.limit(MAX)
    }

    fn full_round(&mut self, sample: impl Fn(u32) -> Option<Sample>) -> u32 {
        self.round(self.limit(MAX), sample)
    }
}

#[test]
fn it_doubles_in_each_round_while_half_its_slots_are_in_use() {
    let mut limit = AdaptiveLimit::default();
    assert_eq!(limit.round(9, |_| served(10)), 20);
    assert_eq!((limit.has_learned(), limit.is_growing(MAX)), (false, true));
    assert_eq!([10, 20, 40].map(|in_flight| limit.round(in_flight, |_| served(10))), [40, 80, 100]);
    assert_eq!((limit.has_learned(), limit.is_growing(MAX)), (true, false));
    assert_eq!(limit.fork().limit(1000), MAX);
}

#[test]
fn a_round_is_slow_at_a_quarter_of_the_timeout_but_between_2_and_8_times_the_usual() {
    for (usual, allowed, tolerated) in
        [(10, 10_000, 80), (100, 2000, 500), (100, 400, 200), (1, 10_000, 40)]
    {
        let taking = |millis| Some(Sample::Served { latency: MS(millis), allowed: MS(allowed) });
        for (latency, expected) in [(tolerated - 1, 100), (tolerated + 1, 70)] {
            let mut limit = AdaptiveLimit::grown(taking(usual));
            assert_eq!(limit.full_round(|_| taking(latency)), expected, "{latency} after {usual}");
        }
    }
}

#[test]
fn an_uneven_round_must_be_slower_by_two_standard_errors() {
    // The logs are 1 from their mean, so two errors of 90 samples are a factor of 1.23.
    for (mean, expected) in [(80.0 * 1.2, 100), (80.0 * 1.27, 70)] {
        let latency = |index: u32| mean * if index.is_multiple_of(2) { 1_f64 } else { -1.0 }.exp();
        let mut limit = AdaptiveLimit::grown(served(10));
        assert_eq!(limit.full_round(|index| served(latency(index).round() as u64)), expected);
    }
}

#[test]
fn a_round_may_lose_5_percent_and_what_chance_explains() {
    for (lost, expected) in [(7, 100), (8, 70)] {
        assert_eq!(AdaptiveLimit::grown(served(10)).full_round(losing(lost)), expected);
    }
}

#[test]
fn two_cuts_that_do_not_help_are_undone_and_the_server_is_taken_as_it_is() {
    let mut slow = AdaptiveLimit::grown(served(10));
    assert_eq!([(); 4].map(|()| slow.full_round(|_| served(200))), [70, 49, 100, 100]);

    let mut flaky = AdaptiveLimit::grown(served(10));
    let a_third_lost = |index: u32| losing(1)(index % 3);
    assert_eq!([(); 4].map(|()| flaky.full_round(a_third_lost)), [70, 49, 100, 100]);
}

#[test]
fn cuts_go_on_while_latency_falls_half_as_much_as_the_limit() {
    // Two cuts leave 0.49 of the limit, and the square root of that is 0.7.
    for (latency, expected) in [(690, 34), (710, 100)] {
        let mut limit = AdaptiveLimit::grown(served(10));
        let limits = [1000, 1000, latency].map(|millis| limit.full_round(|_| served(millis)));
        assert_eq!(limits, [70, 49, expected]);
    }
}

#[test]
fn cuts_go_on_while_the_loss_falls_by_a_quarter() {
    // 45 of the third round's 49 attempts are judged, and 0.3 of them are 13.5.
    for (lost, expected) in [(13, 34), (14, 100)] {
        let mut limit = AdaptiveLimit::grown(served(10));
        assert_eq!([36, 25, lost].map(|lost| limit.full_round(losing(lost))), [70, 49, expected]);
    }
}

#[test]
fn a_server_that_loses_everything_gets_one_call_at_a_time_until_it_recovers() {
    let mut limit = AdaptiveLimit::default();
    let limits = [(); 9].map(|()| limit.full_round(losing(MAX)));
    assert_eq!(limits, [14, 9, 6, 4, 2, 1, 1, 1, 1]);
    assert!(limit.full_round(|_| served(10)) > 5);
}

#[test]
fn growth_is_slow_near_the_level_at_which_the_trouble_began() {
    let at = |limit| AdaptiveLimit { limit, ceiling: Some(40.0), ..AdaptiveLimit::default() };
    let growth = [10.0, 20.0, 40.0, 80.0].map(|limit| at(limit).growth(log(MS(10)), log(MS(1000))));
    assert_eq!(growth, [1.0, 0.5, 0.025, 0.25]);
    assert!(!at(20.0).is_growing(MAX));
}

#[test]
fn only_an_answer_that_is_slower_than_the_usual_slow_ones_slows_the_growth() {
    let mut limit = AdaptiveLimit::default();
    limit.full_round(|index| served(if index == 0 { 1000 } else { 10 }));
    let growth = [1240, 1260].map(|millis| limit.growth(log(MS(millis)), log(MS(10_000))));
    assert_eq!(growth, [1.0, 1.0 / 40.0]);
}

#[test]
fn a_few_calls_at_a_time_cause_no_cut_and_teach_what_is_usual() {
    let mut limit = AdaptiveLimit::grown(served(10));
    assert_eq!(limit.clone().round(10, |_| served(200)), 7);
    (0..4).for_each(|_| assert_eq!(limit.round(9, |_| served(200)), 100));
    assert_eq!(limit.full_round(|_| served(200)), 100);
}

#[test]
fn under_load_only_a_better_round_changes_what_is_usual() {
    let mut slower = AdaptiveLimit::grown(served(10));
    (0..20).for_each(|_| _ = slower.full_round(|_| served(70)));
    assert_eq!(slower.full_round(|_| served(90)), 70);

    // Each round moves the baseline an eighth of the way, so two rounds lower 100 ms to 58 ms.
    for (latency, expected) in [(460, 100), (470, 70)] {
        let mut quicker = AdaptiveLimit::grown(served(100));
        (0..2).for_each(|_| _ = quicker.full_round(|_| served(10)));
        assert_eq!(quicker.full_round(|_| served(latency)), expected);
    }
}

#[test]
fn a_round_ends_without_its_slowest_tenth_and_later_attempts_are_not_in_it() {
    let mut limit = AdaptiveLimit::default();
    let entries = [(); 21].map(|()| limit.start(20, MAX));
    for index in (0..17).chain([20]) {
        limit.end(entries[index], Some(Sample::Overload));
    }
    assert_eq!(limit.limit(MAX), 20);
    limit.end(entries[17], Some(Sample::Overload));
    assert_eq!(limit.limit(MAX), 14);
    limit.end(entries[18], Some(Sample::Overload));
    assert_eq!(limit.round.ended, 0);
}

#[test]
fn a_round_of_dropped_attempts_does_not_end_an_experiment() {
    let mut limit = AdaptiveLimit::grown(served(10));
    let samples = [served(200), None, served(200), served(200)];
    assert_eq!(samples.map(|sample| limit.full_round(|_| sample)), [70, 70, 49, 100]);
}

#[test]
fn a_fork_does_not_wait_for_the_attempts_of_the_original() {
    let mut limit = AdaptiveLimit::default();
    (0..20).for_each(|_| _ = limit.start(20, MAX));
    assert_eq!(limit.fork().full_round(losing(MAX)), 14);
}
