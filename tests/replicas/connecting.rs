//! Passwords, TLS and clusters, and settings that cannot work.

use std::fs::{self, File};
use std::sync::Arc;

use futures_util::future::join_all;
use reqwest_resilience::{CallOptions, ErrorKind, RateLimit, RequestBuilderExt, Valkey};
use tokio::io::AsyncWriteExt;

use crate::server::{LOCK_LIFE, Server};
use crate::support::daemon::Daemon;
use crate::support::issuer::Issuer;
use crate::support::*;
use crate::tokens::sharing;
use crate::{URL, gets_200, replicas, until};

/// Two replicas share a token, which they can do only through the store.
async fn works(valkey: Valkey) {
    let issuer = Issuer::default();
    let clients = replicas(2, &sharing(valkey.lock_life(LOCK_LIFE), issuer.auth()), &issuer.api());
    join_all(clients.iter().map(gets_200)).await;
    assert_eq!(issuer.grant().newest, 1);
}

/// All that a user could print of a call that needs the store.
async fn failure(valkey: Valkey) -> String {
    let (issuer, debug) = (Issuer::default(), format!("{valkey:?}"));
    let builder = sharing(valkey, issuer.auth()).deadline(secs(3));
    let error = issuer.api().client(builder.clone()).get(URL).send().await.unwrap_err();
    format!("{debug} {builder:?} {}", full_text(&error))
}

#[tokio::test]
#[ignore = "needs redis-server on the PATH"]
async fn a_password_is_used_and_never_shown() {
    // The store's thread logs, so the subscriber must be global.
    let log = tempfile::NamedTempFile::new().unwrap();
    tracing_subscriber::fmt().with_writer(Arc::new(File::create(&log).unwrap())).init();
    let users = "--requirepass s3cret/1 --user shop on >s3cret2 ~resilience:* +@all -@dangerous";
    let server = Server::with(Daemon::reserve(), users).await;
    let at = |user, address| Valkey::new(format!("redis://{user}@{address}")).unwrap();
    works(at(":s3cret%2F1", server.daemon.address)).await;
    works(Valkey::new(format!(" valkey://shop:s3cret2@{}/3\n", server.daemon.address)).unwrap())
        .await;

    let wrong = failure(at(":s3cret3", server.daemon.address)).await;
    assert!(wrong.contains("WRONGPASS"), "{wrong}");
    let quoting = net::serve(|_, mut socket| async move {
        let _ =
            socket.write_all(&b"-ERR unknown command 'AUTH', with 's3cret4'\r\n".repeat(4)).await;
        std::future::pending().await
    });
    let quoted = failure(at(":s3cret4", quoting.await.address)).await;
    let log = fs::read_to_string(log).unwrap();
    assert!(log.contains("shared store failed"));
    assert!(![wrong, quoted, log].concat().contains("s3cret"));
}

#[tokio::test]
#[ignore = "needs redis-server on the PATH"]
async fn the_permissions_in_the_manual_are_enough() {
    let user = "--user shop on >secret ~resilience:* +eval +time +@read +@write";
    let server = Server::with(Daemon::reserve(), user).await;
    works(Valkey::new(format!("redis://shop:secret@{}", server.daemon.address)).unwrap()).await;
    for command in ["evalsha 0 0", "script load 0"] {
        let answer = server.ask(&format!("--user shop --pass secret {command}")).await;
        assert!(answer.starts_with("NOPERM"), "{answer}");
    }
}

#[tokio::test]
#[ignore = "needs redis-server on the PATH"]
async fn tls_works_only_with_a_certificate_that_is_trusted() {
    let [own, other] =
        [(); 2].map(|()| rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap());
    let daemon = Daemon::reserve();
    daemon.write("cert.pem", &own.cert.pem());
    daemon.write("key.pem", &own.signing_key.serialize_pem());
    let tls = "--port 0 --tls-port {port} --tls-cert-file cert.pem --tls-key-file key.pem \
               --tls-auth-clients no --requirepass s3cret";
    let server = Server::with(daemon, tls).await;
    let valkey = Valkey::new(format!("rediss://:s3cret@{}", server.daemon.address)).unwrap();
    works(valkey.clone().root_certificates(own.cert.pem())).await;
    let text = failure(valkey.root_certificates(other.cert.pem())).await;
    assert!(text.contains("certificate") && !text.contains("s3cret"), "{text}");
    assert!(rustls::crypto::CryptoProvider::get_default().is_none());
}

#[tokio::test]
#[ignore = "needs redis-server on the PATH"]
async fn a_clusters_nodes_are_reached_with_tls_too() {
    let own = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
    let [daemon, tls, bus] = [(); 3].map(|()| Daemon::reserve());
    daemon.write("cert.pem", &own.cert.pem());
    daemon.write("key.pem", &own.signing_key.serialize_pem());
    let arguments = format!(
        "--tls-port {} --tls-cert-file cert.pem --tls-key-file key.pem --tls-ca-cert-file cert.pem \
         --tls-auth-clients no --tls-cluster yes --cluster-enabled yes --cluster-port {} \
         --cluster-announce-ip 127.0.0.1",
        tls.address.port(),
        bus.address.port()
    );
    let node = Server::with(daemon, &arguments).await;
    node.ask("cluster addslotsrange 0 16383").await;
    until("the cluster is up", async || node.ask("cluster info").await.contains(":ok")).await;
    let valkey = Valkey::cluster([format!("rediss://{}", tls.address)]).unwrap();
    works(valkey.root_certificates(own.cert.pem())).await;
    assert!(rustls::crypto::CryptoProvider::get_default().is_none());
}

#[tokio::test]
#[ignore = "needs redis-server on the PATH"]
async fn a_cluster_of_three_holds_tokens_and_quotas_on_every_node() {
    let (mut nodes, issuer) = (Server::cluster().await, Issuer::default());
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

#[test]
fn a_bad_url_is_refused_and_not_repeated() {
    for url in [
        "",
        "host:6379",
        "http://:s3cret@host",
        "redis://:s3cret@host/x",
        "redis://s3cret:12/3@host",
    ] {
        let error = Valkey::new(url).unwrap_err();
        assert!(error.to_string().contains("`redis://"), "{error}");
        assert!(!full_text(&error).contains("s3cret"));
    }
    Valkey::cluster([""; 0]).unwrap_err();
}

#[test]
fn a_bad_setting_is_refused_by_name() {
    let (url, _port) = net::refusing();
    let valkey = Valkey::new(url.replace("http", "redis")).unwrap();
    for (valkey, setting) in [
        (valkey.clone().prefix("{shop}"), "`shared_state.prefix`"),
        (valkey.clone().prefix(""), "`shared_state.prefix`"),
        (valkey.clone().replicas(0), "`shared_state.replicas`"),
        (valkey.clone().lock_life(ms(0)), "`shared_state.lock_life`"),
        (valkey.root_certificates("ca.pem"), "`shared_state.root_certificates`"),
    ] {
        let error = quick().shared_state(valkey).build().unwrap_err();
        assert!(error.to_string().contains(setting), "{error}");
    }
}
