//! Failures below HTTP, against real TCP, rustls and h2.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use bytes::Bytes;
use reqwest::dns::{Name, Resolve, Resolving};
use reqwest_middleware::{ClientWithMiddleware, Error};
use reqwest_resilience::{ErrorKind, HistoryHandle};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::support::*;

/// The error of a GET, its kind, and the attempts that it took.
async fn failure(client: &ClientWithMiddleware, url: &str) -> (Error, (ErrorKind, usize)) {
    let handle = HistoryHandle::new();
    let error = client.get(url).with_extension(handle.clone()).send().await.unwrap_err();
    let (kind, history) = (ErrorKind::of(&error), handle.get().unwrap());
    assert!(matches!(error, Error::Reqwest(_)), "{error:?}");
    assert!(history.attempts().iter().all(|attempt| attempt.error_kind() == Some(kind)));
    (error, (kind, history.attempts().len()))
}

#[tokio::test]
async fn a_refused_connection_is_a_connect_error_with_and_without_retries() {
    let (url, _port) = net::refusing();
    for attempts in [1, 3] {
        for client in both(quick().max_attempts(attempts)) {
            let (error, found) = failure(&client, &url).await;
            assert_eq!(found, (ErrorKind::Connect, attempts as usize));
            assert!(error.is_connect() && !error.is_timeout());
        }
    }
}

#[tokio::test]
async fn a_dns_failure_is_retried() {
    struct Broken;

    impl Resolve for Broken {
        fn resolve(&self, _: Name) -> Resolving {
            Box::pin(async { Err("no such host".into()) })
        }
    }

    let client = from_client_builder(quick(), |http| http.dns_resolver(Arc::new(Broken)));
    assert_eq!(failure(&client, "http://localhost:1").await.1, (ErrorKind::Dns, 3));
}

#[tokio::test]
async fn an_untrusted_certificate_is_final() {
    for client in both(quick()) {
        let (acceptor, _) = net::tls("http/1.1");
        let server = net::serve(move |_, socket| {
            let handshake = acceptor.accept(socket);
            async { drop(handshake.await) }
        })
        .await;
        assert_eq!(
            (failure(&client, &server.https()).await.1, server.connections()),
            ((ErrorKind::Tls, 1), 1)
        );
    }
}

#[tokio::test]
async fn a_reset_or_a_close_during_the_handshake_is_retried() {
    for reset in [true, false] {
        let server = net::serve(move |_, mut socket| async move {
            assert!(socket.read(&mut [0; 16_384]).await.unwrap() > 0);
            if reset {
                net::reset(socket);
            }
        })
        .await;
        let found = failure(&ours(quick()), &server.https()).await.1;
        assert_eq!((found, server.connections()), ((ErrorKind::Connect, 3), 3));
    }
}

#[tokio::test]
async fn a_connection_that_is_reset_or_closed_is_retried() {
    for reset in [true, false] {
        let server = net::serve(move |_, mut socket| async move {
            net::read_head(&mut socket).await;
            if reset {
                net::reset(socket);
            }
        })
        .await;
        let found = failure(&plain(quick()), &server.http()).await.1;
        assert_eq!((found, server.connections()), ((ErrorKind::ConnectionLost, 3), 3));
    }
}

#[tokio::test]
async fn tls_that_is_closed_abruptly_is_retried() {
    let (acceptor, root) = net::tls("http/1.1");
    let server = net::serve(move |_, socket| {
        let handshake = acceptor.accept(socket);
        async { drop(net::read_head(&mut handshake.await.unwrap()).await) }
    })
    .await;
    let found = failure(&trusting(root, quick()), &server.https()).await.1;
    assert_eq!((found, server.connections()), ((ErrorKind::ConnectionLost, 3), 3));
}

#[derive(Clone, Copy, Debug)]
enum Http2Fault {
    StreamReset,
    ConnectionDropped,
    GoAway,
    BodyReset,
}

/// Meets the first request with `fault`, and counts the requests.
async fn http2(fault: Http2Fault) -> (String, reqwest::Certificate, Arc<AtomicUsize>) {
    let ((acceptor, root), requests) = (net::tls("h2"), Arc::new(AtomicUsize::new(0)));
    let counter = Arc::clone(&requests);
    let server = net::serve(move |_, socket| {
        let (handshake, counter) = (acceptor.accept(socket), Arc::clone(&counter));
        async move {
            let mut connection = h2::server::handshake(handshake.await.unwrap()).await.unwrap();
            while let Some(Ok((_request, mut respond))) = connection.accept().await {
                let head = http::Response::builder().header("content-length", 5).body(()).unwrap();
                match (counter.fetch_add(1, SeqCst), fault) {
                    (0, Http2Fault::StreamReset) => respond.send_reset(h2::Reason::INTERNAL_ERROR),
                    (0, Http2Fault::ConnectionDropped) => return,
                    (0, Http2Fault::GoAway) => {
                        connection.abrupt_shutdown(h2::Reason::ENHANCE_YOUR_CALM)
                    }
                    (0, Http2Fault::BodyReset) => {
                        let mut body = respond.send_response(head, false).unwrap();
                        tokio::spawn(async move {
                            tokio::time::sleep(ms(20)).await;
                            body.send_reset(h2::Reason::INTERNAL_ERROR);
                        });
                    }
                    _ => respond
                        .send_response(head, false)
                        .unwrap()
                        .send_data(Bytes::from("whole"), true)
                        .unwrap(),
                }
            }
        }
    });
    (server.await.https(), root, requests)
}

#[tokio::test]
async fn http2_faults_are_retried_for_a_get() {
    use Http2Fault::*;
    for fault in [StreamReset, ConnectionDropped, GoAway, BodyReset] {
        let (url, root, requests) = http2(fault).await;
        let response = trusting(root, quick()).get(url).send().await.unwrap();
        assert_eq!(response.version(), http::Version::HTTP_2);
        assert_eq!(
            history(&response).attempts()[0].error_kind(),
            Some(ErrorKind::ConnectionLost),
            "{fault:?}"
        );
        assert_eq!((&*response.text().await.unwrap(), requests.load(SeqCst)), ("whole", 2));
    }
}

#[tokio::test]
async fn http2_faults_are_not_retried_for_a_post() {
    use Http2Fault::*;
    for fault in [StreamReset, ConnectionDropped, GoAway] {
        let (url, root, requests) = http2(fault).await;
        let client =
            reqwest_middleware::ClientBuilder::new(http().tls_certs_only([root]).build().unwrap())
                .with(quick().build().unwrap());
        client.build().post(url).send().await.unwrap_err();
        assert_eq!(requests.load(SeqCst), 1, "{fault:?}");
    }
}

#[tokio::test]
async fn a_redirect_loop_is_final() {
    let api = Api::script([status(302).header("location", "/again")]).listen().await;
    let (error, found) = failure(&plain(quick()), &api.url).await;
    assert_eq!((found, error.is_redirect(), api.count()), ((ErrorKind::Redirect, 1), true, 11));
}

#[tokio::test]
async fn a_malformed_request_is_final() {
    let api = Api::script([ok()]).listen().await;
    let client = plain(quick());
    assert_eq!(failure(&client, "ftp://127.0.0.1:1/file").await.1, (ErrorKind::InvalidRequest, 1));
    let error = client.get(&api.url).version(http::Version::HTTP_09).send().await.unwrap_err();
    assert_eq!((ErrorKind::of(&error), api.count()), (ErrorKind::InvalidRequest, 0));
}

#[tokio::test]
async fn an_answer_that_is_not_http_is_retried_once() {
    let server = net::serve(|_, mut socket| async move {
        net::read_head(&mut socket).await;
        socket.write_all(b"SSH-2.0-server\r\n").await.unwrap();
    })
    .await;
    assert_eq!(failure(&plain(quick()), &server.http()).await.1, (ErrorKind::InvalidResponse, 2));
}
