//! Signing secrets, and what their lookup is told.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;
use url::Url;

use crate::report::ConfigError;

const PREFIX: &str = "whsec_";
const LENGTHS: RangeInclusive<usize> = 24..=64;

/// The key that you and one customer's endpoint share. Its `Debug` output hides it.
///
/// ```
/// use reqwest_resilience::webhooks::Secret;
///
/// let text = Secret::generate().expose_secret(); // store it, and show it to the customer
/// assert!(text.starts_with("whsec_"));
/// let secret: Secret = text.parse()?;
/// # Ok::<(), reqwest_resilience::ConfigError>(())
/// ```
///
/// # Errors
///
/// Parsing fails unless the text is 24 to 64 bytes in base64, with or without `whsec_` before them.
/// The error does not repeat it.
#[derive(Clone)]
pub struct Secret(Vec<u8>);

impl Secret {
    /// A new secret of 32 random bytes.
    pub fn generate() -> Self {
        Self(rand::random::<[u8; 32]>().into())
    }

    /// The secret as text, in the form that verifiers take.
    pub fn expose_secret(&self) -> String {
        format!("{PREFIX}{}", STANDARD.encode(&self.0))
    }

    /// One entry of the header `webhook-signature`.
    pub(crate) fn sign(&self, id: &[u8], timestamp: u64, body: &[u8]) -> String {
        let hmac = Hmac::<Sha256>::new_from_slice(&self.0).expect("HMAC takes a key of any length");
        let hmac = hmac.chain_update(id).chain_update(format!(".{timestamp}.")).chain_update(body);
        format!("v1,{}", STANDARD.encode(hmac.finalize().into_bytes()))
    }
}

impl FromStr for Secret {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        let text = text.trim();
        let key = STANDARD.decode(text.strip_prefix(PREFIX).unwrap_or(text));
        key.ok().filter(|key| LENGTHS.contains(&key.len())).map(Self).ok_or_else(|| {
            let rule = "must be `whsec_` and then 24 to 64 bytes in base64";
            ConfigError::new("webhook secret", format_args!("the text"), rule)
        })
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Secret").finish_non_exhaustive()
    }
}

/// Whose secrets a [webhook client](crate::ResilienceBuilder::webhook_client) wants.
#[derive(Clone)]
pub struct SecretContext {
    pub(crate) partition: String,
    pub(crate) url: Url,
}

impl SecretContext {
    /// The partition that the message or the call named: the customer, or one of their endpoints.
    pub fn partition(&self) -> &str {
        &self.partition
    }

    /// Where the webhook goes.
    pub fn url(&self) -> &Url {
        &self.url
    }
}

/// # For tests
///
/// These need the feature `testing`.
#[cfg(feature = "testing")]
impl SecretContext {
    /// The context of a webhook in this `partition`, to this `url`.
    pub fn fake(partition: impl Into<String>, url: Url) -> Self {
        Self { partition: partition.into(), url }
    }
}

impl fmt::Debug for SecretContext {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SecretContext").finish_non_exhaustive()
    }
}
