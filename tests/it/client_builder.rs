//! What `client_builder` adds to a prepared client.

use std::net::SocketAddr;

use reqwest::header::HeaderName;
use reqwest::redirect::Policy;
use reqwest_middleware::ClientWithMiddleware;
use reqwest_resilience::{
    Api as NamedApi, Auth, CallOptions, ErrorKind, RequestBuilderExt, ResilienceBuilder, Token,
};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::time::timeout;

use crate::support::*;

fn client(builder: ResilienceBuilder) -> ClientWithMiddleware {
    from_client_builder(builder, |http| http)
}

fn redirect(code: u16, to: &str) -> Step {
    status(code).header("location", to)
}

fn auth(api: &Api) -> Auth {
    Auth::bearer(&api.url, |_| async { Ok(Token::new("t")) })
}

/// An address whose backlog is full, so that a TCP connect to it hangs.
async fn hanging() -> (SocketAddr, TcpListener, Vec<TcpStream>) {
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
    let only_prepared = prepared_from(http().resolve_to_addrs("localhost", &addresses), builder());

    let (reached, missed) = tokio::join!(
        hardened.post("http://localhost").send(),
        only_prepared.post("http://localhost").send()
    );
    assert_eq!(reached.unwrap().status(), 200);
    assert_eq!(ErrorKind::of(&missed.unwrap_err()), ErrorKind::ConnectTimeout);
}

#[tokio::test]
async fn a_name_is_resolved_and_keeps_its_port() {
    let api = Api::script([ok()]).listen().await;
    assert_eq!(
        client(quick())
            .get(api.url.replace("127.0.0.1", "localhost"))
            .send()
            .await
            .unwrap()
            .status(),
        200
    );
}

#[tokio::test]
async fn the_longer_connect_timeout_of_an_api_holds_and_names_its_setting() {
    let url = net::never_handshakes().await.https();
    let builder =
        quick().connect_timeout(ms(10)).api(NamedApi::new("far", &url).connect_timeout(ms(500)));
    let error = client(builder).post(url).send().await.unwrap_err();
    assert!(
        full_text(&error).contains("no connection within 500ms (`connect_timeout`)"),
        "{error:?}"
    );
}

#[tokio::test]
async fn an_idle_connection_is_closed_before_a_gateway_would_drop_it() {
    for (idle, connections) in [(40, 1), (55, 2)] {
        let (api, client) = (Api::script([ok()]).listen().await, client(quick()));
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
    let client =
        from_client_builder(quick().read_timeout(secs(25)), |http| http.http2_prior_knowledge());
    assert_eq!(client.get(server.http()).send().await.unwrap().status(), 200);
    assert_eq!(server.connections(), 2);
}

#[tokio::test]
async fn a_write_follows_only_a_307_or_308_within_its_origin() {
    let other = Api::script([ok()]).listen().await;
    for (code, to, expected) in [
        (307, "/new", 200),
        (308, "/new", 200),
        (301, "/new", 301),
        (302, "/new", 302),
        (303, "/new", 303),
        (307, &other.url, 307),
    ] {
        for method in ["POST", "PUT", "DELETE"] {
            let api = Api::script([redirect(code, to), ok()]).listen().await;
            let response = client(quick())
                .request(method.parse().unwrap(), &api.url)
                .body("pay")
                .send()
                .await
                .unwrap();
            assert_eq!(response.status(), expected, "{method} {code}");
            assert!(api.seen().iter().all(|seen| seen.body == "pay"));
        }
    }
    assert_eq!(other.count(), 0);
}

#[tokio::test]
async fn a_read_without_credentials_follows_every_redirect_and_sends_no_referer() {
    let other = Api::script([redirect(302, "/next"), ok()]).listen().await;
    let api = Api::script([redirect(301, &other.url)]).listen().await;
    assert_eq!(client(quick()).get(api.at("/?api_key=X")).send().await.unwrap().status(), 200);
    assert_eq!(other.headers("referer"), ["-", "-"]);

    let search = client(quick()).post(&api.url).options(CallOptions::new().read_only());
    assert_eq!(search.send().await.unwrap().status(), 200);
}

#[tokio::test]
async fn a_bearer_token_never_reaches_another_origin() {
    for (first, expected) in [(ok(), 200), (redirect(302, "/next"), 302)] {
        let other = Api::script([first, ok()]).listen().await;
        let api = Api::script([redirect(302, "/here"), redirect(302, &other.url)]).listen().await;
        assert_eq!(
            client(quick().auth(auth(&api))).get(&api.url).send().await.unwrap().status(),
            expected
        );
        assert_eq!(api.headers("authorization"), ["Bearer t"; 2]);
        assert_eq!(other.headers("authorization"), ["-"]);
    }
}

#[tokio::test]
async fn a_credential_that_reqwest_does_not_strip_keeps_a_read_within_its_origin() {
    let other = Api::script([ok()]).listen().await;
    let api = Api::from_fn(move |seen| {
        redirect(302, if seen.path == "/" { "/here" } else { &other.url })
    })
    .listen()
    .await;
    let signed = quick().signer(&api.url, |context| async {
        let mut request = context.into_request();
        request.headers_mut().insert("x-proof", "1".parse()?);
        Ok(request)
    });
    for request in [
        client(quick().auth(auth(&api).header(HeaderName::from_static("x-pass")))).get(&api.url),
        client(quick()).get(&api.url).header("x-api-key", "mine"),
        client(signed).get(&api.url),
    ] {
        let response = request.send().await.unwrap();
        assert_eq!((response.status().as_u16(), response.url().path()), (302, "/here"));
    }
}

#[tokio::test]
async fn a_loop_is_an_error_and_the_policy_can_be_replaced() {
    let api = Api::script([redirect(302, "/again")]).listen().await;
    assert_eq!(
        ErrorKind::of(&client(quick()).get(&api.url).send().await.unwrap_err()),
        ErrorKind::Redirect
    );
    let response = from_client_builder(quick(), |http| http.redirect(Policy::none()))
        .get(&api.url)
        .send()
        .await;
    assert_eq!((response.unwrap().status().as_u16(), api.count()), (302, 12));
}
