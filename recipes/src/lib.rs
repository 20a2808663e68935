//! Other SDKs over `reqwest-resilience`. Each module is one file that you can copy whole.
//!
//! In each recipe, `client` gives the SDK's client, with its own retries off. A recipe for one API
//! also has `settings`, a builder that suits that API and that you can change.

pub mod github;
pub mod openai;
pub mod progenitor;
pub mod s3;
