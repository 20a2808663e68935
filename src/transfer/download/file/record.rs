//! The format of the record beside a part file: a head, and an entry for each block of the part.
//!
//! The head is six lines of text: the format, the download's identity, the validator's kind and
//! value, the encoding and the file's length. An entry is a block's length and a checksum.
//!
//! Neither file is synced while the download runs, so after a power cut either can be short, stale
//! or filled with zeros. Each checksum therefore covers the head and all blocks so far, and only
//! bytes that match are trusted.

use std::hash::Hasher;
use std::io::{BufRead, Read};

use http::{HeaderName, HeaderValue};
use siphasher::sip::SipHasher13;

use super::identity::DownloadId;
use crate::transfer::download::range::Wanted;
use crate::transfer::download::validator::Validator;
use crate::transfer::download::version::Version;

const FORMAT: &[u8] = b"reqwest-resilience part 1";
const MAX_HEAD: u64 = 16 * 1024;
pub(crate) const MAX_BLOCK: usize = 256 * 1024;

/// A block's length and the checksum, both little-endian.
type Entry = [[u8; 8]; 2];

/// The head for a part of `version`, or `None` if such a part cannot be resumed.
pub(crate) fn head(identity: DownloadId, version: &Version) -> Option<Vec<u8>> {
    let (kind, value) = match version.validator.as_ref()? {
        Validator::ETag(value) => ("etag".to_owned(), value.as_bytes()),
        Validator::LastModified(value) => ("last-modified".to_owned(), value.as_bytes()),
        Validator::Header(name, value) => (format!("header {name}"), value.as_bytes()),
        Validator::Immutable => ("immutable".to_owned(), &[][..]),
    };
    let encoding = version.encoding.as_ref().map_or(&[][..], HeaderValue::as_bytes);
    let length = version.length.map(|length| length.to_string()).unwrap_or_default();
    let identity = identity.to_string();
    let lines = [FORMAT, identity.as_bytes(), kind.as_bytes(), value, encoding, length.as_bytes()];
    Some(lines.map(|line| [line, b"\n"].concat()).concat())
}

/// Reads a head, if it is whole and belongs to this download. Returns what it says, and its end.
pub(crate) fn read_head(
    record: impl BufRead,
    identity: DownloadId,
    wanted: Wanted,
) -> Option<(Version, Offsets)> {
    let mut record = record.take(MAX_HEAD);
    let mut text = Vec::new();
    for _ in 0..6 {
        record.read_until(b'\n', &mut text).ok()?;
    }
    let lines = Vec::from_iter(text.split(|&byte| byte == b'\n'));
    let [_, _, kind, value, encoding, length, _] = lines[..] else { return None };
    let value = HeaderValue::from_bytes(value).ok()?;
    let validator = match kind {
        b"etag" => Validator::ETag(value),
        b"last-modified" => Validator::LastModified(value),
        b"immutable" => Validator::Immutable,
        _ => Validator::Header(HeaderName::from_bytes(kind.strip_prefix(b"header ")?).ok()?, value),
    };
    let version = Version {
        validator: Some(validator),
        encoding: HeaderValue::from_bytes(encoding).ok().filter(|name| !name.is_empty()),
        length: str::from_utf8(length).ok()?.parse().ok(),
        // The identity covers the request's `Range`.
        wanted,
    };
    // Writing the head again checks the format, the identity and every field at once.
    (head(identity, &version)? == text).then(|| (version, Offsets::after_head(&text)))
}

/// How far the two files go after some block.
#[derive(Clone, Copy, Default)]
pub(crate) struct Offsets {
    pub(crate) part: u64,
    pub(crate) record: u64,
    checksum: u64,
}

impl Offsets {
    pub(crate) fn after_head(head: &[u8]) -> Self {
        Self { part: 0, record: head.len() as u64, checksum: checksum(0, head) }
    }

    /// The offsets after one more block, and that block's entry.
    pub(crate) fn after(self, block: &[u8]) -> (Self, Entry) {
        let length = block.len() as u64;
        let checksum = checksum(self.checksum, block);
        let record = self.record + size_of::<Entry>() as u64;
        let next = Self { part: self.part + length, record, checksum };
        (next, [length.to_le_bytes(), checksum.to_le_bytes()])
    }

    /// Reads the block that follows, if it is all there and matches its entry.
    pub(crate) fn read_block(
        self,
        mut record: impl Read,
        mut part: impl Read,
    ) -> Option<(Vec<u8>, Self)> {
        let mut stored = Entry::default();
        record.read_exact(stored.as_flattened_mut()).ok()?;
        let length = usize::try_from(u64::from_le_bytes(stored[0])).ok()?;
        let mut block = (1..=MAX_BLOCK).contains(&length).then(|| vec![0; length])?;
        part.read_exact(&mut block).ok()?;
        let (next, entry) = self.after(&block);
        (entry == stored).then_some((block, next))
    }
}

/// SipHash-1-3 with a key of zeros, which is part of the stored format. `DefaultHasher` would not
/// do, since any Rust release may change it.
fn checksum(previous: u64, bytes: &[u8]) -> u64 {
    let mut hasher = SipHasher13::new();
    hasher.write(&previous.to_le_bytes());
    hasher.write(bytes);
    hasher.finish()
}
