//! The digest that the bytes of a download must have.

use super::error::DownloadCause;

pub(crate) struct Checksum {
    /// In lower-case hexadecimal.
    pub(crate) expected: String,
    pub(crate) hasher: Box<dyn Hasher>,
}

/// Hides sha2, which only the feature `checksum` brings.
pub(crate) trait Hasher: Send {
    fn update(&mut self, bytes: &[u8]);
    fn reset(&mut self);
    /// The digest of the bytes so far, in hexadecimal.
    fn digest(&self) -> String;
}

#[cfg(feature = "checksum")]
impl<D: sha2::Digest + Clone + Send> Hasher for D {
    fn update(&mut self, bytes: &[u8]) {
        D::update(self, bytes);
    }

    fn reset(&mut self) {
        *self = D::new();
    }

    fn digest(&self) -> String {
        hex::encode(self.clone().finalize())
    }
}

impl Checksum {
    #[cfg(feature = "checksum")]
    pub(crate) fn new<D: sha2::Digest + Clone + Send + 'static>(
        setting: &'static str,
        hex: &str,
    ) -> Result<Self, crate::report::ConfigError> {
        let expected = hex.trim().to_ascii_lowercase();
        let digits = 2 * <D as sha2::Digest>::output_size();
        if expected.len() == digits && expected.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return Ok(Self { expected, hasher: Box::new(D::new()) });
        }
        let rule = format!("must be {digits} hexadecimal digits");
        Err(crate::report::ConfigError::new(setting, format_args!("the digest"), rule))
    }

    /// The error, if the bytes so far have another digest.
    pub(crate) fn mismatch(&self) -> Option<DownloadCause> {
        let (expected, found) = (self.expected.clone(), self.hasher.digest());
        (found != expected).then_some(DownloadCause::Mismatch { expected, found })
    }
}
