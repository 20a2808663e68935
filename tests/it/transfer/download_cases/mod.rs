//! Downloads that start over, outlive their process, or meet an unusual path or server.

#[cfg(feature = "checksum")]
mod checksums;
mod crawls;
mod ends;
mod kills;
mod leftovers;
mod mirrors;
#[cfg(feature = "checksum")]
mod packages;
#[cfg(unix)]
mod paths;
mod ranges;
mod responses;
mod restarts;
mod together;

use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use futures_util::TryStreamExt;
use reqwest_middleware::{ClientWithMiddleware, RequestBuilder};
use reqwest_resilience::{Backoff, Download, DownloadError, Progress, Resilience};
use tempfile::TempDir;

use crate::support::regions::{A, B, URL, letter, playing, regions, route};
use crate::support::*;

const LENGTH: usize = 1000;

fn client(api: &Api) -> ClientWithMiddleware {
    api.client(quick().read_ahead_limit(0).read_timeout(secs(600)))
}

fn download(api: &Api) -> Download {
    download_of(client(api).get(&api.url))
}

fn download_of(request: RequestBuilder) -> Download {
    Download::new(request).backoff(Backoff::exponential(ms(1), ms(2)))
}

async fn streamed(download: Download) -> Result<Vec<u8>, DownloadError> {
    Ok(download.into_stream().try_collect::<Vec<_>>().await?.concat())
}

/// The download, and every report that it makes.
fn watched(download: Download) -> (Download, impl Fn() -> Vec<Progress>) {
    let reports = Arc::new(Mutex::new(Vec::new()));
    let log = Arc::clone(&reports);
    let download = download.on_progress(move |progress| log.lock().unwrap().push(progress.clone()));
    (download, move || reports.lock().unwrap().clone())
}

fn whole() -> Step {
    ok().body(pattern(LENGTH))
}

/// A 200 that is cut after `bytes`.
fn cut_at(bytes: usize) -> Step {
    ok().length(LENGTH).chunk(ms(0), pattern(bytes)).then_cut()
}

/// A 206 with these bytes of a file of `length`.
fn partial(bytes: Range<usize>, length: usize) -> Step {
    let range = format!("bytes {}-{}/{length}", bytes.start, bytes.end - 1);
    status(206).header("content-range", range).body(pattern(length)[bytes].to_vec())
}

fn tagged(step: Step) -> Step {
    step.header("etag", "\"v1\"")
}

fn range_start(range: &str) -> Option<usize> {
    range.strip_prefix("bytes=")?.split_once('-')?.0.parse().ok()
}

/// How a server treats each request for a file.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    None,
    /// After this many bytes of each response.
    Cuts(usize),
    /// A byte a second.
    Crawls,
    Status(u16),
}

/// Serves `file`, or the closed range of it that is asked for.
fn serve(seen: &Seen, file: &[u8], etag: &str, fault: Fault) -> Step {
    let is_same = seen.header("if-range").is_none_or(|known| known == etag);
    let range = seen.header("range").filter(|_| is_same);
    let (head, body) = match range.and_then(|range| range[6..].split_once('-')) {
        None => (ok(), file),
        Some((first, last)) => {
            let (first, last): (usize, usize) = (first.parse().unwrap(), last.parse().unwrap());
            let last = last.min(file.len() - 1);
            let Some(body) = file.get(first..=last).filter(|body| !body.is_empty()) else {
                return status(416).header("content-range", format!("bytes */{}", file.len()));
            };
            let range = format!("bytes {first}-{last}/{}", file.len());
            (status(206).header("content-range", range), body)
        }
    };
    let head = head.header("etag", etag).length(body.len());
    match fault {
        Fault::Cuts(after) if after < body.len() => head.body(body[..after].to_vec()).then_cut(),
        Fault::None | Fault::Cuts(_) => head.body(body.to_vec()),
        Fault::Crawls => body.iter().fold(head, |step, &byte| step.chunk(secs(1), vec![byte])),
        Fault::Status(code) => status(code),
    }
}

/// A request to an API with the endpoints `a` and `b`. Nothing is read ahead.
fn mirrored(api: &Api) -> RequestBuilder {
    api.client(Resilience::builder().read_ahead_limit(0).api(regions().endpoints([A, B]))).get(URL)
}

/// Waits for something that another thread or process does.
async fn until(mut condition: impl FnMut() -> bool) {
    let poll = async {
        while !condition() {
            tokio::time::sleep(ms(1)).await;
        }
    };
    tokio::time::timeout(secs(60), poll).await.expect("it happens within a minute");
}

/// A path to download to, in a directory of its own.
struct Target {
    directory: TempDir,
    path: PathBuf,
}

impl Target {
    fn new() -> Self {
        Self::named("file")
    }

    fn named(name: &str) -> Self {
        let directory = tempfile::tempdir().unwrap();
        Self { path: directory.path().join(name), directory }
    }

    fn files(&self) -> Vec<PathBuf> {
        fs::read_dir(&self.directory).unwrap().map(|entry| entry.unwrap().path()).collect()
    }

    fn files_ending_in(&self, extension: &str) -> Vec<PathBuf> {
        let matches = |path: &PathBuf| path.extension().is_some_and(|found| found == extension);
        self.files().into_iter().filter(matches).collect()
    }

    /// How many parts hold at least `bytes`, by the entries that follow their record's six lines.
    fn parts_with(&self, bytes: usize) -> usize {
        let recorded = |path| {
            let record = fs::read(path).ok()?;
            let entries = record.splitn(7, |&byte| byte == b'\n').nth(6)?.chunks_exact(16);
            Some(
                entries
                    .map(|entry| u64::from_le_bytes(entry[..8].try_into().unwrap()))
                    .sum::<u64>(),
            )
        };
        let records = self.files_ending_in("resume").into_iter();
        records.filter_map(recorded).filter(|&length| length >= bytes as u64).count()
    }

    /// The file has these bytes, and there is no litter.
    #[track_caller]
    fn assert_holds_only(&self, bytes: &[u8]) {
        assert_eq!(self.files(), [self.path.as_path()]);
        assert!(fs::read(&self.path).unwrap() == bytes, "the file has the wrong bytes");
    }
}

impl AsRef<Path> for Target {
    fn as_ref(&self) -> &Path {
        &self.path
    }
}
