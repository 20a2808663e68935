//! Request bodies that cannot be cloned.

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use futures_util::StreamExt;
use reqwest::multipart::{Form, Part};
use reqwest_resilience::{Auth, ErrorKind, HistoryHandle, RequestBuilderExt, StopReason, Token};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::sleep;

use crate::support::*;

const MIB: usize = 1 << 20;

fn chunked(length: usize) -> reqwest::Body {
    stream(pattern(length).chunks(16_384).map(<[u8]>::to_vec).collect::<Vec<_>>())
}

fn form(length: usize) -> Form {
    Form::new().text("title", "naïve").part("file", Part::bytes(pattern(length)).file_name("a.bin"))
}

/// Resets the first connection after `bytes` of its request, and serves `api` on the others.
async fn resets_once_after(bytes: usize, api: &Api) -> net::Server {
    let api = api.clone();
    net::serve(move |number, mut socket| {
        let api = api.clone();
        async move {
            if number > 0 {
                return api.serve(socket).await;
            }
            socket.read_exact(&mut vec![0; bytes]).await.unwrap();
            net::reset(socket);
        }
    })
    .await
}

#[tokio::test]
async fn a_stream_of_any_size_is_sent_unchanged() {
    for client in both(quick()) {
        let api = Api::script([ok()]).listen().await;
        client.post(&api.url).body(chunked(3 * MIB)).send().await.unwrap();
        client.post(&api.url).body(stream([pattern(3 * MIB)])).send().await.unwrap();
        assert!(api.count() == 2 && api.seen().iter().all(|seen| seen.body == pattern(3 * MIB)));
    }
}

#[tokio::test]
async fn a_small_form_is_replayed_byte_for_byte() {
    let api = Api::script([status(503), closed(), ok()]).listen().await;
    let (form, client) = (form(100_000), plain(quick().idempotency_keys(true)));
    let end = format!("--{}--\r\n", form.boundary());
    client.post(&api.url).multipart(form).send().await.unwrap();

    let seen = api.seen();
    assert!(
        seen.len() == 3 && seen[0].body.len() > 100_000 && seen[0].body.ends_with(end.as_bytes())
    );
    assert!(seen.iter().all(|it| it.body == seen[0].body && it.headers == seen[0].headers));
}

#[tokio::test(start_paused = true)]
async fn a_stream_is_replayed_up_to_the_limit_and_else_sent_once() {
    for (builder, length, attempts, reason) in [
        (quick(), MIB, 3, StopReason::AttemptsExhausted),
        (quick(), MIB + 1, 1, StopReason::BodyNotReplayable),
        (quick().replay_limit(2 * MIB), 2 * MIB, 3, StopReason::AttemptsExhausted),
        (quick().replay_limit(0), 1, 1, StopReason::BodyNotReplayable),
    ] {
        let api = Api::script([status(503)]);
        let response =
            api.client(builder).put(&api.url).body(chunked(length)).send().await.unwrap();
        assert_eq!((ending(&response), api.count()), ((503, reason), attempts));
        assert!(api.seen().iter().all(|seen| seen.body == pattern(length)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_stream_is_replayed_after_a_401() {
    let api = Api::script([status(401), ok()]);
    let client =
        api.client(quick().auth(Auth::bearer(&api.url, |_| async { Ok(Token::new("t")) })));
    client.post(&api.url).body(chunked(50_000)).send().await.unwrap();
    assert_eq!(api.seen()[1].body, pattern(50_000));
}

#[tokio::test]
async fn a_replay_is_the_recorded_start_and_then_the_unread_rest() {
    let api = Api::script([ok()]);
    let server = resets_once_after(1000, &api).await;
    // The rest comes only once the retry has connected, so the stream cannot have been collected.
    let retried = api.clone();
    let rest = async move {
        while retried.connections() == 0 {
            sleep(ms(1)).await;
        }
        b"the rest".to_vec()
    };
    let chunks =
        futures_util::stream::iter([pattern(2000)]).chain(futures_util::stream::once(rest));
    let body = reqwest::Body::wrap_stream(chunks.map(Ok::<_, io::Error>));
    ours(quick()).put(server.http()).body(body).send().await.unwrap();
    assert_eq!(api.seen()[0].body, [&pattern(2000)[..], b"the rest"].concat());
}

#[tokio::test]
async fn a_large_upload_that_is_reset_is_resent_only_with_a_factory() {
    let (api, handle) = (Api::script([ok()]), HistoryHandle::new());
    let client = ours(quick());

    let server = resets_once_after(5 * MIB / 2, &api).await;
    client
        .put(server.http())
        .body(chunked(5 * MIB))
        .with_extension(handle.clone())
        .send()
        .await
        .unwrap_err();
    assert_eq!(
        (server.connections(), handle.get().unwrap().stop_reason()),
        (1, StopReason::BodyNotReplayable)
    );

    let server = resets_once_after(5 * MIB / 2, &api).await;
    client.put(server.http()).body_factory(|| async { Ok(chunked(5 * MIB)) }).send().await.unwrap();
    assert!(server.connections() == 2 && api.seen()[0].body == pattern(5 * MIB));
}

#[tokio::test]
async fn a_factory_can_make_forms_each_with_its_own_boundary() {
    let api = Api::script([status(503), ok()]).listen().await;
    let (client, url) = (plain(quick()), api.url.clone());
    let request = client.put(&url).multipart(form(10));
    let factory = move || {
        std::future::ready(client.put(&url).multipart(form(2 * MIB)).build().map_err(Into::into))
    };
    request.body_factory(factory).send().await.unwrap();

    assert_eq!(api.seen().iter().map(|seen| seen.body.len() / MIB).collect::<Vec<_>>(), [0, 2]);
    for seen in api.seen() {
        let (_, boundary) = seen.header("content-type").unwrap().split_once("boundary=").unwrap();
        assert!(seen.body.ends_with(format!("--{boundary}--\r\n").as_bytes()));
    }
}

#[tokio::test(start_paused = true)]
async fn a_factory_that_fails_ends_the_call_with_its_cause() {
    for good_bodies in [0, 1] {
        let (api, handle, made) =
            (Api::script([status(503)]), HistoryHandle::new(), AtomicUsize::new(0));
        let factory = move || {
            std::future::ready(if made.fetch_add(1, SeqCst) < good_bodies {
                Ok(chunked(9))
            } else {
                Err("gone".into())
            })
        };
        let result = api
            .client(quick())
            .put(&api.url)
            .body_factory(factory)
            .with_extension(handle.clone())
            .send()
            .await;
        let expected = if good_bodies == 0 { Err(ErrorKind::RequestBody) } else { Ok(503) };
        assert_eq!(
            result.map(|it| it.status().as_u16()).map_err(|error| ErrorKind::of(&error)),
            expected
        );
        assert_eq!(
            (handle.get().unwrap().cause().unwrap().to_string(), api.count()),
            ("gone".into(), good_bodies)
        );
    }
}

#[tokio::test]
async fn a_stream_that_fails_is_final_and_never_sent_short() {
    let (api, handle) = (Api::script([ok()]).listen().await, HistoryHandle::new());
    let chunks = futures_util::stream::iter([
        Ok(pattern(100)),
        Err(io::Error::from(io::ErrorKind::ConnectionReset)),
    ]);
    let request = plain(quick()).put(&api.url).body(reqwest::Body::wrap_stream(chunks));
    let error = request.with_extension(handle.clone()).send().await.unwrap_err();
    assert_eq!(
        (ErrorKind::of(&error), handle.get().unwrap().attempts().len(), api.count()),
        (ErrorKind::RequestBody, 1, 0)
    );
}

#[tokio::test]
async fn a_slow_but_steady_upload_outlasts_the_read_timeout() {
    let server = net::serve(|_, mut socket| async move {
        net::read_head(&mut socket).await;
        for _ in 0..64 {
            socket.read_exact(&mut vec![0; MIB / 2]).await.unwrap();
            sleep(ms(30)).await;
        }
        socket.write_all(b"HTTP/1.1 204 No Content\r\nconnection: close\r\n\r\n").await.unwrap();
    })
    .await;
    let bodies: [fn() -> reqwest::Body; 2] =
        [|| vec![7; 32 * MIB].into(), || stream([vec![7; 32 * MIB]])];
    let clients = both(quick().read_timeout(ms(200)).max_attempts(1));
    let uploads = clients.iter().flat_map(|client| {
        bodies.map(|body| {
            client.put(server.http()).header("content-length", 32 * MIB).body(body()).send()
        })
    });
    futures_util::future::try_join_all(uploads).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn the_read_timeout_starts_when_a_stream_has_ended() {
    for (delay, expected) in [(9, Ok(())), (11, Err(ErrorKind::ReadTimeout))] {
        let chunks = futures_util::stream::iter(0..10)
            .then(move |_| sleep(secs(11)))
            .map(|()| Ok::<_, io::Error>("x"));
        let api = Api::script([ok().after(secs(delay))]);
        let request = api.client(quick().no_deadline().max_attempts(1)).put(&api.url);
        let result = request.body(reqwest::Body::wrap_stream(chunks)).send().await;
        assert_eq!(result.map(drop).map_err(|error| ErrorKind::of(&error)), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_queued_upload_makes_its_body_only_when_its_turn_comes() {
    let api = Api::script([ok()]);
    let client = api.client(quick().rate_limit(reqwest_resilience::RateLimit::per_second(1)));
    let upload = |clock: Api| {
        let factory = move || {
            std::future::ready(Ok(reqwest::Body::from(clock.elapsed().as_secs().to_string())))
        };
        client.put(&api.url).body_factory(factory).send()
    };
    futures_util::future::try_join_all([(); 3].map(|()| upload(api.clone()))).await.unwrap();
    assert_eq!(api.seen().into_iter().map(|seen| seen.body).collect::<Vec<_>>(), ["0", "1", "2"]);
}
