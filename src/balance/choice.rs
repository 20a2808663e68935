//! Choosing the endpoint of one attempt.

use std::time::Duration;

use smallvec::SmallVec;
use tokio::time::Instant;

use super::health::Score;
use super::{Balance, Endpoint, EndpointPermit, Endpoints};
use crate::util::jitter;

/// An [`EndpointSet`] has one bit for each.
pub(crate) const MAX_ENDPOINTS: usize = u64::BITS as usize;

/// Latencies within this factor, plus this margin, count as equal. Otherwise noise would send all
/// calls of a quiet client to one endpoint.
const NOISE_FACTOR: f64 = 1.5;
const NOISE_MARGIN: Duration = Duration::from_millis(5);

/// Some of an API's endpoints, by their places in its list.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct EndpointSet(u64);

impl EndpointSet {
    pub(crate) fn of(endpoint: &Endpoint) -> Self {
        Self(1 << endpoint.name.index)
    }

    pub(crate) fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub(crate) fn has_several(self) -> bool {
        self.0.count_ones() > 1
    }

    pub(crate) fn contains(self, endpoint: &Endpoint) -> bool {
        self.0 & Self::of(endpoint).0 != 0
    }

    pub(crate) fn with(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub(crate) fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    /// This set, or `other` if this one is empty.
    pub(crate) fn or(self, other: Self) -> Self {
        if self.is_empty() { other } else { self }
    }
}

/// Whether an attempt may be spent on an ejected endpoint.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Probing {
    /// The attempt is a retry or a hedge.
    Never,
    /// If the attempt fails, the call fails.
    Rarely,
    WhenDue,
}

impl Endpoints {
    pub(crate) fn filter(&self, set: EndpointSet, keep: impl Fn(&Endpoint) -> bool) -> EndpointSet {
        let chosen = self.members(set).filter(|endpoint| keep(endpoint));
        chosen.map(EndpointSet::of).fold(EndpointSet::default(), EndpointSet::with)
    }

    pub(crate) fn all(&self) -> EndpointSet {
        self.filter(EndpointSet(u64::MAX), |_| true)
    }

    pub(crate) fn members(&self, set: EndpointSet) -> impl Iterator<Item = &Endpoint> {
        self.list.iter().filter(move |endpoint| set.contains(endpoint))
    }

    /// Chooses one of the `allowed` endpoints, if there are any. A probe that is due comes first.
    /// Otherwise it prefers endpoints that are not ejected, and among those, ones not yet `tried`.
    pub(crate) fn choose(
        &self,
        allowed: EndpointSet,
        tried: EndpointSet,
        probing: Probing,
        now: Instant,
    ) -> Option<EndpointPermit<'_>> {
        let mut in_use = EndpointSet::default();
        for endpoint in self.members(allowed) {
            let mut health = endpoint.state.health.lock();
            health.consider();
            if !health.is_left_out() {
                in_use = in_use.with(EndpointSet::of(endpoint));
            } else if health.wants_probe(probing, now) {
                return Some(EndpointPermit::new(endpoint, &mut health, true, now));
            }
        }
        let usable = in_use.or(allowed);
        let mut candidates = self.members(usable.without(tried).or(usable));
        let (endpoint, is_trial) = match self.balance {
            Balance::Ordered => (candidates.next()?, false),
            Balance::Latency => better_of_two(candidates.collect(), now)?,
        };
        Some(EndpointPermit::new(endpoint, &mut endpoint.state.health.lock(), is_trial, now))
    }
}

/// Picks the better of two random candidates, and says whether the attempt is a trial. If every
/// client took the best of all, they would all go to the same endpoint at once.
fn better_of_two(
    mut candidates: SmallVec<[&Endpoint; 8]>,
    now: Instant,
) -> Option<(&Endpoint, bool)> {
    let mut draw = || {
        let index = (jitter::sample() * candidates.len() as f64) as usize;
        let endpoint = (index < candidates.len()).then(|| candidates.swap_remove(index))?;
        Some((endpoint, endpoint.state.health.lock().score(now)))
    };
    let first = draw()?;
    let (endpoint, score) = draw().filter(|(_, score)| is_better(score, &first.1)).unwrap_or(first);
    Some((endpoint, score.is_trial))
}

/// Compares latency times load.
fn is_better(one: &Score, other: &Score) -> bool {
    let is_noise = |a: Duration, b| a.max(b) <= a.min(b).mul_f64(NOISE_FACTOR) + NOISE_MARGIN;
    let slowness = match (one.latency, other.latency) {
        (Some(a), Some(b)) if !is_noise(a, b) => a.div_duration_f64(b),
        _ => 1.0,
    };
    slowness * f64::from(one.load) < f64::from(other.load)
}

#[cfg(test)]
mod tests;
