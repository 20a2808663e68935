//! Other SDKs over `reqwest-resilience`. Each module is one file that you can copy whole.
//!
//! A recipe has two functions. `settings` gives a builder that suits the API, which you can change.
//! `client` gives the SDK's client, with its own retries off. `docs/sdks.md` explains them.

pub mod github;
pub mod openai;
pub mod s3;
