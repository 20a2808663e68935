//! Existing reqwest code keeps working.

use std::io::Write;
use std::sync::{Arc, Mutex};

use http::Extensions;
use http_body_util::BodyExt;
use reqwest::redirect::Policy;
use reqwest::{Request, Response};
use reqwest_middleware::{Middleware, Next};
use reqwest_resilience::{Auth, Resilience, Token};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::support::*;

#[tokio::test]
async fn the_response_keeps_its_url_length_and_address() {
    for client in both(quick()) {
        for length in [5, 1 << 20] {
            let script = [status(302).header("location", "/final?q=1"), ok().body(pattern(length))];
            let api = Api::script(script).listen().await;
            let response = client.get(api.at("/first")).send().await.unwrap();
            assert_eq!(response.url().as_str(), api.at("/final?q=1"));
            assert_eq!(response.content_length(), Some(length as u64));
            assert_eq!(format!("http://{}", response.remote_addr().unwrap()), api.url);
            assert_eq!(response.bytes().await.unwrap(), pattern(length));
        }
    }
}

#[tokio::test]
async fn a_307_is_followed_with_the_body() {
    for client in both(quick()) {
        for body in ["", "data"] {
            let api = Api::script([status(307).header("location", "/new"), ok()]).listen().await;
            assert_eq!(client.post(&api.url).body(body).send().await.unwrap().status(), 200);
            assert_eq!((&*api.seen()[1].path, &*api.seen()[1].body), ("/new", body.as_bytes()));
        }
    }
}

#[tokio::test]
async fn the_request_on_the_wire_is_what_reqwest_sends() {
    let api = Api::script([ok()]).listen().await;
    let [plain, ours] = both(quick());
    let clients = [http().build().unwrap().into(), plain, ours];
    let bodies: [fn() -> Option<reqwest::Body>; 3] =
        [|| None, || Some("data".into()), || Some(stream([pattern(9)]))];
    for (method, body) in
        ["GET", "POST"].into_iter().flat_map(|method| bodies.map(|body| (method, body)))
    {
        for client in &clients {
            let mut request = client
                .request(method.parse().unwrap(), &api.url)
                .header("x-a", "b")
                .build()
                .unwrap();
            *request.body_mut() = body();
            client.execute(request).await.unwrap();
        }
    }
    assert_eq!(api.count(), 18);
    for trio in api.seen().chunks(3) {
        assert!(
            trio.iter().all(|seen| seen.headers == trio[0].headers && seen.body == trio[0].body),
            "{trio:?}"
        );
    }
}

#[tokio::test]
async fn head_and_204_have_no_body_to_wait_for() {
    let api = Api::script([ok().body(pattern(1000)), status(204)]).listen().await;
    let client = plain(quick());
    let head = client.head(&api.url).send().await.unwrap();
    assert_eq!(head.headers()["content-length"], "1000");
    for response in [head, client.get(&api.url).send().await.unwrap()] {
        assert_eq!(response.bytes().await.unwrap(), "");
    }
    assert_eq!((api.count(), api.connections()), (2, 1));
}

#[tokio::test]
async fn a_connection_can_be_upgraded() {
    let server = net::serve(|_, mut socket| async move {
        net::read_head(&mut socket).await;
        let head =
            "HTTP/1.1 101 Switching Protocols\r\nconnection: upgrade\r\nupgrade: echo\r\n\r\n";
        socket.write_all(head.as_bytes()).await.unwrap();
        let byte = socket.read_u8().await.unwrap();
        socket.write_u8(byte + 1).await.unwrap();
    })
    .await;
    for client in both(quick()) {
        let request =
            client.get(server.http()).header("connection", "upgrade").header("upgrade", "echo");
        let mut upgraded = request.send().await.unwrap().upgrade().await.unwrap();
        upgraded.write_u8(7).await.unwrap();
        assert_eq!(upgraded.read_u8().await.unwrap(), 8);
    }
}

#[tokio::test]
async fn trailers_arrive_whether_or_not_the_body_is_read_ahead() {
    for media_type in ["application/json", "text/plain"] {
        let step =
            ok().header("content-type", media_type).chunk(ms(0), "{}").trailer("x-sum", "42");
        let api = Api::script([step]).listen().await;
        let response = plain(quick()).get(&api.url).header("te", "trailers").send().await.unwrap();
        assert_eq!(response.content_length(), None);
        let body = reqwest::Body::from(response).collect().await.unwrap();
        assert_eq!(body.trailers().unwrap()["x-sum"], "42");
        assert_eq!(body.to_bytes(), "{}");
    }
}

#[tokio::test]
async fn gzipped_json_is_decoded_and_retried_when_cut() {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(b"[1, 2, 3]").unwrap();
    let gzip = encoder.finish().unwrap();
    let head = ok().header("content-type", "application/json").header("content-encoding", "gzip");
    let cut = head.clone().length(gzip.len()).chunk(ms(0), gzip[..15].to_vec()).then_cut();

    let api = Api::script([cut, head.clone().body(gzip), head.body("not gzip")]).listen().await;
    let client = plain(quick());
    assert_eq!(
        client.get(&api.url).send().await.unwrap().json::<[u8; 3]>().await.unwrap(),
        [1, 2, 3]
    );
    assert!(client.get(&api.url).send().await.unwrap().bytes().await.unwrap_err().is_decode());
    assert_eq!(api.count(), 3, "a corrupt body is not retried");
}

#[tokio::test]
async fn a_redirect_policy_of_the_user_replaces_ours() {
    let api = Api::script([status(302).header("location", "/elsewhere")]).listen().await;
    let client = from_client_builder(quick(), |http| http.redirect(Policy::none()));
    assert_eq!(client.get(&api.url).send().await.unwrap().status(), 302);
    assert_eq!(client.post(&api.url).body("pay").send().await.unwrap().status(), 302);
}

/// Notes where each request's body lies in memory, if it can clone the request.
#[derive(Clone, Default)]
struct Signer(Arc<Mutex<Vec<Option<usize>>>>);

#[async_trait::async_trait]
impl Middleware for Signer {
    async fn handle(
        &self,
        request: Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> reqwest_middleware::Result<Response> {
        let address =
            |copy: Request| copy.body().map_or(0, |body| body.as_bytes().unwrap().as_ptr().addr());
        self.0.lock().unwrap().push(request.try_clone().map(address));
        next.run(request, extensions).await
    }
}

#[tokio::test]
async fn a_healthy_call_copies_no_body_spawns_no_task_and_leaves_the_request_cloneable() {
    let (api, signer, resilience) =
        (Api::script([ok().body("x")]), Signer::default(), Resilience::default());
    let stack = stack(true, &resilience).with(resilience);
    let client = stack.with(signer.clone()).with(api.clone()).build();
    let body = pattern(100_000);
    let address = body.as_ptr().addr();

    let _responses =
        [client.get(&api.url).send().await, client.put(&api.url).body(body).send().await];
    assert_eq!(*signer.0.lock().unwrap(), [Some(0), Some(address)]);
    assert_eq!(tokio::runtime::Handle::current().metrics().num_alive_tasks(), 0);
}

/// Before 0.13.6, reqwest gave it back on the second hop.
#[tokio::test]
async fn a_token_stays_stripped_on_a_second_hop_within_a_foreign_origin() {
    let redirect = |to: &str| status(302).header("location", to);
    let foreign = Api::from_fn(move |seen| if seen.path == "/" { redirect("/next") } else { ok() })
        .listen()
        .await;
    let api = Api::script([redirect(&foreign.url)]).listen().await;
    for client in both(quick().auth(Auth::bearer(&api.url, |_| async { Ok(Token::new("t")) }))) {
        assert_eq!(client.get(&api.url).send().await.unwrap().status(), 200);
    }
    assert_eq!(foreign.headers("authorization"), ["-"; 4]);
}
