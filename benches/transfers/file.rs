//! A large file that is never held whole, and a server for it.

use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use futures_util::stream;
use http::header::{CONTENT_LENGTH, CONTENT_RANGE, ETAG, IF_RANGE, RANGE};
use http::{HeaderMap, Method, Request, Response, StatusCode};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use reqwest::Body;

use crate::feed::Feed;
use crate::support::api::{self, Answer, Api};

pub(crate) const MIB: u64 = 1 << 20;
pub(crate) const GIB: u64 = 1 << 30;
const VERSION: &str = r#""v1""#;

/// The file repeats this. Its length is prime, so that a resume from a wrong offset changes the
/// checksum.
static BLOCK: LazyLock<Vec<u8>> =
    LazyLock::new(|| StdRng::seed_from_u64(0).random_iter().take(65_521).collect());

pub(crate) fn chunks(Range { mut start, end }: Range<u64>) -> impl Iterator<Item = &'static [u8]> {
    std::iter::from_fn(move || {
        let rest = &BLOCK[(start % BLOCK.len() as u64) as usize..];
        let length = (rest.len() as u64).min(end - start);
        start += length;
        (length > 0).then(|| &rest[..length as usize])
    })
}

/// Gives the file to a GET, and takes it from a PUT. It also serves a feed of the same size.
pub(crate) struct FileServer {
    size: u64,
    cuts: u64,
    tally: Arc<Tally>,
}

#[derive(Default)]
struct Tally {
    bytes: AtomicU64,
    cuts: AtomicU64,
}

impl FileServer {
    /// It cuts the connection at `cuts` evenly spaced offsets, once at each.
    pub(crate) fn new(size: u64, cuts: u64) -> Self {
        Self { size, cuts, tally: Arc::default() }
    }

    /// Includes what a cut left in the server's buffers, so no more than this was on the wire.
    pub(crate) fn bytes_sent(&self) -> u64 {
        self.tally.bytes.load(Relaxed)
    }

    pub(crate) fn cuts_made(&self) -> u64 {
        self.tally.cuts.load(Relaxed)
    }

    fn give(&self, headers: &HeaderMap) -> Response<Body> {
        let mut response = Response::builder().header(ETAG, VERSION);
        let resume = resume_offset(headers);
        if let Some(start) = resume {
            let range = format!("bytes {start}-{}/{}", self.size - 1, self.size);
            response = response.status(StatusCode::PARTIAL_CONTENT).header(CONTENT_RANGE, range);
        }
        let start = resume.unwrap_or(0);
        response.header(CONTENT_LENGTH, self.size - start).body(self.until_next_cut(start)).unwrap()
    }

    fn until_next_cut(&self, start: u64) -> Body {
        let end = self.size * (self.cuts_made() + 1) / (self.cuts + 1);
        let cut = (end < self.size).then(|| Err(io::Error::other("cut")));
        let tally = Arc::clone(&self.tally);
        let frames = chunks(start..end).map(Ok).chain(cut).inspect(move |frame| {
            match frame {
                Ok(chunk) => tally.bytes.fetch_add(chunk.len() as u64, Relaxed),
                Err(_) => tally.cuts.fetch_add(1, Relaxed),
            };
        });
        Body::wrap_stream(stream::iter(frames))
    }

    async fn take(&self, body: Body) -> Answer {
        let whole = api::drain(body).await.map_err(io::Error::other)? == self.size;
        Ok(api::reply(if whole { StatusCode::OK } else { StatusCode::BAD_REQUEST }))
    }
}

impl Api for FileServer {
    async fn answer(&self, request: Request<Body>) -> Answer {
        match (request.method(), Feed::at(request.uri().path())) {
            (&Method::PUT, _) => self.take(request.into_body()).await,
            (_, Some(feed)) => Ok(feed.response(self.size)),
            _ => Ok(self.give(request.headers())),
        }
    }
}

fn resume_offset(headers: &HeaderMap) -> Option<u64> {
    headers.get(IF_RANGE).filter(|&version| version == VERSION)?;
    headers.get(RANGE)?.to_str().ok()?.strip_prefix("bytes=")?.split_once('-')?.0.parse().ok()
}

/// Each chunk is a new allocation, as from a disk, so that a client that keeps them is found out.
pub(crate) fn upload(size: u64) -> Body {
    let copies = chunks(0..size).map(|chunk| io::Result::Ok(Bytes::copy_from_slice(chunk)));
    Body::wrap_stream(stream::iter(copies))
}
