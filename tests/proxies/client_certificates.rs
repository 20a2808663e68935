//! HAProxy wants a client certificate, and the client has none that it accepts.

use std::net::SocketAddr;
use std::time::Duration;

use http::Version;
use reqwest::Identity;
use reqwest_resilience::{ErrorKind, Repeat};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::authority::Authority;
use crate::backend::Backend;
use crate::caller::{Call, Caller, Style};
use crate::proxy::{Proxy, Setup};
use crate::support::{full_text, ms, net, quick, secs};

/// The URL of a relay to `address` that passes the server's bytes on after `latency`.
async fn distant(address: SocketAddr, latency: Duration) -> String {
    let relay = net::serve(move |_, mut client| async move {
        let mut server = TcpStream::connect(address).await.unwrap();
        let ((mut from_client, mut to_client), (mut from_server, mut to_server)) =
            (client.split(), server.split());
        let mut buffer = vec![0; 1 << 14];
        let downstream = async {
            while let Ok(length @ 1..) = from_server.read(&mut buffer).await {
                tokio::time::sleep(latency).await;
                let _ = to_client.write_all(&buffer[..length]).await;
            }
        };
        let _ = tokio::join!(tokio::io::copy(&mut from_client, &mut to_server), downstream);
    });
    relay.await.https()
}

/// Makes 5 calls of each style with no certificate, and as many with one of an unknown authority.
async fn refused_calls(tls: &str, version: Version, latency: Option<Duration>) -> Vec<Call> {
    let backend = Backend::start().await;
    let bind = format!("ca-file root.pem verify required ssl-min-ver {tls} ssl-max-ver {tls}");
    let proxy = Proxy::start(Setup { bind, ..Setup::haproxy(version) }, &backend).await;
    let url = match latency {
        Some(latency) => distant(proxy.address(), latency).await,
        None => proxy.url(),
    };
    let caller = |style, authority: Option<&Authority>| {
        // Under `Always`, nothing but the kind of the failure prevents a retry.
        let settings = quick().repeat(Repeat::Always).connect_timeout(secs(10));
        Caller::with_http(&proxy, style, settings, |http| match authority {
            Some(it) => http.identity(Identity::from_pem(it.issue().as_bytes()).unwrap()),
            None => http,
        })
        .through(url.clone())
    };

    let (mut calls, unknown) = (Vec::new(), Authority::new("unknown"));
    for style in Style::ALL {
        let accepted = caller(style, Some(&proxy.authority)).post().await;
        assert!(accepted.succeeded(), "{accepted:?}");
        for caller in [caller(style, None), caller(style, Some(&unknown))] {
            for _ in 0..5 {
                calls.push(caller.post().await);
            }
        }
    }
    assert_eq!(backend.applied().len(), Style::ALL.len());
    calls
}

fn assert_final_and_unsent(call: &Call) {
    assert_eq!(call.error_kind(), Some(ErrorKind::Tls), "{call:?}");
    assert_eq!(call.attempts(), 1, "{call:?}");
    assert_eq!(call.history.may_have_acted(), call.style == Style::UNWRAPPED, "{call:?}");
}

#[tokio::test]
#[ignore = "needs haproxy on the PATH"]
async fn tls_1_2_fails_the_handshake() {
    for version in [Version::HTTP_11, Version::HTTP_2] {
        refused_calls("TLSv1.2", version, None).await.iter().for_each(assert_final_and_unsent);
    }
}

/// With TLS 1.3 the client ends its handshake first, and the alert comes in place of a response.
#[tokio::test]
#[ignore = "needs haproxy on the PATH"]
async fn tls_1_3_with_http_1_ends_in_the_same_way() {
    refused_calls("TLSv1.3", Version::HTTP_11, None).await.iter().for_each(assert_final_and_unsent);
}

/// If the alert arrives while hyper still sets up HTTP/2, hyper reports only a closed connection.
/// That is common on loopback, and rare where the alert takes some time to arrive.
#[tokio::test]
#[ignore = "needs haproxy on the PATH"]
async fn tls_1_3_with_http_2_does_too_unless_hyper_drops_the_alert() {
    let near = refused_calls("TLSv1.3", Version::HTTP_2, None).await;
    let far = refused_calls("TLSv1.3", Version::HTTP_2, Some(ms(20))).await;
    for call in near.iter().chain(&far) {
        let (last, earlier) = call.history.attempts().split_last().unwrap();
        for attempt in earlier {
            assert_eq!(attempt.error_kind(), Some(ErrorKind::ConnectionLost), "{call:?}");
        }
        let has_alert = full_text(call.result.as_ref().unwrap_err()).contains("fatal alert");
        let kind = if has_alert { ErrorKind::Tls } else { ErrorKind::ConnectionLost };
        assert_eq!(last.error_kind(), Some(kind), "{call:?}");
        if call.attempts() == 1 {
            assert_final_and_unsent(call);
        }
    }
    assert!(far.iter().any(|call| call.attempts() == 1));
}
