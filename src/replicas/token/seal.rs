//! A token's form in the store.
//!
//! ```text
//! sealed:  version (1 byte) | nonce (12) | AES-256-GCM of the content, with its tag (16)
//! content: milliseconds from its renewal to its end (8, big-endian) | the secret
//! ```
//!
//! The tag also covers the version and the token's key in the store. So one tenant's token cannot
//! be copied to another's key.

use std::time::Duration;

use aws_lc_rs::aead::{AES_256_GCM, Aad, NONCE_LEN, Nonce, RandomizedNonceKey};
use tokio::time::Instant;

use crate::auth::Token;
use crate::auth::lifetime::{Lifetime, SHORTEST_LIFE, TimeLeft};
use crate::auth::settings::SecretKey;
use crate::replicas::valkey::StoreKey;
use crate::replicas::valkey::token::Sealed;
use crate::report::{BoxError, Explanation};
use crate::util::time::millis;

const VERSION: u8 = 1;

pub(crate) struct Seal(pub(crate) SecretKey);

impl Seal {
    pub(crate) fn close(&self, store_key: &StoreKey, token: &Token) -> Sealed {
        let left = token.time_left(Instant::now());
        let margin = millis(left.to_expiry - left.to_renewal).to_be_bytes();
        let mut content = [&margin, token.secret.as_bytes()].concat();
        let nonce = self.cipher().seal_in_place_append_tag(associated(store_key), &mut content);
        let nonce = nonce.expect("a header value is short enough to encrypt");
        let bytes = [&[VERSION][..], nonce.as_ref(), &content].concat();
        Sealed { bytes, time_left: token.lifetime.map(|_| left.to_expiry) }
    }

    pub(crate) fn open(&self, store_key: &StoreKey, mut sealed: Sealed) -> Result<Token, BoxError> {
        let (margin, secret) = self.decrypt(store_key, &mut sealed.bytes).ok_or_else(|| {
            let text = "the shared token in the store is damaged, or was written under another key \
                        (`Auth::shared`); `forget_token` removes it";
            Explanation::new(text)
        })?;
        let lifetime = sealed.time_left.map(|to_expiry| {
            // A token whose renewal is due must not look stale, or it would be given up early.
            let to_renewal = to_expiry.saturating_sub(margin).max(SHORTEST_LIFE * 2).min(to_expiry);
            Lifetime::remaining(TimeLeft { to_renewal, to_expiry }, Instant::now())
        });
        Ok(Token { lifetime, ..Token::new(secret) })
    }

    fn decrypt<'b>(
        &self,
        store_key: &StoreKey,
        bytes: &'b mut [u8],
    ) -> Option<(Duration, &'b str)> {
        let (_, rest) = bytes.split_first_mut().filter(|(version, _)| **version == VERSION)?;
        let (nonce, content) = rest.split_first_chunk_mut::<NONCE_LEN>()?;
        let nonce = Nonce::assume_unique_for_key(*nonce);
        let content = self.cipher().open_in_place(nonce, associated(store_key), content).ok()?;
        let (margin, secret) = content.split_first_chunk()?;
        Some((Duration::from_millis(u64::from_be_bytes(*margin)), str::from_utf8(secret).ok()?))
    }

    fn cipher(&self) -> RandomizedNonceKey {
        RandomizedNonceKey::new(&AES_256_GCM, &self.0.0).expect("the key has 256 bits")
    }
}

fn associated(store_key: &StoreKey) -> Aad<Vec<u8>> {
    Aad::from([&[VERSION], store_key.0.as_bytes()].concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    fn sealed() -> (Seal, StoreKey, Sealed) {
        let (seal, store_key) = (Seal(SecretKey([7; 32])), StoreKey::of(["a"]));
        let sealed = seal.close(&store_key, &Token::new("secret").expires_in(HOUR));
        (seal, store_key, sealed)
    }

    #[tokio::test(start_paused = true)]
    async fn every_replica_renews_at_the_same_time() {
        crate::util::testing::set_wall_clock(std::time::SystemTime::now());
        let (seal, store_key, sealed) = sealed();
        let token = seal.open(&store_key, Sealed { time_left: Some(HOUR / 2), ..sealed }).unwrap();
        let left = token.time_left(Instant::now());
        assert_eq!((&*token.secret, left.to_renewal), ("secret", HOUR / 2 - HOUR / 10));
    }

    #[test]
    fn no_changed_or_missing_byte_goes_unnoticed() {
        let (seal, store_key, sealed) = sealed();
        for at in 0..sealed.bytes.len() {
            let (mut changed, mut cut) = (sealed.clone(), sealed.clone());
            changed.bytes[at] ^= 1;
            cut.bytes.truncate(at);
            assert!(seal.open(&store_key, changed).is_err(), "{at}");
            assert!(seal.open(&store_key, cut).is_err(), "{at}");
        }
    }

    #[test]
    fn it_opens_only_under_its_key_and_in_its_place() {
        let (seal, store_key, sealed) = sealed();
        assert!(Seal(SecretKey([8; 32])).open(&store_key, sealed.clone()).is_err());
        assert!(seal.open(&StoreKey::of(["b"]), sealed).is_err());
    }
}
