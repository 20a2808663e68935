//! Which node has which group of keys. A single server is a cluster of one that never redirects.
//!
//! A request goes to the node that last had its group. Any other node answers `MOVED`, and names
//! the right one. So after a failure it is enough to ask another node, and a node that hangs holds
//! up only its own groups. The cluster client of `redis` does not notice such a node, and holds
//! back every request while it reads the slots again.

use std::collections::BTreeSet;
use std::sync::Arc;

use redis::{ConnectionAddr, FromRedisValue, Value};

use super::StoreError;
use super::group::GROUPS;
use super::node::{Failure, Node};
use super::script::Invocation;
use super::settings::{Valkey, host_and_port};
use super::tls::Tls;
use crate::report::BoxError;
use crate::util::sync::Lock;

/// Enough to pass over a dead node, and to follow two redirects.
const MAX_TRIES: usize = 4;
/// How many of the nodes that a cluster announces are remembered.
const MAX_ANNOUNCED: usize = 64;
const MAX_ERROR_CHARS: usize = 500;

pub(crate) struct Router {
    tls: Option<Tls>,
    pub(crate) is_cluster: bool,
    /// The first nodes in the list are those of the user's URLs, and this is their number.
    given: usize,
    nodes: Lock<Vec<Arc<Node>>>,
    routes: [Lock<Route>; GROUPS],
}

struct Route {
    node: Arc<Node>,
    /// The place in the list of the node that was asked after the last failure.
    index: usize,
}

impl Router {
    pub(crate) fn new(valkey: &Valkey) -> Result<Self, BoxError> {
        let tls = valkey.uses_tls().then(|| Tls::new(valkey)).transpose()?;
        let nodes = valkey.nodes.iter().map(|info| Arc::new(Node::new(info.clone(), tls.clone())));
        let nodes = Vec::from_iter(nodes);
        let routes = [(); GROUPS].map(|()| Lock::new(Route { node: nodes[0].clone(), index: 0 }));
        let (is_cluster, given) = (valkey.is_cluster, nodes.len());
        Ok(Self { tls, is_cluster, given, nodes: Lock::new(nodes), routes })
    }

    pub(crate) async fn run<T: FromRedisValue>(
        &self,
        group: usize,
        invocation: &Invocation,
    ) -> Result<T, StoreError> {
        let mut error = StoreError("the cluster's nodes only redirect to each other".into());
        for _ in 0..MAX_TRIES {
            let node = self.node_of(group);
            let failure = match node.run(invocation).await {
                Ok(value) => return parse(&node, value),
                Err(failure) => failure,
            };
            if let Some((host, port)) = moved_to(&failure).filter(|_| self.is_cluster) {
                self.routes[group].lock().node = self.node_at(host, port, &node);
                continue;
            }
            // A node that is cut off from the others says `CLUSTERDOWN`, and may be replaced.
            if !matches!(&failure, Failure::Answer(error) if error.code() != Some("CLUSTERDOWN")) {
                self.pass_over(group, &node);
            }
            let can_go_elsewhere = self.is_cluster && matches!(failure, Failure::NoConnection(_));
            error = describe(&node, failure);
            if !can_go_elsewhere {
                break;
            }
        }
        Err(error)
    }

    /// Asks a cluster for its nodes, and forgets those that it no longer announces.
    pub(crate) async fn discover_nodes(&self) -> Result<(), StoreError> {
        let node = self.node_of(0);
        let slots = node.send(redis::cmd("CLUSTER").arg("SLOTS")).await;
        let ranges: Vec<Vec<Value>> = parse(&node, slots.map_err(|why| describe(&node, why))?)?;
        // A range is its first slot, its last slot and its nodes. A node starts with its address.
        let addresses = ranges.iter().flat_map(|range| range.iter().skip(2)).filter_map(|entry| {
            let [host, port, ..] = entry.as_sequence()? else { return None };
            let host = String::from_redis_value_ref(host).unwrap_or_default();
            Some((host, u16::from_redis_value_ref(port).ok()?))
        });
        // A node is listed once for each of its ranges.
        let announced = BTreeSet::from_iter(addresses).into_iter().take(MAX_ANNOUNCED);
        let announced =
            Vec::from_iter(announced.map(|(host, port)| self.node_at(&host, port, &node)));
        let mut nodes = self.nodes.lock();
        let learned = nodes.split_off(self.given).into_iter();
        nodes.extend(learned.filter(|old| announced.iter().any(|new| Arc::ptr_eq(old, new))));
        Ok(())
    }

    fn node_of(&self, group: usize) -> Arc<Node> {
        Arc::clone(&self.routes[group].lock().node)
    }

    /// Sends the group's next request to another node, if there is one.
    fn pass_over(&self, group: usize, failed: &Arc<Node>) {
        let (mut route, nodes) = (self.routes[group].lock(), self.nodes.lock());
        let mut indexes = (1..=nodes.len()).map(|step| (route.index + step) % nodes.len());
        if Arc::ptr_eq(&route.node, failed)
            && let Some(index) = indexes.find(|&index| !Arc::ptr_eq(&nodes[index], failed))
        {
            *route = Route { node: Arc::clone(&nodes[index]), index };
        }
    }

    /// The node that `announcer` has named. It is reached with the same login and the same TLS.
    fn node_at(&self, host: &str, port: u16, announcer: &Node) -> Arc<Node> {
        let host = match (host.trim_matches(['[', ']']), host_and_port(&announcer.info)) {
            // A node that knows no address to give means the one at which it was reached.
            ("" | "?" | "0.0.0.0" | "::", Some((same, _))) => same,
            (host, _) => host,
        };
        let mut nodes = self.nodes.lock();
        let known = nodes.iter().find(|node| host_and_port(&node.info) == Some((host, port)));
        if let Some(node) = known {
            return Arc::clone(node);
        }
        let host = host.to_owned();
        let address = match self.tls {
            Some(_) => ConnectionAddr::TcpTls { host, port, insecure: false, tls_params: None },
            None => ConnectionAddr::Tcp(host, port),
        };
        let node = Arc::new(Node::new(announcer.info.clone().set_addr(address), self.tls.clone()));
        if nodes.len() == self.given + MAX_ANNOUNCED {
            nodes.remove(self.given);
        }
        nodes.push(Arc::clone(&node));
        node
    }
}

fn moved_to(failure: &Failure) -> Option<(&str, u16)> {
    let Failure::Answer(error) = failure else { return None };
    // `ASK` means that the group is moving to another node, and no script runs until it is there.
    let (address, _) = error.redirect_node().filter(|_| error.code() == Some("MOVED"))?;
    let (host, port) = address.rsplit_once(':')?;
    Some((host, port.parse().ok()?))
}

fn parse<T: FromRedisValue>(node: &Node, value: Value) -> Result<T, StoreError> {
    T::from_redis_value(value).map_err(|error| describe(node, Failure::Answer(error.into())))
}

/// Removes the password, since a server may quote the `AUTH` command that it refuses.
fn describe(node: &Node, failure: Failure) -> StoreError {
    let mut text = match failure {
        Failure::NoConnection(text) | Failure::NoAnswer(text) => text,
        Failure::Answer(error) => error.to_string(),
    };
    if let Some(password) = node.info.redis_settings().password().filter(|text| !text.is_empty()) {
        text = text.replace(password, "..");
    }
    let text = format!("{}: {text}", node.info.addr()).replace(char::is_control, " ");
    StoreError(text.chars().take(MAX_ERROR_CHARS).collect())
}
