//! Failures that look final, but that a new connection cures.

use reqwest::Method;
use reqwest_resilience::StopReason;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::support::*;

const OK: &[u8] = b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n";

/// Its first connection answers 304, and sends that answer's body in front of the next.
async fn with_stray_body() -> net::Server {
    net::serve(|connection, mut socket| async move {
        if connection == 0 {
            net::read_head(&mut socket).await;
            let head = b"HTTP/1.1 304 Not Modified\r\ncontent-length: 5\r\n\r\n";
            socket.write_all(head).await.unwrap();
        }
        net::read_head(&mut socket).await;
        let stray = if connection == 0 { &b"stray"[..] } else { b"" };
        socket.write_all(&[stray, OK].concat()).await.unwrap();
    })
    .await
}

#[tokio::test]
async fn a_stray_body_in_front_of_an_answer_costs_a_read_one_retry_and_doubles_no_write() {
    for (method, attempts, reason) in
        [(Method::GET, 2, StopReason::Success), (Method::POST, 1, StopReason::UnsafeToResend)]
    {
        for client in both(quick()) {
            let server = with_stray_body().await;
            assert_eq!(client.get(server.http()).send().await.unwrap().status(), 304);
            // The connection goes back to the pool in a task of its own.
            tokio::time::sleep(ms(50)).await;
            let history = history_of(client.request(method.clone(), server.http())).await;
            assert_eq!((history.stop_reason(), server.connections()), (reason, attempts));
            assert_eq!(history.attempts()[0].to_string(), "invalid_response");
        }
    }
}

#[tokio::test]
async fn a_handshake_that_is_damaged_or_called_off_is_retried() {
    // The numbers are those of RFC 8446, section 6.
    for alert in [0, 10, 20, 22, 50, 90] {
        let (acceptor, root) = net::tls("http/1.1");
        let server = net::serve(move |connection, mut socket| {
            let acceptor = acceptor.clone();
            async move {
                if connection == 0 {
                    assert!(socket.read(&mut [0; 16_384]).await.unwrap() > 0);
                    socket.write_all(&[21, 3, 3, 0, 2, 2, alert]).await.unwrap();
                    return drop(socket.read_to_end(&mut Vec::new()).await);
                }
                let mut stream = acceptor.accept(socket).await.unwrap();
                net::read_head(&mut stream).await;
                stream.write_all(OK).await.unwrap();
                drop(stream.read_to_end(&mut Vec::new()).await);
            }
        })
        .await;
        let history = history_of(trusting(root, quick()).post(server.https())).await;
        assert_eq!(history.to_string(), "2 attempts (connect, 200); stopped: success", "{alert}");
    }
}
