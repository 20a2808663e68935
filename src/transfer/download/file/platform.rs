//! What differs between systems in opening a file whose name others can predict.

#[cfg(unix)]
pub(crate) use self::unix::*;
#[cfg(windows)]
pub(crate) use self::windows::*;

#[cfg(unix)]
mod unix {
    use std::fs::{File, Metadata, OpenOptions, Permissions};
    use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};

    const OWNER_ONLY: u32 = 0o600;

    pub(crate) fn record_options() -> OpenOptions {
        let mut options = File::options();
        options.read(true).write(true).mode(OWNER_ONLY);
        options
    }

    /// A new part is as private as the file that it will replace, but its owner can open it again.
    pub(crate) fn part_options(replaced: Option<&Permissions>) -> OpenOptions {
        let mut options = record_options();
        options.mode(replaced.map_or(0o666, |old| old.mode() & 0o777 | OWNER_ONLY));
        options
    }

    pub(crate) fn is_same_file(a: &Metadata, b: &Metadata) -> bool {
        (a.dev(), a.ino()) == (b.dev(), b.ino())
    }

    pub(crate) fn has_same_owner(a: &Metadata, b: &Metadata) -> bool {
        a.uid() == b.uid()
    }

    pub(crate) fn has_other_names(file: &Metadata) -> bool {
        file.nlink() > 1
    }
}

/// Here the standard library shows neither a file's identity nor its owner.
#[cfg(windows)]
mod windows {
    use std::fs::{File, Metadata, OpenOptions, Permissions};
    use std::os::windows::fs::OpenOptionsExt;

    const FILE_SHARE_DELETE: u32 = 4;

    /// Nobody else can open a record that is open, so it cannot change hands between opening and
    /// locking. On Unix, `is_same_file` guards against that.
    pub(crate) fn record_options() -> OpenOptions {
        let mut options = part_options(None);
        options.share_mode(FILE_SHARE_DELETE);
        options
    }

    pub(crate) fn part_options(_: Option<&Permissions>) -> OpenOptions {
        let mut options = File::options();
        options.read(true).write(true);
        options
    }

    pub(crate) fn is_same_file(a: &Metadata, b: &Metadata) -> bool {
        a.file_type() == b.file_type()
    }

    pub(crate) fn has_same_owner(_: &Metadata, _: &Metadata) -> bool {
        true
    }

    pub(crate) fn has_other_names(_: &Metadata) -> bool {
        false
    }
}
