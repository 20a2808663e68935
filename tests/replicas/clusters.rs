//! Clusters: their slots, their certificates, and a primary that hangs.

use futures_util::future::join_all;
use rcgen::{CertificateParams, CertifiedKey, DnType, KeyPair};
use reqwest_resilience::{CallOptions, ErrorKind, RateLimit, RequestBuilderExt, Valkey};

use crate::connecting::{failure, works};
use crate::server::{LOCK_LIFE, PROGRAMS, Program, Server};
use crate::support::daemon::Daemon;
use crate::support::issuer::{Fault, Issuer, Storage};
use crate::support::*;
use crate::tokens::sharing;
use crate::{URL, for_each, replicas, until};

#[tokio::test]
#[ignore = "needs redis-server on the PATH"]
async fn a_cluster_of_three_holds_tokens_and_quotas_on_every_node() {
    let (mut nodes, issuer) = (Server::cluster(Program::Redis, "").await, Issuer::default());
    let valkey = Valkey::cluster([nodes[1].url()]).unwrap().lock_life(LOCK_LIFE);
    let auth =
        issuer.auth().refresh_token_storage(issuer::Storage::new()).issuer_allows_reuse(true);
    let builder =
        sharing(valkey, auth).rate_limit(RateLimit::per_period(1, secs(3600)).shared(true));
    let clients = replicas(2, &builder, &issuer.api());
    let call = |replica: usize, tenant: u32| {
        clients[replica].get(URL).options(CallOptions::new().partition(tenant.to_string())).send()
    };
    for tenant in 0..30 {
        call(0, tenant).await.unwrap();
        assert_eq!(ErrorKind::of(&call(1, tenant).await.unwrap_err()), ErrorKind::RateLimited);
    }
    assert_eq!(issuer.grant().newest, 30);
    for node in &nodes {
        assert!(!node.keys("token").await.is_empty() && !node.keys("quota").await.is_empty());
    }

    nodes[0].restart().await;
    for tenant in 30..50 {
        until("a new tenant gets a token", async || call(0, tenant).await.is_ok()).await;
    }
}

#[tokio::test]
#[ignore = "needs redis-server and valkey-server on the PATH"]
async fn a_primary_that_hangs_holds_up_only_its_own_tenants_until_it_is_replaced() {
    for_each(PROGRAMS, async |program| {
        let (nodes, copy) =
            (Server::cluster(program, "").await, Server::cluster_node(program, "").await);
        let primary = &nodes[0];
        let (id, new, old) =
            (primary.ask("cluster myid").await, copy.daemon.address, primary.daemon.address);
        copy.ask(&format!(
            "--cluster add-node {new} {old} --cluster-slave --cluster-master-id {id}"
        ))
        .await;
        copy.says("info replication", "master_link_status:up").await;

        // The one node that the replicas are told of is the one that will hang.
        let valkey = Valkey::cluster([primary.url()]).unwrap();
        let (issuer, api) = (Issuer::default(), Api::script([ok()]));
        let resilience = sharing(valkey.clone(), issuer.auth()).build().unwrap();
        let client = api.client_with(&resilience);
        let served = async |tenants: std::ops::Range<u32>, deadline| {
            let options = |n: u32| CallOptions::new().partition(n.to_string()).deadline(deadline);
            let results = join_all(tenants.map(|n| client.get(URL).options(options(n)).send()));
            results.await.iter().flatten().count()
        };
        assert_eq!(served(0..40, secs(30)).await, 40);

        // This tenant's keys are on that node too. The mark of its lost reply must outlast it.
        let rotating = Issuer::default();
        rotating.grant().faults.push_back(Fault::LosesReply);
        let auth = rotating.auth().refresh_token_storage(Storage::new());
        let others = replicas(2, &sharing(valkey, auth), &api);
        let options = || CallOptions::new().partition(TENANT_OF_THE_FIRST_NODE);
        others[0].get(URL).options(options()).send().await.unwrap_err();
        let marks = primary.keys("spent").await.remove(0);
        copy.says("keys *spent*", &marks).await;
        primary.ask(&format!("del {marks}")).await;
        until("the copy lacks the mark", async || copy.keys("spent").await.is_empty()).await;

        primary.daemon.signal("STOP");
        until("the store is seen to be down", async || resilience.is_store_down()).await;
        // The other nodes have 12 of the 16 groups, and 32 of these tenants.
        assert_eq!(served(40..80, secs(5)).await, 32);

        copy.says("role", "master").await;
        assert_eq!(served(40..120, secs(30)).await, 80);
        until("the store is seen to be up", async || !resilience.is_store_down()).await;
        others[1].get(URL).options(options()).send().await.unwrap_err();
        assert_eq!(rotating.grant().received, ["r0"]);
    })
    .await;
}

const TENANT_OF_THE_FIRST_NODE: &str = "initech";

async fn move_slot(key: &str, from: &Server, to: &Server) {
    let slot = from.ask(&format!("cluster keyslot {key}")).await;
    let [from_id, to_id] = [from.ask("cluster myid").await, to.ask("cluster myid").await];
    to.ask(&format!("cluster setslot {slot} importing {from_id}")).await;
    from.ask(&format!("cluster setslot {slot} migrating {to_id}")).await;
    let keys = from.ask(&format!("cluster getkeysinslot {slot} 100")).await.replace('\n', " ");
    // Two spaces give the empty argument that stands before a list of keys.
    from.ask(&format!("migrate 127.0.0.1 {}  0 10000 keys {keys}", to.daemon.address.port())).await;
    for node in [to, from] {
        assert_eq!(node.ask(&format!("cluster setslot {slot} node {to_id}")).await, "OK");
    }
}

#[tokio::test]
#[ignore = "needs redis-server and valkey-server on the PATH"]
async fn groups_that_move_to_another_node_are_followed() {
    for_each(PROGRAMS, async |program| {
        // Such nodes announce no address, only a port.
        let unnamed = "--cluster-preferred-endpoint-type unknown-endpoint";
        let (nodes, issuer) = (Server::cluster(program, unnamed).await, Issuer::default());
        let valkey = Valkey::cluster([nodes[2].url()]).unwrap().lock_life(LOCK_LIFE);
        let client = issuer.api().client(sharing(valkey, issuer.auth()));
        let options = || CallOptions::new().partition(TENANT_OF_THE_FIRST_NODE);
        client.get(URL).options(options()).send().await.unwrap();

        move_slot(&nodes[0].keys("token").await[0], &nodes[0], &nodes[1]).await;
        assert_eq!(nodes[1].keys("token").await.len(), 1);
        issuer.revoke();
        assert_eq!(client.get(URL).options(options()).send().await.unwrap().status(), 200);
    })
    .await;
}

#[tokio::test]
#[ignore = "needs redis-server on the PATH"]
async fn a_url_that_leads_nowhere_is_passed_over() {
    let (nodes, (dead, _port)) = (Server::cluster(Program::Redis, "").await, net::refusing());
    works(Valkey::cluster([dead.replace("http", "redis"), nodes[2].url()]).unwrap()).await;
}

fn certificate(name: &str) -> CertifiedKey<KeyPair> {
    let mut parameters = CertificateParams::new([name.into()]).unwrap();
    // OpenSSL tells trusted certificates apart by their subjects.
    parameters.distinguished_name.push(DnType::CommonName, uuid::Uuid::new_v4().to_string());
    let signing_key = KeyPair::generate().unwrap();
    CertifiedKey { cert: parameters.self_signed(&signing_key).unwrap(), signing_key }
}

/// A node that announces 127.0.0.1.
struct TlsNode {
    server: Server,
    tls: Daemon,
    bus: Daemon,
}

impl TlsNode {
    async fn start(program: Program, own: &CertifiedKey<KeyPair>, roots: &str) -> Self {
        let [daemon, tls, bus] = [(); 3].map(|()| Daemon::reserve());
        daemon.write("cert.pem", &own.cert.pem());
        daemon.write("roots.pem", roots);
        daemon.write("key.pem", &own.signing_key.serialize_pem());
        let arguments = format!(
            "--tls-port {} --tls-cert-file cert.pem --tls-key-file key.pem --tls-auth-clients no \
             --tls-ca-cert-file roots.pem --tls-cluster yes \
             --cluster-enabled yes --cluster-port {} --cluster-announce-ip 127.0.0.1",
            tls.address.port(),
            bus.address.port()
        );
        let server = Server::of(program, daemon, &arguments).await;
        Self { server, tls, bus }
    }
}

#[tokio::test]
#[ignore = "needs redis-server and valkey-server on the PATH"]
async fn a_node_at_an_ip_address_needs_a_certificate_for_that_or_for_the_name_in_the_url() {
    let names = ["localhost", "127.0.0.1", "other.test"];
    let cases = PROGRAMS.into_iter().flat_map(|program| names.map(|name| (program, name)));
    for_each(cases, async |(program, name)| {
        let keys = ["localhost", name].map(certificate);
        let roots = String::from_iter(keys.iter().map(|key| key.cert.pem()));
        let first = TlsNode::start(program, &keys[0], &roots).await;
        let owner = TlsNode::start(program, &keys[1], &roots).await;
        owner.server.ask("cluster addslotsrange 0 16383").await;
        let (port, bus) = (owner.tls.address.port(), owner.bus.address.port());
        first.server.ask(&format!("cluster meet 127.0.0.1 {port} {bus}")).await;
        for node in [&first, &owner] {
            node.server.says("cluster info", "cluster_state:ok").await;
        }
        let url = format!("rediss://localhost:{}", first.tls.address.port());
        let valkey = Valkey::cluster([url]).unwrap().root_certificates(roots);
        if name == "other.test" {
            let text = failure(valkey).await;
            assert!(text.contains(&format!("{}: ", owner.tls.address)), "{text}");
            assert!(text.contains("certificate not valid for name"), "{text}");
        } else {
            works(valkey).await;
        }
    })
    .await;
    assert!(rustls::crypto::CryptoProvider::get_default().is_none());
}
