//! Tokens, their refresh and rotation, and signers.

#[cfg(feature = "oauth2")]
mod oauth2;
mod rotation;
mod signer;
mod tenants;
mod token_life;
mod tokens;
