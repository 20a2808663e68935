//! A temporary file that is renamed to its target only when it is complete.

use std::path::{Path, PathBuf};
use std::{fs, io};

use tokio::fs::File;
use tokio::io::{AsyncWriteExt, BufWriter};
use uuid::Uuid;

/// Each write to a tokio file runs on another thread, so a large buffer keeps the writes few.
const BUFFER: usize = 256 * 1024;

pub(super) struct PartialFile {
    writer: BufWriter<File>,
    /// Declared last, so that the file is closed before it is removed.
    path: RemoveOnDrop,
}

impl PartialFile {
    /// Creates the file next to `target`, since a rename is atomic only within one file system.
    pub(super) async fn beside(target: &Path) -> io::Result<Self> {
        // One blocking task creates the file and its guard, so a dropped future cannot leak the
        // file.
        let target = target.to_owned();
        tokio::task::spawn_blocking(move || Self::create(&target)).await?
    }

    fn create(target: &Path) -> io::Result<Self> {
        let replaced = fs::metadata(target).ok();
        if target.file_name().is_none() || replaced.as_ref().is_some_and(fs::Metadata::is_dir) {
            return Err(io::ErrorKind::IsADirectory.into());
        }
        let name = format!(".{}.part", Uuid::new_v4().simple());
        let path = RemoveOnDrop(target.with_file_name(name));
        let file = fs::File::create_new(&path.0)?;
        if let Some(replaced) = replaced {
            file.set_permissions(replaced.permissions())?;
        }
        Ok(Self { writer: BufWriter::with_capacity(BUFFER, file.into()), path })
    }

    pub(super) async fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.writer.write_all(bytes).await
    }

    pub(super) async fn persist(mut self, target: &Path) -> io::Result<()> {
        self.writer.flush().await?;
        self.writer.into_inner().sync_all().await?;
        tokio::fs::rename(&self.path.0, target).await
    }
}

struct RemoveOnDrop(PathBuf);

impl Drop for RemoveOnDrop {
    fn drop(&mut self) {
        // After the rename there is nothing left to remove.
        let _ = fs::remove_file(&self.0);
    }
}
