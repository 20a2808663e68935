//! The names of part files, and who may use them.
//!
//! A target has a fixed number of slots, so finding its leftovers needs no listing of a directory
//! that may be huge. A slot is two names: a part and a record. Whoever has locked the file at the
//! record's name holds the slot, and only the holder creates, renames or removes its part. The
//! record is created first and removed last. The system releases the lock when a process dies, so a
//! record that can be locked is a leftover.
//!
//! Downloads never wait for each other: each takes a slot of its own.

use std::cmp::Reverse;
use std::fs::{self, File, Metadata, OpenOptions, Permissions};
use std::io;
use std::path::{Path, PathBuf};

use fs4::{FileExt, TryLockError};
use uuid::Uuid;

use super::platform;

const SLOTS: usize = 16;

struct Names {
    part: PathBuf,
    record: PathBuf,
}

impl Names {
    /// Both files are beside `target`, since a rename is atomic only within one file system.
    fn new(target: &Path, stem: &str) -> Self {
        let name = |extension| target.with_file_name(format!(".{stem}.{extension}"));
        Self { part: name("part"), record: name("resume") }
    }

    /// The target's name is hashed, because it may be too long to add anything to.
    fn of_slots(target: &Path) -> impl Iterator<Item = Self> {
        let name = target.file_name().unwrap_or_default().as_encoded_bytes();
        let hash = Uuid::new_v5(&Uuid::nil(), name).simple();
        (0..SLOTS).map(move |slot| Self::new(target, &format!("{hash}-{slot}")))
    }
}

/// A slot that is held. Dropping it removes both files.
pub(crate) struct PartSlot {
    names: Names,
    pub(crate) record: File,
}

impl PartSlot {
    /// Takes a free slot of `target`, and creates its part. `permissions` are those of the target.
    pub(crate) fn create(
        target: &Path,
        permissions: Option<&Permissions>,
    ) -> io::Result<(Self, File)> {
        let with_part = |slot: Self| {
            let _ = fs::remove_file(&slot.names.part);
            let part =
                platform::part_options(permissions).create_new(true).open(&slot.names.part)?;
            Ok((slot, part))
        };
        let mut slots = Names::of_slots(target).filter_map(Self::take_free);
        if let Some(created) = slots.find_map(|slot| with_part(slot).ok()) {
            return Ok(created);
        }
        // All are taken, or the file system has no locks. Nobody else will find a random name.
        let names = Names::new(target, &Uuid::new_v4().simple().to_string());
        let record = platform::record_options().create_new(true).open(&names.record)?;
        with_part(Self { names, record })
    }

    /// Takes the slots that killed processes left, one at a time and the longest part first.
    ///
    /// Files with another owner than `own` are not trusted, and are left alone.
    pub(crate) fn leftovers(target: &Path, own: &Metadata) -> impl Iterator<Item = Self> {
        let length = |names: &Names| fs::symlink_metadata(&names.part).ok().map(|part| part.len());
        let mut slots =
            Vec::from_iter(Names::of_slots(target).map(|names| (length(&names), names)));
        slots.sort_by_key(|(length, _)| Reverse(*length));
        slots.into_iter().filter_map(|(length, names)| match fs::symlink_metadata(&names.record) {
            Ok(found) if !platform::has_same_owner(&found, own) => None,
            Ok(found) if found.is_file() => {
                let record = reopen(&names.record, &platform::record_options(), own)?;
                FileExt::try_lock(&record).ok()?;
                Self::confirm(names, record)
            }
            // A link, for example. It has no lock, and it is not followed.
            Ok(_) => fs::remove_file(&names.record).ok().and_then(|()| Self::take_free(names)),
            // A part without a record can be left by a power cut.
            Err(_) => length.and_then(|_| Self::take_free(names)),
        })
    }

    /// Opens the part that a killed process left, if writing to this slot changes no other file.
    pub(crate) fn reopen_part(&self, own: &Metadata) -> Option<File> {
        let part = reopen(&self.names.part, &platform::part_options(None), own)?;
        let is_linked =
            |file: &File| file.metadata().is_ok_and(|found| platform::has_other_names(&found));
        (!is_linked(&part) && !is_linked(&self.record)).then_some(part)
    }

    fn take_free(names: Names) -> Option<Self> {
        let record = platform::record_options().create_new(true).open(&names.record).ok()?;
        match FileExt::try_lock(&record) {
            Ok(()) => Self::confirm(names, record),
            // Another download took the new record for a leftover, and will remove it.
            Err(TryLockError::WouldBlock) => None,
            Err(TryLockError::Error(_)) => fs::remove_file(&names.record).ok().and(None),
        }
    }

    /// A lock proves nothing if the file was removed between opening and locking it.
    fn confirm(names: Names, record: File) -> Option<Self> {
        is_at(&record, &names.record).then(|| Self { names, record })
    }
}

impl Drop for PartSlot {
    fn drop(&mut self) {
        // If somebody has removed the record, the names may be another download's by now.
        if is_at(&self.record, &self.names.record) {
            let _ = fs::remove_file(&self.names.part);
            let _ = fs::remove_file(&self.names.record);
        }
    }
}

/// The slot that a download writes to. Dropping it also removes all leftovers of the target, since
/// a process may have been killed while this download ran.
pub(crate) struct OwnSlot {
    pub(crate) slot: PartSlot,
    pub(crate) target: PathBuf,
}

impl OwnSlot {
    /// Renames `part`, which must still be the slot's, to the target.
    pub(crate) fn rename(&self, part: &File) -> io::Result<()> {
        if !is_at(part, &self.slot.names.part) {
            return Err(io::Error::other("the part file was removed or replaced meanwhile"));
        }
        fs::rename(&self.slot.names.part, &self.target)
    }
}

impl Drop for OwnSlot {
    fn drop(&mut self) {
        if let Ok(own) = self.slot.record.metadata() {
            PartSlot::leftovers(&self.target, &own).for_each(drop);
        }
    }
}

/// Opens a regular file of this user's, and never the target of a link.
fn reopen(path: &Path, options: &OpenOptions, own: &Metadata) -> Option<File> {
    let found = fs::symlink_metadata(path).ok().filter(Metadata::is_file)?;
    let file = options.open(path).ok()?;
    // The name may have been replaced since the first look.
    let opened = file.metadata().ok()?;
    let is_safe = platform::is_same_file(&found, &opened) && platform::has_same_owner(&opened, own);
    is_safe.then_some(file)
}

fn is_at(file: &File, path: &Path) -> bool {
    let both = file.metadata().ok().zip(fs::symlink_metadata(path).ok());
    both.is_some_and(|(open, named)| platform::is_same_file(&open, &named))
}
