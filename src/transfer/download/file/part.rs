//! A part file and its record, kept in step. All I/O here blocks.
//!
//! The process may die between any two operations. That is safe, since the next download keeps only
//! the blocks that both files agree on.

use std::fs::{File, Permissions};
use std::io::{self, BufRead, BufReader, Seek, SeekFrom, Write};
use std::path::Path;

use super::identity::DownloadId;
use super::record::{self, MAX_BLOCK, Offsets};
use super::slot::{OwnSlot, PartSlot};
use super::target;
use crate::transfer::download::checksum::Checksum;
use crate::transfer::download::range::Wanted;
use crate::transfer::download::version::Version;

pub(crate) struct Part {
    file: File,
    record: File,
    identity: DownloadId,
    /// Where the two files end.
    end: Offsets,
    /// Without a validator nothing can be resumed, so the record stays empty.
    is_recorded: bool,
    /// The target's permissions when the download began.
    permissions: Option<Permissions>,
}

impl Part {
    /// Takes over a part that this download left for `path`, and returns the version of its bytes.
    /// If there is none, it creates an empty part.
    pub(crate) fn open(
        path: &Path,
        identity: DownloadId,
        wanted: Wanted,
    ) -> io::Result<(OwnSlot, Self, Option<Version>)> {
        let target = target::resolve(path)?;
        let permissions = target::permissions(&target)?;
        let new = |slot: &PartSlot, file| -> io::Result<Self> {
            let record = slot.record.try_clone()?;
            let permissions = permissions.clone();
            let end = Offsets::default();
            Ok(Self { file, record, identity, end, is_recorded: true, permissions })
        };
        // The new files come first, because they show which owner this user's files have here.
        let (fresh, file) = PartSlot::create(&target, permissions.as_ref())?;
        let own = file.metadata()?;
        let saved = PartSlot::leftovers(&target, &own).find_map(|slot| {
            let mut part = new(&slot, slot.reopen_part(&own)?).ok()?;
            let version = part.recover(wanted)?;
            Some((slot, part, Some(version)))
        });
        let empty = new(&fresh, file)?;
        let (slot, part, version) = saved.unwrap_or((fresh, empty, None));
        Ok((OwnSlot { slot, target }, part, version))
    }

    /// Keeps the blocks that match the record, and returns their version if there are any.
    fn recover(&mut self, wanted: Wanted) -> Option<Version> {
        let mut record = BufReader::new(&self.record);
        let (version, mut end) = record::read_head(&mut record, self.identity, wanted)?;
        let stored = self.file.metadata().ok()?.len();
        if version.size().is_some_and(|length| stored > length) {
            return None;
        }
        let mut last = None;
        while let Some((block, next)) = end.read_block(&mut record, &self.file) {
            last = Some((end, block));
            end = next;
        }
        let (last_start, last_block) = last?;
        if version.size().is_some_and(|length| end.part < length) {
            self.truncate(end).ok()?;
        } else {
            // The part may be complete, but the server's file may have changed since. Giving up one
            // byte leaves a range to ask for, and the response shows whether it has.
            self.truncate(last_start).ok()?;
            self.append(last_block.split_last()?.1).ok()?;
        }
        (self.length() > 0).then_some(version)
    }

    pub(crate) fn length(&self) -> u64 {
        self.end.part
    }

    /// Adds the saved bytes to `checksum`.
    pub(crate) fn hash(&mut self, checksum: &mut Checksum) -> io::Result<()> {
        self.file.rewind()?;
        let mut saved = BufReader::with_capacity(MAX_BLOCK, &self.file);
        while let block @ [_, ..] = saved.fill_buf()? {
            checksum.hasher.update(block);
            saved.consume(saved.buffer().len());
        }
        Ok(())
    }

    /// Empties the part, for the bytes of `version`.
    pub(crate) fn start(&mut self, version: &Version) -> io::Result<()> {
        self.truncate(Offsets::default())?;
        let head = record::head(self.identity, version);
        self.is_recorded = head.is_some();
        if let Some(head) = head {
            self.record.write_all(&head)?;
            self.end = Offsets::after_head(&head);
        }
        Ok(())
    }

    pub(crate) fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all(bytes)?;
        if !self.is_recorded {
            self.end.part += bytes.len() as u64;
            return Ok(());
        }
        for block in bytes.chunks(MAX_BLOCK) {
            let (end, entry) = self.end.after(block);
            self.record.write_all(entry.as_flattened())?;
            self.end = end;
        }
        Ok(())
    }

    pub(crate) fn sync(&self) -> io::Result<()> {
        self.file.sync_all()
    }

    /// Makes the part the target, and returns its length.
    pub(crate) fn persist(self, slot: OwnSlot) -> io::Result<u64> {
        // Something that must not be replaced may have appeared at the target meanwhile.
        if let Some(permissions) = target::permissions(&slot.target)?.or(self.permissions) {
            self.file.set_permissions(permissions)?;
        }
        slot.rename(&self.file)?;
        Ok(self.end.part)
    }

    fn truncate(&mut self, to: Offsets) -> io::Result<()> {
        for (mut file, length) in [(&self.record, to.record), (&self.file, to.part)] {
            file.set_len(length)?;
            file.seek(SeekFrom::Start(length))?;
        }
        self.end = to;
        Ok(())
    }
}
