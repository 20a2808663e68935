//! The file that a download creates or replaces.

use std::fs::{self, Metadata, Permissions};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

const NOT_A_FILE: &str = "it is not a regular file";
/// As many as Linux follows.
const MAX_LINKS: usize = 40;

/// The path of the regular file that `path` leads to. The file need not exist.
pub(crate) fn resolve(path: &Path) -> io::Result<PathBuf> {
    // The system follows the links first. It refuses those that its rules forbid, and it knows
    // where a link such as `/dev/stdout` leads.
    regular_or_absent(fs::metadata(path))?;
    let mut path = path.to_owned();
    for _ in 0..=MAX_LINKS {
        if !path.is_symlink() {
            let is_directory = || io::Error::new(ErrorKind::IsADirectory, NOT_A_FILE);
            return if ends_in_name(&path) { Ok(path) } else { Err(is_directory()) };
        }
        // A relative link starts from its own directory, and an absolute one replaces the path.
        let link = fs::read_link(&path)?;
        path.pop();
        path.push(link);
    }
    Err(io::Error::other("too many levels of symbolic links"))
}

/// The permissions of the file at a resolved `path`, if there is one. Fails if something else is
/// there.
pub(crate) fn permissions(path: &Path) -> io::Result<Option<Permissions>> {
    Ok(regular_or_absent(fs::symlink_metadata(path))?.map(|found| found.permissions()))
}

fn regular_or_absent(found: io::Result<Metadata>) -> io::Result<Option<Metadata>> {
    match found {
        Ok(found) if found.is_file() => Ok(Some(found)),
        Ok(found) if found.is_dir() => Err(io::Error::new(ErrorKind::IsADirectory, NOT_A_FILE)),
        Ok(_) => Err(io::Error::new(ErrorKind::InvalidInput, NOT_A_FILE)),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error),
    }
}

/// `a/` and `a/.` can only be directories, though `file_name` gives `a` for both.
fn ends_in_name(path: &Path) -> bool {
    let bytes = path.as_os_str().as_encoded_bytes();
    path.file_name().is_some_and(|name| bytes.ends_with(name.as_encoded_bytes()))
}
