use super::Priority::{Background, Hook, Normal};
use super::*;

const SECOND: Duration = Duration::from_secs(1);

/// A queue of calls with these priorities, which give up after so many seconds.
fn queue_of(calls: &[(Priority, u32)], now: Instant) -> (Queue, Vec<Arc<Waiter>>) {
    let mut queue = Queue::default();
    let waiters = Vec::from_iter(calls.iter().zip(0..).map(|(&(priority, seconds), number)| {
        let waiter = Waiter::new(number, Demand { priority, cost: 10 }, now);
        queue.put(&waiter, now + SECOND * seconds, true);
        waiter
    }));
    (queue, waiters)
}

#[test]
fn hooks_go_first_and_the_background_gets_one_turn_in_ten() {
    let calls = [&[(Background, 99); 3][..], &[(Normal, 99); 19], &[(Hook, 99)]].concat();
    let (mut queue, waiters) = queue_of(&calls, Instant::now());
    let mut order = String::new();
    while let Some(head) = waiters.iter().find(|it| queue.is_head(it)) {
        order += &format!("{:?}", head.demand.priority)[..1];
        queue.serve(head);
    }
    assert_eq!(order, "HNNNNNNNNBNNNNNNNNNBNNB");
    assert_eq!(queue.backlogs, [QueueLoad::default(); 3]);
}

#[test]
fn a_call_that_another_limit_holds_up_may_be_ahead_but_is_not_the_head() {
    let now = Instant::now();
    let (mut queue, waiters) = queue_of(&[(Normal, 9), (Normal, 9)], now);
    queue.put(&waiters[0], now + SECOND, false);
    assert!(queue.is_head(&waiters[1]));
    let Ahead { least, most } = queue.ahead_of(Normal);
    assert_eq!(
        [least, most],
        [1, 2].map(|calls| QueueLoad { calls, cost: u128::from(calls) * 10 })
    );
}

#[test]
fn a_backlog_in_the_background_hardly_delays_other_calls() {
    let calls = [&[(Background, 99); 100][..], &[(Normal, 99); 18]].concat();
    let (queue, _) = queue_of(&calls, Instant::now());
    assert_eq!([Hook, Normal, Background].map(|it| queue.ahead_of(it).least.calls), [0, 20, 118]);
}

#[test]
fn only_calls_that_cannot_be_served_in_time_are_dismissed() {
    let now = Instant::now();
    let (mut queue, waiters) = queue_of(&[9, 1, 5, 5, 5, 5].map(|until| (Normal, until)), now);
    // The first turn is in 2 s, and then there is one each second.
    queue.dismiss_late_calls(|ahead, _| now + SECOND * (2 + ahead.calls as u32));
    let late = Vec::from_iter(waiters.iter().map(|it| it.is_late()));
    assert_eq!(late, [false, true, false, false, true, true]);
    assert_eq!(queue.numbers(), [0, 2, 3]);
}
