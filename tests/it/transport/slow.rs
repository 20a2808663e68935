//! What is slow or quiet is not taken for dead.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use http_body_util::BodyExt;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware, Middleware, Next};
use reqwest_resilience::{
    CallOptions, Concurrency, Config, ErrorKind, RequestBuilderExt, Resilience, ResilienceBuilder,
};
use tokio::sync::{Mutex, mpsc};
use tokio::time::{Instant, pause, resume, sleep};

use super::client_builder::hanging;
use crate::support::*;

const MIB: usize = 1 << 20;

/// When a body of this `media_type` is cut, if it is silent for an hour.
async fn cut_after(builder: ResilienceBuilder, media_type: &str) -> Option<u64> {
    let answer = ok().header("content-type", media_type).chunk(ms(0), "a").chunk(secs(3600), "b");
    let api = Api::script([answer]);
    let error = api.client(builder).get(&api.url).send().await.unwrap().text().await.err()?;
    assert!(full_text(&error).contains("`idle_timeout`"));
    Some(api.elapsed().as_secs())
}

#[tokio::test(start_paused = true)]
async fn the_idle_timeout_is_the_read_timeout_or_five_minutes_for_a_stream() {
    for (builder, document, stream) in [
        (quick(), Some(10), Some(300)),
        (quick().read_timeout(secs(20)), Some(20), Some(20)),
        (quick().read_timeout(secs(20)).idle_timeout(secs(7)), Some(7), Some(7)),
        (quick().idle_timeout(secs(600)), Some(600), Some(600)),
        (quick().no_idle_timeout(), None, None),
        (quick().no_read_timeout(), None, None),
        (quick().no_read_timeout().idle_timeout(secs(7)), Some(7), Some(7)),
    ] {
        assert_eq!(cut_after(builder.clone(), "text/plain").await, document);
        for media_type in ["Text/Event-Stream; charset=utf-8", "application/x-ndjson"] {
            assert_eq!(cut_after(builder.clone(), media_type).await, stream);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_quiet_stream_keeps_its_slot_only_while_it_is_read() {
    for (is_read, second_at) in [(true, 25_000), (false, 10_000)] {
        let events = ok().header("content-type", "text/event-stream").chunk(secs(25), "a");
        let api = Api::script([events, ok()]);
        let client = api.client(quick().concurrency(Concurrency::fixed(1)));
        let mut response = client.get(&api.url).send().await.unwrap();
        let read = async { while is_read && response.chunk().await.unwrap().is_some() {} };
        tokio::join!(read, client.get(&api.url).send()).1.unwrap();
        assert_eq!(api.times(), [0, second_at]);
    }
}

/// A link of 10 Mbit/s that all uploads share, each through a socket's buffer. The server reads
/// this many bytes of each, and gives this status.
struct Link(Mutex<()>, usize, u16);

#[async_trait::async_trait]
impl Middleware for Link {
    async fn handle(
        &self,
        mut request: reqwest::Request,
        _: &mut http::Extensions,
        _: Next<'_>,
    ) -> reqwest_middleware::Result<reqwest::Response> {
        const BLOCK: usize = 64 * 1024;
        let (mut body, (socket, mut wire)) =
            (request.body_mut().take().unwrap(), mpsc::channel(4 * MIB / BLOCK));
        let write = async move {
            while let Some(frame) = body.frame().await {
                for _ in frame.unwrap().into_data().unwrap().chunks(BLOCK) {
                    socket.send(()).await.unwrap();
                }
            }
        };
        let read = async {
            for _ in 0..self.1 / BLOCK {
                if wire.recv().await.is_none() {
                    return;
                }
                let _turn = self.0.lock().await;
                sleep(ms(52)).await;
            }
            std::future::pending().await
        };
        tokio::join!(write, read);
        Ok(http::Response::builder().status(self.2).body("").unwrap().into())
    }
}

fn over_link(builder: ResilienceBuilder, reads: usize, status: u16) -> ClientWithMiddleware {
    let client = ClientBuilder::new(http().build().unwrap()).with(builder.build().unwrap());
    client.with(Link(Mutex::new(()), reads, status)).build()
}

const PARTS: [fn() -> reqwest::Body; 2] =
    [|| vec![0; 8 * MIB].into(), || stream([vec![0; 8 * MIB]])];

#[tokio::test(start_paused = true)]
async fn eight_parts_that_share_a_slow_link_finish() {
    for builder in [Resilience::builder(), Resilience::builder().no_read_timeout()] {
        for part in PARTS {
            let (client, start) = (over_link(builder.clone(), 9 * MIB, 200), Instant::now());
            let parts = (0..8).map(|_| client.put("http://127.0.0.1:1").body(part()).send());
            assert_eq!(join_all(parts).await.iter().flatten().count(), 8);
            assert_eq!(start.elapsed().as_secs(), 53);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_long_upload_leaves_time_for_its_retries() {
    let client = over_link(Resilience::builder(), usize::MAX, 503);
    let request = || client.put("http://127.0.0.1:1");
    let streamed = request().body_factory(|| async { Ok(stream([vec![0; 64 * MIB]])) });
    for request in [request().body(vec![0; 64 * MIB]), streamed] {
        assert_eq!(history_of(request).await.attempts().len(), 3);
    }
}

#[tokio::test(start_paused = true)]
async fn an_upload_that_stalls_is_ended() {
    // A stream shows that it has stopped. A body in memory gets the time that a slow link needs.
    let [in_memory, streamed] = PARTS;
    for (builder, part, kind, end) in [
        (quick(), streamed, ErrorKind::Deadline, 30),
        (quick(), in_memory, ErrorKind::ReadTimeout, 170),
        (quick().deadline(secs(30)), in_memory, ErrorKind::Deadline, 30),
    ] {
        let (client, start) = (over_link(builder, MIB, 200), Instant::now());
        let error = client.put("http://127.0.0.1:1").body(part()).send().await.unwrap_err();
        assert_eq!((ErrorKind::of(&error), start.elapsed().as_secs()), (kind, end));
    }
}

/// Takes this long on paused time, and then lets the clock run for the real connect.
struct SlowResolver(Duration, SocketAddr);

impl Resolve for SlowResolver {
    fn resolve(&self, _: Name) -> Resolving {
        let Self(time, address) = *self;
        Box::pin(async move {
            sleep(time).await;
            resume();
            Ok(Box::new([address].into_iter()) as Addrs)
        })
    }
}

/// The attempts of a POST whose every lookup takes `time`.
async fn with_lookups_of(time: Duration, builder: ResilienceBuilder, own: CallOptions) -> String {
    let api = Api::script([ok()]).listen().await;
    let resolver = SlowResolver(time, api.url.trim_start_matches("http://").parse().unwrap());
    let client = from_client_builder(builder, |http| http.dns_resolver(Arc::new(resolver)));
    pause();
    let history = history_of(client.post("http://localhost").body("pay").options(own)).await;
    Vec::from_iter(history.attempts().iter().map(ToString::to_string)).join(" ")
}

#[tokio::test]
async fn the_default_connect_timeout_doubles_and_the_users_does_not() {
    let attempts = |time, builder| with_lookups_of(secs(time), builder, CallOptions::new());
    assert_eq!(attempts(5, quick()).await, "connect_timeout 200");
    assert_eq!(attempts(11, quick()).await, "connect_timeout connect_timeout 200");
    let fixed = attempts(5, quick().connect_timeout(secs(3))).await;
    assert_eq!(fixed, "connect_timeout connect_timeout connect_timeout");
}

#[tokio::test]
async fn a_longer_connect_timeout_of_a_call_lets_a_slow_connect_finish() {
    let patient = CallOptions::new().connect_timeout(secs(100));
    assert_eq!(with_lookups_of(secs(45), quick(), patient).await, "200");
}

#[tokio::test]
async fn a_longer_connect_timeout_of_a_reload_outlasts_a_handshake_that_hangs() {
    let (address, _listener, _held) = hanging().await;
    let resilience = quick().connect_timeout(secs(3)).max_attempts(1).build().unwrap();
    let client = stack(true, &resilience).with(resilience.clone()).build();
    resilience.reload(Config::new().connect_timeout(secs(10))).unwrap();
    pause();
    for body in ["pay".into(), stream([pattern(9)])] {
        let start = Instant::now();
        let error = client.post(format!("http://{address}")).body(body).send().await.unwrap_err();
        assert!(full_text(&error).contains("no connection within 10s"), "{error:?}");
        assert!(full_text(&error).contains("1 attempt"), "{error:?}");
        assert!(!reqwest_resilience::History::of_error(&error).unwrap().may_have_acted());
        assert_eq!(start.elapsed().as_secs(), 10);
    }
}

#[tokio::test]
async fn one_of_eight_addresses_has_time_for_a_handshake_of_a_second() {
    let ((slow, listener, held), (dead, _listener, _held)) = (hanging().await, hanging().await);
    let mut addresses = [dead; 8];
    addresses[0] = slow;
    let client = from_client_builder(quick().max_attempts(1), |http| {
        http.resolve_to_addrs("localhost", &addresses)
    });
    // The first SYN meets a full backlog, and the system repeats it after a second.
    let serve = async {
        sleep(ms(100)).await;
        for _ in &held {
            listener.accept().await.unwrap();
        }
        Api::script([ok()]).serve(listener.accept().await.unwrap().0).await;
        std::future::pending().await
    };
    let start = Instant::now();
    tokio::select! {
        biased;
        result = client.get("http://localhost").send() => assert_eq!(result.unwrap().status(), 200),
        () = serve => {}
    }
    assert!(start.elapsed() > ms(900));
}

#[cfg(feature = "http2")]
mod pings {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpStream;
    use tokio::time::advance;

    use super::*;

    async fn write(socket: &mut TcpStream, kind: u8, flags: u8, stream: u8, payload: &[u8]) {
        let head = [0, 0, payload.len() as u8, kind, flags, 0, 0, 0, stream];
        socket.write_all(&[&head, payload].concat()).await.unwrap();
    }

    /// A server that never sends a body, and sends a GOAWAY at the fourth ping, as gRPC's do.
    async fn limit_pings(mut socket: TcpStream, sends_head: bool) -> std::io::Result<()> {
        socket.read_exact(&mut [0; 24]).await?;
        write(&mut socket, 4, 0, 0, &[]).await;
        let (mut head, mut pings) = ([0; 9], 0);
        while pings <= 3 {
            socket.read_exact(&mut head).await?;
            let mut payload = vec![0; usize::from(u16::from_be_bytes([head[1], head[2]]))];
            socket.read_exact(&mut payload).await?;
            match (head[3], head[4] & 1) {
                (1, _) if sends_head => write(&mut socket, 1, 4, 1, &[0x88]).await,
                (4, 0) => write(&mut socket, 4, 1, 0, &[]).await,
                (6, 0) => {
                    write(&mut socket, 6, 1, 0, &payload).await;
                    pings += 1;
                }
                _ => {}
            }
        }
        write(&mut socket, 7, 0, 0, &[0, 0, 0, 1, 0, 0, 0, 11]).await;
        Ok(())
    }

    /// How a call to that server fails within 55 s, if it does.
    async fn failure(builder: ResilienceBuilder, own: CallOptions, sends_head: bool) -> String {
        let server = net::serve(move |_, socket| async move {
            drop(limit_pings(socket, sends_head).await);
        })
        .await;
        let client = from_client_builder(builder, |http| http.http2_prior_knowledge());
        let call = async {
            let response = client.post(server.http()).options(own).send().await?;
            Ok::<_, reqwest_middleware::Error>(response.text().await?)
        };
        let clock = async {
            for _ in 0..55 {
                sleep(ms(10)).await;
                pause();
                advance(secs(1)).await;
                resume();
            }
        };
        tokio::select! {
            result = call => {
                let error = result.unwrap_err();
                assert_eq!(ErrorKind::of(&error), ErrorKind::ConnectionLost);
                full_text(&error)
            }
            () = clock => String::new(),
        }
    }

    #[tokio::test]
    async fn pings_follow_the_clients_read_timeout() {
        for builder in [quick().read_timeout(secs(100)), quick().no_read_timeout()] {
            assert_eq!(failure(builder, CallOptions::new(), true).await, "");
        }
    }

    #[tokio::test]
    async fn the_error_says_that_a_server_may_limit_pings() {
        for sends_head in [true, false] {
            let text =
                failure(quick(), CallOptions::new().read_timeout(secs(100)), sends_head).await;
            assert!(text.contains("as it may if it limits pings"), "{text}");
        }
    }
}
