//! Which of an API's endpoints a call may use, as its attempts go on.
//!
//! A call starts with every endpoint that may get its credentials. The set only shrinks. Once a
//! write may have acted, it shrinks to that one endpoint, since no other knows of the write.

use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::time::Instant;
use url::Url;

use super::host::Host;
use super::plan::Plan;
use crate::balance::{CoolDown, Endpoint, EndpointPermit, EndpointSet, Endpoints, Probing};
use crate::config::Affinity;
use crate::idempotency::{Idempotency, method};
use crate::report::{Assessment, ConfigError, Effect, EndpointName, Refusal, require};
use crate::retry::OtherEndpoint;
use crate::scope::Choice;
use crate::state::PartitionName;
use crate::telemetry::Event;
use crate::util::hook;
use crate::util::origin;
use crate::util::secrets::Grade;
use crate::util::sync::Lock;

pub(crate) struct Failover<'a> {
    pub(crate) plan: &'a Plan<'a>,
    pub(crate) endpoints: &'a Endpoints,
    /// One for each endpoint, made when the call first goes there.
    hosts: Box<[OnceLock<Host>]>,
    /// A copy of the request at a second endpoint would do no harm.
    pub(crate) moves_freely: bool,
    sets: Lock<EndpointSets>,
}

#[derive(Default)]
struct EndpointSets {
    /// What was allowed at the call's start, and so is allowed to other calls like it.
    at_start: EndpointSet,
    allowed: EndpointSet,
    tried: EndpointSet,
    /// Where the next attempt should go, if anywhere in particular.
    next: EndpointSet,
    /// The longest `Retry-After` of the endpoints that the call has left for that reason.
    retry_after: Duration,
}

impl<'a> Failover<'a> {
    #[inline(never)]
    pub(crate) fn new(plan: &'a Plan<'a>, endpoints: &'a Endpoints) -> Box<Self> {
        let moves_freely = match plan.idempotency {
            Idempotency::Read | Idempotency::IdempotentWrite => true,
            Idempotency::KeyedWrite => {
                endpoints.share_keys || method::is_idempotent(plan.request().method())
            }
            Idempotency::Write => false,
        };
        let hosts = endpoints.list.iter().map(|_| OnceLock::new()).collect();
        Box::new(Self { plan, endpoints, hosts, moves_freely, sets: Lock::default() })
    }

    /// Works out where the call may go. Fails if that is nowhere.
    pub(crate) fn start(&self) -> Result<(), ConfigError> {
        let (endpoints, wanted) = (self.endpoints, self.wanted()?);
        let allowed = self.without_other_accounts(self.without_untrusted(wanted)?)?;
        let avoided = self.plan.round().map_or(&[][..], |round| &round.avoided);
        let at =
            |name: &EndpointName| endpoints.filter(allowed, |other| other.name.url == name.url);
        // `a.or(b)` is `a` unless that is empty, so no step here removes the last endpoint.
        let excluded = avoided.iter().filter(|avoided| avoided.is_excluded);
        let allowed = excluded.fold(allowed, |set, avoided| set.without(at(&avoided.name)).or(set));
        let next = match self.plan.options.affinity() {
            Some(Affinity::First(name)) => at(name),
            _ if avoided.is_empty() => EndpointSet::default(),
            _ => {
                let is_ready = |other: &Endpoint| {
                    is_in_use(other) && self.cools_for(other, self.plan.start).is_zero()
                };
                // If all have failed, that leaves the one that failed longest ago.
                let ready = endpoints.filter(allowed, is_ready);
                avoided.iter().rfold(ready, |set, avoided| set.without(at(&avoided.name)).or(set))
            }
        };
        *self.sets.lock() =
            EndpointSets { at_start: allowed, allowed, next, ..EndpointSets::default() };
        Ok(())
    }

    /// The endpoints that the call's options allow, given any earlier call with this request.
    fn wanted(&self) -> Result<EndpointSet, ConfigError> {
        let Self { plan, endpoints, .. } = *self;
        let all = endpoints.all();
        let at =
            |url: Option<&Url>| endpoints.filter(all, |endpoint| Some(&endpoint.name.url) == url);
        let earlier = plan.options.earlier_effect();
        match plan.options.affinity() {
            Some(Affinity::Only(url)) => {
                Some(at(url.valid())).filter(|set| !set.is_empty()).ok_or_else(|| not_listed(url))
            }
            _ if self.moves_freely => Ok(all),
            // If that endpoint is gone, the checkpoint decides whether another will do.
            Some(Affinity::Bound(Some(url))) => Ok(at(url.valid()).or(all)),
            Some(Affinity::Bound(None)) => Ok(at(Some(&endpoints.base)).or(all)),
            _ if earlier == Effect::Possible && all.has_several() => Err(ConfigError::new(
                "endpoint",
                format_args!("the endpoint"),
                "of the earlier call must be given with `after_unknown_outcome`, \
                 since no other knows of that write",
            )),
            // The outer `Resilience` may send it again, and then it must go to the same place.
            _ if plan.is_nested => {
                Ok(at(Some(&endpoints.base)).or(EndpointSet::of(&endpoints.list[0])))
            }
            _ => Ok(all),
        }
    }

    /// A request with credentials of its own goes only to the endpoints that the builder allows.
    fn without_untrusted(&self, wanted: EndpointSet) -> Result<EndpointSet, ConfigError> {
        let (plan, endpoints) = (self.plan, self.endpoints);
        let trusted = endpoints.filter(wanted, |endpoint| endpoint.is_trusted);
        let Some(untrusted) = endpoints.members(wanted.without(trusted)).next() else {
            return Ok(wanted);
        };
        let (request, key) = (plan.request(), &plan.settings.idempotency_header);
        let has_credential = Grade::WellKnown.headers(request.headers(), key).next().is_some()
            || Grade::WellKnown.parameters(request.url()).next().is_some();
        // A refresher's request has its secret in the body.
        if !has_credential && !hook::in_refresher() {
            return Ok(wanted);
        }
        if trusted.is_empty() {
            let rule =
                "may not get the request's own credentials; call `allow_endpoint` on the builder";
            return Err(ConfigError::new("endpoints", origin::of(&untrusted.name.url), rule));
        }
        if !endpoints.has_warned.swap(true, Relaxed) {
            plan.emit_at(Some(untrusted), Event::EndpointNotAllowed);
        }
        Ok(trusted)
    }

    /// An endpoint with an `Auth` of its own must not get the request's credentials. Those in
    /// headers are taken out for it. A query is never changed, since a `token` there may be data.
    fn without_other_accounts(&self, wanted: EndpointSet) -> Result<EndpointSet, ConfigError> {
        let (endpoints, url) = (self.endpoints, self.plan.request().url());
        let rest = endpoints.filter(wanted, |endpoint| !endpoint.drops_own_credentials());
        let Some(other) = endpoints.members(wanted.without(rest)).next() else { return Ok(wanted) };
        if Grade::WellKnown.parameters(url).next().is_none() {
            return Ok(wanted);
        }
        let rule = "has an `Auth` of its own, so it may not get a credential in the query";
        require(!rest.is_empty(), "endpoints", origin::of(&other.name.url), rule).map(|()| rest)
    }

    /// Chooses the endpoint of the next attempt, among those whose circuit would let it through.
    pub(crate) fn choose_endpoint(
        &self,
        is_first: bool,
        now: Instant,
    ) -> Result<EndpointPermit<'a>, Refusal> {
        let unblocked = self.unblocked(now).map_err(Refusal::circuit_open)?;
        let EndpointSets { tried, next, .. } = *self.sets.lock();
        let probing = match is_first {
            true if self.plan.can_fail_over(self.moves_freely) => Probing::WhenDue,
            true => Probing::Rarely,
            false => Probing::Never,
        };
        let candidates = self.endpoints.filter(unblocked, |endpoint| next.contains(endpoint));
        let candidates = self.soonest_ready(candidates.or(unblocked), now);
        let permit = self.endpoints.choose(candidates, tried, probing, now);
        Ok(permit.expect("`unblocked` gives at least one"))
    }

    /// The allowed endpoints whose circuits would let an attempt through. If there are none, it
    /// gives the shortest wait.
    pub(crate) fn unblocked(&self, now: Instant) -> Result<EndpointSet, Duration> {
        let allowed = self.sets.lock().allowed;
        self.unblocked_among(allowed, now)
    }

    fn unblocked_among(&self, set: EndpointSet, now: Instant) -> Result<EndpointSet, Duration> {
        let mut unblocked = EndpointSet::default();
        let mut wait = Duration::MAX;
        for endpoint in self.endpoints.members(set) {
            let target = &self.plan.options.target;
            let circuit = target.existing_circuit_at(endpoint, self.plan.options.partition());
            match circuit.map_or(Ok(()), |circuit| circuit.check(now)) {
                Ok(()) => unblocked = unblocked.with(EndpointSet::of(endpoint)),
                Err(left) => wait = wait.min(left),
            }
        }
        if unblocked.is_empty() { Err(wait) } else { Ok(unblocked) }
    }

    /// Keeps the endpoints whose cool-down ends no later than that of the best one not ejected.
    fn soonest_ready(&self, set: EndpointSet, now: Instant) -> EndpointSet {
        let endpoints = self.endpoints;
        if endpoints.members(set).all(|endpoint| self.cools_for(endpoint, now).is_zero()) {
            return set;
        }
        let usable = endpoints.filter(set, is_in_use).or(set);
        let least = endpoints.members(usable).map(|usable| self.cools_for(usable, now)).min();
        // Another call may start a cool-down meanwhile.
        endpoints.filter(set, |endpoint| Some(self.cools_for(endpoint, now)) <= least).or(set)
    }

    /// How long until another endpoint can take calls like this one. `None` if all are unusable.
    pub(crate) fn time_to_other_endpoint(&self, at: &Endpoint, now: Instant) -> Option<Duration> {
        let others = self.sets.lock().at_start.without(EndpointSet::of(at));
        let others = self.endpoints.members(self.unblocked_among(others, now).ok()?);
        others.filter(|other| is_in_use(other)).map(|other| self.cools_for(other, now)).min()
    }

    pub(crate) fn partition(&self) -> Option<&str> {
        self.plan.options.partition().map(PartitionName::key)
    }

    pub(crate) fn cool_down(&self, endpoint: &Endpoint) -> Option<Arc<Lock<CoolDown>>> {
        endpoint.state.cool_downs.get(self.partition())
    }

    fn cools_for(&self, endpoint: &Endpoint, now: Instant) -> Duration {
        self.cool_down(endpoint).map_or(Duration::ZERO, |cool_down| cool_down.lock().left(now))
    }

    pub(crate) fn host(&self, endpoint: &Endpoint) -> &Host {
        self.hosts[endpoint.name.index].get_or_init(|| Host::at(self.plan, endpoint))
    }

    /// The endpoints that the call has gone to.
    pub(crate) fn hosts(&self) -> impl Iterator<Item = &Host> {
        self.hosts.iter().filter_map(OnceLock::get)
    }

    #[inline(never)]
    pub(crate) fn any_host(&self, test: fn(&Host) -> bool) -> bool {
        self.hosts().any(test)
    }

    pub(crate) fn sending_to(&self, endpoint: &Endpoint) {
        if let Some(cool_down) = self.cool_down(endpoint) {
            cool_down.lock().sending(Instant::now());
        }
        let sets = &mut *self.sets.lock();
        sets.tried = sets.tried.with(EndpointSet::of(endpoint));
        sets.next = EndpointSet::default();
    }

    /// Whether the API has another endpoint that is not ejected.
    pub(crate) fn has_other_endpoint(&self, endpoint: &Endpoint) -> bool {
        self.endpoints.list.iter().any(|other| !ptr::eq(other, endpoint) && is_in_use(other))
    }

    /// Takes an attempt that did not succeed, and tells whether the next can go elsewhere.
    pub(crate) fn failed(
        &self,
        at: &Endpoint,
        assessment: &Assessment,
        now: Instant,
    ) -> OtherEndpoint {
        if assessment.effect == Effect::Possible && !self.moves_freely {
            self.sets.lock().allowed = EndpointSet::of(at);
        }
        // An endpoint that cools down would most likely throttle the call. It is worth an attempt
        // only if the call cannot stay, or would wait much longer here.
        let is_better = |other: &Endpoint| {
            !assessment.class.is_transient()
                || self.cools_for(other, now) <= self.cools_for(at, now) / 2
        };
        let others = self.endpoints.filter(self.untried(now), is_better);
        if !assessment.may_pass_elsewhere() || others.is_empty() {
            return OtherEndpoint::None;
        }
        let sets = &mut *self.sets.lock();
        sets.next = others;
        if let Some(asked) = assessment.retry_after {
            // The call will not wait as it was asked to, so it must not come back.
            sets.allowed = sets.allowed.without(EndpointSet::of(at));
            sets.retry_after = sets.retry_after.max(asked);
        }
        if is_in_use(at) { OtherEndpoint::Available } else { OtherEndpoint::Replaces }
    }

    /// The endpoints that the call may go to and has not tried, less those that are ejected.
    pub(crate) fn untried(&self, now: Instant) -> EndpointSet {
        let unblocked = self.unblocked(now).unwrap_or_default();
        self.endpoints.filter(unblocked.without(self.sets.lock().tried), is_in_use)
    }

    /// The endpoints that a later call like this one may use.
    pub(crate) fn choices(&self) -> Vec<Choice> {
        let EndpointSets { at_start, allowed, retry_after, .. } = *self.sets.lock();
        let now = Instant::now();
        let unblocked = self.unblocked_among(at_start, now).unwrap_or_default();
        let choice = |endpoint: &Endpoint| Choice {
            name: Arc::clone(&endpoint.name),
            is_in_use: unblocked.contains(endpoint) && is_in_use(endpoint),
            cools_for: match self.cools_for(endpoint, now) {
                left if allowed.contains(endpoint) => left,
                left => left.max(retry_after),
            },
        };
        self.endpoints.members(at_start).map(choice).collect()
    }

    /// Sends the next attempt to `endpoint` again.
    pub(crate) fn return_to(&self, endpoint: &Endpoint) {
        self.sets.lock().next = EndpointSet::of(endpoint);
    }

    /// Leaves the call only the endpoints with another token than this one's, if there are any.
    pub(crate) fn avoid_token_of(&self, endpoint: &Endpoint) {
        let others = self.with_other_tokens(endpoint);
        let sets = &mut *self.sets.lock();
        sets.allowed = others.or(sets.allowed);
    }

    pub(crate) fn with_other_tokens(&self, endpoint: &Endpoint) -> EndpointSet {
        let allowed = self.sets.lock().allowed;
        self.endpoints.filter(allowed, |other| {
            other.tokens.is_some() && !other.shares_token_with(endpoint) && is_in_use(other)
        })
    }
}

/// For an API without endpoints, checks that the call asks for none but the API's own URL.
#[cold]
pub(crate) fn check_without_endpoints(affinity: &Affinity, url: &Url) -> Result<(), ConfigError> {
    match affinity {
        Affinity::Only(only)
            if only.valid().and_then(|base| origin::below(url, base)).is_none() =>
        {
            Err(not_listed(only))
        }
        _ => Ok(()),
    }
}

fn not_listed(url: impl std::fmt::Debug) -> ConfigError {
    ConfigError::new("endpoint", url, "is not one of the API's endpoints")
}

/// Whether the endpoint is not ejected.
fn is_in_use(endpoint: &Endpoint) -> bool {
    !endpoint.state.health.lock().is_left_out()
}
