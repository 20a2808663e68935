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
fn hooks_go_first_and_the_background_gets_one_permit_in_ten() {
    let calls = [&[(Background, 99); 3][..], &[(Normal, 99); 19], &[(Hook, 99)]].concat();
    let (mut queue, waiters) = queue_of(&calls, Instant::now());
    let mut order = String::new();
    while let Some(head) = waiters.iter().find(|waiter| queue.is_head(waiter)) {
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
    assert_eq!(least, QueueLoad { calls: 1, cost: 10 });
    assert_eq!(most, QueueLoad { calls: 2, cost: 20 });
}

#[test]
fn a_backlog_in_the_background_hardly_delays_other_calls() {
    let calls = [&[(Background, 99); 100][..], &[(Normal, 99); 18]].concat();
    let (queue, _) = queue_of(&calls, Instant::now());
    let ahead = [Hook, Normal, Background].map(|priority| queue.ahead_of(priority).least.calls);
    assert_eq!(ahead, [0, 20, 118]);
}

#[test]
fn only_calls_that_cannot_be_served_in_time_are_dismissed() {
    let now = Instant::now();
    let (mut queue, waiters) = queue_of(&[9, 1, 5, 5, 5, 5].map(|until| (Normal, until)), now);
    // The first permit is in 2 s, and then there is one each second.
    queue.dismiss_late_calls(|ahead, _| now + SECOND * (2 + ahead.calls as u32));
    let late = Vec::from_iter(waiters.iter().map(|waiter| waiter.take_dismissal()));
    assert_eq!(late, [false, true, false, false, true, true]);
    assert_eq!(queue.numbers(), [0, 2, 3]);
}

#[test]
fn a_background_call_expects_to_be_passed_as_often_as_the_last_ones_were() {
    let now = Instant::now();
    let calls = [&[(Background, 99); 74][..], &[(Normal, 99); 9 * 64 + 200]].concat();
    let (mut queue, waiters) = queue_of(&calls, now);
    for _ in 0..640 {
        queue.serve(waiters.iter().find(|waiter| queue.is_head(waiter)).unwrap());
    }
    // 10 calls are in front of it, and 9 others pass each of those and the new call. After 64
    // background calls have been served, the mean of the passes is 5.7.
    let Ahead { least, most } = queue.ahead_of(Background);
    assert_eq!([least.calls, most.calls], [10 + 99, 10 + 99 + 57]);
    assert_eq!(queue.contending(), QueueLoad { calls: 210, cost: 2100 });
}

#[test]
fn each_priority_has_room_for_its_own_calls() {
    let (mut queue, waiters) = queue_of(&vec![(Normal, 9); MAX_CALLS as usize], Instant::now());
    assert_eq!([Normal, Background].map(|priority| queue.is_full(priority)), [true, false]);
    queue.remove(&waiters[7]);
    assert!(!queue.is_full(Normal));
    assert_eq!([queue, Queue::default()].map(|queue| queue.is_clear()), [false, true]);
}

#[test]
fn a_limit_is_saturated_until_it_has_had_room_for_a_while_or_a_call_finds_it_idle() {
    let start = Instant::now();
    let mut queue = Queue::default();
    let age_after = |(millis, has_room)| {
        let now = start + Duration::from_millis(millis);
        queue.record_room(has_room, now);
        queue.age(now).as_millis()
    };
    let looks =
        [(0, false), (10, true), (12, false), (20, true), (25, true), (26, true), (30, false)];
    let ages = looks.map(age_after);
    assert_eq!(ages, [0, 10, 12, 20, 25, 0, 0]);
    queue.record_idle();
    assert_eq!(queue.age(start + SECOND), Duration::ZERO);
}

#[tokio::test(start_paused = true)]
async fn only_a_new_head_is_woken() {
    let is_woken = async |waiter: &Waiter| {
        let until = Instant::now() + SECOND;
        waiter.sleep_until(until).await;
        Instant::now() < until
    };
    let now = Instant::now();
    let (mut queue, waiters) = queue_of(&[9, 9, 1, 9].map(|until| (Normal, until)), now);
    queue.remove(&waiters[1]);
    queue.dismiss_late_calls(|_, _| now);
    assert!(!is_woken(&waiters[0]).await);
    queue.remove(&waiters[0]);
    assert_eq!([is_woken(&waiters[2]).await, is_woken(&waiters[3]).await], [true, false]);
    queue.dismiss_late_calls(|_, _| now + SECOND);
    assert!(is_woken(&waiters[3]).await);
}
