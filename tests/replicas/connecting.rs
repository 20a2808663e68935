//! Passwords, permissions and TLS, and settings that cannot work.

use std::fs::{self, File};
use std::sync::Arc;

use futures_util::future::join_all;
use reqwest_resilience::{RateLimit, Valkey};
use tokio::io::AsyncWriteExt;

use crate::server::{LOCK_LIFE, PROGRAMS, Server};
use crate::support::daemon::Daemon;
use crate::support::issuer::Issuer;
use crate::support::*;
use crate::tokens::sharing;
use crate::{URL, for_each, forget, gets_200, replicas};

/// Two replicas share a token, which they can do only through the store.
pub async fn works(valkey: Valkey) {
    let issuer = Issuer::default();
    let clients = replicas(2, &sharing(valkey.lock_life(LOCK_LIFE), issuer.auth()), &issuer.api());
    join_all(clients.iter().map(gets_200)).await;
    assert_eq!(issuer.grant().newest, 1);
}

/// All that a user could print of a call that needs the store.
pub async fn failure(valkey: Valkey) -> String {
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
#[ignore = "needs redis-server and valkey-server on the PATH"]
async fn the_permissions_in_the_manual_are_all_that_is_used() {
    let manual = include_str!("../../docs/replicas.md");
    let row = manual.lines().find(|line| line.starts_with("| Permissions")).unwrap();
    let rules = row.split('`').nth(1).unwrap().replace("\\|", "|").replace("PREFIX", "resilience");
    let user = format!("--user shop on >secret {rules}");
    for_each(PROGRAMS, async |program| {
        let single = Server::of(program, Daemon::reserve(), &user).await;
        let nodes = Server::cluster(program, &user).await;
        let url = |server: &Server| format!("redis://shop:secret@{}", server.daemon.address);
        for valkey in [Valkey::new(url(&single) + "/1"), Valkey::cluster([url(&nodes[0])])] {
            let (valkey, api) = (valkey.unwrap(), Api::script([ok()]));
            let auth = Issuer::default().auth().refresh_token_storage(issuer::Storage::new());
            let builder = sharing(valkey.lock_life(LOCK_LIFE), auth);
            let resilience =
                builder.rate_limit(RateLimit::adaptive().shared(true)).build().unwrap();
            for _ in 0..2 {
                gets_200(&api.client_with(&resilience)).await;
                forget(&resilience);
            }
        }
        for server in nodes.iter().chain([&single]) {
            let log = server.ask("acl log").await;
            let denied = log.lines().zip(log.lines().skip(1)).filter(|(name, _)| *name == "object");
            // The client offers its library's name, and goes on if that is refused.
            let denied = denied.filter(|(_, command)| *command != "client|setinfo");
            assert_eq!(Vec::from_iter(denied), []);
        }
    })
    .await;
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
}

#[test]
fn a_list_of_urls_that_cannot_work_is_refused() {
    let refusal = |urls: &[&str]| Valkey::cluster(urls).unwrap_err().to_string();
    let long = format!("redis://:{}@127.0.0.1", "x".repeat(1 << 16));
    for (text, expected) in [
        (refusal(&[]), "1 to 1,000 URLs"),
        (refusal(&["redis://127.0.0.1"; 1001]), "1 to 1,000 URLs"),
        (refusal(&["rediss://127.0.0.1", "redis://127.0.0.1"]), "all or none"),
        (refusal(&[&long]), "64 KiB"),
    ] {
        assert!(text.contains(expected), "{text}");
    }
}

#[tokio::test]
async fn a_long_error_of_the_store_is_cut() {
    let wordy = net::serve(|_, mut socket| async move {
        let error = format!("-ERR {}\r\n", "é".repeat(50_000));
        let _ = socket.write_all(error.repeat(4).as_bytes()).await;
        std::future::pending().await
    });
    let url = format!("redis://:s3cret@{}", wordy.await.address);
    let text = failure(Valkey::new(url).unwrap()).await;
    assert!(text.contains("ééé"), "{text}");
    assert!(text.len() < 20_000, "{}", text.len());
}

#[test]
fn a_bad_setting_is_refused_by_name() {
    let (url, _port) = net::refusing();
    let valkey = Valkey::new(url.replace("http", "redis")).unwrap();
    for (valkey, setting) in [
        (valkey.clone().prefix("{shop}"), "`shared_state.prefix`"),
        (valkey.clone().prefix(""), "`shared_state.prefix`"),
        (valkey.clone().prefix("x".repeat(1 << 20)), "`shared_state.prefix`"),
        (valkey.clone().replicas(0), "`shared_state.replicas`"),
        (valkey.clone().lock_life(ms(0)), "`shared_state.lock_life`"),
        (valkey.root_certificates("ca.pem"), "`shared_state.root_certificates`"),
    ] {
        let error = quick().shared_state(valkey).build().unwrap_err();
        assert!(error.to_string().len() < 300);
        assert!(error.to_string().contains(setting), "{error}");
    }
}
