//! What `client_builder` sets on reqwest.

use std::net::SocketAddr;

use reqwest_resilience::{Api as NamedApi, ErrorKind};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::time::timeout;

use crate::support::*;

/// An address whose backlog is full, so that a TCP connect to it hangs.
pub(super) async fn hanging() -> (SocketAddr, TcpListener, Vec<TcpStream>) {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let (address, listener, mut held) =
        (socket.local_addr().unwrap(), socket.listen(1).unwrap(), Vec::new());
    while let Ok(connected) = timeout(ms(300), TcpStream::connect(address)).await {
        held.push(connected.unwrap());
    }
    (address, listener, held)
}

#[tokio::test]
async fn the_second_address_is_reached_when_the_first_hangs() {
    let ((dead, _listener, _held), api) = (hanging().await, Api::script([ok()]).listen().await);
    let addresses = [dead, api.url.trim_start_matches("http://").parse().unwrap()];
    let builder = || quick().connect_timeout(secs(2));
    let hardened =
        from_client_builder(builder(), |http| http.resolve_to_addrs("localhost", &addresses));
    let own = http().resolve_to_addrs("localhost", &addresses).build().unwrap();
    let own = reqwest_middleware::ClientBuilder::new(own).with(builder().build().unwrap()).build();

    let (reached, missed) =
        tokio::join!(hardened.post("http://localhost").send(), own.get("http://localhost").send());
    assert_eq!(reached.unwrap().status(), 200);
    assert_eq!(ErrorKind::of(&missed.unwrap_err()), ErrorKind::ConnectTimeout);
}

#[tokio::test]
async fn a_name_is_resolved_and_keeps_its_port() {
    let api = Api::script([ok()]).listen().await;
    assert_eq!(
        ours(quick()).get(api.url.replace("127.0.0.1", "localhost")).send().await.unwrap().status(),
        200
    );
}

#[tokio::test]
async fn the_longer_connect_timeout_of_an_api_holds_and_names_its_setting() {
    let url = net::never_handshakes().await.https();
    let builder =
        quick().connect_timeout(ms(10)).api(NamedApi::new("far", &url).connect_timeout(ms(500)));
    let error = ours(builder).post(url).send().await.unwrap_err();
    assert!(
        full_text(&error)
            .contains("no connection within 500ms (the middleware's `connect_timeout`)"),
        "{error:?}"
    );
}

#[tokio::test]
async fn an_idle_connection_is_closed_before_a_gateway_would_drop_it() {
    for (idle, connections) in [(40, 1), (55, 2)] {
        let (api, client) = (Api::script([ok()]).listen().await, ours(quick()));
        client.get(&api.url).send().await.unwrap();
        tokio::time::sleep(ms(50)).await;
        tokio::time::pause();
        tokio::time::advance(secs(idle)).await;
        tokio::time::resume();
        client.get(&api.url).send().await.unwrap();
        assert_eq!(api.connections(), connections, "{idle}");
    }
}

#[cfg(feature = "http2")]
#[tokio::test]
async fn a_retry_does_not_use_a_dead_http2_connection() {
    use reqwest_resilience::{CallOptions, RequestBuilderExt};

    let server = net::serve(|number, socket| async move {
        let mut connection = h2::server::handshake(socket).await.unwrap();
        while let Some(Ok((_, mut stream))) = connection.accept().await {
            if number == 0 {
                std::future::pending::<()>().await;
            }
            stream.send_response(http::Response::new(()), true).unwrap();
        }
    })
    .await;
    let client = from_client_builder(quick(), |http| http.http2_prior_knowledge());
    let request = client.get(server.http()).options(CallOptions::new().read_timeout(secs(25)));
    assert_eq!(request.send().await.unwrap().status(), 200);
    assert_eq!(server.connections(), 2);
}
