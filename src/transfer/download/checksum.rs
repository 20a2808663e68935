//! The digest that the bytes of a download must have.

use super::error::DownloadCause;

pub(crate) struct Checksum {
    /// In lower-case hexadecimal.
    pub(crate) expected: String,
    pub(crate) hasher: Box<dyn Hasher>,
}

pub(crate) trait Hasher: Send {
    fn update(&mut self, bytes: &[u8]);
    /// Gives the digest in hexadecimal, and starts again.
    fn finish(&mut self) -> String;
}

#[cfg(feature = "checksum")]
impl<D: sha2::Digest + Send> Hasher for D {
    fn update(&mut self, bytes: &[u8]) {
        D::update(self, bytes);
    }

    fn finish(&mut self) -> String {
        hex::encode(std::mem::replace(self, D::new()).finalize())
    }
}

impl Checksum {
    #[cfg(feature = "checksum")]
    pub(crate) fn new<D: sha2::Digest + Send + 'static>(
        setting: &'static str,
        hex: &str,
    ) -> Result<Self, crate::report::ConfigError> {
        let (expected, digits) = (hex.trim().to_ascii_lowercase(), 2 * D::digest([]).len());
        if expected.len() == digits && expected.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return Ok(Self { expected, hasher: Box::new(D::new()) });
        }
        let rule = format!("must be {digits} hexadecimal digits");
        Err(crate::report::ConfigError::new(setting, format_args!("the digest"), rule))
    }

    /// The error, if the bytes so far have another digest.
    pub(crate) fn mismatch(&mut self) -> Option<DownloadCause> {
        let (expected, found) = (self.expected.clone(), self.hasher.finish());
        (found != expected).then_some(DownloadCause::Mismatch { expected, found })
    }
}
