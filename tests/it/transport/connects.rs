//! The ways in which a connect can fail, and a connection can go.

use std::sync::Arc;

use reqwest::Proxy;
use reqwest_resilience::{ErrorKind, History};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::crypto::aws_lc_rs;
use tokio_rustls::rustls::pki_types::PrivatePkcs8KeyDer;
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::{RootCertStore, ServerConfig, SupportedProtocolVersion, version};

use crate::support::*;

/// The kind of the last attempt's error, the number of attempts, and whether any may have acted.
fn summary(history: &History) -> (ErrorKind, usize, bool) {
    (
        history.attempts().last().unwrap().error_kind().unwrap(),
        history.attempts().len(),
        history.may_have_acted(),
    )
}

async fn post(
    change: impl FnOnce(reqwest::ClientBuilder) -> reqwest::ClientBuilder,
    url: &str,
) -> (ErrorKind, usize, bool) {
    summary(&history_of(from_client_builder(quick(), change).post(url).body("pay")).await)
}

/// A server that wants a client certificate, and its own certificate.
async fn mutual_tls(
    version: &'static SupportedProtocolVersion,
    protocol: &str,
) -> (String, reqwest::Certificate) {
    let identity = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let (provider, mut roots) = (Arc::new(aws_lc_rs::default_provider()), RootCertStore::empty());
    roots.add(identity.cert.der().clone()).unwrap();
    let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), Arc::clone(&provider));
    let mut config = ServerConfig::builder_with_provider(provider)
        .with_protocol_versions(&[version])
        .unwrap()
        .with_client_cert_verifier(verifier.build().unwrap())
        .with_single_cert(
            vec![identity.cert.der().clone()],
            PrivatePkcs8KeyDer::from(identity.signing_key.serialize_der()).into(),
        )
        .unwrap();
    config.alpn_protocols = vec![protocol.into()];
    let acceptor = TlsAcceptor::from(Arc::new(config));
    let server = net::serve(move |_, socket| {
        let handshake = acceptor.accept(socket).into_fallible();
        async {
            // Closing with unread bytes would send a reset, which can overtake the alert.
            let (_, mut socket) = handshake.await.unwrap_err();
            let _ = socket.read_to_end(&mut Vec::new()).await;
        }
    });
    (server.await.https(), reqwest::Certificate::from_der(identity.cert.der()).unwrap())
}

#[tokio::test]
async fn a_missing_client_certificate_is_final_and_nothing_was_applied() {
    for version in [&version::TLS12, &version::TLS13] {
        for protocol in ["http/1.1", "h2"] {
            let (url, root) = mutual_tls(version, protocol).await;
            let client = trusting(root, quick());
            for request in [client.get(&url), client.put(&url).body("data")] {
                assert_eq!(
                    summary(&history_of(request).await),
                    (ErrorKind::Tls, 1, false),
                    "{version:?} {protocol}"
                );
            }
        }
    }
}

/// Reads the client's first message, and answers with these bytes.
async fn answering(answer: impl AsRef<[u8]> + Clone + Send + 'static) -> net::Server {
    net::serve(move |_, mut socket| {
        let answer = answer.as_ref().to_vec();
        async move {
            assert!(socket.read(&mut [0; 16_384]).await.unwrap() > 0);
            socket.write_all(&answer).await.unwrap();
            let _ = socket.read_to_end(&mut Vec::new()).await;
        }
    })
    .await
}

#[tokio::test]
async fn only_a_tls_alert_about_the_servers_own_fault_is_retried() {
    // The numbers are those of RFC 8446, section 6.
    for (alert, kind, attempts) in [
        (80, ErrorKind::Connect, 3),
        (40, ErrorKind::Tls, 1),
        (70, ErrorKind::Tls, 1),
        (112, ErrorKind::Tls, 1),
    ] {
        let server = answering([21, 3, 3, 0, 2, 2, alert]).await;
        assert_eq!(post(|http| http, &server.https()).await, (kind, attempts, false), "{alert}");
    }
    let plain_text = answering("HTTP/1.1 400 Bad Request\r\n\r\n").await;
    assert_eq!(post(|http| http, &plain_text.https()).await, (ErrorKind::Tls, 1, false));
}

#[tokio::test]
async fn a_proxy_that_refuses_our_credentials_is_not_asked_again() {
    for (scheme, answer, attempts) in [
        ("http", &b"HTTP/1.1 407 Who Are You\r\n\r\n"[..], 1),
        ("http", b"HTTP/1.1 502 Bad Gateway\r\n\r\n", 3),
        ("socks5h", &[5, 255], 1),
    ] {
        let proxy = answering(answer).await;
        let http = |http: reqwest::ClientBuilder| {
            http.proxy(Proxy::all(format!("{scheme}://{}", proxy.address)).unwrap())
        };
        assert_eq!(
            post(http, "https://127.0.0.1:1").await,
            (ErrorKind::Connect, attempts, false),
            "{scheme}"
        );
        assert_eq!(proxy.connections(), attempts);
    }
}

#[tokio::test]
async fn a_name_that_tls_cannot_carry_is_final() {
    let http =
        |http: reqwest::ClientBuilder| http.resolve("a..localhost", ([127, 0, 0, 1], 1).into());
    assert_eq!(post(http, "https://a..localhost").await, (ErrorKind::Connect, 1, false));
}

#[tokio::test]
async fn a_connection_whose_runtime_shuts_down_is_a_lost_connection() {
    let api = Api::script([ok(), silence(), ok()]).listen().await;
    let (client, other) = (plain(quick()), tokio::runtime::Runtime::new().unwrap());
    other.spawn(client.get(&api.url).send()).await.unwrap().unwrap();
    // The other runtime puts its connection back in the pool.
    tokio::time::sleep(ms(200)).await;
    let call = tokio::spawn(history_of(client.get(&api.url)));
    while api.count() < 2 {
        tokio::time::sleep(ms(1)).await;
    }
    other.shutdown_background();
    assert_eq!(
        call.await.unwrap().to_string(),
        "2 attempts (connection_lost, 200); stopped: success"
    );
}

#[tokio::test(start_paused = true)]
async fn a_body_that_ends_before_its_length_is_an_error_though_the_transport_reports_none() {
    let short = ok().length(10).chunk(ms(0), "short");
    let api = Api::script([short.clone(), ok().body("whole")]);
    assert_eq!(
        api.client(quick()).get(&api.url).send().await.unwrap().text().await.unwrap(),
        "whole"
    );

    let api = Api::script([short]);
    let error = api.client(quick()).post(&api.url).send().await.unwrap().bytes().await.unwrap_err();
    assert_eq!(ErrorKind::of(&error), ErrorKind::ConnectionLost);
    assert!(full_text(&error).contains("ended 5 bytes before its stated length"));
}

#[tokio::test]
async fn a_request_body_that_is_shorter_than_its_length_is_our_own_fault() {
    let api = Api::script([ok()]).listen().await;
    let request =
        ours(quick()).put(&api.url).header("content-length", 10).body(stream([pattern(3)]));
    assert_eq!(summary(&history_of(request).await), (ErrorKind::RequestBody, 1, true));
}
