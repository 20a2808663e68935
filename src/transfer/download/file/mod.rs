//! Downloading to a file, in a way that survives a killed process.
//!
//! The bytes go to a hidden *part* file, which is renamed to the *target* when it is whole. A
//! *record* beside it holds the download's *identity*, and a checksum for each block of the part.
//! The two files are a *slot*, which one download holds at a time. Each of these words has a module.
//! Their I/O blocks, so this file keeps it off the runtime's threads.

mod identity;
mod part;
mod platform;
mod record;
mod slot;
mod target;

use std::path::Path;
use std::pin::pin;
use std::time::Duration;
use std::{io, mem};

use tokio::task::{JoinHandle, spawn_blocking};
use tokio::time::{Instant, timeout_at};

use self::part::Part;
use self::slot::OwnSlot;
use super::error::DownloadCause;
use super::transfer::{Transfer, TransferEvent};
use super::version::Version;

/// Each write runs on another thread, so a large buffer keeps the writes few.
const BUFFER: usize = 256 * 1024;
/// How long bytes wait for the buffer to fill. A killed process loses those that are waiting.
const BUFFER_TIME: Duration = Duration::from_millis(100);

/// Runs `transfer` into the file at `path`, and returns the file's length.
pub(crate) async fn save(mut transfer: Transfer, path: &Path) -> Result<u64, DownloadCause> {
    let unwritable = |error| DownloadCause::File(path.to_owned(), error);
    let mut file = Writer::open(path, &mut transfer).await.map_err(unwritable)?;
    loop {
        let mut next = pin!(transfer.next());
        let event = match file.due {
            None => next.await,
            Some(due) => match timeout_at(due, &mut next).await {
                Ok(event) => event,
                Err(_) => {
                    file.flush().await.map_err(unwritable)?;
                    next.await
                }
            },
        };
        match event? {
            Some(TransferEvent::Start(version)) => file.start(version).await.map_err(unwritable)?,
            Some(TransferEvent::Bytes(chunk)) => file.write(&chunk).await.map_err(unwritable)?,
            None => return file.persist().await.map_err(unwritable),
        }
    }
}

/// Writes to a [`Part`] on a blocking thread, while the next bytes are being received.
struct Writer {
    /// The latest operation, which hands the part back.
    pending: JoinHandle<io::Result<Part>>,
    buffer: Vec<u8>,
    /// When the buffer must be written, if it holds anything.
    due: Option<Instant>,
    /// Kept on this side, so that a dropped future removes the files at once.
    slot: OwnSlot,
}

impl Writer {
    /// Opens the part. If it has saved bytes, `transfer` will continue them.
    async fn open(path: &Path, transfer: &mut Transfer) -> io::Result<Self> {
        let (source, mut checksum) = (&transfer.source, transfer.checksum.take());
        let digest = checksum.as_ref().map(|checksum| &*checksum.expected);
        let identity =
            identity::of(&source.request, source.partition().as_ref(), &transfer.validator, digest);
        // One task creates the files and their guard, so a dropped future cannot leak them.
        let (path, wanted) = (path.to_owned(), source.wanted);
        let (slot, mut part, saved) =
            spawn_blocking(move || Part::open(&path, identity, wanted)).await??;
        if let Some(version) = saved {
            transfer.continue_from(version, part.length());
            let hash = move || {
                if let Some(checksum) = &mut checksum {
                    part.hash(checksum)?;
                }
                io::Result::Ok((part, checksum))
            };
            (part, checksum) = spawn_blocking(hash).await??;
        }
        transfer.checksum = checksum;
        Ok(Self { pending: spawn_blocking(|| Ok(part)), buffer: Vec::new(), due: None, slot })
    }

    async fn start(&mut self, version: Version) -> io::Result<()> {
        self.buffer = Vec::new();
        self.due = None;
        self.enqueue(move |part| part.start(&version)).await
    }

    async fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.buffer.extend_from_slice(bytes);
        self.due.get_or_insert_with(|| Instant::now() + BUFFER_TIME);
        if self.buffer.len() >= BUFFER { self.flush().await } else { Ok(()) }
    }

    async fn flush(&mut self) -> io::Result<()> {
        let bytes = mem::take(&mut self.buffer);
        self.due = None;
        self.enqueue(move |part| part.append(&bytes)).await
    }

    async fn persist(mut self) -> io::Result<u64> {
        self.flush().await?;
        // Syncing can take long. It is its own step, so a download dropped meanwhile renames nothing.
        self.enqueue(|part| part.sync()).await?;
        let (part, slot) = (self.pending.await??, self.slot);
        spawn_blocking(move || part.persist(slot)).await?
    }

    /// Waits for the operation before this one, and starts this one.
    async fn enqueue(
        &mut self,
        operation: impl FnOnce(&mut Part) -> io::Result<()> + Send + 'static,
    ) -> io::Result<()> {
        let mut part = (&mut self.pending).await??;
        self.pending = spawn_blocking(move || operation(&mut part).map(|()| part));
        Ok(())
    }
}
