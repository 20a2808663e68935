//! Which endpoint a download asks next.
//!
//! The *home* is the endpoint that the latest bytes came from. After a break the download tries
//! another. If that does not help, the download is *bound*: it resumes at its home for as long as
//! the home brings new bytes.

use std::mem;
use std::sync::Arc;
use std::time::Duration;

use crate::config::Affinity;
use crate::report::EndpointName;
use crate::scope::Rounds;

/// After this many requests in a row that bring nothing, the home is no better than another.
const MAX_STRIKES: u32 = 2;

#[derive(Default)]
pub(crate) struct Mirrors {
    pub(crate) rounds: Rounds,
    /// `None` if there is no choice, as when the user has named an endpoint.
    home: Option<Arc<EndpointName>>,
    /// The next call starts at the home, even if that has failed.
    goes_home: bool,
    is_bound: bool,
    strikes: u32,
    /// The bytes have come from more than one endpoint.
    is_mixed: bool,
    /// A checksum was wrong. Each later start keeps to one endpoint, to show which one is wrong.
    has_mismatched: bool,
    /// The home answers a resume with the whole file.
    pub(crate) home_lacks_ranges: bool,
}

impl Mirrors {
    pub(crate) fn affinity(&self) -> Option<Affinity> {
        self.home.clone().filter(|_| self.goes_home).map(Affinity::First)
    }

    /// Whether the last call has ended at another endpoint than the home.
    pub(crate) fn is_away(&self) -> bool {
        let last = self.rounds.last_call().and_then(|call| call.endpoint.clone());
        last.zip(self.home.as_ref()).is_some_and(|(last, home)| last.url != home.url)
    }

    /// Whether the last call's endpoint may add to the bytes so far.
    pub(crate) fn may_continue(&self) -> bool {
        !(self.has_mismatched && self.is_away())
    }

    /// Whether the next call goes to an endpoint that has not failed.
    pub(crate) fn is_moving(&self) -> bool {
        !self.goes_home && self.rounds.has_fresh_endpoint()
    }

    /// Whether there is another endpoint than the last call's that is not known to be down.
    pub(crate) fn has_other_in_use(&self) -> bool {
        let Some(call) = self.rounds.last_call() else { return false };
        let is_other = |name| call.endpoint.as_ref().is_some_and(|last| !Arc::ptr_eq(last, name));
        call.endpoints.iter().any(|choice| choice.is_in_use && is_other(&choice.name))
    }

    /// The wait that the home has asked for, if the last call went elsewhere and may go back.
    pub(crate) fn home_cool_down(&self) -> Option<Duration> {
        let (call, home) = self.rounds.last_call().zip(self.home.as_ref())?;
        let choice = call.endpoints.iter().find(|choice| choice.name.url == home.url)?;
        self.is_away().then_some(choice.cools_for)
    }

    pub(crate) fn is_home_useful(&self) -> bool {
        self.strikes < MAX_STRIKES && !self.home_lacks_ranges
    }

    /// The last call has given the first bytes.
    pub(crate) fn started(&mut self) {
        self.is_mixed = false;
        self.stay();
    }

    /// The last call has continued the bytes. A saved part may have come from any endpoint.
    pub(crate) fn resumed(&mut self, continues_saved_part: bool) {
        self.is_mixed |= self.is_away() || continues_saved_part;
        self.is_bound |= self.home.is_some() && !self.goes_home && !self.is_away();
        self.stay();
    }

    /// The last call or its response is over.
    pub(crate) fn ended(&mut self, has_advanced: bool) {
        let is_strike = self.goes_home || !self.is_away();
        self.strikes = if has_advanced { 0 } else { self.strikes.saturating_add(is_strike.into()) };
    }

    /// Makes the last call's endpoint the home, and the place of the next call.
    fn stay(&mut self) {
        if self.is_away() {
            (self.strikes, self.home_lacks_ranges) = (0, false);
        }
        let call = self.rounds.last_call().filter(|call| call.endpoints.len() > 1);
        (self.home, self.goes_home) = (call.and_then(|call| call.endpoint.clone()), true);
    }

    /// Goes back, since the last call's endpoint cannot continue the bytes. False if that call had
    /// started at the home too.
    pub(crate) fn go_home(&mut self) -> bool {
        self.is_bound = true;
        !mem::replace(&mut self.goes_home, true)
    }

    /// Makes the next call start at another endpoint than the last call's.
    pub(crate) fn leave(&mut self) {
        self.goes_home = false;
        self.rounds.avoid_endpoints();
    }

    pub(crate) fn leave_home(&mut self) {
        if self.is_away() { self.stay() } else { self.leave() }
    }

    pub(crate) fn leave_unless_bound(&mut self) {
        self.leave();
        self.goes_home = self.is_bound && self.is_home_useful();
    }

    /// Keeps all later calls from the last call's endpoint. False if there is no other.
    pub(crate) fn leave_for_good(&mut self) -> bool {
        self.goes_home = false;
        self.rounds.exclude_endpoint()
    }

    /// Chooses the place of a new start after a wrong checksum. False if there is none.
    pub(crate) fn leave_wrong_bytes(&mut self) -> bool {
        self.is_bound = true;
        if mem::replace(&mut self.has_mismatched, true) {
            return self.leave_for_good();
        }
        // If the bytes came from two endpoints, the earlier one broke, and is likelier to be wrong.
        if self.is_mixed {
            self.stay()
        } else {
            self.leave()
        }
        true
    }
}
