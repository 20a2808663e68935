use std::sync::Arc;

use url::Url;

use super::*;
use crate::balance::EndpointState;
use crate::report::{EndpointName, ServerState};

const MS: fn(u64) -> Duration = Duration::from_millis;
const NONE: EndpointSet = EndpointSet(0);
const ALL: EndpointSet = EndpointSet(0b111);

fn three_endpoints(balance: Balance, now: Instant) -> Endpoints {
    let url = Url::parse("https://api.example.com").unwrap();
    let endpoint = |index| Endpoint {
        name: Arc::new(EndpointName { index, url: url.clone() }),
        state: Arc::new(EndpointState::new(now)),
        tokens: None,
        signer: None,
        is_trusted: true,
        has_own_auth: false,
    };
    let list = (0..3).map(endpoint).collect();
    Endpoints { base: url, list, balance, share_keys: false, has_warned: false.into() }
}

impl Endpoints {
    fn attempt(&self, index: usize, server: ServerState, time: Duration, now: Instant) {
        let only = EndpointSet::of(&self.list[index]);
        let mut permit = self.choose(only, NONE, Probing::Never, now).unwrap();
        permit.send(now);
        permit.record(server, false, now + time, now + time);
    }

    fn eject(&self, index: usize, now: Instant) {
        (0..5).for_each(|_| self.attempt(index, ServerState::Failed, Duration::ZERO, now));
    }
}

fn index(permit: Option<EndpointPermit<'_>>) -> Option<usize> {
    permit.map(|permit| permit.endpoint.name.index)
}

#[test]
fn sets_hold_endpoints_by_their_places() {
    let endpoints = three_endpoints(Balance::Ordered, Instant::now());
    let ends = endpoints.filter(endpoints.all(), |endpoint| endpoint.name.index != 1);
    assert_eq!([ends, ends.with(ALL), ALL.without(ends)], [0b101, 0b111, 0b010].map(EndpointSet));
    assert_eq!([ends, ALL.without(ends)].map(EndpointSet::has_several), [true, false]);
}

#[test]
fn an_endpoint_in_use_is_preferred_and_then_one_that_the_call_has_not_tried() {
    let now = Instant::now();
    let endpoints = three_endpoints(Balance::Ordered, now);
    endpoints.eject(0, now);
    for (allowed, tried, expected) in [
        (0b111, 0b000, Some(1)),
        (0b111, 0b010, Some(2)),
        (0b111, 0b110, Some(1)),
        (0b001, 0b001, Some(0)),
        (0b000, 0b000, None),
    ] {
        let permit =
            endpoints.choose(EndpointSet(allowed), EndpointSet(tried), Probing::WhenDue, now);
        assert_eq!(index(permit), expected, "{allowed:03b} {tried:03b}");
    }
}

#[test]
fn a_call_that_cannot_survive_a_failure_probes_later_and_a_retry_never() {
    for (probing, seconds, expected) in [
        (Probing::WhenDue, 9, 1),
        (Probing::WhenDue, 10, 0),
        (Probing::Rarely, 29, 1),
        (Probing::Rarely, 30, 0),
        (Probing::Never, 3600, 1),
    ] {
        let now = Instant::now();
        let endpoints = three_endpoints(Balance::Ordered, now);
        endpoints.eject(0, now);
        let permit = endpoints.choose(ALL, NONE, probing, now + Duration::from_secs(seconds));
        assert_eq!(index(permit), Some(expected), "after {seconds} s");
    }
}

#[test]
fn the_slowest_endpoint_gets_no_calls_and_equal_ones_share_them() {
    let now = Instant::now();
    let endpoints = three_endpoints(Balance::Latency, now);
    for (index, millis) in [10, 100, 12].into_iter().enumerate() {
        endpoints.attempt(index, ServerState::Answered, MS(millis), now);
    }
    let mut calls = [0; 3];
    for _ in 0..1000 {
        calls[index(endpoints.choose(ALL, NONE, Probing::Never, now)).unwrap()] += 1;
    }
    assert!(matches!(calls, [400..600, 0, _]), "{calls:?}");
}

#[test]
fn latency_times_load_decides_unless_the_latencies_are_close() {
    let score = |(millis, load)| Score { latency: Some(MS(millis)), load, is_trial: false };
    for (one, other, expected) in [
        ((10, 1), (20, 1), false),
        ((10, 1), (21, 1), true),
        ((20, 1), (10, 2), true),
        ((10, 3), (40, 1), true),
        ((10, 4), (40, 1), false),
    ] {
        assert_eq!(is_better(&score(one), &score(other)), expected, "{one:?} {other:?}");
    }
}
