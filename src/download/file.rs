//! A file that appears under its name only when it is whole.

use std::io;
use std::path::{Path, PathBuf};

use tokio::fs::{self, File};
use tokio::io::{AsyncWriteExt, BufWriter};
use uuid::Uuid;

/// Each write to a tokio file is a trip to another thread, so they are made few.
const BUFFER: usize = 256 * 1024;

pub(super) struct PartialFile {
    writer: BufWriter<File>,
    /// Declared last, so that the file is closed before it is removed.
    path: RemoveOnDrop,
}

impl PartialFile {
    /// Beside `target`, since a rename is atomic only within one file system.
    pub(super) async fn beside(target: &Path) -> io::Result<Self> {
        if target.file_name().is_none() || fs::metadata(target).await.is_ok_and(|it| it.is_dir()) {
            return Err(io::ErrorKind::IsADirectory.into());
        }
        let path =
            RemoveOnDrop(target.with_file_name(format!(".{}.part", Uuid::new_v4().simple())));
        Ok(Self {
            writer: BufWriter::with_capacity(BUFFER, File::create_new(&path.0).await?),
            path,
        })
    }

    pub(super) async fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.writer.write_all(bytes).await
    }

    pub(super) async fn persist(mut self, target: &Path) -> io::Result<()> {
        self.writer.flush().await?;
        self.writer.into_inner().sync_all().await?;
        fs::rename(&self.path.0, target).await
    }
}

struct RemoveOnDrop(PathBuf);

impl Drop for RemoveOnDrop {
    fn drop(&mut self) {
        // After the rename there is nothing left to remove.
        let _ = std::fs::remove_file(&self.0);
    }
}
