//! All that is compared: what the program got, and what the server saw.

use std::error::Error as _;
use std::fmt;
use std::hash::{DefaultHasher, Hasher};
use std::iter::successors;

use bytes::Bytes;
use http::HeaderMap;
use http_body::Frame;
use http_body_util::BodyExt;
use reqwest::Response;
use reqwest::tls::TlsInfo;
use reqwest_middleware::Error;
use reqwest_resilience::History;

pub struct Outcome {
    pub got: Vec<Got>,
    pub requests: Vec<Seen>,
    pub preludes: Vec<String>,
    pub connections: usize,
}

impl Outcome {
    pub fn lines(&self) -> impl Iterator<Item = String> {
        let calls = self.got.iter().enumerate().map(|(n, got)| format!("call {n}: {got:?}"));
        let requests = self.requests.iter().enumerate().map(|(n, it)| format!("{n}: {it:?}"));
        let connections = format!("{} connections {:?}", self.connections, self.preludes);
        calls.chain(requests).chain([connections])
    }
}

#[derive(Clone, Debug)]
#[expect(dead_code, reason = "the fields are compared as text")]
pub struct Seen {
    pub origin: &'static str,
    pub line: String,
    pub message: Message,
}

#[derive(Debug)]
pub enum Got {
    Response(Box<Received>),
    Error(Failure),
    /// What a program with its own way of reading says that it got.
    Report(#[expect(dead_code, reason = "it is compared as text")] String),
}

#[derive(Debug)]
#[expect(dead_code, reason = "the fields are compared as text")]
pub struct Received {
    pub status: u16,
    pub url: String,
    facts: String,
    pub message: Message,
    /// The length of each chunk, where the server chose it.
    chunks: Vec<usize>,
    pub error: Option<Failure>,
}

/// How a program reads a response.
#[derive(Clone, Copy, Debug)]
pub enum Reading {
    Bytes,
    /// Frame by frame, which shows trailers and chunks.
    Frames,
    Nothing,
}

impl Got {
    pub async fn read(result: Result<Response, Error>, reading: Reading) -> Self {
        let mut response = match result {
            Ok(response) => response,
            Err(error) => return Self::Error(Failure::of(&error)),
        };
        // The one extension that the middleware adds.
        response.extensions_mut().remove::<History>();
        let (status, url) = (response.status().as_u16(), response.url().to_string());
        let length = response.content_length();
        let facts = format!(
            "{:?}, length {length:?}, from {:?}, {} extensions, {:?}, certificate: {}",
            response.version(),
            response.remote_addr(),
            response.extensions().len(),
            response.extensions().get::<hyper::ext::ReasonPhrase>(),
            response.extensions().get().and_then(TlsInfo::peer_certificate).is_some(),
        );
        let (mut message, mut chunks) = (Message::new(response.headers()), Vec::new());
        let read = async {
            match reading {
                Reading::Nothing => {}
                Reading::Bytes => message.add(&Frame::data(response.bytes().await?)),
                Reading::Frames => {
                    let mut body = reqwest::Body::from(response);
                    while let Some(frame) = body.frame().await.transpose()? {
                        message.add(&frame);
                        chunks.extend(frame.data_ref().map(Bytes::len).filter(|&size| size > 0));
                    }
                }
            }
            Ok(())
        };
        let error = read.await.err().map(|error| Failure::of(&Error::Reqwest(error)));
        // The network splits a body that is long or has a length.
        if length.is_some() || message.body.len() > SHORT {
            chunks.clear();
        }
        Self::Response(Box::new(Received { status, url, facts, message, chunks, error }))
    }

    /// The target of a redirect.
    pub fn location(&self) -> String {
        let Self::Response(response) = self else { panic!("{self:?} is no redirect") };
        let mut headers = response.message.headers.iter();
        let target = headers.find_map(|header| header.strip_prefix("location: ")).unwrap();
        response.url.parse::<reqwest::Url>().unwrap().join(target).unwrap().into()
    }

    pub fn failure(&mut self) -> Option<&mut Failure> {
        match self {
            Self::Response(received) => received.error.as_mut(),
            Self::Error(failure) => Some(failure),
            Self::Report(_) => None,
        }
    }
}

const SHORT: usize = 1000;

#[derive(Clone)]
pub struct Message {
    /// In the order in which they came. They show the framing too.
    pub headers: Vec<String>,
    pub body: Vec<u8>,
    trailers: Vec<String>,
}

impl Message {
    pub fn new(headers: &HeaderMap) -> Self {
        Self { headers: lines(headers), body: Vec::new(), trailers: Vec::new() }
    }

    pub fn add(&mut self, frame: &Frame<Bytes>) {
        self.body.extend_from_slice(frame.data_ref().map_or(&[], |data| data));
        self.trailers.extend(frame.trailers_ref().into_iter().flat_map(lines));
    }
}

fn lines(headers: &HeaderMap) -> Vec<String> {
    let line = |(name, value): (_, &http::HeaderValue)| {
        format!("{name}: {}", value.as_bytes().escape_ascii())
    };
    headers.iter().map(line).collect()
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let body = if self.body.len() > SHORT {
            let mut hasher = DefaultHasher::new();
            hasher.write(&self.body);
            format!("{} bytes with the hash {:x}", self.body.len(), hasher.finish())
        } else {
            self.body.escape_ascii().to_string()
        };
        let text = format!("{:?} [{body}] {:?}", self.headers, self.trailers);
        // Each multipart form has a random boundary.
        match self.headers.iter().find_map(|header| header.split_once("boundary=")) {
            Some((_, boundary)) => f.write_str(&text.replace(boundary, "BOUNDARY")),
            None => f.write_str(&text),
        }
    }
}

pub struct Failure {
    /// The predicates that hold.
    pub is: Vec<&'static str>,
    pub url: Option<reqwest::Url>,
    /// The error and its sources. This is not compared, since ours explain more.
    pub text: String,
}

impl Failure {
    pub fn of(error: &Error) -> Self {
        let predicates = [
            ("middleware", error.is_middleware()),
            ("builder", error.is_builder()),
            ("request", error.is_request()),
            ("connect", error.is_connect()),
            ("redirect", error.is_redirect()),
            ("body", error.is_body()),
            ("decode", error.is_decode()),
            ("timeout", error.is_timeout()),
        ];
        let is = predicates.into_iter().filter_map(|(name, holds)| holds.then_some(name)).collect();
        let sources = successors(error.source(), |&source| source.source());
        let text = sources.fold(error.to_string(), |text, source| format!("{text}: {source}"));
        Self { is, url: error.url().cloned(), text }
    }
}

impl fmt::Debug for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} at {:?}", self.is, self.url.as_ref().map(reqwest::Url::as_str))
    }
}
