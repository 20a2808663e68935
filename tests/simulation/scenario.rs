//! All that a seed decides: a storm of calls and faults, and the check-up that follows it.

use std::time::Duration;

use http::Method;
use reqwest_resilience::Repeat;

use super::apis::{Apis, Version};
use super::call::{Call, Overrides};
use super::fault::Step;
use super::issuer::Grant;
use super::ms;
use super::random::Random;
use super::settings::Settings;
use super::signer::SignerStep;

#[derive(Clone, Debug)]
pub(super) struct Scenario {
    pub(super) settings: Settings,
    pub(super) apis: Option<Apis>,
    /// What the token endpoint does during the storm, refresh by refresh.
    pub(super) grants: Vec<Grant>,
    pub(super) calls: Vec<(Phase, Call)>,
}

/// Each phase starts when the one before it has ended and the client has had a long rest.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Phase {
    #[default]
    Storm,
    /// One call, with no time to queue. It must get through, and close the circuit.
    Probe,
    /// Slow calls with slow retries, enough to need every slot in flight and every retry credit.
    FullLoad,
}

impl Phase {
    pub(super) const ALL: [Self; 3] = [Self::Storm, Self::Probe, Self::FullLoad];
}

impl Scenario {
    pub(super) fn draw(seed: u64) -> Self {
        let random = &mut Random::new(seed);
        let mut settings = Settings::draw(random);
        let grants = random.several(if settings.auth { 4 } else { 0 }, Grant::draw);
        let (count, percent_faulty) = (random.pick(&[1, 2, 4, 6, 10]), random.pick(&[30, 70, 100]));
        let mut calls =
            random.several(count, |random| (Phase::Storm, Call::draw(random, percent_faulty)));
        calls.iter_mut().for_each(|(_, call)| call.put_behind_a_proxy(random));
        if settings.signer {
            calls
                .iter_mut()
                .for_each(|(_, call)| call.signer = random.several(3, SignerStep::draw));
        }

        let apis = random.maybe(50, |random| {
            settings.limit_spans_partitions = random.chance(40);
            settings.breaker_spans_partitions = random.chance(40);
            calls.iter_mut().for_each(|(_, call)| call.place_among_apis(random));
            Apis::draw(random, &settings)
        });

        settings.vary_times(random);

        calls.push((Phase::Probe, check_up(ms(5), Vec::new())));
        // A 408 is retried, but neither trips the breaker nor pauses the limiter.
        let slow_twice = vec![Step::answer(408, ms(300_000)), Step::answer(200, ms(3_000_000))];
        let width = settings.max_in_flight().max(settings.budget.map(|budget| budget.capacity));
        for _ in 0..width.unwrap_or(0) {
            calls.push((Phase::FullLoad, check_up(Duration::MAX, slow_twice.clone())));
        }
        Self { settings, apis, grants, calls }
    }

    /// The config that is in force after so many reloads.
    pub(super) fn version(&self, reloads: usize) -> Option<&Version> {
        Some(&self.apis.as_ref()?.versions[reloads])
    }
}

/// A call that may be retried once and is never hedged, whatever the client's settings.
fn check_up(deadline: Duration, script: Vec<Step>) -> Call {
    let overrides = Overrides {
        repeat: Some(Repeat::IfIdempotent),
        deadline: Some(Some(deadline)),
        read_timeout: Some(Duration::MAX),
        max_attempts: Some(2),
    };
    Call { method: Method::PUT, overrides, script, ..Call::default() }
}
