//! Waking the queued calls that a reload concerns, and no others.
//!
//! Calls listen by *level*: an API with its routes, or the rest of an origin. Every call reads the
//! settings in force before it is sent anyway, so a wake only makes it see them sooner.

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::sync::Notify;
use url::Url;

use super::level::Target;
use super::snapshot::Snapshot;
use crate::config::{Api, Route};

/// The queued calls of one level. They are kept in its cell without a name.
#[derive(Default)]
pub(crate) struct Listeners {
    pub(crate) all: Arc<Notify>,
    /// Those that are first in a queue.
    pub(crate) heads: Arc<Notify>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Change {
    None,
    /// A limit has other numbers, which matters only to the calls that are first in a queue.
    Numbers,
    /// Any call may now belong in other queues, or be refused.
    Queues,
}

/// Wakes the calls that queue under the old snapshot, if the new one changes their queues.
pub(crate) fn queued_calls(old: &Snapshot, new: &Snapshot) {
    let origins = old.default.cells.unnamed.keys(|cell| cell.listeners.get().is_some());
    let origins = Vec::from_iter(origins.iter().filter_map(|origin| Url::parse(origin).ok()));
    // A new API takes calls from the level that had its URL before.
    let urls = old.config.apis.iter().chain(&new.config.apis).map(Api::base).chain(&origins);
    let mut changes = BTreeMap::new();
    for url in urls {
        let before = Level::at(old, url);
        let cell = before.target.cells.unnamed.get(before.target.origin_key(url).as_deref());
        if let Some(listeners) = cell.as_ref().and_then(|cell| cell.listeners.get()) {
            let new_entry = || (Arc::clone(listeners), Change::None);
            let (_, change) = changes.entry(Arc::as_ptr(listeners)).or_insert_with(new_entry);
            *change = before.change_to(&Level::at(new, url)).max(*change);
        }
    }
    for (listeners, change) in changes.into_values() {
        match change {
            Change::None => {}
            Change::Numbers => listeners.heads.notify_waiters(),
            Change::Queues => listeners.all.notify_waiters(),
        }
    }
}

struct Level<'a> {
    /// For the requests that match no route.
    target: &'a Target,
    base: Option<&'a Url>,
    routes: &'a [Route],
    route_targets: &'a [Arc<Target>],
}

impl<'a> Level<'a> {
    fn at(snapshot: &'a Snapshot, url: &Url) -> Self {
        let target = snapshot.find(url, None);
        let Some(index) = snapshot.api_at(url) else {
            return Self { target, base: None, routes: &[], route_targets: &[] };
        };
        let (api, targets) = (&snapshot.config.apis[index], &snapshot.apis[index]);
        Self { target, base: Some(api.base()), routes: &api.routes, route_targets: &targets.routes }
    }

    fn change_to(&self, new: &Self) -> Change {
        if self.base != new.base {
            return Change::Queues;
        }
        let of_level = change_between(self.target, new.target);
        if !self.routes_matter() && !new.routes_matter() {
            return of_level;
        }
        if !self.routes.iter().map(Route::requests).eq(new.routes.iter().map(Route::requests)) {
            return Change::Queues;
        }
        let routes = self.route_targets.iter().zip(new.route_targets);
        routes.map(|(old, new)| change_between(old, new)).fold(of_level, Change::max)
    }

    /// Whether it matters to a queued call which route it has.
    fn routes_matter(&self) -> bool {
        self.route_targets.iter().any(|route| {
            route.limits.iter().any(|limit| limit.is_of_route)
                || route.settings.kill_switch != self.target.settings.kill_switch
        })
    }
}

fn change_between(old: &Target, new: &Target) -> Change {
    let tables = |target: &Target| {
        let of_route = target.route.as_ref().map(|route| Arc::as_ptr(&route.state));
        (Arc::as_ptr(&target.cells), target.origin_limiters.as_ref().map(Arc::as_ptr), of_route)
    };
    let has_same_queues = tables(old) == tables(new)
        && old.limits.len() == new.limits.len()
        && old.limits.iter().zip(&*new.limits).all(|(old, new)| old.has_same_queues(new));
    if !has_same_queues || old.settings.kill_switch != new.settings.kill_switch {
        Change::Queues
    } else if old.limits != new.limits {
        Change::Numbers
    } else {
        Change::None
    }
}
