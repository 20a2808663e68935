//! Two origins on loopback, "home" and "away", which answer from one script and keep one log.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{HeaderMap, Request, Response};
use http_body::Frame;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::Incoming;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::sleep;

use crate::net;
use crate::outcome::{Message, Seen};

type Body = UnsyncBoxBody<Bytes, h2::Error>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Wire {
    Http1,
    /// With prior knowledge.
    Http2,
    Http1Tls,
    Http2Tls,
    /// The chunks of each answer are written as they are, for what hyper would not send.
    Raw,
}

/// What happens on a new connection before TLS and HTTP. A proxy here is its own target.
#[derive(Clone, Copy, Debug)]
pub enum Prelude {
    Wait(Duration),
    /// Answers `CONNECT` with this status.
    Tunnel(u16),
    Socks,
}

#[derive(Clone, Default)]
pub struct Answer {
    status: u16,
    headers: Vec<(&'static str, String)>,
    delay: Duration,
    whole: Bytes,
    chunks: Vec<(Duration, Bytes)>,
    trailers: Option<HeaderMap>,
    is_cut: bool,
    is_echo: bool,
    reset: Option<h2::Reason>,
}

pub fn status(status: u16) -> Answer {
    Answer { status, ..Answer::default() }
}

pub fn ok() -> Answer {
    status(200).body("done")
}

/// `{home}` and `{away}` in a header stand for those origins.
pub fn redirect(code: u16, to: &str) -> Answer {
    status(code).header("location", to)
}

/// Reads the request, and then resets its stream or closes its connection.
pub fn reset(reason: h2::Reason) -> Answer {
    Answer { reset: Some(reason), ..Answer::default() }
}

/// For [`Wire::Raw`].
pub fn raw(text: &str) -> Answer {
    Answer::default().chunk(Duration::ZERO, text.replace('\n', "\r\n"))
}

impl Answer {
    pub fn header(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers.push((name, value.to_string()));
        self
    }

    pub fn json(self) -> Self {
        self.header("content-type", "application/json")
    }

    pub fn after(self, delay: Duration) -> Self {
        Self { delay, ..self }
    }

    pub fn body(self, body: impl Into<Bytes>) -> Self {
        Self { whole: body.into(), ..self }
    }

    pub fn chunk(mut self, wait: Duration, data: impl Into<Bytes>) -> Self {
        self.chunks.push((wait, data.into()));
        self
    }

    pub fn trailers(self, trailers: HeaderMap) -> Self {
        Self { trailers: Some(trailers), ..self.header("trailer", "x-sum") }
    }

    /// Breaks off after the last chunk.
    pub fn cut(self) -> Self {
        Self { is_cut: true, ..self }
    }

    /// Sends the head at once, and then each chunk of the request as it arrives.
    pub fn echo(self) -> Self {
        Self { is_echo: true, ..self }
    }

    fn into_body(self) -> Body {
        if self.chunks.is_empty() {
            return Full::new(self.whole).map_err(|never| match never {}).boxed_unsync();
        }
        let data = self.chunks.into_iter().filter(|(_, data)| !data.is_empty());
        let frames = data.map(|(wait, data)| (wait, Ok(Frame::data(data))));
        let trailers = self.trailers.map(|map| (Duration::ZERO, Ok(Frame::trailers(map))));
        // The wait lets the client read all that came before.
        let cut = (Duration::from_millis(100), Err(h2::Reason::INTERNAL_ERROR.into()));
        let frames = frames.chain(trailers).chain(self.is_cut.then_some(cut));
        let frames = stream::iter(frames).then(|(wait, frame)| async move {
            sleep(wait).await;
            frame
        });
        StreamBody::new(frames).boxed_unsync()
    }
}

pub struct Site {
    pub home: String,
    pub away: String,
    pub root: Option<reqwest::Certificate>,
    pub log: Arc<Mutex<Log>>,
}

#[derive(Default)]
pub struct Log {
    pub requests: Vec<Seen>,
    pub preludes: Vec<String>,
    pub connections: usize,
    /// The name and the address of each origin.
    pub origins: Vec<(&'static str, SocketAddr)>,
}

#[derive(Clone)]
struct Origin {
    name: &'static str,
    scheme: &'static str,
    wire: Wire,
    script: Arc<[Answer]>,
    log: Arc<Mutex<Log>>,
}

impl Site {
    /// Each request gets the next answer of the `script`, and the last one repeats.
    pub async fn start(wire: Wire, prelude: Option<Prelude>, script: &[Answer]) -> Self {
        let (acceptor, root) = match wire {
            Wire::Http1Tls => Some(net::tls("http/1.1")),
            Wire::Http2Tls => Some(net::tls("h2")),
            _ => None,
        }
        .unzip();
        let scheme = if root.is_some() { "https" } else { "http" };
        let log = Arc::<Mutex<Log>>::default();
        let listen = async |name| {
            let origin = Origin { name, scheme, wire, script: script.into(), log: log.clone() };
            let acceptor = acceptor.clone();
            let server = net::serve(move |_, mut socket| {
                let (origin, acceptor) = (origin.clone(), acceptor.clone());
                origin.log.lock().unwrap().connections += 1;
                async move {
                    if let Some(prelude) = prelude {
                        let seen = prelude.play(&mut socket).await;
                        origin.log.lock().unwrap().preludes.extend(seen);
                    }
                    match acceptor {
                        None => origin.serve(socket).await,
                        Some(acceptor) => {
                            let Ok(socket) = acceptor.accept(socket).await else { return };
                            origin.serve(socket).await;
                        }
                    }
                }
            });
            let address = server.await.address;
            log.lock().unwrap().origins.push((name, address));
            format!("{scheme}://{address}")
        };
        Self { home: listen("home").await, away: listen("away").await, root, log }
    }
}

impl Prelude {
    async fn play(self, socket: &mut TcpStream) -> Option<String> {
        match self {
            Self::Wait(time) => {
                sleep(time).await;
                None
            }
            Self::Tunnel(status) => {
                let head = net::read_head(socket).await;
                socket.write_all(format!("HTTP/1.1 {status} X\r\n\r\n").as_bytes()).await.unwrap();
                Some(head)
            }
            Self::Socks => {
                // A greeting with one method, and then a request for an IPv4 address.
                let (mut greeting, mut request) = ([0; 3], [0; 10]);
                socket.read_exact(&mut greeting).await.unwrap();
                socket.write_all(&[5, 0]).await.unwrap();
                socket.read_exact(&mut request).await.unwrap();
                socket.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]).await.unwrap();
                Some(format!("{greeting:?} {:?}", &request[..8]))
            }
        }
    }
}

impl Origin {
    async fn serve(self, mut socket: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) {
        let service = service_fn(|request| self.clone().answer(request));
        match self.wire {
            Wire::Http1 | Wire::Http1Tls => {
                let mut builder = http1::Builder::new();
                let builder = builder.auto_date_header(false);
                _ = builder.serve_connection(TokioIo::new(socket), service).with_upgrades().await;
            }
            Wire::Http2 | Wire::Http2Tls => {
                let mut builder = http2::Builder::new(TokioExecutor::new());
                let builder = builder.auto_date_header(false);
                _ = builder.serve_connection(TokioIo::new(socket), service).await;
            }
            Wire::Raw => {
                while let Ok(first) = socket.read_u8().await {
                    let head = format!("{}{}", first as char, net::read_head(&mut socket).await);
                    let (_, answer) = self.note(head, &HeaderMap::new());
                    for (wait, data) in answer.chunks {
                        sleep(wait).await;
                        _ = socket.write_all(&data).await;
                    }
                    if answer.is_cut {
                        return;
                    }
                }
            }
        }
    }

    /// Logs a request's head, and gives its place in the log and its answer.
    fn note(&self, line: String, headers: &HeaderMap) -> (usize, Answer) {
        let requests = &mut self.log.lock().unwrap().requests;
        let index = requests.len();
        requests.push(Seen { origin: self.name, line, message: Message::new(headers) });
        (index, self.script[index.min(self.script.len() - 1)].clone())
    }

    async fn answer(self, mut request: Request<Incoming>) -> Result<Response<Body>, h2::Error> {
        let line = format!("{} {} {:?}", request.method(), request.uri(), request.version());
        let (index, mut answer) = self.note(line, request.headers());
        if request.method() == "HEAD" {
            answer.whole.clear();
        }
        let (upgrade, log) = (hyper::upgrade::on(&mut request), self.log.clone());
        let upload = request.into_body().map_err(|_| h2::Error::from(h2::Reason::CANCEL));
        let upload = upload.map_frame(move |frame| {
            log.lock().unwrap().requests[index].message.add(&frame);
            frame
        });
        let body = if answer.is_echo {
            upload.boxed_unsync()
        } else {
            upload.collect().await?;
            answer.clone().into_body()
        };
        sleep(answer.delay).await;
        if let Some(reason) = answer.reset {
            return Err(reason.into());
        }
        if answer.status == 101 {
            tokio::spawn(async {
                let (mut from, mut to) = tokio::io::split(TokioIo::new(upgrade.await.unwrap()));
                _ = tokio::io::copy(&mut from, &mut to).await;
            });
        }
        let mut response = Response::builder().status(answer.status);
        for (name, mut value) in answer.headers {
            for (origin, address) in &self.log.lock().unwrap().origins {
                let url = format!("{}://{address}", self.scheme);
                value = value.replace(&format!("{{{origin}}}"), &url);
            }
            response = response.header(name, value.as_bytes());
        }
        Ok(response.body(body).unwrap())
    }
}
